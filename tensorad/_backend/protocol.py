"""The array protocol: all that the layers above may ask of NumPy or CuPy."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Layout, Shape

Array: TypeAlias = Any
"""A raw NumPy or CuPy array."""


@dataclass(frozen=True)
class MemoryStats:
    """The counters of one device's buffer pool.

    Attributes
    ----------
    allocations : int
        Requests that took new memory from the system.
    reuses : int
        Requests served from the cache.
    bytes_in_use : int
        Bytes held by tensors, saved values and compiled plans.
    bytes_cached : int
        Bytes kept for reuse.
    peak_bytes : int
        The highest `bytes_in_use` so far.
    """

    allocations: int
    reuses: int
    bytes_in_use: int
    bytes_cached: int
    peak_bytes: int


class Backend(ABC):
    """The arrays of one device. There is one instance a device, so `is` compares devices."""

    name: str
    """The device's name: "cpu" or "cuda:N"."""

    xp: Any
    """The array module."""

    small: int
    """An op whose operands all have fewer elements than this may bypass the pool."""

    cache_limit: ClassVar[int] = 1 << 30
    """The most bytes that any one pool keeps for reuse."""

    @abstractmethod
    def activate(self) -> AbstractContextManager[Any]:
        """Return the context inside which `xp` calls run on this device."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Array:
        """Return a C-ordered array from the pool, with arbitrary contents."""

    @abstractmethod
    def from_host(self, array: np.ndarray) -> Array:
        """Return a C-ordered copy of a NumPy array on this device."""

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """Return an independent NumPy copy."""

    @abstractmethod
    def window(self, array: Array, layout: Layout) -> Array:
        """Return the view `layout` of a C-ordered array, sharing its memory."""

    @abstractmethod
    def is_exclusive(self, array: Array) -> bool:
        """Whether `array` is C-ordered and its one holder may overwrite it unobserved.

        Ownership is read from reference counts, so pass the holder's attribute or item
        (`tensor._array`), never a local variable, which would count as a second holder.
        """

    @abstractmethod
    def pinned_bytes(self, array: Array) -> int:
        """Return the size of the buffer that `array` is a window on, or -1 if it is its own."""

    @abstractmethod
    def capacity(self) -> int:
        """Return the most bytes that the device could ever give this process."""

    @abstractmethod
    def stats(self) -> MemoryStats:
        """Return the pool's counters."""

    @abstractmethod
    def release(self) -> None:
        """Give cached buffers back to the system."""

    @abstractmethod
    def trim(self) -> None:
        """Bring the cache within `cache_limit`."""

    def on_shortage(self, holder: Any) -> None:  # noqa: B027
        """Have `holder.release()` called if memory runs out, for as long as `holder` lives."""

    def matmul(self, out: Array, a: Array, b: Array) -> None:
        """Write the product of two stacks of matrices into the C-ordered `out`."""
        self.xp.matmul(a, b, out=out)

    def copy(self, array: Array) -> Array:
        """Return a C-ordered copy from the pool."""
        result = self.empty(array.shape, array.dtype)
        with self.activate():
            self.xp.copyto(result, array)
        return result

    def contiguous(self, array: Array) -> Array:
        """Return `array` if it is C-ordered, else such a copy."""
        return array if array.flags.c_contiguous else self.copy(array)
