"""Measure what it costs to compile a plain Python loop of about 100,000 recorded ops.

The targets: the first call takes at most 5 times one eager run plus 2 s, and ten times the loop
costs at most 13 times the time and the memory, with no more kernels.
"""

import argparse
import gc
import json
import os
import sys
import tempfile
import timeit
import tracemalloc
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np

import tensorad as ta
from tensorad._compiler.recorder import Recorder
from tensorad._compiler.tape import is_operation
from tensorad._core.mode import switch

MOST_GROWTH = 13


def ode(xp, y, turns):
    def slope(y):
        return xp.sin(y) * y[::-1] - 0.1 * y

    for _ in range(turns):
        y = y + 1e-3 * slope(y + 5e-4 * slope(y))
    return (y * y).sum()


def chain(xp, x, turns):
    y = x
    for _ in range(turns):
        y = xp.tanh(y * 1.01 + x) - 0.3 * y
    return y


def recurrence(xp, x, turns):
    y = xp.zeros_like(x)
    for i in range(1, turns):
        y[i] = xp.sin(y[i - 1]) * x[i] + 0.5
    return y


def rosenbrock(xp, x, turns):
    total = 0.0
    for i in range(turns - 1):
        total = total + 100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2
    return total


class Case(NamedTuple):
    loop: Callable
    turns: int
    size: int | None
    """The length of the argument, or None for that of the loop."""
    is_gradient: bool

    def at(self, turns):
        """Return the function for that many turns, and its argument."""
        loop = self.loop

        def f(x):
            return loop(ta, x, turns)

        x = ta.tensor(np.random.default_rng(0).uniform(0.1, 0.9, self.size or turns))
        return ta.grad(f) if self.is_gradient else f, x

    def check(self, result, x, turns):
        """Compare with the same loop in NumPy, or with its complex-step derivative."""
        result, x = result.numpy(), x.numpy()
        if not self.is_gradient:
            np.testing.assert_allclose(result, self.loop(np, x, turns), rtol=1e-9)
            return
        direction = np.cos(np.arange(x.size))
        expected = self.loop(np, x + 1e-30j * direction, turns).imag / 1e-30
        np.testing.assert_allclose(result @ direction, expected, rtol=1e-8)


CASES = {
    "gradient of an ODE solver, 16 states": Case(ode, 2950, 16, True),
    "elementwise chain, 64 elements": Case(chain, 20_000, 64, False),
    "scalar reads and writes": Case(recurrence, 16_700, None, False),
    "gradient of a scalar Rosenbrock loop": Case(rosenbrock, 3450, None, True),
}


def seconds(f, x):
    gc.collect()
    start = perf_counter()
    f(x)
    return perf_counter() - start


def first_call(f, x):
    """Return the compiled function and the time of its first call, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORAD_CACHE_DIR"] = cache
        compiled = ta.compile(f, backend="native")
        return compiled, seconds(compiled, x)


def replay_seconds(compiled, x):
    calls = max(1, int(0.01 / seconds(compiled, x)))
    return min(timeit.repeat(lambda: compiled(x), number=calls, repeat=20)) / calls


def peak_megabytes(f, x):
    ta.memory.release()
    tracemalloc.start()
    first_call(f, x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def recorded_ops(f, x):
    recorder = Recorder([x := x.copy()])
    with switch(readers=(recorder,)):
        f(x)
    return sum(map(is_operation, recorder.builder.nodes))


def measure(case, turns, rounds):
    f, x = case.at(turns)
    compiled, _ = first_call(f, x)
    case.check(compiled(x), x, turns)
    if compiled.stats.replays != 1:
        raise RuntimeError(f"the loop did not replay: {compiled.stats}")
    row = {"ops": recorded_ops(f, x), "replay_seconds": replay_seconds(compiled, x)}
    row["kernels"] = compiled.source(x).count("return row")
    del compiled
    times = [(seconds(f, x), first_call(f, x)[1]) for _ in range(rounds)]
    row["eager_seconds"], row["compile_seconds"] = map(median, zip(*times))
    return row | {"megabytes": peak_megabytes(f, x)}


def compare(case, rounds):
    """Return the figures for the whole loop, and how they stand to those for a tenth of it."""
    short, long = (measure(case, turns, rounds) for turns in (case.turns // 10, case.turns))
    return long | {
        "allowed_seconds": 5 * long["eager_seconds"] + 2,
        "time_ratio": long["compile_seconds"] / short["compile_seconds"],
        "memory_ratio": long["megabytes"] / short["megabytes"],
        "kernels_of_a_tenth": short["kernels"],
    }


def meets_targets(row):
    return (
        row["compile_seconds"] <= row["allowed_seconds"]
        and max(row["time_ratio"], row["memory_ratio"]) <= MOST_GROWTH
        and row["kernels"] <= row["kernels_of_a_tenth"]
    )


ROW = """{name}: {ops:,} ops
    eager {eager_seconds:.2f} s, replay {replay_seconds:.2e} s
    first call {compile_seconds:.2f} s of {allowed_seconds:.2f} s, {time_ratio:.1f} times a tenth
    memory {megabytes:.0f} MB, {memory_ratio:.1f} times a tenth
    {kernels} kernels, and {kernels_of_a_tenth} for a tenth"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    report = {name: compare(case, args.rounds) for name, case in CASES.items()}
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        for name, row in report.items():
            print(ROW.format(name=name, **row))
    return int(not all(map(meets_targets, report.values())))


if __name__ == "__main__":
    sys.exit(main())
