"""Derivatives that are easy to get wrong, each with its value worked out by hand."""

from functools import partial
from itertools import product

import numpy as np
import pytest

import tensorad as ta
from tensorad import grad
from tensorad.nn._functions.linear import activated_linear
from tests.autodiff.modes import MODES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def softmax(x, axis=-1):
    weights = ta.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def running_products(t):
    x = np.array([2.0, 0.0, 5.0]) + t
    return sum(x[: n + 1].prod() for n in range(3))


def last_write_wins(v):
    a = ta.zeros(2)
    a[[1, 1, 0]] = v
    return a @ [2, 7]


def operand_overwritten(x):
    c = np.array([2.0, 3.0])
    y = ta.sum(x * c)
    c[:] = -1
    return y


def write_seen_by_another_view(x):
    y = x * 1
    c = y.T[0]
    r, _ = y
    r *= 5
    return ta.sum(c**2)


def float_is_no_view(x):
    y = x
    y += 1
    return x * y


MASKED = np.array([[0, 0], [-np.inf, -np.inf]])
COUPLING = np.array([[0, 0, 1], [0, 0, 0], [1, 0, 0.0]])


def beside_a_tie(t):
    v = ta.linalg.eigh(np.diag([2.0, 2, 6]) + t * COUPLING)[1][:, 2]
    return v[0] * v[2]


CASES = {
    "eigenvector beside a tie": (beside_a_tie, 0, 0.25),
    "singular det": (lambda d: ta.linalg.det(ta.diag(d)), [0, 2, 3, 5], [30, 0, 0, 0]),
    "repeated subscript": (lambda m: ta.einsum("kk,k->", m, [3, 8]), np.eye(2), np.diag([3, 8])),
    "norm at 0": (lambda x: ta.linalg.norm(x - 1.5) ** 2, [1.5, 1.5], [0, 0]),
    "untaken branch": (lambda x: ta.where(x > 0, ta.sqrt(x), 3 * x).sum(), [-2, 16], [3, 0.125]),
    "squared norm at 0": (lambda x: ta.sqrt(((x - 1.5) ** 2).sum()) ** 2, [1.5, 1.5], [0, 0]),
    "polynomial at 0": (lambda t: ta.sum([5, 3, 2] * t ** [0.0, 1.0, 2.0]), 0, 3),
    "power, a then b": (lambda b: grad(lambda a: a**b)(4.0), 0, 0.25),
    "power, b then a": (lambda a: grad(lambda b: a**b)(0.0), 4, 0.25),
    "power of 0": (lambda b: 0.0**b, 2, 0),
    "prod with a zero": (ta.prod, [2, 0, 5], [0, 10, 0]),
    "products, twice": (grad(running_products), 0, 16),
    "sin squared, twice": (grad(lambda x: ta.sin(x) ** 2), 0, 2),
    "tied max": (lambda t: ta.max(t * [1, 1, 0.5]), 2, 1),
    "ties share": (ta.min, [1, 1, 3], [0.5, 0.5, 0]),
    "tied maximum": (lambda x: ta.maximum(x[0], x[1]), [1, 1], [0.5, 0.5]),
    "masked row": (lambda t: softmax(t * [[1, 0], [1, 0]] + MASKED)[0, 0], 0, 0.25),
    "diagonal": (lambda m: m[[0, 1], [0, 1]] @ [3, 8], np.ones((2, 2)), np.diag([3, 8])),
    "repeated index": (lambda x: x[[2, 0, 2, 2]].sum(), [1, 1, 1], [1, 0, 3]),
    "no row selected": (
        lambda x: (softmax(x[x[:, 0] > 9]) ** 2).sum() + x.sum(), np.eye(2), np.ones((2, 2))
    ),
    "relu at its kink": (ta.nn.functional.relu, 0, 0),
    "abs at its kink": (abs, 0, 0),
    "std at its kink": (ta.std, [2, 2], [0, 0]),
    "hypot at its kink": (lambda x: ta.hypot(*x), [0, 0], [0, 0]),
    "zero times infinity": (lambda x: 0 * ta.sqrt(x), 0, 0),
    "unused NaN": (lambda x: ta.log(x)[1], [-1, 2], [0, 0.5]),
    "logaddexp far out": (lambda x: ta.logaddexp(*x), [1e20, 1e20], [0.5, 0.5]),
    "logaddexp at infinity": (lambda x: ta.logaddexp(*x), [np.inf, 1], [1, 0]),
    "logaddexp of log 0": (lambda x: ta.logaddexp(*x), [-np.inf, 1], [0, 1]),
    "logaddexp apart, twice": (grad(lambda x: ta.logaddexp(x, 0.0)), -1000, 0),
    "arctan2 near 0": (lambda x: ta.arctan2(*x), [1e-200, 1e-200], [5e199, -5e199]),
    "arctan2 far out": (lambda x: ta.arctan2(*x), [1e200, 1e200], [5e-201, -5e-201]),
    "last write wins": (last_write_wins, [1, 1, 1], [0, 7, 2]),
    "operand overwritten": (operand_overwritten, [1, 1], [2, 3]),
    "write through a view": (write_seen_by_another_view, [[1, 2], [3, 4]], [[50, 0], [6, 0]]),
    "nested": (lambda x: x * grad(lambda y: x * y * y)(x), 2, 24),
    "nested, other order": (lambda x: grad(lambda y: y * y * x)(x) * x, 2, 24),
    "inner ignores its argument": (lambda x: x * grad(lambda y: x + 0 * y)(x), 2, 0),
}  # fmt: skip


