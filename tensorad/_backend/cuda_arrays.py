"""The CuPy backend. It is handed the CuPy module, and never imports it."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from sys import getrefcount
from typing import Any
from weakref import WeakSet

import numpy as np

from tensorad._backend import cublas
from tensorad._backend.cuda_graphs import Graphs, Scratch
from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Layout, Shape
from tensorad._backend.protocol import Array, Backend, MemoryStats

_POOL_GRAIN = 512  # CuPy rounds every buffer up to a multiple of this
_LARGEST_STAGED = 16 << 20  # bytes; CuPy keeps the pinned buffers through which it uploads


class _ThreadState(threading.local):
    scratch: Scratch | None = None


class CuPyBackend(Backend):
    """Arrays in the memory of one CUDA device, from a pool that other users of CuPy never see."""

    small = 0

    def __init__(self, cupy: Any, index: int, blas: cublas.Blas) -> None:
        self.name = f"cuda:{index}"
        self.xp = cupy
        self.index = index
        self._cuda = cupy.cuda
        # Every method of a CuPy pool acts on the current device, so this one is selected first.
        self._pool = cupy.cuda.MemoryPool(self._grow)
        self._allocations = self._requests = self._peak = 0
        self._lock = threading.RLock()
        self._blas, self._thread = blas, _ThreadState()
        self._holders: WeakSet[Any] = WeakSet()
        self.graphs = Graphs(cupy.cuda, self._lock)

    def _grow(self, nbytes: int) -> Any:
        """Take new memory from the driver. The pool calls this when nothing cached will do."""
        pointer = self._cuda.MemoryPointer(self._cuda.Memory(nbytes), 0)
        self._allocations += 1
        return pointer

    def _lend(self, nbytes: int) -> Any:
        """Return a pointer to `nbytes` bytes. The device must be current."""
        scratch = self._thread.scratch
        return self._from_pool(nbytes) if scratch is None else scratch.lend(nbytes)

    def _from_pool(self, nbytes: int) -> Any:
        # Buffers come back unannounced, so this is the first chance to apply the limit. Afterwards
        # would be too late for a large block that this buffer has been cut from.
        self._limit_cache(Backend.cache_limit + nbytes)
        with self._lock:
            try:
                pointer = self._pool.malloc(nbytes)
            except MemoryError:
                pointer = self._retry(nbytes)
            self._requests += nbytes > 0
            self._peak = max(self._peak, self._pool.used_bytes())
        self._limit_cache(Backend.cache_limit)
        return pointer

    def _reclaim(self) -> None:
        """Give up idle arenas and all that is cached."""
        with self._lock:
            for holder in list(self._holders):
                holder.release()
            gc.collect()
            self._pool.free_all_blocks()

    def _retry(self, nbytes: int) -> Any:
        self._reclaim()
        try:
            return self._pool.malloc(nbytes)
        except MemoryError:
            free, total = self._cuda.runtime.memGetInfo()
            raise MemoryError(
                f"{self.name} is out of memory: {nbytes:,} bytes are needed, but {free:,} of "
                f"{total:,} are free, and tensors and plans hold {self._pool.used_bytes():,}. "
                "Use a smaller batch, or drop the tensors that you no longer need."
            ) from None

    def on_shortage(self, holder: Any) -> None:
        with self._lock:
            self._holders.add(holder)

    def _limit_cache(self, limit: int) -> None:
        if self._pool.free_bytes() > limit:
            with self._lock:
                self._pool.free_all_blocks()  # CuPy cannot give back less than all that it can

    def new_scratch(self) -> Scratch:
        """Return scratch that takes its block from this pool."""
        return Scratch(self._from_pool)

    @contextmanager
    def lending(self, scratch: Scratch) -> Iterator[None]:
        """Serve this thread's allocations from `scratch`."""
        self._thread.scratch = scratch
        try:
            yield
        finally:
            self._thread.scratch = None

    @contextmanager
    def activate(self) -> Iterator[None]:
        # The allocator sends CuPy's own temporaries through the pool, where they are counted.
        with self._cuda.Device(self.index), self._cuda.using_allocator(self._lend):
            yield

    def synchronize(self) -> None:
        """Wait until the device has finished all work given to it."""
        with self._lock:
            self._cuda.Device(self.index).synchronize()

    def empty(self, shape: Shape, dtype: DType) -> Array:
        with self._cuda.Device(self.index):
            return self.xp.ndarray(shape, dtype, self._lend(prod(shape) * dtype.itemsize))

    def from_host(self, array: np.ndarray) -> Array:
        # From pinned memory an upload returns before it has read its argument, which the caller
        # may then overwrite. A private copy is never pinned.
        private = np.array(array, order="C")
        if 0 < private.nbytes <= _LARGEST_STAGED:
            # `asarray` stages it and never waits for the device, which `set` may. Given no axis
            # it would call `fill`, and lose the sign of a zero.
            with self.activate():
                staged = self.xp.asarray(private.reshape(-1))
            return self.xp.ndarray(array.shape, array.dtype, staged.data)
        result = self.empty(array.shape, array.dtype)
        with self._cuda.Device(self.index):
            result.set(private)
        return result

    def matmul(self, out: Array, a: Array, b: Array) -> None:
        if not cublas.serves(out.dtype, out.shape, a.shape):
            super().matmul(out, a, b)
            return
        try:
            self._blas.multiply(self, out, a, b)
        except MemoryError:  # its workspace does not come from the pool
            self._reclaim()
            self._blas.multiply(self, out, a, b)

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
