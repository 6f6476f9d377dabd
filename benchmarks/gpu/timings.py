"""The two parts that take times. Each yields all of its results so far, after every wave.

A wave is as many processes as the machine can hold. They start, compile and check side by side,
and then take turns, so that nothing else uses the GPU during a timing.
"""

from collections.abc import Iterator
from time import monotonic

import steps
from contest import Entrant, hold
from engines import OURS, usual_engines
from processes import python

from gpu.job import Job
from gpu.machine import peers_device

CACHES_OF_DATA = 4  # the largest array of a kernel's entry, as a multiple of the L2 cache
ARRAYS_OF_AN_ENTRY = 20  # with the composite's temporaries and PyTorch's copies
PROCESS_BYTES = 1 << 30  # of the device's memory, for a context and its libraries
TURNS = 5
OVERDRAFT = 1.5  # a wave may take this much of its even share of the time, since most need less

_PACKAGE = {"pytorch": "torch", "pytorch graph": "torch", "jax.jit": "jax"}


def in_waves(
    job: Job, groups: dict[str, dict[str, Entrant]], most: int, turns: int, deadline: float
) -> Iterator[None]:
    """Hold contests of at most `most` groups each. Yield at the start, and after each contest."""
    yield
    names = list(groups)
    for left in range(-(-len(names) // max(most, 1)), 0, -1):
        count = -(-len(names) // left)
        wave, names = names[:count], names[count:]
        now = monotonic()
        job.say(f"  {', '.join(wave)}")
        entrants = [entrant for name in wave for entrant in groups[name].values()]
        hold(entrants, turns, job.workers, now + (deadline - now) * min(OVERDRAFT / left, 1))
        for name in wave:
            for label, entrant in groups[name].items():
                job.keep_log(f"{name} {label}", entrant.child)
        yield


def kernels(job: Job, deadline: float) -> Iterator[dict]:
    """Measure the bandwidth of each entry."""
    largest = CACHES_OF_DATA * job.machine["l2_bytes"]
    peer = peers_device(job.machine) if job.has("torch") else None
    entrants = {
        name: Entrant(python("gpu.bandwidth", name, largest // 4, peer)) for name in job.kernels
    }
    groups = {name: {"bandwidth": entrant} for name, entrant in entrants.items()}
    room = job.machine["free_bytes"] // (ARRAYS_OF_AN_ENTRY * largest + PROCESS_BYTES)
    for _ in in_waves(job, groups, min(room, job.workers), 1, deadline):
        yield {name: each.trouble() or each.turns[0] for name, each in entrants.items()}


def training(job: Job, deadline: float) -> Iterator[dict]:
    """Time a step of each workload in each engine."""
    peer = peers_device(job.machine)
    wanted = job.engines or usual_engines(peer)
    absent = {
        name: {"not_run": f"{_PACKAGE[name]} is not installed"}
        for name in wanted
        if name in _PACKAGE and not job.has(_PACKAGE[name])
    }
    groups = {
        label: {
            name: steps.entrant(workload, name, "cuda" if name in OURS else peer)
            for name in wanted
            if name not in absent
        }
        for label, workload in job.workloads.items()
    }
    room = min(job.machine["free_bytes"] // (2 * PROCESS_BYTES), 2 * job.workers)
    for _ in in_waves(job, groups, room // len(wanted), TURNS, deadline):
        yield {label: steps.summarise([group]) | absent for label, group in groups.items()}
