"""Matrix products in C. Small integers make every sum exact, in whatever order it is taken."""

import numpy as np
import pytest

import tensorad as ta
from tensorad._compiler import products
from tests.compiler.support import (
    SHARED_PRODUCTS,
    SMALL_PRODUCTS,
    check_products,
    integers,
    replayed,
)

each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@each_dtype
def test_products_of_ragged_sizes_and_any_strides(dtype, each_compiler, poisoned_pool):
    assert "ta_blas" not in check_products(SMALL_PRODUCTS + SHARED_PRODUCTS, dtype)


@each_dtype
def test_huge_products_go_to_blas(dtype, c_compiler, poisoned_pool, monkeypatch):
    monkeypatch.setattr(products, "LARGEST_OWN_PRODUCT", 1000)
    assert "ta_blas" in check_products([(130, 131, 129)], dtype)


def test_stacks_of_any_rank_broadcast_and_are_shared_out(c_compiler, poisoned_pool):
    def f(a, b, many, few):
        return [
            a @ b,
            a[0] @ b[:, :1],
            a[::-1, ::2, ::2] @ b[:, ::2, ::2],
            a[:0] @ b[:1],
            many @ many.swapaxes(-1, -2),
            few @ few[::-1],
        ]

    shapes = [(2, 3, 5, 7, 6), (2, 3, 5, 6, 9), (5, 7, 33, 20), (3, 140, 140)]
    arrays = [integers(shape, seed=seed) for seed, shape in enumerate(shapes)]
    for ours, theirs in zip(replayed(f, *arrays), f(*arrays), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)


@pytest.mark.filterwarnings("ignore:invalid value")  # from the overhang of NumPy's own tiles
@pytest.mark.parametrize("sizes", [(7, 19, 5), (9, 2, 37), (2, 9, 37)])
def test_an_infinity_reaches_only_its_own_row_and_column(sizes, c_compiler):
    """Tiles overhang, and the last vector of a dot product overlaps the one before it."""
    m, n, k = sizes
    a, b = np.ones((m, k), np.float32), np.ones((n, k), np.float32)
    a[-1, -6:], b[-1, -6:] = np.inf, np.inf
    expected = (a[:, None] * b).sum(-1)
    np.testing.assert_array_equal(replayed(lambda a, b: a @ b.T, a, b).numpy(), expected)


def test_products_do_not_depend_on_the_number_of_threads(c_compiler):
    rng = np.random.default_rng(0)
    pairs = [(rng.random((m, k), "f"), rng.random((k, n), "f")) for m, n, k in SHARED_PRODUCTS]
    f = ta.compile(lambda pairs: [a @ b for a, b in pairs], backend="native")
    f(pairs)
    shared, before = f(pairs), ta.get_num_threads()
    ta.set_num_threads(1)
    try:
        alone = f(pairs)
    finally:
        ta.set_num_threads(before)
    for one, other in zip(alone, shared, strict=True):
        np.testing.assert_array_equal(one.numpy(), other.numpy())
