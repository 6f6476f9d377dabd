"""Times the steps of one engine in a process of its own, and compares the engines' reports."""

import resource
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import cycle, islice
from math import isclose, isfinite
from statistics import median
from time import perf_counter, process_time, sleep

from contest import Entrant
from engines import ENGINES, OURS
from processes import python, received, serve
from workloads import Workload

TURN_SECONDS = 0.05


def entrant(
    workload: Workload, engine: str, device: str, busy: bool = False, **environment: str
) -> Entrant:
    """With `busy`, each turn times the step a second time, beside a process that never rests."""
    return Entrant(python("steps", asdict(workload), engine, device, busy), environment)


def peak_mb() -> float:
    """Return the most memory that this process has had resident."""
    with suppress(OSError), open("/proc/self/status") as status:  # `getrusage` counts the parent
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # in bytes, on macOS


@contextmanager
def _busy_process():
    command = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def _come_to_rest() -> None:
    """Wait until this process's threads stop spinning, or they would slow the next engine."""
    for _ in range(50):
        used = process_time()
        sleep(0.01)
        if process_time() - used < 0.001:
            return


def _be_engine(workload: dict, engine: str, device: str, busy: bool) -> None:
    workload = Workload(**workload)
    step, put = ENGINES[engine](workload, device)
    idle_mb = peak_mb()
    batches = cycle([tuple(map(put, batch)) for batch in workload.batches()])
    start = perf_counter()
    losses = [step(*batch) for batch in islice(batches, 3)]
    first_three_s = perf_counter() - start

    def seconds_a_step(seconds: float = TURN_SECONDS) -> float:
        start, count = perf_counter(), 0
        while (elapsed := perf_counter() - start) < seconds:
            step(*next(batches))
            count += 1
        return elapsed / count

    def turn() -> dict:
        seconds_a_step()  # wakes the threads and warms the caches
        found = {"step_ms": 1e3 * seconds_a_step()}
        if busy:
            with _busy_process():
                found["busy_ms"] = 1e3 * seconds_a_step(4 * TURN_SECONDS)  # many time slices
        _come_to_rest()
        return found | {"peak_mb": peak_mb(), "gained_mb": peak_mb() - idle_mb}

    _come_to_rest()
    serve({"losses": losses, "first_three_s": first_three_s}, turn)


def agree(losses: list[float], expected: list[float]) -> bool:
    """Whether the losses agree to 1e-3, relative. One that is not finite agrees with nothing."""
    pairs = zip(losses, expected, strict=True)
    return all(isfinite(a) and isclose(a, b, rel_tol=1e-3) for a, b in pairs)


def summarise(rounds: list[dict[str, Entrant]]) -> dict[str, dict]:
    """Return each engine's medians, or why it has none. The first peer sets the right losses."""
    runs = {name: [each[name] for each in rounds] for name in rounds[0]}
    peer = next((name for name in runs if name not in OURS and runs[name][0].first), None)
    return {name: _summary(own, peer, peer and runs[peer][0]) for name, own in runs.items()}


def _summary(runs: list[Entrant], peer: str | None, standard: Entrant | None) -> dict:
    if standard:
        expected = standard.first["losses"]
        for losses in (run.first["losses"] for run in runs if run.first):
            if not agree(losses, expected):
                return {"error": f"the losses are {losses}, but those of {peer} are {expected}"}
    if trouble := next(filter(None, (run.trouble() for run in runs)), None):
        return trouble
    if not standard:
        return {"not_run": "no peer ran, so the losses could not be checked"}
    times = [[turn["step_ms"] for turn in run.turns] for run in runs]
    turns = [turn for run in runs for turn in run.turns]
    return {
        **{key: median(turn[key] for turn in turns) for key in turns[0]},
        **{key: median(run.turns[-1][key] for run in runs) for key in turns[0] if "_mb" in key},
        "step_ms_by_round": [median(each) for each in times],
        "turns": len(turns),
        "first_three_s": median(run.first["first_three_s"] for run in runs),
        "losses": runs[0].first["losses"],
    }


def speed(engines: dict[str, dict], ours: str, peers: list[str], key="step_ms") -> float | None:
    """Return our speed over that of the fastest of the peers, or None unless all were timed."""
    if peers and all(key in engines.get(name, ()) for name in (ours, *peers)):
        return min(engines[name][key] for name in peers) / engines[ours][key]
    return None


if __name__ == "__main__":
    _be_engine(*received())
