"""The NumPy backend."""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, lru_cache
from math import prod
from sys import getrefcount
from typing import Any

import numpy as np

from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Layout, Shape
from tensorad._backend.pool import Block, Pool
from tensorad._backend.protocol import Array, Backend, MemoryStats

_NO_CONTEXT = nullcontext()


@cache
def _host_capacity() -> int:
    """Return the size of the physical memory, or a container's limit if that is less."""
    limits = [1 << 47]  # the address space
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(ValueError, OSError), open(f"/sys/fs/cgroup/{name}", "rb") as file:
            limits.append(int(file.read()))
    return min(limits)


@lru_cache(maxsize=4096)
def _in_bytes(strides: Shape, width: int) -> Shape:
    return tuple([stride * width for stride in strides])


class NumPyBackend(Backend):
    """Arrays in host memory."""

    name = "cpu"
    xp = np
    # A loan from the pool costs a few microseconds. It pays once a fresh buffer would have to
    # be faulted in page by page, which malloc spares the small ones.
    small = 16384

    def __init__(self) -> None:
        self.pool = Pool()

    def activate(self) -> AbstractContextManager[Any]:
        return _NO_CONTEXT

    def empty(self, shape: Shape, dtype: DType) -> Array:
        size = prod(shape)
        if size < self.small:
            return np.empty(shape, dtype)
        return self.pool.lend(shape, dtype, size * dtype.itemsize)

    def copy(self, array: Array) -> Array:
        if array.size < self.small:
            return np.array(array, order="C")
        return super().copy(array)

    def from_host(self, array: np.ndarray) -> Array:
        return self.copy(array)

    def to_host(self, array: Array) -> np.ndarray:
        return np.array(array, order="C")

    def contiguous(self, array: Array) -> Array:
        flags = array.flags
        return array if flags.c_contiguous and flags.aligned else self.copy(array)

    def window(self, array: Array, layout: Layout) -> Array:
        shape, strides, offset = layout
        if 0 in shape:
            return np.empty(shape, array.dtype)
        width = array.itemsize
        return np.ndarray(shape, array.dtype, array, offset * width, _in_bytes(strides, width))

    def is_exclusive(self, array: Array) -> bool:
        # Views refer to the array that owns the buffer, so its count covers them. `local` shows
        # what a variable alone counts as, under this interpreter and any tracer.
        local = object()
        return (
            getrefcount(array) == getrefcount(local) + 1
            and type(array) is np.ndarray
            and (array.base is None or type(array.base) is Block)
            and array.flags.carray
        )

    def pinned_bytes(self, array: Array) -> int:
        return array.base.nbytes if type(array.base) is np.ndarray else -1

    def capacity(self) -> int:
        return _host_capacity()

    def stats(self) -> MemoryStats:
        return self.pool.stats()

    def release(self) -> None:
        self.pool.trim(0)

    def trim(self) -> None:
        self.pool.trim(Backend.cache_limit)


CPU = NumPyBackend()
