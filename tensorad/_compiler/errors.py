"""What the compiler says when it cannot do as asked."""

import sys
import warnings
from types import FrameType


class CompileWarning(UserWarning):
    """A compiled function runs more slowly than it might. Its results are still right."""

    __module__ = "tensorad"


class ToolchainError(RuntimeError):
    """Generated C could not be built or loaded."""


class Unreplayable(BaseException):
    """A recorded call did something that a replay could not. No user's code should catch it."""


def users_frame() -> tuple[FrameType, int]:
    """Return the innermost frame that is not ours or NumPy's, and its `stacklevel`."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("tensorad", "numpy"):
            break
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str) -> None:
    """Give a CompileWarning that points at the user's call."""
    warnings.warn(message, CompileWarning, stacklevel=users_frame()[1])
