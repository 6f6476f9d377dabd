"""Dense Jacobians and Hessians, Taylor mode and the Laplacian, against closed forms."""

from math import comb, factorial, prod

import numpy as np
import pytest
from numpy.polynomial import Polynomial
from scipy.optimize import rosen_hess, rosen_hess_prod

import tensorad as ta
from tensorad import nn
from tensorad._autodiff import jacobians
from tensorad._core.mode import Reader, switch
from tests.autodiff.test_forward import peak_of

rng = np.random.default_rng(0)
A, X = rng.normal(size=(4, 3)), rng.normal(size=3)
both_modes = pytest.mark.parametrize("mode", ["forward", "reverse"])
pytestmark = pytest.mark.filterwarnings("ignore:compile. .*C compiler")


def close(actual, expected, rtol=1e-12):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.numpy(), expected, rtol, 1e-13)


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


class Counter(Reader):
    def __init__(self):
        self.ops = []

    def read(self, op, operands, params, results):
        self.ops.append((op.name, results[0].shape))


def ops_of(call):
    with switch(readers=(counter := Counter(),)):
        call()
    return counter.ops


@both_modes
@pytest.mark.parametrize("budget", [1, 1500, 2**26])
def test_trees_of_blocks_in_any_chunks(mode, budget, device, monkeypatch):
    monkeypatch.setattr(jacobians, "SWEEP_BYTES", budget)
    calls = []

    def f(p, unused, x):
        calls.append(1)
        return ta.sin(p["a"] @ x) * p["s"], {"norm": x @ x, "none": x[:0]}

    of_y, rest = ta.jacobian(f, (0, 2), mode)({"a": A, "s": 2.0}, "text", X)
    slopes = 2 * np.cos(A @ X)
    close(of_y[0]["a"], np.einsum("i,ij,k->ijk", slopes, np.eye(4), X))
    close(of_y[0]["s"], np.sin(A @ X))
    close(of_y[1], slopes[:, None] * A)
    close(rest["norm"][0]["a"], np.zeros((4, 3)))
    close(rest["norm"][1], 2 * X)
    close(rest["none"][1], np.zeros((0, 3)))
    assert len(calls) == 1


@pytest.mark.parametrize("shape", [(2, 300), (300, 2)])
def test_auto_takes_the_fewer_directions(shape):
    ops = ops_of(
        lambda: ta.jacobian(lambda x: ta.sin(np.ones(shape) @ ta.sin(x)))(np.ones(shape[1]))
    )
    assert max(prod(shape) for _, shape in ops) == 600


@both_modes
def test_chunks_bound_the_memory(mode, monkeypatch):
    monkeypatch.setattr(jacobians, "SWEEP_BYTES", 2**21)
    ta.memory.release()
    wide = np.linspace(0, 1, 200)

    def f(x):
        return ta.sin(x[:, None] * wide).sum(1)

    results = []
    assert peak_of(lambda: results.append(ta.jacobian(f, mode=mode)(wide))) < 200**3 * 8 / 5
    close(results[0], np.diag(np.cos(np.outer(wide, wide)) @ wide))


@both_modes
def test_dtype_and_out(mode):
    out = np.empty((3, 3), np.float32)
    function = ta.jacobian(lambda x: x * X, mode=mode)
    assert function(X.astype(np.float32)).dtype == np.float32
    assert function(X, out=out) is out
    np.testing.assert_allclose(out, np.diag(X), 1e-6)


def test_hessian(device):
    x, v = rng.normal(size=(2, 6))
    close(ta.hessian(rosenbrock)(x), rosen_hess(x))
    close(ta.hvp(rosenbrock, x, v), rosen_hess_prod(x, v))
    close(ta.vmap(ta.hessian(rosenbrock))(np.stack([x, v])), [rosen_hess(x), rosen_hess(v)])
    np.testing.assert_allclose(ta.hessian(rosenbrock)(x, out=np.empty((6, 6))), rosen_hess(x))
    (aa, ab), (ba, bb) = ta.hessian(lambda a, b: a**3 * b, (0, 1))(2.0, 5.0)
    assert [part.item() for part in (aa, ab, ba, bb)] == [60, 12, 12, 0]
    close(ta.hessian(lambda x: x**3)(X), np.einsum("i,ij,ik->ijk", 6 * X, np.eye(3), np.eye(3)))


