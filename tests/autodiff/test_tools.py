"""`autograd.grad`, `functional_call`, `detect_anomaly`, `check_grads` and the SciPy glue."""

import inspect

import numpy as np
import pytest
from scipy.optimize import minimize, rosen, rosen_der

import tensorad as ta
from tensorad import nn
from tensorad._core.node import ancestors
from tensorad.autograd import grad
from tests.autodiff.modes import MODES
from tests.autodiff.test_jacobians import rosenbrock

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:compile. .*C compiler")


def leaf(values):
    return ta.tensor(values, requires_grad=True)


def test_autograd_grad_in_leaves_and_intermediates(device):
    x, unused = leaf([1.0, 2.0]), leaf(1.0)
    h = x * x
    twin = h.copy()
    outputs = (3 * h + twin * x).sum(), h
    found = grad(
        outputs, (x, h, twin, unused), (None, [1, 10]), retain_graph=True, allow_unused=True
    )
    assert [part.tolist() for part in found[:3]] == [[11, 64], [5, 15], [1, 2]] and found[3] is None
    assert x.grad is None and not found[0].requires_grad
    assert grad(h, x, np.eye(2), True, is_grads_batched=True)[0].tolist() == [[2, 0], [0, 4]]
    assert grad(outputs[0], unused, materialize_grads=True)[0].item() == 0


def test_autograd_grad_in_columns_as_physics_informed_networks_take_it():
    points, w = leaf([[1.0, 2.0], [3.0, 4.0]]), leaf(2.0)
    x, t = points[:, :1], points[:, 1:]
    u = w * x.reshape(-1) ** 3 * t[:, 0]
    (u_x,) = grad(u, x, ta.ones_like(u), create_graph=True)
    (u_xx,) = grad(u_x, x, ta.ones_like(u_x), create_graph=True)
    assert u_xx.tolist() == [[24], [144]]
    u_xx.sum().backward()
    assert w.grad.item() == 84


def test_autograd_grad_frees_only_its_own_path():
    x = leaf(2.0)
    h = ta.exp(x)
    y = h * h
    np.testing.assert_allclose(grad(y, h)[0].item(), 2 * np.exp(2))
    np.testing.assert_allclose(grad(h, x)[0].item(), np.exp(2))
    with pytest.raises(RuntimeError):
        grad(y + 1, x, allow_unused=True)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_autograd_grad_is_a_constant_unless_it_creates_a_graph(mode):
    w = leaf(3.0)
    assert mode(lambda x: grad(x * w * w, w, create_graph=True)[0])(1.0).item() == 6
    assert mode(lambda x: x + grad(x * w * w, w, retain_graph=True)[0])(1.0).item() == 1


def test_autograd_grad_in_a_loop_looks_at_one_step(monkeypatch):
    sizes = []

    def counted(*args):
        sizes.append(len(found := ancestors(*args)))
        return found

    monkeypatch.setattr("tensorad._autodiff.computed.ancestors", counted)
    q = leaf(1.0)
    for _ in range(20):
        q = q - 0.1 * grad(q * q, q, create_graph=True)[0]
    q.backward()
    assert max(sizes) == sizes[1]


def test_autograd_grad_under_vmap():
    w = leaf([1.0, 2.0])
    each = ta.vmap(lambda x: grad((w @ x) ** 2, w)[0])(np.eye(2))
    assert each.tolist() == [[2, 0], [0, 4]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: grad(x * x, x), ValueError, "grad_outputs= of the same shape"),
        (lambda x: grad(x * x, x, np.ones(3)), ValueError, "grad_outputs: got shape"),
        (lambda x: grad([x.sum()], x, [None, None]), ValueError, "2 grad_outputs for 1"),
        (lambda x: grad(x.sum(), [x, leaf(1.0)]), RuntimeError, r"inputs\[1\].*allow_unused"),
        (lambda x: grad(x.sum(), x.detach()), RuntimeError, r"inputs\[0\] does not require"),
        (lambda x: grad(x.sum(), [np.ones(2)]), TypeError, "expected a tensor"),
        (lambda x: grad(x.sum(), ta.broadcast_to(x, (2, 2))), ValueError, "broadcast"),
    ],
)
def test_autograd_grad_refuses(call, error, message):
    with pytest.raises(error, match=message):
        call(leaf([1.0, 2.0]))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Parameter(2.0)
        self.register_buffer("shift", 1.0)

    def forward(self, x, power=1):
        return (self.first * self.second * x + self.shift) ** power


