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
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

import steps
import targets
from contest import Entrant, hold
from engines import ENGINES, engines_for, usual_engines
from workloads import SIZES, WORKLOADS, Workload

CACHES = ("TENSORAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR")
COLUMNS = {
    "first_three_s": ("first 3 steps, s", ".3f"),
    "peak_mb": ("peak memory, MB", ".0f"),
    "busy_ms": ("ms when busy", ".3f"),
}


def one_round(
    workload: Workload,
    engines: list[str],
    device: str,
    turns: int,
    busy: bool = False,
    quick: bool = False,
) -> dict[str, Entrant]:
    with tempfile.TemporaryDirectory() as folder:
        entrants = {}
        for number, engine in enumerate(engines):
            caches = {name: os.path.join(folder, f"{name}{number}") for name in CACHES}
            entrants[engine] = steps.entrant(workload, engine, device, busy, **caches)
        hold(list(entrants.values()), turns, len(engines) if quick else 1)
    return entrants


def measure(args: argparse.Namespace) -> dict:
    """Return the setting, and for each workload the engines' medians and the ratios."""
    options = {"sizes": args.sizes, "dtype": args.dtype, "batch times": args.batch_times}
    report = {"setting": setting(args.device) | options, "workloads": {}}
    for name in args.workloads:
        workload = replace(SIZES[args.sizes][name].times(args.batch_times), dtype=args.dtype)
        engines, rounds = engines_for(workload, args.engines or usual_engines(args.device)), []
        for number in range(args.rounds):
            print(f"{name}: round {number + 1} of {args.rounds}", file=sys.stderr)
            rounds.append(
                one_round(workload, engines, args.device, args.turns, args.busy, args.quick)
            )
        summary = steps.summarise(rounds)
        if args.quick:
            for row in summary.values():
                row.pop("first_three_s", None)
        report["workloads"][name] = {"engines": summary, "ratios": targets.ratios(summary)}
    return report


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
        heads = "".join(f"{head:>18}" for head, _ in COLUMNS.values())
        print(f"\n{workload:<16}{'ms a step':>10}{'(range of rounds)':>22}{heads}")
        for name, row in results["engines"].items():
            if "step_ms" not in row:
                print(f"{name:<16}FAILED: {row.get('error') or row['not_run']}")
                continue
            spread = f"({min(row['step_ms_by_round']):.3f} to {max(row['step_ms_by_round']):.3f})"
            cells = [f"{row[k]:{form}}" if k in row else "-" for k, (_, form) in COLUMNS.items()]
            print(f"{name:<16}{row['step_ms']:>10.3f}{spread:>22}", *[f"{c:>17}" for c in cells])
    for key, measure in targets.MEASURES.items():
        if found := targets.column(report, key):
            print(f"\n{measure.label}")
            for workload, ratio in found.items():
                verdict = measure.verdict(workload, ratio) if targets.apply_to(report) else ""
                print(f"  {workload:<16}{ratio:>6.2f}  {verdict}".rstrip())
            if len(found) > 1:
                print(f"  {'geometric mean':<16}{geometric_mean(found.values()):>6.2f}")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--engines", nargs="+", choices=ENGINES, help="default: no torch.compile")
    add("--sizes", choices=SIZES, default="first", help="the second fill no vector")
    add("--dtype", choices=["float32", "float64"], default="float32")
    add("--batch-times", type=int, default=1, help="multiplies every batch")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--turns", type=int, default=10, help="in a round; default: %(default)s")
    add("--quick", action="store_true", help="start engines side by side; time no first steps")
    add("--busy", action="store_true", help="also time each step beside a busy process")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--load", type=Path, metavar="FILE", help="measure nothing, and show what --json printed")
    add("--chart", metavar="FILE", help="draw the ratios in a PNG or SVG file, with matplotlib")
    args = parser.parse_args()
    if min(args.rounds, args.turns, args.batch_times) < 1:
        parser.error("--rounds, --turns and --batch-times must be at least 1")
    if args.device != "cuda" and "pytorch graph" in (args.engines or ()):
        parser.error("the engine 'pytorch graph' needs --device cuda")
    return args


def main() -> int:
    args = parse()
    report = json.loads(args.load.read_text()) if args.load else measure(args)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_table(report)
    if args.chart:
        import chart

        chart.draw(report, args.chart)
    rows = [row for results in report["workloads"].values() for row in results["engines"].values()]
    return int(any("step_ms" not in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
