"""How many threads work on the CPU may use."""

from __future__ import annotations

import ctypes
import operator
import os
from contextlib import suppress
from functools import cache
from importlib import import_module

_UNBOUNDED = 2**31 - 1
_MEMBERSHIPS = "/proc/self/cgroup"
_GROUPS = "/sys/fs/cgroup"

_chosen: int | None = None


def cores() -> set[int]:
    """Return the cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _usable_cores() -> int:
    return len(cores())


def _quota() -> int:
    """Return how many cores' time this process's control groups allow, rounded up."""
    from pathlib import Path  # too slow for `import tensorad`

    own, groups = Path(), Path(_GROUPS)
    with suppress(OSError):
        for line in os.fsdecode(Path(_MEMBERSHIPS).read_bytes()).splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
    places = [[groups / "cpu/cpu.cfs_quota_us", groups / "cpu/cpu.cfs_period_us"]]  # version 1
    places += [[groups / group / "cpu.max"] for group in (own, *own.parents)]
    cores = _UNBOUNDED
    for files in places:
        with suppress(OSError, ValueError):  # no limit is written as "max" or -1
            time, period = map(int, b" ".join([file.read_bytes() for file in files]).split())
            if time > 0:
                cores = min(cores, -(-time // period))
    return cores


@cache
def bound() -> ctypes.c_int:
    """Return the bound that the pool reads at each call. It applies the CPU affinity itself."""
    most = _quota() if hasattr(os, "sched_getaffinity") else _usable_cores()
    with suppress(ValueError):
        if (asked := int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0])) > 0:
            most = min(most, asked)
    return ctypes.c_int(most)


def get_num_threads() -> int:
    """Return the most threads that a compiled step uses.

    Until `set_num_threads` is called, that is the least of the cores in the CPU affinity, the
    cgroup's CPU quota, and `OMP_NUM_THREADS` if it is set.
    """
    return _chosen or min(bound().value, _usable_cores())


def set_num_threads(n: int, /) -> None:
    """Bound the threads of compiled steps, and of the BLAS in NumPy and SciPy, in this process.

    No more threads run than the CPU affinity has cores, however large `n` is.
    """
    global _chosen
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"set_num_threads: got {n!r}, but expected an integer.")
    if (n := operator.index(n)) < 1:
        raise ValueError(f"set_num_threads: got {n}, but expected 1 or more.")
    from threadpoolctl import threadpool_limits

    import_module("scipy.linalg")  # it has a BLAS of its own, and only loaded ones can be bounded
    threadpool_limits(min(n, _usable_cores()), user_api="blas")
    bound().value = min(n, _UNBOUNDED if hasattr(os, "sched_getaffinity") else _usable_cores())
    _chosen = n


def share(neighbours: list[set[int]]) -> None:
    """Take a share of the threads, given the cores of each process here, unless the user chose."""
    if _chosen is None and not os.environ.get("OMP_NUM_THREADS"):
        own = cores()
        rivals = sum([not own.isdisjoint(theirs) for theirs in neighbours])
        set_num_threads(max(1, min(len(own) // rivals, _quota() // len(neighbours))))
