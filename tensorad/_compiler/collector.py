"""Keeps Python's cycle collector out of the work on a long tape."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from tensorad._compiler.tape import Tape

_LONG = 10_000  # nodes


@contextmanager
def collector_paused(tape: Tape) -> Iterator[None]:
    """Pause it for a block that runs no code of the user's.

    Nodes form no cycles, yet each pass makes enough of them to have all tapes searched again,
    which would take a third of the compile time. Only the thread that paused it resumes it.
    """
    pauses = len(tape.nodes) > _LONG and gc.isenabled()
    try:
        if pauses:
            gc.disable()
        yield
    finally:
        if pauses:
            gc.enable()
