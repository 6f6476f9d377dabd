"""What the compiler says when it cannot do as asked."""

import warnings

from tensorad._core.frames import users_frame


class CompileWarning(UserWarning):
    """A compiled function runs more slowly than it might. Its results are still right."""

    __module__ = "tensorad"


class ToolchainError(RuntimeError):
    """Generated C could not be built or loaded."""


class Unreplayable(BaseException):
    """A recorded call did something that a replay could not. No user's code should catch it."""


def warn(message: str) -> None:
    """Give a CompileWarning that points at the user's call."""
    warnings.warn(message, CompileWarning, stacklevel=users_frame()[1])
