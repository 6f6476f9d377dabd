"""Sparse Jacobians and Hessians: exact patterns, few sweeps, and a cache that is never stale."""

import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import rosen_hess

import tensorad as ta
from tensorad._toolbox.colouring import colouring_of, count_of
from tests.autodiff.test_jacobians import rosenbrock
from tests.ops import differences

rng = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("ignore:compile. .*C compiler")


def pattern(matrix):
    return (
        scipy.sparse.csr_array(
            (matrix.data * 0 + 1, matrix.indices, matrix.indptr), matrix.shape
        ).toarray()
        > 0
    )


def sweeps(matrix):
    colouring = colouring_of(matrix.indptr, matrix.indices, matrix.shape[1])
    return count_of(colouring.of_columns) + count_of(colouring.of_rows)


def stencil(x):
    u = x.reshape(4, 3)
    r = np.exp(u)
    r[1:-1, 1:-1] += u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
    return r


def overwritten(x):
    y = x * x.sum()
    for i in range(1, 12):
        y[i] = x[i] * x[i - 1]
    y[[3, 3, 5]] = x[:3]
    return y


def assembled(x):
    y = np.zeros_like(x.reshape(6, 2))
    np.add.at(y, np.array([0, 0, 4, 2]), x[[1, 2, 3, 5, 7, 7, 9, 11]].reshape(4, 2) ** 2)
    return y


CASES = {
    "stencil": stencil,
    "writes": overwritten,
    "add.at": assembled,
    "row sums": lambda x: np.sin(x.reshape(3, 4).sum(1, keepdims=True) * x[:2]),
    "product": lambda x: x[:6].reshape(3, 2) @ x[6:10].reshape(2, 2),
    "scans": lambda x: np.concatenate([np.cumsum(x[:5]), np.cumprod(x[5:].reshape(1, 7), 1)[0]]),
    "convolve": lambda x: np.convolve(x[3:], x[:3], "valid"),
    "fft by row": lambda x: np.abs(np.fft.rfft(x.reshape(4, 3))),
    "solve by block": lambda x: np.linalg.solve(x[:8].reshape(2, 2, 2), x[8:].reshape(2, 2, 1)),
    "bordered": lambda x: np.concatenate([x[1:] * x[0], (x**2).sum()[None]]),
    "steps": lambda x: np.floor(x[::-1]) * x,
}


@pytest.mark.parametrize("f", CASES.values(), ids=CASES)
def test_pattern_is_exact_and_values_are_right(f, device):
    function = ta.sparse_jacobian(f)
    for x in rng.uniform(1, 2, (2, 12)):
        expected = np.stack([differences.slope(f, [x], [e]).ravel() for e in np.eye(12)], 1)
        matrix = function(x)
        assert type(matrix) is scipy.sparse.csr_array and matrix.has_canonical_format
        np.testing.assert_allclose(matrix.toarray(), expected, 1e-6, 1e-7)
        np.testing.assert_array_equal(pattern(matrix), abs(expected) > 1e-9)
    assert function.stats.replays == 1


def test_zeros_and_untaken_choices_stay_in_the_pattern():
    function = ta.sparse_jacobian(lambda x, k: ta.where(x > 0, x[::-1] * k, ta.maximum(x, -1) * x))
    assert function(np.zeros(2), 0.0).nnz == 4
    assert function(np.array([2.0, -3.0]), 5.0).toarray().tolist() == [[0, 5], [0, -1]]
    assert function.stats.replays == 1


def test_hessian_of_rosenbrock_takes_three_sweeps(device):
    function = ta.sparse_hessian(rosenbrock)
    first, second = function(np.zeros(40)), function(x := rng.normal(size=40))
    assert (first.nnz, sweeps(first), function.stats.replays) == (118, 3, 1)
    first.data[:], first.indices[:] = 0, 0
    np.testing.assert_allclose(second.toarray(), rosen_hess(x))
    np.testing.assert_allclose(function(x).toarray(), rosen_hess(x))


def test_a_dense_row_and_column_cost_one_sweep_each():
    x = rng.normal(size=3000)
    matrix = ta.sparse_hessian(lambda x: (x[1:] ** 2 * x[0]).sum())(x)
    assert sweeps(matrix) == 3 and matrix.nnz == 3 * 2999
    np.testing.assert_allclose(matrix[[0]].toarray()[0, 1:], 2 * x[1:])
    np.testing.assert_allclose(matrix[:, [0]].toarray()[1:, 0], 2 * x[1:])
    np.testing.assert_allclose(matrix.diagonal()[1:], 2 * x[0])


def test_a_dense_step_that_no_output_uses_costs_nothing():
    def f(x):
        return x * x if abs(x - x.mean()).max() < 10 else x

    assert ta.sparse_jacobian(f)(np.ones(200_000)).nnz == 200_000


def test_the_pattern_follows_branches_shapes_and_indices():
    order, settings, eye = ta.tensor([0, 1, 2]), {"shift": 0}, np.eye(3)
    function = ta.sparse_jacobian(
        lambda x: ta.roll(x[order], settings["shift"]) if x[0] > 0 else -x
    )

    def check(x, expected):
        for _ in range(2):
            np.testing.assert_array_equal(function(x).toarray(), expected)

    check(np.ones(3), eye)
    check(-np.ones(3), -eye)
    check(np.ones(4), np.eye(3, 4))
    order[:] = [2, 1, 0]
    check(np.ones(3), eye[::-1])
    settings["shift"] = 1
    check(np.ones(3), eye[[0, 2, 1]])
    assert function.stats.replays == 5

    by_size = ta.sparse_jacobian(ta.sort)
    for x in rng.normal(size=(4, 3)):
        np.testing.assert_array_equal(by_size(x).toarray(), eye[np.argsort(x)])


def test_a_function_that_cannot_be_replayed_is_still_right():
    function = ta.sparse_jacobian(lambda x: x * x[0].item())
    with pytest.warns(ta.CompileWarning, match="sparse_jacobian"):
        results = [function(np.array([k, 1.0])).toarray() for k in (2, 3)]
    np.testing.assert_array_equal(results, [2 * np.eye(2), 3 * np.eye(2)])


def test_containers_dtypes_and_constants():
    w = ta.tensor(2.0, requires_grad=True)
    matrix = ta.sparse_jacobian(lambda p: (p["a"] * p["b"] * w, 1.0))({"a": np.ones(2), "b": 3.0})
    assert matrix.toarray().tolist() == [[6, 0, 2], [0, 6, 2], [0, 0, 0]]
    assert ta.sparse_jacobian(ta.sin)(np.ones(2, np.float32)).dtype == np.float32
    empty = ta.sparse_hessian(ta.sum)(np.ones(3))
    assert (empty.shape, empty.nnz) == ((3, 3), 0)


def test_bad_input():
    with pytest.raises(TypeError, match="inside another transform"):
        ta.grad(lambda x: ta.sparse_jacobian(ta.sin)(x).sum())(np.ones(2))
    with pytest.raises(TypeError, match="argument 0 has dtype int64"):
        ta.sparse_jacobian(ta.sin)(np.arange(2))
    with pytest.raises(TypeError, match="sparse_hessian: the function returned shape"):
        ta.sparse_hessian(ta.sin)(np.ones(2))
    with pytest.raises(MemoryError, match="not sparse"):
        ta.sparse_jacobian(lambda x: x * x.sum())(np.ones(10**6))
