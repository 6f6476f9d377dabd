"""The activations, against PyTorch's and at their limits."""

import inspect
import pickle
import shutil
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn
from tensorad._compiler.emit import has_native_form
from tensorad.nn._functions import activations
from tensorad.nn._functions.linear import activated_linear
from tensorad.nn._layers.activations import fused_name
from tests.nn.peers import check_against_pytorch, draws
from tests.tools import installed_torch, missing

inf = np.inf
SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

# A module's name and arguments, and its value and slope at -inf and at inf.
LAYERS = [
    ("ReLU", (), (0, inf), (0, 1)),
    ("ReLU6", (), (0, 6), (0, 0)),
    ("LeakyReLU", (0.25,), (-inf, inf), (0.25, 1)),
    ("ELU", (0.5,), (-0.5, inf), (0, 1)),
    ("SELU", (), (-SELU_SCALE * SELU_ALPHA, inf), (0, SELU_SCALE)),
    ("CELU", (0.5,), (-0.5, inf), (0, 1)),
    ("GELU", (), (0, inf), (0, 1)),
    ("GELU", ("tanh",), (0, inf), (0, 1)),
    ("SiLU", (), (0, inf), (0, 1)),
    ("Mish", (), (0, inf), (0, 1)),
    ("Sigmoid", (), (0, 1), (0, 0)),
    ("LogSigmoid", (), (-inf, 0), (1, 0)),
    ("Tanh", (), (-1, 1), (0, 0)),
    ("Softplus", (), (0, inf), (0, 1)),
    ("Softplus", (2.0, 5.0), (0, inf), (0, 1)),
    ("Softsign", (), (-1, 1), (0, 0)),
    ("Hardtanh", (-3.0, 1.0), (-3, 1), (0, 0)),
    ("Hardsigmoid", (), (0, 1), (0, 0)),
    ("Hardswish", (), (0, inf), (0, 1)),
]
IDS = [f"{name}{arguments or ''}" for name, arguments, *_ in LAYERS]
every_layer = pytest.mark.parametrize(("name", "arguments"), [row[:2] for row in LAYERS], ids=IDS)
KINKS_AND_TAILS = np.concatenate([np.arange(-7, 7, 0.25), [-1e-3, 1e-3, -21, 21, -300, 300]])


def value_and_slope(layer, x):
    y, pullback = ta.vjp(layer, x)
    return y, pullback(ta.ones_like(y))[0]


def pytorchs(name, arguments, x):
    torch = installed_torch()
    x = torch.tensor(x.astype(np.float64), requires_grad=True)
    y = getattr(torch.nn, name)(*arguments)(x)
    return y.detach().numpy(), torch.autograd.grad(y.sum(), x)[0].numpy()


@every_layer
def test_two_orders_are_pytorchs(name, arguments, device):
    def make(nn, F):
        if name == "Hardsigmoid":  # PyTorch's own has a float32 slope, and no second derivative
            return nn.Hardsigmoid() if nn is ta.nn else lambda x: F.relu6(x + 3) / 6
        return getattr(nn, name)(*arguments)

    check_against_pytorch(make, 3 * draws(5, 8).T, compiled=False)


@every_layer
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_kinks_and_tails_in_low_precision(name, arguments, dtype, device):
    x, eps = KINKS_AND_TAILS.astype(dtype), np.finfo(dtype).eps
    results = value_and_slope(getattr(nn, name)(*arguments), x)
    for actual, expected in zip(results, pytorchs(name, arguments, x)):
        assert actual.dtype == dtype
        assert_allclose(actual.numpy(), expected, 4 * eps, 2 * eps)


