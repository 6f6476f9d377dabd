"""Check that a loop of writes costs in proportion to its length, forward and backward.

The array grows with the loop, so a write that touched all of it would make ten times the loop cost
a hundred times as much. The target is at most 13 times, in time and in memory.
"""

import argparse
import json
import sys
import tracemalloc
from statistics import median
from time import perf_counter

import numpy as np

import tensorad as ta

TARGET = 13


def recurrence(xp, x):
    y = xp.zeros_like(x)
    for i in range(1, len(x)):
        y[i] = xp.sin(y[i - 1]) * x[i] + 0.5
    return y.sum()


CASES = {"100,000 element writes": (100_000,), "5,000 row writes": (5_000, 256)}
gradient = ta.grad(lambda x: recurrence(ta, x))


def check(x):
    """Compare with the complex-step derivative of the same loop in NumPy."""
    direction = np.cos(np.arange(x.size)).reshape(x.shape)
    expected = recurrence(np, x + 1e-30j * direction).imag / 1e-30
    np.testing.assert_allclose(np.vdot(gradient(x).numpy(), direction), expected, rtol=1e-8)


def seconds(x, repeats):
    start = perf_counter()
    for _ in range(repeats):
        gradient(x)
    return (perf_counter() - start) / repeats


def peak_megabytes(x):
    ta.memory.release()
    tracemalloc.start()
    gradient(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def measure(shape, rounds):
    """Return the figures for a tenth of the loop and for all of it."""
    long = np.random.default_rng(0).uniform(-1, 1, shape)
    short = long[: len(long) // 10].copy()
    check(short)
    check(long)
    # The short loop runs five times on each side of the long one, so drift treats them alike.
    times = [(seconds(short, 5), seconds(long, 1), seconds(short, 5)) for _ in range(rounds)]
    memory = [peak_megabytes(x) for x in (short, long)]
    return {
        "seconds": [median((a + c) / 2 for a, _, c in times), median(b for _, b, _ in times)],
        "time_ratio": median(2 * b / (a + c) for a, b, c in times),
        "megabytes": memory,
        "memory_ratio": memory[1] / memory[0],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    report = {name: measure(shape, args.rounds) for name, shape in CASES.items()}
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        for name, row in report.items():
            time = "{:.3f} s to {:.3f} s ({:.1f} times)".format(*row["seconds"], row["time_ratio"])
            memory = "{:.1f} MB to {:.1f} MB ({:.1f} times)"
            print(f"{name}: {time}, {memory.format(*row['megabytes'], row['memory_ratio'])}")
    return int(any(max(row["time_ratio"], row["memory_ratio"]) > TARGET for row in report.values()))


if __name__ == "__main__":
    sys.exit(main())
