"""Data-parallel training in several processes, which `mpiexec` starts and MPI connects."""

from tensorad.distributed._collectives import all_reduce, barrier, broadcast
from tensorad.distributed._job import (
    init,
    is_initialized,
    is_launched,
    local_rank,
    rank,
    world_size,
)
from tensorad.distributed._parallel import DistributedDataParallel

__all__ = [
    "DistributedDataParallel", "all_reduce", "barrier", "broadcast", "init", "is_initialized",
    "is_launched", "local_rank", "rank", "world_size",
]  # fmt: skip