@pytest.mark.parametrize(("f", "at", "expected"), CASES.values(), ids=CASES)
def test_gradient(f, at, expected, device):
    at = np.array(at, float)
    np.testing.assert_allclose(grad(f)(at).numpy(), expected, rtol=1e-14)
    x = ta.tensor(at, requires_grad=True)
    (f(x) + 0 * x.sum()).backward()
    np.testing.assert_allclose(x.grad.numpy(), expected, rtol=1e-14)


@pytest.mark.parametrize(("f", "at", "expected"), CASES.values(), ids=CASES)
@pytest.mark.filterwarnings("ignore:compile. .*C compiler")
def test_replayed_gradient(f, at, expected, device):
    compiled = ta.compile(grad(f))
    results = [compiled(np.array(at, float)) for _ in range(2)]
    assert compiled.stats.replays == 1
    np.testing.assert_allclose(results[1].numpy(), expected, 1e-12)


def by_jvp(f):
    def gradient(x):
        units = np.eye(x.size).reshape(x.size, *x.shape)
        return ta.vmap(lambda unit: ta.jvp(f, (x,), (unit,))[1])(units).reshape(x.shape)

    return gradient


def by_taylor_mode(f):
    def gradient(x):
        units = np.eye(x.size).reshape(x.size, *x.shape)
        return ta.stack([ta.derivatives(f, x, 3, unit)[1] for unit in units]).reshape(x.shape)

    return gradient


@pytest.mark.parametrize(("f", "at", "expected"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("mode", [by_jvp, by_taylor_mode, partial(ta.jacobian, mode="forward")])
def test_forward_modes(mode, f, at, expected, device):
    compiled = ta.compile(mode(f), "replay")
    for _ in range(2):
        np.testing.assert_allclose(compiled(np.array(at, float)).numpy(), expected, 1e-14)
    assert compiled.stats.replays == 1


@pytest.mark.parametrize(("outer", "inner"), list(product(MODES.values(), repeat=2)))
def test_second_derivatives_in_every_pair_of_modes(outer, inner):
    assert outer(inner(lambda t: ta.cumprod(np.array([2.0, 0.0, 5.0]) + t).sum()))(0.0) == 16
    assert outer(inner(lambda x: ta.sin(x) ** 2))(0.0) == 2
    assert outer(lambda b: inner(lambda a: a**b)(4.0))(0.0) == 0.25
    assert outer(lambda a: inner(lambda b: a**b)(0.0))(4.0) == 0.25


def test_gradient_of_max_keeps_float32(device):
    assert grad(ta.max)(np.ones(3, np.float32)).dtype == np.float32


@pytest.mark.parametrize(
    "spread",
    [
        lambda bias, rows: rows + bias,
        lambda bias, rows: ta.broadcast_to(bias, rows.shape),
        lambda bias, rows: activated_linear(rows, ta.eye(2, dtype=ta.float16), bias, "relu"),
    ],
)
def test_a_float16_gradient_counts_past_2048(spread, device):
    rows = ta.zeros((5000, 2), ta.float16)
    result = grad(lambda bias: spread(bias, rows).sum())(np.ones(2, np.float16))
    assert result.dtype == np.float16 and result.tolist() == [5000, 5000]


def test_overlapping_update(device):
    a = ta.tensor([[1, 2, 4], [8, 16, 32]])
    a[:, 1:] += a[:, :-1]
    assert a.tolist() == [[1, 3, 6], [8, 24, 48]]


def test_a_float_argument_is_no_view(device):
    assert [part.item() for part in ta.value_and_grad(float_is_no_view)(2.0)] == [6, 5]
    assert [part.item() for part in ta.jvp(float_is_no_view, (2.0,), (1.0,))] == [6, 5]


def test_matrix_products_follow_ieee():
    result = grad(lambda x: 0 * (x @ np.array([np.inf, 1.0])))(np.ones(2))
    np.testing.assert_array_equal(result.numpy(), [np.nan, 0])


def test_second_derivative_of_a_complex_variance_where_a_deviation_is_zero():
    assert grad(grad(lambda t: ta.var(t * np.array([1j, -1j]))))(0.0).item() == 2


def test_the_polar_factor_at_a_tie_is_nan_in_forward_mode_and_never_a_silent_zero(device):
    def polar(a):
        u, _, vt = ta.linalg.svd(a)
        return (u @ vt)[0, 1]

    slopes = by_jvp(polar)(2 * np.eye(2)).numpy()
    np.testing.assert_array_equal(slopes, [[0, np.nan], [np.nan, 0]])