def test_functional_call_follows_ties_and_leaves_the_module_as_it_was():
    module = Tied()
    slope = ta.grad(lambda p: ta.functional_call(module, p, 5.0, power=2))(
        {"first": 3.0, "shift": 0.0}
    )
    assert [part.item() for part in slope.values()] == [2 * 45 * 30, 90]
    with pytest.raises(TypeError):
        ta.functional_call(module, {"first": 3.0})
    assert module(1.0).item() == 5 and module.first.grad is None and module.first is module.second
    with pytest.raises(
        ValueError, match=r"third is not in the module; first has shape \(2,\).*tied"
    ):
        ta.functional_call(module, {"first": np.ones(2), "second": 1.0, "third": 1.0}, 1.0)


def test_functional_call_follows_a_stored_view():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(ta.ones((2, 3)))
            self.transposed = self.weight.T

        def forward(self, x):
            return (self.transposed @ x).sum()

    module, x = Decoder(), np.array([1.0, 2.0])
    slope = ta.grad(lambda w: ta.functional_call(module, {"weight": w}, x))(np.ones((2, 3)))
    assert slope.tolist() == [[1, 1, 1], [2, 2, 2]] and module(x).item() == 9
    with pytest.raises(TypeError, match="one by one"):
        ta.functional_call(module, {}, (x,))


def test_functional_call_maps_over_an_ensemble_and_compiles():
    layer, weights = nn.Linear(2, 1, bias=False), np.float32([[[1, 2]], [[3, 4]]])
    run = ta.compile(ta.vmap(lambda w: ta.functional_call(layer, {"weight": w}, [1.0, 10.0])))
    assert [run(w).tolist() for w in (weights, 2 * weights)] == [[[21], [43]], [[42], [86]]]
    assert run.stats.replays == 1


def line_of(function, offset):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def nan_in_the_value(x):
    y = x - 3
    return ta.log(y).sum()


def nan_in_the_slope(x):
    y = (-2.0) ** x
    return y.sum()


@pytest.mark.parametrize(
    "run",
    [
        lambda f, x: ta.grad(f)(x),
        lambda f, x: f(leaf(x)).backward(),
        lambda f, x: ta.jvp(f, (x,), (x,)),
        lambda f, x: ta.derivatives(f, x, 2),
        lambda f, x: ta.vmap(ta.grad(f))(x),
        lambda f, x: ta.compile(ta.grad(f))(x),
    ],
)
def test_detect_anomaly_names_the_op_and_the_line(run, device):
    x = np.array([4.0, 2.0])
    cases = [
        (nan_in_the_value, "log made a NaN", 2),
        (nan_in_the_slope, "derivative of power is NaN", 1),
    ]
    for f, what, offset in cases:
        with pytest.raises(FloatingPointError, match=what) as caught, ta.detect_anomaly():
            run(f, x)
        assert line_of(f, offset) in str(caught.value)
        run(f, x)


def test_detect_anomaly_passes_a_nan_that_changes_nothing():
    with ta.detect_anomaly():
        assert ta.grad(ta.nansum)(np.array([np.nan, 1.0])).tolist() == [0, 1]
        assert ta.grad(lambda x: (x**0.0 + 0 * ta.sqrt(x)).sum())(np.zeros(1)).tolist() == [0]
        with pytest.raises(FloatingPointError, match="add was given a NaN"):
            ta.tensor([np.nan]) + 1


def test_detect_anomaly_inside_a_compiled_function_is_not_replayed_away():
    @ta.compile
    def f(x):
        with ta.detect_anomaly():
            return ta.log(x)

    with pytest.warns(ta.CompileWarning, match="detect_anomaly"):
        f(np.ones(1))
    with pytest.raises(FloatingPointError):
        f(-np.ones(1))


