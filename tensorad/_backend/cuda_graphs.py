"""CUDA graphs, and the memory that the work in them borrows.

Design note: streams. All work runs on the stream that is current, graphs included. The capture
stream only records, so nothing is ever handed over between the two, and no buffer is taken from
the pool for it: scratch is set aside beforehand, by an uncaptured run.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_ALIGNMENT = 512  # as from the pool


class Turn:
    """Keeps the uses of one resource in order, though they be queued on different streams."""

    def __init__(self, cuda: Any) -> None:
        self._current_stream = cuda.get_current_stream
        self._last: Any = None

    def take(self) -> None:
        """Make the current stream wait for what the last user has queued."""
        stream = self._current_stream()
        if self._last is not None and stream.ptr != self._last.ptr:
            stream.wait_event(self._last.record())
        self._last = stream


class Scratch:
    """Serves the temporaries of one step after another from a single block.

    A graph holds no reference to memory, and a buffer that went back to the pool would be handed
    to someone else while the graph still wrote to it.
    """

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate = allocate
        self._block: Any = None
        self._size = self._needed = self._used = 0
        self._kept: list[Any] | None = None

    def next_step(self) -> None:
        """Take back all that has been lent."""
        self._used = 0

    def lend(self, nbytes: int) -> Any:
        """Return a pointer that is good until the next step."""
        start = self._used
        self._used += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        self._needed = max(self._needed, self._used)
        if nbytes and self._used <= self._size:
            return self._block + start
        pointer = self._allocate(nbytes)
        if self._kept is not None:
            self._kept.append(pointer)
        return pointer

    def begin_keeping(self) -> list[Any]:
        """Grow to the most that a step has needed. Return a list to hold all that is lent."""
        if self._needed > self._size:
            self._block, self._size = self._allocate(self._needed), self._needed
        self._kept = [self._block]
        return self._kept

    def end_keeping(self) -> None:
        """Stop adding to that list."""
        self._kept = None


class Graphs:
    """Captures and launches the graphs of one device, which must be current.

    `lock` is held by whatever frees device memory or waits for the whole device, since either
    would spoil a capture in another thread.
    """

    def __init__(self, cuda: Any, lock: threading.RLock) -> None:
        self._cuda, self._lock = cuda, lock
        self._stream: Any = None
        self._turn = Turn(cuda)  # all graphs share the capture stream's cuBLAS workspace

    def capture(self, work: Callable[[], None]) -> Any:
        """Return a graph of what `work` queues, none of which has run."""
        with self._lock:
            if self._stream is None:
                self._stream = self._cuda.Stream(non_blocking=True)
            was_collecting = gc.isenabled()
            gc.disable()  # a destructor may call CUDA
            try:
                with self._stream:
                    self._stream.begin_capture()
                    try:
                        work()
                    except BaseException:
                        with suppress(Exception):
                            self._stream.end_capture()
                        raise
                    return self._stream.end_capture()
            finally:
                if was_collecting:
                    gc.enable()

    def launch(self, graph: Any) -> None:
        """Queue a graph on the current stream."""
        with self._lock:
            self._turn.take()
            graph.launch()
