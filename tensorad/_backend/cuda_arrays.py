"""The CuPy backend. It is handed the CuPy module, and never imports it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from sys import getrefcount
from typing import Any

import numpy as np

from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Layout, Shape
from tensorad._backend.protocol import Array, Backend, MemoryStats

_POOL_GRAIN = 512  # CuPy rounds every buffer up to a multiple of this


class CuPyBackend(Backend):
    """Arrays in the memory of one CUDA device, from a pool that other users of CuPy never see."""

    small = 0

    def __init__(self, cupy: Any, index: int) -> None:
        self.name = f"cuda:{index}"
        self.xp = cupy
        self.index = index
        self._cuda = cupy.cuda
        # Every method of a CuPy pool acts on the current device, so this one is selected first.
        self._pool = cupy.cuda.MemoryPool(self._grow)
        self._allocations = self._requests = self._peak = 0
        self._lock = threading.RLock()

    def _grow(self, nbytes: int) -> Any:
        """Take new memory from the driver. The pool calls this when nothing cached will do."""
        pointer = self._cuda.MemoryPointer(self._cuda.Memory(nbytes), 0)
        self._allocations += 1
        return pointer

    def _lend(self, nbytes: int) -> Any:
        """Return a pointer to `nbytes` bytes of the pool. The device must be current."""
        with self._lock:
            pointer = self._pool.malloc(nbytes)
            self._requests += nbytes > 0
            self._peak = max(self._peak, self._pool.used_bytes())
        # Buffers come back unannounced, so this is the first chance to apply the limit.
        self._limit_cache(Backend.cache_limit)
        return pointer

    def _limit_cache(self, limit: int) -> None:
        if self._pool.free_bytes() > limit:
            self._pool.free_all_blocks()  # CuPy cannot give back less than all that it can

    @contextmanager
    def activate(self) -> Iterator[None]:
        # The allocator sends CuPy's own temporaries through the pool, where they are counted.
        with self._cuda.Device(self.index), self._cuda.using_allocator(self._lend):
            yield

    def synchronize(self) -> None:
        """Wait until the device has finished all work given to it."""
        self._cuda.Device(self.index).synchronize()

    def empty(self, shape: Shape, dtype: DType) -> Array:
        with self._cuda.Device(self.index):
            return self.xp.ndarray(shape, dtype, self._lend(prod(shape) * dtype.itemsize))

    def from_host(self, array: np.ndarray) -> Array:
        result = self.empty(array.shape, array.dtype)
        with self._cuda.Device(self.index):
            # From pinned memory `set` returns before it has read its argument, which the caller
            # may then overwrite. A private copy is never pinned.
            result.set(np.array(array, order="C"))
        return result

    def to_host(self, array: Array) -> np.ndarray:
        with self.activate():
            return array.get(order="C")

    def window(self, array: Array, layout: Layout) -> Array:
        shape, strides, offset = layout
        if 0 in shape:
            return self.empty(shape, array.dtype)
        width = array.itemsize
        start = array.data + offset * width
        return self.xp.ndarray(shape, array.dtype, start, tuple([s * width for s in strides]))

    def is_exclusive(self, array: Array) -> bool:
        # An array holds a pointer, which holds the buffer, and others may hold any of the three:
        # CuPy's views hold the array, `as_strided` the pointer, and a window only the buffer.
        # `local` shows what a variable alone counts as, under this interpreter and any tracer.
        local = object()
        pointer = array.data
        buffer = pointer.mem
        return (
            getrefcount(array) == getrefcount(local) + 1
            and getrefcount(pointer) == getrefcount(local) + 1
            and getrefcount(buffer) == getrefcount(local) + 1
            and type(buffer) is self._cuda.memory.PooledMemory  # others may have foreign holders
            and array.base is None
            and array.flags.c_contiguous
        )

    def pinned_bytes(self, array: Array) -> int:
        size = array.data.mem.size
        return size if size > _POOL_GRAIN else -1

    def capacity(self) -> int:
        with self.activate():
            return self.xp.cuda.runtime.memGetInfo()[1]

    def stats(self) -> MemoryStats:
        with self._cuda.Device(self.index), self._lock:
            reuses = self._requests - self._allocations
            in_use, cached = self._pool.used_bytes(), self._pool.free_bytes()
            return MemoryStats(self._allocations, reuses, in_use, cached, self._peak)

    def release(self) -> None:
        with self._cuda.Device(self.index):
            self._limit_cache(0)

    def trim(self) -> None:
        with self._cuda.Device(self.index):
            self._limit_cache(Backend.cache_limit)
