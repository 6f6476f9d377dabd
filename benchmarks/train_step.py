"""Time a whole training step in tensorad, beside JAX and PyTorch.

In each round every engine gets a new process with empty compile caches, and the processes then take
short turns, so that a machine whose speed drifts treats them alike. Medians are reported. A timing
counts only if the first three losses agree with a peer's.
"""

import argparse
import json
import os
import platform
import sys
import tempfile
from importlib import metadata

import steps
from contest import Entrant, hold
from engines import ENGINES, OURS, usual_engines
from workloads import WORKLOADS, Workload

CACHES = ("TENSORAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR")


def one_round(
    workload: Workload, engines: list[str], device: str, turns: int
) -> dict[str, Entrant]:
    with tempfile.TemporaryDirectory() as folder:
        entrants = {}
        for number, engine in enumerate(engines):
            caches = {name: os.path.join(folder, f"{name}{number}") for name in CACHES}
            entrants[engine] = steps.entrant(workload, engine, device, **caches)
        hold(list(entrants.values()), turns)
    return entrants


def ratios(engines: dict[str, dict]) -> dict[str, float]:
    """Return those of our speeds, over the peers', that the timed engines give."""
    peers = [name for name, row in engines.items() if name not in OURS and "step_ms" in row]
    comparisons = {
        "compiled step, times the speed of the fastest peer": ("ta.compile", peers),
        "compiled step, times the speed of jax.jit": ("ta.compile", ["jax.jit"]),
        "first three steps, times the speed of jax.jit": (
            "ta.compile",
            ["jax.jit"],
            "first_three_s",
        ),
        "eager step, times the speed of pytorch": ("tensorad", ["pytorch"]),
    }
    found = {label: steps.speed(engines, *what) for label, what in comparisons.items()}
    return {label: ratio for label, ratio in found.items() if ratio is not None}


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
        print(f"\n{workload:<16}{'ms a step':>10}{'(range of rounds)':>22}{'first 3 steps, s':>19}")
        for name, row in results["engines"].items():
            if "step_ms" not in row:
                print(f"{name:<16}FAILED: {row.get('error') or row['not_run']}")
                continue
            spread = f"({min(row['step_ms_by_round']):.3f} to {max(row['step_ms_by_round']):.3f})"
            print(f"{name:<16}{row['step_ms']:>10.3f}{spread:>22}{row['first_three_s']:>19.3f}")
        for label, ratio in results["ratios"].items():
            print(f"  {label}: {ratio:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="default: no torch.compile")
    parser.add_argument("--batch-times", type=int, default=1, help="multiplies every batch")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--turns", type=int, default=20, help="in a round; default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    args = parser.parse_args()
    engines = args.engines or usual_engines(args.device)
    if min(args.rounds, args.turns, args.batch_times) < 1:
        parser.error("--rounds, --turns and --batch-times must be at least 1")
    if args.device != "cuda" and "pytorch graph" in engines:
        parser.error("the engine 'pytorch graph' needs --device cuda")

    report = {"setting": setting(args.device) | {"batch times": args.batch_times}, "workloads": {}}
    for name in args.workloads:
        workload, rounds = WORKLOADS[name].times(args.batch_times), []
        for number in range(args.rounds):
            print(f"{name}: round {number + 1} of {args.rounds}", file=sys.stderr)
            rounds.append(one_round(workload, engines, args.device, args.turns))
        summary = steps.summarise(rounds)
        report["workloads"][name] = {"engines": summary, "ratios": ratios(summary)}
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_table(report)
    rows = [row for results in report["workloads"].values() for row in results["engines"].values()]
    return int(any("step_ms" not in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