def wrong_by(first, second=1.0):
    """Return a * sin(b), with its first or second derivative in b off by these factors."""
    slope = ta.custom_jvp(ta.cos)
    slope.defjvp(lambda p, t: (slope(*p), -second * ta.sin(*p) * t[0]))
    sine = ta.custom_jvp(ta.sin)
    sine.defjvp(lambda p, t: (sine(*p), first * slope(*p) * t[0]))
    return lambda a, b: a * sine(b)


@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1.001), (np.float32, 1.2)])
@pytest.mark.parametrize("modes", [("fwd",), ("rev",)])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_check_grads_finds_small_errors_at_any_scale(dtype, error, modes, scale, device):
    args = np.array([1, 2, 3], dtype), np.array([0.5, 1, 2], dtype)

    def check(f, order):
        ta.check_grads(lambda a, b: f(a, b) * scale, args, order, modes)

    check(wrong_by(1.0), 2)
    check(wrong_by(1.0, error), 1)
    with pytest.raises(AssertionError, match=r": \w+ mode in argument 1"):
        check(wrong_by(error), 1)
    with pytest.raises(AssertionError, match=r"over \w+ mode in argument 1"):
        check(wrong_by(1.0, error), 2)


def test_check_grads_on_trees_draws_nan_and_dropped_derivatives():
    state = ta.random.get_state().tolist()
    ta.check_grads(
        lambda p: {"y": p["a"] ** 3 * ta.random.normal(size=3), "n": 1}, ({"a": 2.0},), 3
    )
    ta.check_grads(lambda x: x**5, (0.0,))
    ta.check_grads(ta.log, (np.array([1e-2, 1e6]),))
    ta.check_grads(rosenbrock, (np.ones(50),))
    ta.check_grads(lambda x: ta.sin(x) ** 2 + ta.cos(x) ** 2, (np.linspace(0, 3, 9),))
    assert ta.random.get_state().tolist() == state
    for f in (lambda x: x * x.detach(), lambda x: ta.sqrt(-x)):
        with pytest.raises(AssertionError):
            ta.check_grads(f, (2.0,))
    with pytest.raises(TypeError, match=r"Write \(x,\)"):
        ta.check_grads(ta.sin, np.ones(2))


def test_ravel_tree(device):
    vector, unravel = ta.ravel_tree(
        {"z": (3.0, np.arange(2)), "w": np.float32([[1, 2]]), "x": None}
    )
    assert vector.tolist() == [1, 2, 3, 0, 1] and vector.dtype == np.float64
    tree = unravel(vector)
    assert (tree["w"].dtype, tree["w"].shape, tree["z"][1].dtype) == (
        np.float32,
        (1, 2),
        np.int64,
    )
    tree["w"][0, 0] = 9
    assert vector[0] == 1
    slope = ta.grad(lambda v: unravel(v)["w"].sum() * unravel(v)["z"][0])(vector)
    assert slope.tolist() == [3, 3, 3, 0, 0]
    with pytest.raises(ValueError, match=r"expected \(5,\)"):
        unravel(np.ones(4))


def test_scipy_objective():
    objective, x = ta.scipy_objective(lambda x, k: k * rosenbrock(x)), np.linspace(-1, 1, 5)
    value, gradient = objective(x, 2.0)
    assert type(value) is float and gradient.dtype == np.float64
    np.testing.assert_allclose([value, *gradient], [2 * rosen(x), *2 * rosen_der(x)])
    np.testing.assert_allclose(minimize(objective, x, (3.0,), jac=True).x, np.ones(5), 1e-5)
    assert objective.stats.recordings == 1 and objective.stats.replays > 20


def test_scipy_objective_of_a_float32_model():
    layer = nn.Linear(1, 1)
    start, unravel = ta.ravel_tree({"weight": layer.weight.detach()})
    loss = ta.scipy_objective(lambda v: (ta.functional_call(layer, unravel(v), [2.0]) ** 2).sum())
    best = minimize(loss, start, jac=True).x
    np.testing.assert_allclose(best, -layer.bias.numpy() / 2, 1e-5)
