"""Times compiled derivatives beside JAX and PyTorch, after checking that the values agree.

    python benchmarks/derivatives.py [case ...]

Each engine of a case runs in its own process. They take short turns, and the figures are medians.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time

import numpy as np
from derivative_cases import CASES

TURN_SECONDS, TURNS = 0.05, 30
ENOUGH_SECONDS = 1  # an engine whose single calls add up to this needs no more than three turns


def per_call(function, seconds=TURN_SECONDS):
    """Return the mean time of the calls that fit in one turn."""
    function()
    calls, batch, start = 0, 1, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        for _ in range(batch):
            function()
        calls, batch = calls + batch, max(batch, calls // 4)
    return elapsed / calls


def serve(case, engine, pipe):
    """Build one engine, report its result and its own figures, and then time it on request."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORAD_CACHE_DIR"] = cache
        function, to_arrays, figures = CASES[case].engines[engine]()
        pipe.send((to_arrays(function()), figures))
        while pipe.recv():
            pipe.send(per_call(function))


def check(case, engine, arrays, reference):
    for ours, theirs in zip(arrays, reference, strict=True):
        tolerance = 1e-4 if theirs.dtype == np.float32 else 1e-9
        error = np.abs(ours - theirs).max() / np.abs(theirs).max()
        if ours.shape != theirs.shape or not error <= tolerance:
            raise SystemExit(f"{case}: {engine} is off by {error:.1e} of the largest value")


def measure(name):
    """Return the figures of each engine of a case: "seconds" for a call, and its own."""
    case, context = CASES[name], multiprocessing.get_context("spawn")
    pipes, values, figures = {}, {}, {}
    for engine in case.engines:
        pipes[engine], theirs = context.Pipe()
        context.Process(target=serve, args=(name, engine, theirs), daemon=True).start()
        theirs.close()
        values[engine], figures[engine] = pipes[engine].recv()
    for engine, arrays in values.items():
        if arrays is not None:
            check(name, engine, arrays, values[case.reference][: len(arrays)])
    turns = {engine: [] for engine in pipes}
    for _ in range(TURNS):
        for engine, pipe in pipes.items():
            if len(turns[engine]) >= 3 and sum(turns[engine]) > ENOUGH_SECONDS:
                continue
            time.sleep(0.01)  # so that the last engine's threads have stopped spinning
            pipe.send(True)
            turns[engine].append(pipe.recv())
    for engine, pipe in pipes.items():
        pipe.send(False)
        figures[engine]["seconds"] = statistics.median(turns[engine])
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    report = {}
    for name in options.cases or CASES:
        figures = report[name] = measure(name)
        if options.json:
            continue
        print(name)
        for engine, own in figures.items():
            extras = "".join(
                f", {key} {value:.3g}" for key, value in own.items() if key != "seconds"
            )
            print(f"  {engine:24}{own['seconds'] * 1e6:12,.1f} µs{extras}")
        for what, value, relation, target in CASES[name].targets(figures):
            is_met = value <= target if relation == "at most" else value >= target
            print(f"  {what}: {value:.3g} ({relation} {target}: {'met' if is_met else 'MISSED'})")
    if options.json:
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
