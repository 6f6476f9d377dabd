"""The CPU buffer pool.

A buffer is lent as an array on a `Block`. NumPy makes every view of that array refer to the
array itself (it stops collapsing `.base` where the type changes), so the array dies exactly
when the last holder lets go, and a weak reference then brings the block back.
"""

import os
import threading
import weakref
from functools import lru_cache
from typing import Any

import numpy as np

from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Shape
from tensorad._backend.protocol import Backend, MemoryStats

ALIGNMENT = 64


class Block(np.ndarray):
    """Pooled bytes, of which `capacity` are usable from the aligned position `start`."""

    start: int
    capacity: int


@lru_cache(maxsize=1024)
def size_class(nbytes: int) -> int:
    """Round up to one of four sizes in each power of two, which wastes at most a fifth."""
    step = max(1 << max(nbytes.bit_length() - 3, 0), ALIGNMENT)
    return max(-(-nbytes // step), 1) * step


class Pool:
    """Lends buffers by size class, and takes them back when their last holder is gone."""

    def __init__(self) -> None:
        self.poison = False  # the test mode: fill returned buffers with NaN
        self._free: dict[int, list[Block]] = {}  # the least recently returned class first
        self._lent: dict[int, tuple[Any, Block]] = {}
        self._allocations = self._reuses = self._in_use = self._cached = self._peak = 0
        self._renew_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        # Re-entrant, because the garbage collector may return a buffer in the middle of `lend`.
        self._lock = threading.RLock()

    def lend(self, shape: Shape, dtype: DType, nbytes: int) -> np.ndarray:
        """Return an uninitialised C-ordered array of `nbytes` bytes."""
        capacity = size_class(nbytes)
        with self._lock:
            try:
                block = self._free[capacity].pop()
            except (KeyError, IndexError):
                block = self._allocate(capacity)
            else:
                self._reuses += 1
                self._cached -= capacity
            array = np.ndarray(shape, dtype, block, block.start)
            watcher = weakref.ref(array, self._take_back)
            self._lent[id(watcher)] = watcher, block
            self._in_use += capacity
            if self._in_use > self._peak:
                self._peak = self._in_use
        return array

    def _allocate(self, capacity: int) -> Block:
        try:
            block = Block(capacity + ALIGNMENT, np.uint8)
        except MemoryError:
            self.trim(0)
            block = Block(capacity + ALIGNMENT, np.uint8)
        block.start = -block.ctypes.data % ALIGNMENT
        block.capacity = capacity
        if self.poison:
            block.fill(0xFF)
        self._allocations += 1
        return block

    def _take_back(self, watcher: Any) -> None:
        with self._lock:
            _, block = self._lent.pop(id(watcher))
            self._in_use -= block.capacity
            if block.capacity > Backend.cache_limit:
                return
            if self.poison:
                block.fill(0xFF)  # a NaN in every floating type
            blocks = self._free.pop(block.capacity, [])
            blocks.append(block)
            self._free[block.capacity] = blocks
            self._cached += block.capacity
            if self._cached > Backend.cache_limit:
                self.trim(Backend.cache_limit)

    def trim(self, limit: int) -> None:
        """Drop cached buffers, the least recently returned first, down to `limit` bytes."""
        with self._lock:
            for blocks in list(self._free.values()):
                while blocks and self._cached > limit:
                    self._cached -= blocks.pop().capacity

    def stats(self) -> MemoryStats:
        """Return the counters."""
        with self._lock:
            return MemoryStats(
                self._allocations, self._reuses, self._in_use, self._cached, self._peak
            )
