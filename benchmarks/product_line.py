"""Set our matrix product beside BLAS, to place `products.LARGEST_OWN_PRODUCT`.

Each turn begins with a pause, in which the other library's threads stop spinning.
"""

import argparse
from math import inf
from time import perf_counter, sleep

import numpy as np

import tensorad as ta
from tensorad._compiler import products

FORMS = {"a @ b": lambda a, b: a @ b, "a @ b.T": lambda a, b: a @ b.T}
FORMS["a.T @ b"] = lambda a, b: a.T @ b

# Rows, columns and depth: layers, weight gradients, and squares.
CASES = [("a @ b.T", 2048, 32, 32), ("a @ b.T", 1024, 256, 64), ("a @ b.T", 128, 256, 784)]
CASES += [("a.T @ b", 32, 32, 2048), ("a.T @ b", 256, 64, 1024), ("a @ b", 333, 77, 129)]
CASES += [("a @ b", n, n, n) for n in (256, 512, 1024, 2048)]


def compiled_with(limit, form, a, b):
    products.LARGEST_OWN_PRODUCT = products.SHORTEST_BLAS_SIDE = limit
    product = ta.compile(FORMS[form], backend="native")
    product(a, b)
    np.testing.assert_allclose(product(a, b).numpy(), FORMS[form](a.numpy(), b.numpy()), rtol=1e-4)
    return product


def seconds(product, a, b):
    """Return the best time of the calls that fit in a tenth of a second."""
    sleep(0.1)
    best, end = inf, perf_counter() + 0.1
    while (start := perf_counter()) < end:
        product(a, b)
        best = min(best, perf_counter() - start)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--turns", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    print(f"{'product':<9}{'m':>6}{'n':>6}{'k':>6}{'GFLOP/s':>9}{'BLAS':>7}{'ratio':>7}")
    for form, m, n, k in CASES:
        shapes = (k, m) if "a.T" in form else (m, k), (n, k) if "b.T" in form else (k, n)
        a, b = (ta.random.uniform(size=shape, dtype=args.dtype) for shape in shapes)
        both = compiled_with(inf, form, a, b), compiled_with(0, form, a, b)
        times = [[seconds(product, a, b) for product in both] for _ in range(args.turns)]
        ours, blas = 2e-9 * m * n * k / np.min(times, axis=0)
        print(f"{form:<9}{m:>6}{n:>6}{k:>6}{ours:>9.0f}{blas:>7.0f}{ours / blas:>7.2f}")


if __name__ == "__main__":
    main()
