"""Keeps Ctrl-C from leaving some of a step's state written and the rest not."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def write_all(writes: Sequence[Callable[..., None]], *args: Any) -> None:
    """Make every write, even if interrupted. Making one twice must do no harm."""
    try:
        for write in writes:
            write(*args)
    except KeyboardInterrupt:
        for write in writes:
            write(*args)
        raise


@contextmanager
def held_interrupt() -> Iterator[None]:
    """Put Ctrl-C off until the block ends, as one native call does. It costs some microseconds."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda number, frame: held.append(frame))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, held.pop())
