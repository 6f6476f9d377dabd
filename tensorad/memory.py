"""The buffer pools: what they hold, and how much they may keep."""

import operator

from tensorad._backend import cuda as _cuda
from tensorad._backend.cpu import CPU as _CPU
from tensorad._backend.device import DeviceLike as _DeviceLike
from tensorad._backend.device import find_backend as _find_backend
from tensorad._backend.protocol import Backend as _Backend
from tensorad._backend.protocol import MemoryStats

__all__ = ["MemoryStats", "release", "set_cache_limit", "stats"]


def stats(device: "_DeviceLike | None" = None) -> MemoryStats:
    """Return the counters of a device's pool, by default the current device's.

    On the CPU, arrays of fewer than 16,384 elements bypass the pool and are not counted.

    Examples
    --------
    >>> before = ta.memory.stats().bytes_in_use
    >>> x = ta.zeros(2**17)
    >>> ta.memory.stats().bytes_in_use - before
    1048576
    """
    return _find_backend(device).stats()


def release() -> None:
    """Give every device's cached buffers back to the system.

    Examples
    --------
    >>> ta.memory.release()
    >>> ta.memory.stats().bytes_cached
    0
    """
    for backend in (_CPU, *_cuda.open_backends()):
        backend.release()


def set_cache_limit(nbytes: int) -> None:
    """Bound the bytes that each device's pool keeps for reuse. The default is 1 GiB.

    Examples
    --------
    >>> ta.memory.set_cache_limit(2**30)
    """
    if operator.index(nbytes) < 0:
        raise ValueError(f"set_cache_limit: got {nbytes}, expected zero or more bytes.")
    _Backend.cache_limit = operator.index(nbytes)
    for backend in (_CPU, *_cuda.open_backends()):
        backend.trim()
