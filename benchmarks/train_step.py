"""Time a whole training step in tensorad, beside JAX and PyTorch.

Each engine runs in a process of its own with empty compile caches. Engines take turns over several
rounds, and medians are reported. A timing counts only if the first three losses agree.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib import metadata
from itertools import cycle, islice
from math import isclose
from statistics import median
from time import perf_counter

from engines import ENGINES
from workloads import WORKLOADS

OURS = ("ta.compile", "tensorad")
USUAL_ENGINES = [name for name in ENGINES if name != "torch.compile"]  # that takes long to start
RATIOS = {
    "compiled step, times the speed of jax.jit": ("step_ms", "ta.compile", "jax.jit"),
    "first three steps, times the speed of jax.jit": ("first_three_s", "ta.compile", "jax.jit"),
    "eager step, times the speed of pytorch": ("step_ms", "tensorad", "pytorch"),
}


def measure(workload: str, engine: str, device: str, seconds: float) -> dict:
    """Time one engine in this process."""
    step, put = ENGINES[engine](WORKLOADS[workload], device)
    batches = cycle([(put(x), put(y)) for x, y in WORKLOADS[workload].batches()])
    start = perf_counter()
    losses = [step(*batch) for batch in islice(batches, 3)]
    first_three = perf_counter() - start

    times, deadline = [], perf_counter() + seconds
    while len(times) < 5 or perf_counter() < deadline:
        start = perf_counter()
        for x, y in islice(batches, 16):
            step(x, y)
        times.append((perf_counter() - start) / 16)
    warm = times[len(times) // 5 :]
    return {"losses": losses, "first_three_s": first_three, "step_ms": 1e3 * median(warm)}


def measure_apart(workload: str, engine: str, device: str, seconds: float) -> dict:
    """Time one engine in a new process. A failure gives the last line of its message."""
    command = [sys.executable, __file__, "--measure", "--workloads", workload, "--engines", engine]
    command += ["--device", device, "--seconds", str(seconds)]
    with tempfile.TemporaryDirectory() as empty:
        names = ("TENSORAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR")
        caches = {name: os.path.join(empty, name) for name in names}
        done = subprocess.run(
            command, env=os.environ | caches, capture_output=True, text=True, check=False
        )
    if done.returncode:
        return {"error": (done.stderr.strip() or f"status {done.returncode}").splitlines()[-1]}
    return json.loads(done.stdout.splitlines()[-1])


def summarise(rounds: dict[str, list[dict]]) -> dict:
    """Return each engine's medians and the ratios, or why an engine has none."""
    ran = {name: runs for name, runs in rounds.items() if not any("error" in run for run in runs)}
    peer = next((name for name in ran if name not in OURS), None)
    engines = {}
    for name, runs in rounds.items():
        if name not in ran:
            engines[name] = next(run for run in runs if "error" in run)
        elif peer is None:
            engines[name] = {"error": "no peer ran, so the losses could not be checked"}
        elif wrong := [run for run in runs if not agree(run["losses"], ran[peer][0]["losses"])]:
            expected = ran[peer][0]["losses"]
            engines[name] = {"error": f"losses {wrong[0]['losses']} are not {peer}'s {expected}"}
        else:
            engines[name] = {
                key: median(run[key] for run in runs) for key in ("step_ms", "first_three_s")
            }
            engines[name]["step_ms_by_round"] = [run["step_ms"] for run in runs]
            engines[name]["losses"] = runs[0]["losses"]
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
    parser.add_argument("--seconds", type=float, default=1.5, help="of steps, for each measurement")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.measure:
        print(json.dumps(measure(args.workloads[0], args.engines[0], args.device, args.seconds)))
        return 0

    report = {"setting": setting(args.device), "workloads": {}}
    for workload in args.workloads:
        rounds = {engine: [] for engine in args.engines}
        for number in range(args.rounds):
            print(f"{workload}: round {number + 1} of {args.rounds}", file=sys.stderr)
            for engine, runs in rounds.items():
                if not any("error" in run for run in runs):
                    runs.append(measure_apart(workload, engine, args.device, args.seconds))
        report["workloads"][workload] = summarise(rounds)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_table(report)
    rows = [row for results in report["workloads"].values() for row in results["engines"].values()]
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