@pytest.mark.parametrize("transform", [ta.jacobian, lambda f: ta.hessian(lambda x: f(x).sum())])
def test_a_result_that_cannot_fit_is_refused_at_once(transform, device):
    with pytest.raises(
        MemoryError, match=r"1,000,000 by 1,000,000.*8,000\.0 GB.*sparse_jacobian.*hvp"
    ):
        transform(ta.sin)(np.ones(10**6))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ta.jacobian(ta.sin, mode="fwd"), ValueError, "expected .auto"),
        (lambda: ta.jacobian(ta.add, 1)(X, 2), TypeError, "argument 1 has dtype int64"),
        (lambda: ta.jacobian(lambda x: (x, x > 0))(X), TypeError, r"result\[1\] has dtype bool"),
        (lambda: ta.hessian(ta.sum)(X, out=np.empty(3)), ValueError, "out= has shape"),
        (lambda: ta.derivatives(ta.sin, X, -1), ValueError, "order is -1"),
        (lambda: ta.derivatives(ta.sin, X, 1.5), TypeError, "order is 1.5"),
        (lambda: ta.derivatives(ta.sin, X, 2, A), ValueError, "direction has shape"),
        (lambda: ta.derivatives(ta.sin, 1, 2), TypeError, "x has dtype int64"),
        (lambda: ta.laplacian(ta.sum)(np.ones(10**6)), MemoryError, "vmap"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def tanh_derivative(k, x):
    polynomial = Polynomial([0, 1])
    for _ in range(k):
        polynomial = polynomial.deriv() * Polynomial([1, 0, -1])
    return polynomial(np.tanh(x))


def falling(a, k):
    return prod(a - j for j in range(k))


SERIES = {
    "exp": (lambda x: ta.exp(2 * x), lambda k, x: 2**k * np.exp(2 * x)),
    "sin": (ta.sin, lambda k, x: np.sin(x + k * np.pi / 2)),
    "tanh": (ta.tanh, tanh_derivative),
    "power": (lambda x: x**-1.5, lambda k, x: falling(-1.5, k) * x ** (-1.5 - k)),
    "cube": (lambda x: x**3, lambda k, x: falling(3, k) * x ** (3.0 - k)),
    "sqrt": (ta.sqrt, lambda k, x: falling(0.5, k) * x ** (0.5 - k)),
    "quotient": (
        lambda x: x / (1 + x),
        lambda k, x: (k == 0) - falling(-1, k) / (1 + x) ** (k + 1),
    ),
    "log of exp": (
        lambda x: ta.log(ta.exp(x) * x),
        lambda k, x: (k == 1) + falling(-1, k - 1) / x**k if k else x + np.log(x),
    ),
    "product": (
        lambda x: ta.exp(x) * ta.cos(x),
        lambda k, x: sum(comb(k, j) * np.exp(x) * np.cos(x + j * np.pi / 2) for j in range(k + 1)),
    ),
    "solve": (
        lambda x: ta.linalg.solve(ta.diag(x), ta.ones(3)),
        lambda k, x: falling(-1, k) / x ** (k + 1),
    ),
}


@pytest.mark.parametrize(("f", "expected"), SERIES.values(), ids=SERIES)
def test_twelve_derivatives(f, expected):
    x = np.array([0.4, 0.9, 1.7])
    for k, derivative in enumerate(ta.derivatives(f, x, 12)):
        close(derivative, expected(k, x), 1e-9)


def test_taylor_mode_at_singular_points():
    assert [d.item() for d in ta.derivatives(lambda x: x**10, 0.0, 11)[9:]] == [0, factorial(10), 0]
    with np.errstate(invalid="ignore"):
        series = ta.derivatives(lambda x: ta.where(x > 0, ta.sqrt(x), x**3), -2.0, 4)
    assert [d.item() for d in series] == [-8, 12, -12, 6, 0]


def test_containers_directions_and_order_zero():
    series = ta.derivatives(
        lambda p: [p["a"] * p["b"]], {"a": 1.0, "b": 2.0}, 3, {"a": 3.0, "b": 5.0}
    )
    assert [d[0].item() for d in series] == [2, 11, 30, 0]
    assert [d.item() for d in ta.derivatives(ta.square, 3.0, 0)] == [9]


@pytest.mark.parametrize(
    ("f", "degree"),
    [
        (lambda x: ta.tanh(ta.tanh(x) / x), 2),
        (lambda x: ta.arcsin(ta.sqrt(x)) * ta.special.erf(x), 2),
        (lambda x: ta.sin(x) ** x, 3),
        (lambda x: ta.linalg.eigh(ta.linalg.cholesky(ta.diag(x) + 0.1))[1], 3),
    ],
)
def test_cost_is_a_polynomial_in_the_order(f, degree):
    low, high = (len(ops_of(lambda n=n: ta.derivatives(f, X**2 / 9, n))) for n in (8, 16))
    assert high <= 1.1 * 2**degree * low


def test_laplacian_of_closed_forms(device):
    close(ta.laplacian(lambda x: 1 / ta.linalg.norm(x))(X), 0.0)
    close(ta.laplacian(lambda x, a: ta.sin(a @ x))(X, A), -np.sin(A @ X) * (A * A).sum(1))
    close(ta.laplacian(lambda p: p[0] ** 2 * p[1].sum() ** 3)((2.0, np.ones(2))), 16 + 96.0)
    close(
        ta.vmap(ta.laplacian(lambda x: ta.exp(x @ x)))(A),
        (6 + 4 * (r := (A * A).sum(1))) * np.exp(r),
    )
    close(ta.laplacian(ta.laplacian(lambda x: (x @ x) ** 2))(X), 120.0)


def test_laplacian_carries_one_second_order_term():
    ops = ops_of(lambda: ta.laplacian(lambda x: A @ ta.tanh(A.T @ ta.tanh(x)))(np.ones(4)))
    sizes = sorted(prod(shape) for name, shape in ops if name == "matmul")
    assert sizes == [3, 3, 4, 4, 4 * 3, 4 * 4]  # two for values, two for sums, two for directions


@pytest.mark.parametrize(
    "operator",
    [
        lambda f: ta.vmap(ta.laplacian(f)),
        lambda f: (
            lambda xs: sum(ta.derivatives(f, xs, 2, np.tile(e, (4, 1)))[2] for e in np.eye(3))
        ),
        lambda f: ta.vmap(lambda x: ta.trace(ta.hessian(f)(x), axis1=1, axis2=2)),
    ],
)
def test_a_compiled_loss_of_second_derivatives_trains(operator, device):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).to(dtype=ta.float64)
    w, b, v, _ = model.parameters()

    @ta.compile
    def step(xs):
        model.zero_grad()
        (operator(model)(xs) ** 2).sum().backward()

    step(A[::-1].copy()), step(A)
    assert step.stats.replays == 1
    h = ta.tanh(A @ w.T + b)
    closed_form = (((-2 * h * (1 - h * h) * (w * w).sum(1)) @ v.T) ** 2).sum()
    for parameter, expected in zip((w, b, v), ta.autograd.grad(closed_form, (w, b, v))):
        close(parameter.grad, expected.numpy(), 1e-10)
