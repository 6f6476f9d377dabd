"""The special functions where plain formulas fail: in the tails, at zeros and on masked rows."""

import math
import subprocess
import sys

import numpy as np
import pytest
import scipy.special

import tensorad as ta
from tensorad._core.registry import FUNCTIONS
from tests.ops import differences
from tests.ops.record import assert_matches, quietly

S = ta.special
SUMS = {
    "softmax": lambda x: S.softmax(x, axis=-1),
    "log_softmax": lambda x: S.log_softmax(x, axis=-1),
    "logsumexp": lambda x: S.logsumexp(x, axis=-1, keepdims=True),
    "weighted": lambda x: S.logsumexp(x, axis=-1, b=1.0, keepdims=True),
}


def derivative(function, order):
    for _ in range(order):
        function = ta.grad(function)
    return function


def replayed(function, backend, *args):
    compiled = ta.compile(lambda *args: function(*args), backend=backend)
    while not compiled.stats.replays:
        result = compiled(*args)
    return result


TAILS = [
    (S.expit, 1, 50.0, math.exp(-50)),
    (S.expit, 2, -700.0, math.exp(-700)),
    (S.log_expit, 1, 60.0, math.exp(-60)),
    (S.log_expit, 1, -1000.0, 1),
    (S.erfc, 1, 20.0, -2 / math.sqrt(math.pi) * math.exp(-400)),
    (S.ndtr, 1, -30.0, math.exp(-450) / math.sqrt(2 * math.pi)),
    (S.log_ndtr, 1, -1e8, 1e8),
    (S.log_ndtr, 2, -1e8, -1),
    (S.log_ndtr, 2, -1e4, -1 + 1e-8),
    (S.log_ndtr, 1, 30.0, math.exp(-450) / math.sqrt(2 * math.pi)),
    (S.log_ndtr, 2, 50.0, 0),
    (S.gammaln, 4, 1.0, math.pi**4 / 15),
    (S.digamma, 1, -0.5, 4 + math.pi**2 / 2),
    (lambda a: S.betaln(a, 1.0), 1, 1e12, -1e-12),
    (lambda b: S.betaln(2.0, b), 2, 1e9, 1e-18 + 1 / (1e9 + 1) ** 2),
    (lambda a: S.betaln(a, 3.0), 1, 101.0, -(1 / 101 + 1 / 102 + 1 / 103)),
    (lambda y: S.xlogy(0.0, y), 1, 0.0, 0),
    (lambda y: S.xlog1py(0.0, y), 2, -1.0, 0),
    (lambda t: S.logsumexp(ta.stack([0 * t, t])), 0, -50.0, math.exp(-50)),
    (lambda t: S.log_softmax(ta.stack([0 * t, t]))[0], 0, -50.0, -math.exp(-50)),
    (lambda b: S.logsumexp([0.0, 2.0], b=ta.stack([1 + 0 * b, b])), 1, 0.0, math.exp(2)),
    (lambda b: S.logsumexp([0.0, 0.0], b=b), 0, 1e-40, math.log(2e-40)),
]


@pytest.mark.parametrize(("function", "order", "x", "expected"), TAILS)
def test_tails(function, order, x, expected, device):
    np.testing.assert_allclose(derivative(function, order)(ta.tensor(x)).item(), expected, 1e-12)


@pytest.mark.parametrize("x", [-12.0, -8.01, -7.99, 3.0])
def test_log_ndtr_to_third_order(x):
    for order in (1, 2, 3):
        lower = derivative(S.log_ndtr, order - 1) if order > 1 else scipy.special.log_ndtr
        expected = differences.slope(lower, [x], [1], step=1e-3)
        np.testing.assert_allclose(derivative(S.log_ndtr, order)(x).item(), expected, 1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "name", ["erf", "erfc", "ndtr", "gamma", "gammaln", "expit", "log_expit", "logit", "entr"]
)
def test_c_keeps_relative_accuracy(name, dtype, c_compiler):
    x = np.array([-700, -80.5, -25.5, -3, -1e-9, 1e-20, 0.4999, 0.5001, 0.76, 7, 25, 80], dtype)
    actual, limits = replayed(getattr(S, name), "native", ta.tensor(x)), np.finfo(dtype)
    # Far out, one rounding of the operand of a Gaussian moves it by hundreds of roundings.
    rounding = limits.eps * (1 + 25.5**2 if name in ("erfc", "ndtr") else 16)
    expected = getattr(scipy.special, name)(x)
    np.testing.assert_allclose(actual.numpy(), expected, rounding, limits.tiny)


