"""Derivatives at kinks, ties and singular matrices: right, or NaN, or an error."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import tensorad as ta
from tensorad import linalg
from tests.ops import differences

RNG = np.random.default_rng(0)
TURN = np.linalg.qr(RNG.normal(size=(4, 4)))[0]
WEIGHTS = RNG.normal(size=(4, 4))
SINGULAR = {
    "zero pivot": np.diag([0.0, 2, 3, 5]),
    "rank 2": np.diag([0.0, 2, 0, 5]),
    "rank 2 to rounding": np.arange(16.0).reshape(4, 4) / 7,
    "rank 3 to rounding": TURN @ np.diag([0.0, 2, 3, 5]) @ TURN,
    "zero": np.zeros((4, 4)),
    "regular": WEIGHTS,
}


@pytest.fixture(params=["eager", "compiled"])
def gradient(request, device):
    """Gives the function from f and x to the gradient, as a NumPy array."""

    def run(f, x):
        derivative = ta.grad(f)
        if request.param == "eager":
            return derivative(x).numpy()
        compiled = ta.compile(derivative, backend="replay")
        while not compiled.stats.replays:
            result = compiled(ta.tensor(x))
        return result.numpy()

    return run


def by_differences(f, x):
    return differences.gradients(lambda x: f(ta.tensor(x)).item(), [x])[0]


@pytest.mark.parametrize("order", [None, 1, 3, 0.5, np.inf])
def test_a_vector_norm_has_gradient_zero_at_its_kink(order, gradient):
    point = np.array([1.5, 1.5])
    assert_allclose(gradient(lambda x: linalg.norm(x - 1.5, order), point), 0)
    assert_allclose(gradient(lambda x: linalg.norm(x - 1.5, order) ** 2, point), 0)


@pytest.mark.parametrize("order", ["fro", "nuc", 1, 2, np.inf])
def test_a_matrix_norm_has_gradient_zero_at_its_kink(order, gradient):
    assert_allclose(gradient(lambda x: linalg.norm(x, order), np.zeros((2, 3))), 0)


def test_a_zero_row_leaves_the_other_norms_alone(gradient):
    rows = np.array([[0.0, 0], [3, 4]])
    actual = gradient(lambda x: linalg.norm(x * (1 + 0j), axis=1).sum(), rows)
    assert_allclose(actual, [[0, 0], [0.6, 0.8]])


def test_a_simple_eigenvector_beside_repeated_eigenvalues(gradient):
    def f(t):
        a = ta.diag([2.0, 2, 6]) + t * ta.tensor([[0, 0, 1], [0, 0, 0], [1, 0, 0]])
        v = linalg.eigh(a)[1][:, 2]
        return v[0] * v[2]

    assert_allclose(gradient(f, np.array(0.0)), 0.25)


def leading_pair(a):
    w, v = linalg.eigh(a)
    return w[-1] * v[0, -1] * v[-1, -1]


def tied_projector(a):
    v = linalg.eigh(a).eigenvectors[:, :2]
    return (v @ v.T * ta.tensor(WEIGHTS)).sum()


def symmetric_function(a):
    return ta.exp(linalg.eigvalsh(a) / 4).sum()


@pytest.mark.parametrize("f", [leading_pair, tied_projector, symmetric_function])
@pytest.mark.parametrize("basis", [np.eye(4), TURN], ids=["exact", "to rounding"])
def test_what_is_smooth_at_repeated_eigenvalues(f, basis, device):
    a = basis @ np.diag([2.0, 2, 3, 6]) @ basis.T
    assert_allclose(ta.grad(f)(a).numpy(), by_differences(f, a), atol=1e-8)


@pytest.mark.parametrize("function", [ta.exp, ta.log])
@pytest.mark.parametrize("a", [np.eye(4), TURN @ TURN.T], ids=["exact", "to rounding"])
def test_a_matrix_function_at_a_tie_is_nan_and_never_zero(function, a, device):
    def by_eigh(a):
        w, v = linalg.eigh(a)
        return (v * function(w) @ v.T)[1, 0]

    def by_svd(a):
        u, s, vh = linalg.svd(a)
        return (u * function(s) @ vh)[1, 0]

    assert np.isnan(ta.grad(by_eigh)(a).numpy()[1, 0])
    assert np.isnan(ta.grad(by_svd)(a).numpy()[1, 0])


def test_one_of_two_tied_vectors_has_no_derivative(gradient):
    assert np.isnan(gradient(lambda a: linalg.eigh(a)[1][:, 0].sum(), np.eye(2))).any()


def test_the_polar_factor_at_repeated_singular_values(gradient):
    def f(a):
        u, _, vh = linalg.svd(a)
        return (u @ vh)[0, 1]

    assert_allclose(gradient(f, 2 * np.eye(2)), [[0, 0.25], [-0.25, 0]], atol=1e-15)


def null_vector(a):
    return linalg.svd(a).Vh[-1, 0] ** 2


def left_null_space(a):
    extra = linalg.svd(a).U[:, 2:]
    return (extra @ extra.T)[0, 1]


def complement(a):
    extra = linalg.qr(a, "complete").Q[:, 2:]
    return (extra @ extra.T)[0, 1]


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (null_vector, WEIGHTS[:3]),
        (null_vector, SINGULAR["rank 3 to rounding"]),
        (left_null_space, WEIGHTS[:, :2]),
        (complement, WEIGHTS[:, :2]),
    ],
)
def test_null_spaces(f, a, device):
    assert_allclose(ta.grad(f)(a).numpy(), by_differences(f, a), atol=1e-8)


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (lambda a: linalg.svd(a).U[0, 3], WEIGHTS[:, :2]),
        (lambda a: linalg.qr(a, "complete").Q[0, 3], WEIGHTS[:, :2]),
        (lambda a: linalg.qr(a).Q[0, 1], np.ones((3, 2))),
        (lambda a: linalg.svd(a, full_matrices=False).U[0, 1], np.ones((3, 2))),
        (lambda a: linalg.pinv(a, rcond=0.6)[0, 1], np.diag([2.0, 1])),
        (lambda a: ta.real(linalg.eigh(a + 1j * ta.tril(a, -1))[1][1, 1]), WEIGHTS),
    ],
    ids=["extra of svd", "extra of qr", "dependent qr", "dependent svd", "cut pinv", "phase"],
)
def test_a_derivative_that_cannot_be_given_is_nan(f, a, device):
    assert np.isnan(ta.grad(f)(a).numpy()).any()


def test_pinv_at_ties_and_at_constant_rank(device):
    def of_product(x):
        return linalg.pinv(x @ x[:3].T, rtol=None)[0, 1]

    for f, a in (lambda a: linalg.pinv(a)[0, 1], 2 * np.eye(3, 2)), (of_product, WEIGHTS[:, :2]):
        assert_allclose(ta.grad(f)(a).numpy(), by_differences(f, a), atol=1e-8)


def leibniz(a):
    """The determinant as a polynomial, which elementwise rules differentiate exactly."""
    orders = np.array(list(itertools.permutations(range(len(a)))))
    signs = scipy.linalg.det(np.eye(len(a))[orders])
    return (a[np.arange(len(a)), orders].prod(axis=1) * signs).sum()


def test_the_gradient_of_det_at_a_singular_matrix(gradient):
    assert_allclose(
        gradient(linalg.det, SINGULAR["zero pivot"]), np.diag([30, 0, 0, 0]), atol=1e-13
    )


@pytest.mark.parametrize("name", SINGULAR)
def test_every_derivative_of_det_at_any_rank(name, device):
    def along(f, direction):
        return lambda a: (ta.grad(f)(a) * direction).sum()

    ours, exact, a = linalg.det, leibniz, SINGULAR[name]
    for direction in np.random.default_rng(1).normal(size=(4, 4, 4)):
        assert_allclose(ta.grad(ours)(a).numpy(), ta.grad(exact)(a).numpy(), atol=1e-11)
        ours, exact = along(ours, direction), along(exact, direction)


def test_the_gradient_of_det_of_a_badly_scaled_matrix(device):
    a = WEIGHTS * np.outer([1e-12, 1, 1e12, 1e-9], [1, 1e-15, 1e8, 1])
    assert_allclose(ta.grad(linalg.det)(a).numpy(), ta.grad(leibniz)(a).numpy(), 1e-11)


def test_close_but_distinct_values_in_float32_are_no_ties():
    x = np.random.default_rng(3).normal(size=(2000, 200)).astype(np.float32)
    for factor in lambda x: linalg.eigh(x.T @ x)[1], lambda x: linalg.qr(x).Q:
        assert np.isfinite(ta.grad(lambda x, f=factor: (f(x) ** 4).sum())(x).numpy()).all()


def test_det_of_a_stack_keeps_a_bad_matrix_to_itself(device):
    stack = np.stack([np.eye(2), np.zeros((2, 2)), np.full((2, 2), np.nan)])
    assert_allclose(ta.grad(lambda a: linalg.det(a).sum())(stack).numpy(), stack)


def test_the_gradient_of_slogdet_at_a_singular_matrix_raises(device):
    with pytest.raises(linalg.LinAlgError, match="slogdet"):
        ta.grad(lambda a: linalg.slogdet(a).logabsdet)(np.ones((2, 2)))


def test_a_repeated_label(gradient):
    actual = gradient(lambda m: ta.einsum("kk,k->", m, [3, 8]), np.ones((2, 2)))
    assert_allclose(actual, np.diag([3, 8]))
