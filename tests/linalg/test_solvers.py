"""Failures, arguments, NumPy's dispatch, and the reuse of factorisations."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import tensorad as ta
from tensorad import linalg
from tensorad._linalg import library
from tests.ops.record import assert_matches

RNG = np.random.default_rng(0)
A = RNG.uniform(-1, 1, (3, 3)) + np.diag([4.0, 6, 8])

FAILING = {
    "solve": lambda a: linalg.solve(a, a[..., :1]),
    "solve_triangular": lambda a: linalg.solve_triangular(a, a),
    "inv": linalg.inv,
    "cholesky": linalg.cholesky,
}


@pytest.mark.parametrize("name", FAILING)
@pytest.mark.parametrize("stacked", [False, True])
def test_a_singular_matrix_raises(name, stacked, device):
    good, bad, f = np.eye(2), np.diag([1.0, 0]), FAILING[name]
    if stacked:
        good, bad = np.stack([good, good]), np.stack([good, bad])
    compiled = ta.compile(f)
    while not compiled.stats.replays:
        compiled(ta.tensor(good))
    for run in f, compiled, ta.grad(lambda a: f(a).sum()):
        with pytest.raises(np.linalg.LinAlgError, match=f"^{name}: "):
            run(ta.tensor(bad))


@pytest.mark.parametrize("shape", [(3, 3), (2, 32, 32)])
@pytest.mark.parametrize(
    "f",
    [lambda a: linalg.solve(a, a**2), lambda a: linalg.slogdet(a)[1], linalg.det],
    ids=["solve", "slogdet", "det"],
)
def test_value_and_gradient_factorise_once(f, shape, device, monkeypatch):
    a = np.random.default_rng(1).normal(size=shape)
    expected, calls, lu_factor = f(ta.tensor(a)).sum().item(), [], library.lu_factor
    monkeypatch.setattr(library, "lu_factor", lambda *args: calls.append(lu_factor(*args)))
    monkeypatch.setattr(library, "call", None)
    value, _ = ta.value_and_grad(lambda a: f(a).sum())(a)
    assert len(calls) == 1
    assert_allclose(value.item(), expected, 1e-10)


def test_the_gradient_from_a_stack_of_factors(device):
    a = np.random.default_rng(1).normal(size=(2, 32, 32))
    actual = ta.grad(lambda a: linalg.slogdet(a)[1].sum())(a)
    assert_allclose(actual.numpy(), np.linalg.inv(a).mT, atol=1e-11)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("count", [2, 20])
def test_stacks_of_triangles(lower, unit, count, device):
    a, b = np.random.default_rng(2).uniform(1, 2, (2, count, 3, 3))
    how = {"lower": lower, "unit_diagonal": unit}
    expected = [scipy.linalg.solve_triangular(*pair, **how) for pair in zip(a, b)]
    assert_matches(linalg.solve_triangular(a, b, **how), expected)


CALLS = [
    ("cholesky", (A,), {"upper": True}),
    ("cond", (np.ones((2, 2)),), {"p": 1}),
    ("cond", (np.zeros((2, 2)),), {}),
    ("cond", (A,), {"p": -2}),
    ("det", (np.zeros((2, 0, 0)),), {}),
    ("eigh", (A,), {"UPLO": "U"}),
    ("lstsq", (np.ones((3, 2)), A), {}),
    ("lstsq", (A[:, :2], A[0]), {"rcond": -1}),
    ("lstsq", (np.ones((0, 2)), np.ones(0)), {}),
    ("lstsq", (np.ones((2, 0)), np.ones(2)), {}),
    ("lstsq", (np.float32([[1, 0], [0, 1e-8], [0, 0]]), np.float32([1, 1e-8, 1])), {}),
    ("matrix_norm", (np.ones((2, 0)),), {"ord": 2}),
    ("matrix_rank", (A,), {"tol": 5.0}),
    ("matrix_rank", (np.stack([A, A]),), {"rtol": np.array([0.1, 0.9])}),
    ("matrix_rank", (np.tril(np.ones((3, 3))),), {"hermitian": True}),
    ("norm", (np.stack([A, A * A]),), {"ord": 1, "axis": (2, 0), "keepdims": True}),
    ("pinv", (A,), {"rtol": 0.6}),
    ("pinv", (A,), {"hermitian": True}),
    ("qr", (np.ones((2, 0)),), {"mode": "complete"}),
    ("slogdet", (np.ones((2, 2)),), {}),
    ("solve", (A.astype(np.float32), np.arange(3, dtype=np.int8)), {}),
    ("svd", (np.ones((0, 2)),), {}),
    ("svd", (A,), {"compute_uv": False, "hermitian": True}),
    ("tensordot", (A, A), {"axes": 1}),
    ("vecdot", (A, A[0]), {"axis": 0}),
    ("vector_norm", (A,), {"ord": -1.5}),
]


@pytest.mark.parametrize(("name", "arrays", "options"), CALLS, ids=[call[0] for call in CALLS])
def test_numpys_function_takes_tensors(name, arrays, options, device):
    function = getattr(np.linalg, name)
    actual, expected = function(*map(ta.tensor, arrays), **options), function(*arrays, **options)
    assert getattr(actual, "_fields", None) == getattr(expected, "_fields", None)
    pairs = (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    )
    for ours, theirs in pairs:
        assert_matches(ours, theirs)


@pytest.mark.parametrize(
    ("run", "error", "text"),
    [
        (lambda: linalg.qr(A, "raw"), ValueError, "mode='raw'"),
        (lambda: linalg.eigh(A, "X"), ValueError, "UPLO"),
        (lambda: linalg.inv(A.astype(np.float16)), TypeError, "float16"),
        (lambda: linalg.det(A[:2]), np.linalg.LinAlgError, r"\(2, 3\)"),
        (lambda: linalg.solve(np.stack([A, A]), A[:2]), ValueError, "stack of vectors"),
        (lambda: linalg.solve_triangular(A, A, trans=3), ValueError, "trans"),
        (lambda: linalg.solve_triangular(A, A * np.nan, check_finite=True), ValueError, "NaN"),
        (lambda: linalg.matrix_power(A, 0.5), TypeError, "integer"),
        (lambda: linalg.norm(A, 3), ValueError, "ord=3"),
        (lambda: linalg.svd(A * np.nan), np.linalg.LinAlgError, "converge"),
        (lambda: ta.cross([1, 2], [3, 4]), ValueError, "expected 3"),
        (lambda: np.fill_diagonal(ta.broadcast_to(1.0, (2, 2)), 0), ValueError, "read-only"),
    ],
)
def test_errors_say_what_was_wrong(run, error, text):
    with pytest.raises(error, match=text):
        run()
