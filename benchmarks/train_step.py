"""Time a whole training step in tensorad, beside JAX and PyTorch.

In each round every engine gets a new process with empty compile caches, and the processes then take
short turns, so that a machine whose speed drifts treats them alike. Medians are reported. A timing
counts only if the first three losses agree with a peer's.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib import metadata
from itertools import cycle, islice
from math import isclose
from pathlib import Path
from statistics import median
from time import perf_counter

from engines import ENGINES
from workloads import WORKLOADS

TURN_SECONDS = 0.05
OURS = ("ta.compile", "tensorad")
USUAL_ENGINES = [name for name in ENGINES if name != "torch.compile"]  # that takes long to start
RATIOS = {
    "compiled step, times the speed of jax.jit": ("step_ms", "ta.compile", "jax.jit"),
    "first three steps, times the speed of jax.jit": ("first_three_s", "ta.compile", "jax.jit"),
    "eager step, times the speed of pytorch": ("step_ms", "tensorad", "pytorch"),
}


def serve(workload: str, engine: str, device: str) -> None:
    """Be one engine: report the first three steps, and then time a turn for each line of input."""
    step, put = ENGINES[engine](WORKLOADS[workload], device)
    batches = cycle([(put(x), put(y)) for x, y in WORKLOADS[workload].batches()])
    start = perf_counter()
    losses = [step(*batch) for batch in islice(batches, 3)]
    print(json.dumps({"losses": losses, "first_three_s": perf_counter() - start}), flush=True)

    def seconds_a_step() -> float:
        start, count = perf_counter(), 0
        while (elapsed := perf_counter() - start) < TURN_SECONDS:
            for x, y in islice(batches, 8):
                step(x, y)
            count += 8
        return elapsed / count

    for _ in sys.stdin:
        seconds_a_step()  # warms up, and outlasts the spinning threads of the engine before
        print(json.dumps({"step_ms": 1e3 * seconds_a_step()}), flush=True)


class Worker:
    """An engine in a process of its own. `result` gathers its reports, or its error."""

    def __init__(self, workload: str, engine: str, device: str, stack: ExitStack) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._log = Path(folder, "log")
        names = ("TENSORAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR")
        environment = os.environ | {name: os.path.join(folder, name) for name in names}
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the engines share one GPU
        options = ["--serve", "--workloads", workload, "--engines", engine, "--device", device]
        self._process = stack.enter_context(
            subprocess.Popen(
                [sys.executable, __file__, *options],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(self._log.open("w")),
                env=environment,
                text=True,
            )
        )
        self.result = {"turns_ms": [], **self._report()}

    def _report(self) -> dict:
        for line in self._process.stdout:
            if line.startswith("{"):
                return json.loads(line)
        status = self._process.wait()
        return {"error": (self._log.read_text().strip() or f"status {status}").splitlines()[-1]}

    def take_turn(self) -> None:
        if "error" not in self.result:
            print(file=self._process.stdin, flush=True)
            self.result |= self._report()
            self.result["turns_ms"].append(self.result.pop("step_ms", None))


def one_round(workload: str, engines: list[str], device: str, turns: int) -> dict[str, dict]:
    """Return each engine's losses, time for the first three steps, and time a step in each turn."""
    with ExitStack() as stack:
        workers = {engine: Worker(workload, engine, device, stack) for engine in engines}
        for _ in range(turns):
            for worker in workers.values():
                worker.take_turn()
    return {engine: worker.result for engine, worker in workers.items()}


def summarise(rounds: list[dict[str, dict]]) -> dict:
    """Return each engine's medians and the ratios, or why an engine has none."""
    runs = {name: [each[name] for each in rounds] for name in rounds[0]}
    errors = {name: run["error"] for name in runs for run in runs[name] if "error" in run}
    peer = next((name for name in runs if name not in OURS and name not in errors), None)
    engines = {}
    for name, own in runs.items():
        if name in errors:
            engines[name] = {"error": errors[name]}
        elif peer is None:
            engines[name] = {"error": "no peer ran, so the losses could not be checked"}
        elif wrong := [r["losses"] for r in own if not agree(r["losses"], runs[peer][0]["losses"])]:
            engines[name] = {"error": f"losses {wrong[0]} are not {runs[peer][0]['losses']}"}
        else:
            engines[name] = {
                "step_ms": median(time for run in own for time in run["turns_ms"]),
                "step_ms_by_round": [median(run["turns_ms"]) for run in own],
                "first_three_s": median(run["first_three_s"] for run in own),
                "losses": own[0]["losses"],
            }
    ratios = {
        label: engines[theirs][key] / engines[ours][key]
        for label, (key, ours, theirs) in RATIOS.items()
        if key in engines.get(ours, ()) and key in engines.get(theirs, ())
    }
    return {"engines": engines, "ratios": ratios}


def agree(losses: list[float], expected: list[float]) -> bool:
    """Whether the losses agree to 1e-3, relative. A NaN agrees with nothing."""
    return all(isclose(a, b, rel_tol=1e-3) for a, b in zip(losses, expected, strict=True))


def setting(device: str) -> dict:
    """Return the machine and the versions."""
    versions = {d.name.lower(): d.version for d in metadata.distributions()}
    found = {
        name: versions[name] for name in ("tensorad", "numpy", "jax", "torch") if name in versions
    }
    machine = f"{platform.machine()}, {os.cpu_count()} cores"
    return {"device": device, "machine": machine, "python": platform.python_version(), **found}


def print_table(report: dict) -> None:
    print(", ".join(f"{key} {value}" for key, value in report["setting"].items()))
    for workload, results in report["workloads"].items():
        print(f"\n{workload:<16}{'ms a step':>10}{'(range of rounds)':>20}{'first 3 steps, s':>19}")
        for name, row in results["engines"].items():
            if "error" in row:
                print(f"{name:<16}FAILED: {row['error']}")
                continue
            spread = f"({min(row['step_ms_by_round']):.3f} to {max(row['step_ms_by_round']):.3f})"
            print(f"{name:<16}{row['step_ms']:>10.3f}{spread:>20}{row['first_three_s']:>19.3f}")
        for label, ratio in results["ratios"].items():
            print(f"  {label}: {ratio:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=USUAL_ENGINES)
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--turns", type=int, default=20, help="in a round; default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.rounds, args.turns) < 1:
        parser.error("--rounds and --turns must be at least 1")
    if args.serve:
        serve(args.workloads[0], args.engines[0], args.device)
        return 0

    report = {"setting": setting(args.device), "workloads": {}}
    for workload in args.workloads:
        rounds = []
        for number in range(args.rounds):
            print(f"{workload}: round {number + 1} of {args.rounds}", file=sys.stderr)
            rounds.append(one_round(workload, args.engines, args.device, args.turns))
        report["workloads"][workload] = summarise(rounds)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_table(report)
    rows = [row for results in report["workloads"].values() for row in results["engines"].values()]
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