@pytest.mark.parametrize(("name", "arguments", "values", "slopes"), LAYERS, ids=IDS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
def test_every_order_has_its_limit(name, arguments, values, slopes, dtype):
    layer, huge = getattr(nn, name)(*arguments), np.finfo(dtype).max / 2
    x = np.array([-inf, inf, -huge, huge], dtype)
    with warnings.catch_warnings(action="error"):
        reverse = [layer]
        for _ in range(3):
            reverse.append(ta.grad(lambda x, f=reverse[-1]: f(x).sum()))
        with np.errstate(invalid="ignore", over="ignore"):  # of the sum of the values
            orders = [[f(x) for f in reverse], ta.derivatives(layer, x, 3)]
        assert np.isfinite(layer(x).numpy()[2:]).all()
        assert np.isnan(layer(np.array(np.nan, dtype)).item())
    for value, slope, *higher in orders:
        assert_allclose(value.numpy()[:2], np.array(values, dtype), 2 * np.finfo(dtype).eps)
        assert_allclose(slope.numpy(), np.array(slopes * 2, dtype), 1e-6, 1e-8)
        assert_allclose([order.numpy() for order in higher], 0, atol=1e-8)


def test_all_compile_to_native_code():
    if not shutil.which("cc"):
        missing("needs a C compiler")
    layers = [getattr(nn, name)(*arguments) for name, arguments, *_ in LAYERS]
    step = ta.compile(lambda x: [value_and_slope(layer, x) for layer in layers], "native")
    x = np.append(KINKS_AND_TAILS, [-inf, inf]).astype(np.float32)
    step(-x)
    for (name, arguments, *limits), results in zip(LAYERS, step(x)):
        for actual, expected, ends in zip(results, pytorchs(name, arguments, x[:-2]), limits):
            assert_allclose(actual.numpy(), [*expected, *ends], 1e-6, 3e-7, err_msg=name)
    assert step.stats.replays == 1
    nodes = [node._node for node in step.tape(x) if node.op.name != "view"]
    assert all(map(has_native_form, nodes))


def test_float32_gelu_is_as_accurate_as_documented():
    x = np.linspace(-12, 12, 100_000, dtype=np.float32)[::-1]  # strided, and several blocks
    exact = x.astype(np.float64)
    value, slope = value_and_slope(F.gelu, x)
    assert_allclose(value.numpy() / exact, ndtr(exact), 0, 2e-7)
    density = np.exp(-exact * exact / 2) / np.sqrt(2 * np.pi)
    assert_allclose(slope.numpy(), ndtr(exact) + exact * density, 0, 3e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_results_keep_their_digits(dtype):
    x = -np.geomspace(1e-30, 80, 200).astype(dtype)
    exact = x.astype(np.float64)
    expected = [np.logaddexp(0, exact), np.expm1(exact), np.expm1(exact / -100) * -100]
    step = ta.compile(lambda x: [F.softplus(x), F.elu(x), F.celu(x, -100.0)])
    for _ in range(2):  # NumPy's, and then the compiled code's
        assert_allclose([y.numpy() for y in step(x)], expected, 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("slopes", "shape"), [(1, ()), (1, (5,)), (3, (4, 3)), (3, (2, 3, 4, 3))])
def test_prelu(slopes, shape, device):
    check_against_pytorch(
        lambda nn, F: nn.PReLU(slopes), np.array(draws(*shape) - 0.5), compiled=False
    )


@pytest.mark.parametrize("dim", [0, -1])
def test_glu(dim, device):
    check_against_pytorch(lambda nn, F: nn.GLU(dim), draws(4, 3, 6), compiled=False)


@pytest.mark.parametrize(
    ("name", "arguments"), [row[:2] for row in LAYERS if row[0] in ("ReLU", "Tanh", "GELU", "SiLU")]
)
@pytest.mark.parametrize("has_bias", [True, False])
def test_fused_with_a_linear_map(name, arguments, has_bias, device):
    def make(nn, F):
        layer = getattr(nn, name)(*arguments)
        if nn is ta.nn:
            return lambda *operands: activated_linear(*operands, fused_name(layer))
        return lambda *operands: layer(F.linear(*operands))

    operands = draws(2, 3, 5), draws(4, 5, seed=1), draws(4, seed=2) if has_bias else None
    check_against_pytorch(make, *operands, compiled=False)


def test_only_a_stock_activation_is_fused():
    hooked, patched = nn.SiLU(), nn.GELU()
    hooked.register_forward_hook(lambda *_: None)
    patched.forward = F.relu
    others = [hooked, patched, type("Mine", (nn.ReLU,), {})(), nn.Mish(), nn.Linear(1, 1)]
    assert [fused_name(layer) for layer in others] == [None] * 5


@pytest.mark.parametrize("kind", [nn.LeakyReLU, type("Mine", (nn.LeakyReLU,), {})])
def test_a_compiled_call_follows_a_changed_setting(kind):
    layer = kind()
    step = ta.compile(lambda x: layer(x), "replay")
    for layer.negative_slope in (0.5, 0.5, 0.25, 0.125):
        assert step(np.array([-1.0])).item() == -layer.negative_slope


def takes_inplace(name):
    return "inplace" in inspect.signature(getattr(nn, name)).parameters


@pytest.mark.parametrize(("name", "arguments"), [r[:2] for r in LAYERS if takes_inplace(r[0])])
def test_in_place(name, arguments):
    x = ta.tensor(KINKS_AND_TAILS, requires_grad=True)
    layer, y = getattr(nn, name)(*arguments, inplace=True), x * 1
    assert layer(y) is y
    y.sum().backward()
    for actual, expected in zip((y, x.grad), pytorchs(name, arguments, KINKS_AND_TAILS)):
        assert_allclose(actual.numpy(), expected, 1e-7, 1e-15)
    with pytest.raises(RuntimeError, match="leaf"):
        layer(x)


def test_arguments_and_repr_are_pytorchs():
    torch = installed_torch()

    def defaults(f):
        return [(name, p.default) for name, p in inspect.signature(f).parameters.items()][:3]

    for name, arguments, *_ in [*LAYERS, ("GLU", ()), ("PReLU", (2,)), ("ELU", (2.0, True))]:
        ours, theirs = getattr(nn, name), getattr(torch.nn, name)
        assert repr(pickle.loads(pickle.dumps(ours(*arguments)))) == repr(theirs(*arguments))
        assert defaults(ours) == defaults(theirs) or not defaults(ours)
    for name in activations.__all__:
        if inspect.isfunction(theirs := getattr(torch.nn.functional, name)):
            assert defaults(getattr(F, name)) == defaults(theirs)


def test_integers_where_pytorch_takes_them():
    x = np.array([-3, 2, 9], np.int8)
    assert_array_equal(F.relu6(x).numpy(), np.array([0, 2, 6], np.int8), strict=True)
    assert_array_equal(F.hardtanh(x).numpy(), np.array([-1, 1, 1], np.int8), strict=True)
    assert_allclose(F.sigmoid(x).numpy(), 1 / (1 + np.exp([3, -2, -9])))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.gelu(x, "fast"), ValueError, "gelu: approximate is 'fast'"),
        (lambda x: nn.GELU("fast"), ValueError, "GELU: approximate"),
        (lambda x: F.silu(x.astype(int)), TypeError, "silu: got int64"),
        (lambda x: F.relu6(x * 1j), TypeError, "relu6: got complex"),
        (lambda x: F.hardtanh(x, 1, 0), ValueError, "min_val is 1"),
        (lambda x: F.celu(x, 0), ValueError, "alpha is 0"),
        (lambda x: F.softplus(x, 0), ValueError, "beta is 0"),
        (lambda x: F.glu(x), ValueError, "cannot be halved"),
        (lambda x: F.glu(x, 2), IndexError, "glu"),
        (lambda x: F.prelu(x, np.ones(2)), ValueError, "each of the 3 channel"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3)))