@pytest.mark.parametrize("mode", ["eager", "replay", "native"])
@pytest.mark.parametrize("masked", [[-np.inf, -np.inf], [np.nan, 0], [np.inf, 0]], ids=str)
@pytest.mark.parametrize(
    ("name", "slopes"),
    [
        ("softmax", (0.25, 0)),
        ("log_softmax", (0.5, -0.25)),
        ("logsumexp", (0.5, 0.25)),
        ("weighted", (0.5, 0.25)),
    ],
)
def test_a_row_that_is_not_used(name, slopes, masked, mode, device, request):
    if mode == "native":
        if device != "cpu":
            return
        request.getfixturevalue("c_compiler")
    along, mask, function = ta.tensor([[1.0, 0]] * 2), ta.tensor([[0, 0], masked]), SUMS[name]

    def both(t):
        return [derivative(lambda t: function(t * along + mask)[0, 0], n)(t) for n in (1, 2)]

    t = ta.tensor(0.0)
    actual = both(t) if mode == "eager" else replayed(both, mode, t)
    assert [part.item() for part in actual] == pytest.approx(slopes, abs=1e-15)


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("function", [S.softmax, S.log_softmax, S.logsumexp])
def test_no_row_selected(function, axis, device):
    def loss(x):
        return ta.exp(function(x[x[:, 0] > 9], axis=axis)).sum() + x.sum()

    value, gradient = ta.value_and_grad(loss)(ta.ones((3, 2)))
    assert (value.item(), gradient.tolist()) == (6, [[1, 1]] * 3)


def test_an_impossible_path_has_no_share_of_the_gradient(device):
    def total(x):
        return S.logsumexp(S.logsumexp(x, axis=1))

    gradient = ta.grad(total)(ta.tensor([[1.0, 1.0], [-np.inf, -np.inf]]))
    assert_matches(gradient, [[0.5, 0.5], [0, 0]])


@pytest.mark.parametrize("return_sign", [False, True])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([1000.0, np.nan, 2.0], [0, 0, 3]),
        ([0.0, 0.0, -50.0], [1, -1, 1]),
        ([1.0, 1.0], [1, -1]),
        ([1.0, 2.0], [1, -1]),
        ([np.inf, 2.0], [-1, 1]),
        ([1 + 4j, 800 - 9j], None),
        (np.float32([1, 2]), 0.5),
        (2.0, None),
    ],
)
def test_logsumexp_is_scipys(a, b, return_sign, device):
    options = {"b": b, "keepdims": True, "return_sign": return_sign}
    with quietly():
        actual, expected = S.logsumexp(a, **options), scipy.special.logsumexp(a, **options)
    for ours, theirs in zip(actual, expected) if return_sign else [(actual, expected)]:
        assert_matches(ours, theirs)


@pytest.mark.parametrize("name", ["erf", "erfc", "ndtr", "log_ndtr", "gamma"])
def test_complex_operands(name):
    def path(module, t):
        return getattr(module, name)(t * (1 + 0.5j))

    expected = differences.slope(lambda t: path(scipy.special, t).imag, [0.7], [1])
    actual = ta.grad(lambda t: ta.imag(path(S, t)))(np.array(0.7))
    np.testing.assert_allclose(actual.item(), expected, 1e-8)


def test_what_has_no_derivative_raises():
    with pytest.raises(TypeError, match="digamma has none"):
        ta.grad(lambda t: ta.real(S.digamma(t + 1j)))(np.array(1.0))
    with pytest.raises(TypeError, match="polygamma: there is no derivative in the order"):
        ta.grad(lambda n: S.polygamma(n, 2.0))(1.0)
    with pytest.raises(TypeError, match="gammaln: got complex"):
        S.gammaln(1j)


def test_each_is_registered_under_scipys_name():
    for name in S.__all__:
        assert FUNCTIONS[f"special.{getattr(scipy.special, name).__name__}"] is getattr(S, name)


def test_scipy_is_imported_on_first_use():
    code = "import sys, tensorad; assert 'scipy.special' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
