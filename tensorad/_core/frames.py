"""Finds the user's line, for messages."""

import sys
from types import FrameType


def users_frame() -> tuple[FrameType, int]:
    """Return the innermost frame that is not ours or NumPy's, and its `stacklevel`."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("tensorad", "numpy"):
            break
        frame, level = frame.f_back, level + 1
    return frame, level
