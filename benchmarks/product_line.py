"""Find the size from which BLAS beats our matrix product, for `products.LARGEST_OWN_PRODUCT`."""

from statistics import median
from time import perf_counter

import numpy as np

import tensorad as ta
from tensorad._compiler import products


def compiled_with(limit, a, b):
    products.LARGEST_OWN_PRODUCT = limit
    product = ta.compile(lambda a, b: a @ b.T, backend="native")
    product(a, b)
    np.testing.assert_allclose(product(a, b).numpy(), a.numpy() @ b.numpy().T, rtol=1e-4)
    return product


def seconds(product, a, b):
    start = perf_counter()
    for _ in range(50):
        product(a, b)
    return perf_counter() - start


if __name__ == "__main__":
    for n in (32, 64, 80, 96, 128, 192):
        a, b = (ta.random.uniform(size=(n, n), dtype=ta.float32) for _ in range(2))
        ours, blas = compiled_with(n**3, a, b), compiled_with(0, a, b)
        ratio = median(seconds(blas, a, b) / seconds(ours, a, b) for _ in range(40))
        print(f"{n:>3} by {n:<3} ({n**3:>9,} multiplications): {ratio:.2f} times the speed of BLAS")
