"""Joins the job, and gives this process its share of the machine."""

from __future__ import annotations

import faulthandler
import os
from typing import TYPE_CHECKING, Any

from tensorad import random
from tensorad._backend import cuda, threads
from tensorad._compiler import journal

if TYPE_CHECKING:
    from tensorad.distributed._world import World

# Where MPICH, Intel MPI, Open MPI, MVAPICH and Slurm's srun put the number of processes.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")

_world: World | None = None


def _launched() -> int:
    sizes = [os.environ.get(name, "") for name in _SIZES]
    return next((int(size) for size in sizes if size.isdigit()), 1)


def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:  # RuntimeError if it finds no library
        is_missing = isinstance(error, ModuleNotFoundError) and "mpi4py" in str(error.name)
        problem = "mpi4py is not installed" if is_missing else f"mpi4py cannot load MPI ({error})"
        raise ImportError(
            f"init: {problem}. Run `pip install mpi4py mpich`, or only `pip install mpi4py` if "
            "this machine has an MPI of its own."
        ) from None
    return MPI


def _wait_for_every_rank_to_call_init(timeout: float) -> World:
    """A rank that has died by now tells nobody. MPI waits with the interpreter's lock held."""
    from tensorad.distributed._world import World

    if is_launched():  # its traceback shows the name of this function
        faulthandler.dump_traceback_later(timeout, file=2, exit=True)
    try:
        return World(_mpi())
    finally:
        if is_launched():
            faulthandler.cancel_dump_traceback_later()


def init(*, timeout: float = 60.0) -> None:
    """Join the other processes that `mpiexec` has started. Every one must call this, and first.

    From then on this process has its own random stream and its share of the threads, `"cuda"` is
    its own GPU, and an exception that it does not catch ends them all. Without `mpiexec` it is a
    job of one. A second call does nothing.

    Parameters
    ----------
    timeout : float
        The job ends if the others have not all called `init` within this many seconds.

    Raises
    ------
    ImportError
        If mpi4py or an MPI library is missing.
    """
    global _world
    if _world is not None:
        return
    if not 0 < timeout < 1e9:
        raise ValueError(f"init: timeout is {timeout}, expected a positive number of seconds.")
    world = _wait_for_every_rank_to_call_init(timeout)
    if world.size == 1 < _launched():
        raise RuntimeError(
            f"init: {_launched()} processes were started, but each finds itself alone. Use the "
            f"mpiexec of the library that mpi4py has loaded, which is {_mpi().get_vendor()[0]}."
        )
    if world.size > 1:
        threads.share(world.neighbours.allgather(threads.cores()))
        cuda.own_index = world.neighbours.rank
        random._default._branch(world.rank)
        journal.is_needed = True
        world.watch_exit()
    _world = world


def is_initialized() -> bool:
    """Return whether `init` has been called."""
    return _world is not None


def is_launched() -> bool:
    """Return whether `mpiexec` or `srun` has started this as one of several processes.

    It needs no MPI, so a program that also runs alone can call `init` only if this is true.

    Examples
    --------
    >>> ta.distributed.is_launched()
    False
    """
    return _launched() > 1


def shared_world(name: str) -> World | None:
    """Return the job, on behalf of the function `name`, or None if this process is alone."""
    if _world is None and is_launched():
        raise RuntimeError(
            f"{name}: this is one of {_launched()} processes. Call ta.distributed.init() first."
        )
    return _world if _world is not None and _world.size > 1 else None


def rank() -> int:
    """Return this process's number in the job, from 0.

    Examples
    --------
    >>> ta.distributed.rank(), ta.distributed.world_size()
    (0, 1)
    """
    return world.rank if (world := shared_world("rank")) else 0


def world_size() -> int:
    """Return the number of processes in the job."""
    return world.size if (world := shared_world("world_size")) else 1


def local_rank() -> int:
    """Return this process's number among those on its machine."""
    return world.neighbours.rank if (world := shared_world("local_rank")) else 0
