"""Show how a step's time, the first three steps and memory grow with the batch and the loop.

Memory is what the process gains once the model is built. `long_tapes.py` does this for the tape.
"""

import argparse
import sys
import tempfile
from statistics import median

import steps
from contest import hold
from engines import OURS
from workloads import SIZES, WORKLOADS, Workload

FACTOR, TARGET = 10, 13
HEADS = {"step_ms": "a step", "first_three_s": "first 3 steps", "gained_mb": "memory"}


def measure(workload: Workload, engine: str, turns: int) -> dict[str, dict[str, float]]:
    """Return by how much each cost grows, for each way in which the workload can."""
    cases = {"usual": workload, "batch": workload.times(FACTOR)}
    if "steps" in workload.sizes:
        cases["loop"] = workload.longer(FACTOR)
    with tempfile.TemporaryDirectory() as folder:
        entrants = {
            way: steps.entrant(case, engine, "cpu", TENSORAD_CACHE_DIR=f"{folder}/{way}")
            for way, case in cases.items()
        }
        hold(list(entrants.values()), turns)
    costs = {}
    for way, entrant in entrants.items():
        if trouble := entrant.trouble():
            raise SystemExit(f"{engine}, {cases[way]}: {trouble}")
        step_ms = median(turn["step_ms"] for turn in entrant.turns)
        costs[way] = entrant.first | entrant.turns[-1] | {"step_ms": step_ms}
    usual = costs.pop("usual")
    return {way: {key: cost[key] / usual[key] for key in HEADS} for way, cost in costs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=OURS, default=OURS)
    parser.add_argument("--sizes", choices=SIZES, default="first")
    parser.add_argument("--turns", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    print(f"{f'{FACTOR} times the':<36}", *[f"{head:>14}" for head in HEADS.values()])
    for name in args.workloads:
        for engine in args.engines:
            for way, found in measure(SIZES[args.sizes][name], engine, args.turns).items():
                verdict = "met" if max(found.values()) <= TARGET else "MISSED"
                cells = [f"{ratio:>14.1f}" for ratio in found.values()]
                print(f"{f'{way} of {name}':<24}{engine:<12}", *cells, f" {TARGET}: {verdict}")
                sys.stdout.flush()


if __name__ == "__main__":
    main()
