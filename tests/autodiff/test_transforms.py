"""`grad` and `value_and_grad`."""

import dataclasses
from collections import namedtuple

import numpy as np
import pytest

import tensorad as ta
from tensorad import grad, value_and_grad

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float
    rest: dict


def test_containers_keep_their_structure_and_unused_inputs_get_zeros(device):
    tree = Settings(2.0, {"pair": Pair(np.ones(2, np.float32), [ta.tensor(3.0)]), "unused": (1.0,)})
    result = grad(lambda s: s.rate * s.rest["pair"].first.sum() * s.rest["pair"].second[0])(tree)
    assert type(result) is Settings and type(result.rest["pair"]) is Pair
    first, (second,) = result.rest["pair"]
    assert (result.rate.item(), first.tolist(), second.item()) == (6, [6, 6], 4)
    assert first.dtype == np.float32 and result.rest["unused"][0].item() == 0


@pytest.mark.parametrize(
    ("argnums", "expected"), [(1, 20), (-1, 20), (np.int64(0), 15), ((1, 0), [20, 15]), ([0], [15])]
)
def test_argnums(argnums, expected):
    result = grad(lambda x, y, *, k: k * x * y, argnums)(4.0, 3.0, k=5)
    assert isinstance(result, tuple) == isinstance(expected, list)
    assert ta.tensor(result).tolist() == expected


def test_one_tensor_as_two_arguments_and_as_a_captured_value():
    x = ta.tensor(3.0, requires_grad=True)
    assert [g.item() for g in grad(lambda a, b: a * b * b * x, (0, 1))(x, x)] == [27, 54]


def test_has_aux():
    def f(x):
        return x * x, {"twice": 2 * x, "note": "text"}

    (value, extra), slope = value_and_grad(f, has_aux=True)(3.0)
    assert (float(value), float(extra["twice"]), extra["note"], float(slope)) == (9, 6, "text", 6)
    assert grad(lambda x: grad(f, has_aux=True)(x)[1]["twice"] ** 2)(3.0).item() == 24


def test_out_is_filled_and_returned(device):
    out = (np.zeros(2, np.float32), ta.zeros(()))
    assert grad(lambda x, y: (x * y).sum(), (0, 1))(np.ones(2), 3.0, out=out) is out
    assert (out[0].tolist(), out[1].item()) == ([3, 3], 2)


@pytest.mark.parametrize(
    ("second", "error"),
    [(np.zeros(3), ValueError), (np.zeros((), int), TypeError), ([np.zeros(())], ValueError),
     (np.broadcast_to(0.0, ()), ValueError)],
)  # fmt: skip
def test_bad_out_changes_nothing(second, error):
    first = np.zeros(())
    with pytest.raises(error, match="out="):
        grad(ta.multiply, (0, 1))(2.0, 3.0, out=(first, second))
    assert first == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grad(ta.sin)(1), "only real floating"),
        (lambda: grad(ta.sum)(np.ones(2, complex)), "only real floating"),
        (lambda: grad(ta.sum)(["a"]), "holds a str"),
        (lambda: grad(ta.sin)(np.ones(2)), r"shape \(2,\)"),
        (lambda: grad(lambda x: x > 0)(1.0), "dtype bool"),
        (lambda: grad(lambda x: (x, x))(1.0), "has_aux=True"),
        (lambda: grad(lambda x: None)(1.0), "NoneType"),
        (lambda: grad(ta.sin, has_aux=True)(1.0), "must return"),
        (lambda: grad(ta.sin, 1)(1.0), "argnums"),
        (lambda: grad(3), "expected a function"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(
    "f",
    [
        lambda x, a: a * x,
        lambda x, a: (2 * x - 1) ** 2 / -x + a,
        lambda x, a: np.where(a > 0, x, a),
        lambda x, a: np.maximum(x, a),
        lambda x, a: np.clip(a, x, 5),
        lambda x, a: np.sin(x) * a,
        lambda x, a: x * np.float32(2) + a,
        lambda x, a: x * a.astype(np.int8),
    ],
)
def test_a_float_argument_promotes_as_a_python_float(f, device):
    array = np.array([1, 2], np.float32)

    def traced(x):
        result = f(x, ta.tensor(array))
        return result.sum(), result

    slope, result = grad(traced, has_aux=True)(1.5)
    assert result.dtype == f(1.5, array).dtype and slope.dtype == np.float64
    np.testing.assert_allclose(result.numpy(), f(1.5, array), rtol=1e-6)


def test_python_control_flow():
    def power(x, n):
        return 1.0 if n == 0 else x * power(x, n - 1)

    def f(x):
        while x < 10:
            x = power(x, 2)
        return x

    assert [grad(f)(x).item() for x in (2.0, 4.0, 11.0)] == [32, 8, 1]
    assert grad(power)(2.0, 0).item() == 0


def test_high_orders():
    f = lambda x: ta.exp(2 * x)  # noqa: E731
    for order in range(1, 6):
        f = grad(f)
        assert f(0.0).item() == 2**order


def test_under_no_grad_it_works_and_gives_constants():
    w = ta.tensor(3.0, requires_grad=True)
    with ta.no_grad():
        value, slope = value_and_grad(grad(lambda x: w * x**3))(2.0)
    assert (value.item(), slope.item()) == (36, 36)
    assert not value.requires_grad and not slope.requires_grad


def test_no_grad_and_stop_gradient_inside():
    def f(x):
        with ta.no_grad():
            constant = x * x
        return x * constant * ta.stop_gradient(x)

    assert grad(f)(2.0).item() == 8
    assert grad(grad(f))(2.0).item() == 0


@pytest.mark.parametrize("computed", [False, True])
def test_results_stay_differentiable_in_what_the_function_read(computed, device):
    w, x = ta.tensor(3.0, requires_grad=True), ta.tensor(2.0, requires_grad=True)
    k = w * 1 if computed else w
    value, slope = value_and_grad(lambda t: k * k * t**3)(x)
    assert w.grad is None and x.grad is None
    (value + slope).backward()
    assert (w.grad.item(), x.grad.item()) == (6 * 8 + 6 * 12, 9 * 12 + 9 * 12)


def test_a_captured_graph_survives_the_transform():
    w = ta.tensor(3.0, requires_grad=True)
    square = w * w
    with ta.no_grad():
        grad(lambda x: x * square)(1.0)
    square.backward()
    assert w.grad.item() == 6


@pytest.mark.parametrize(
    "make",
    [np.array, ta.tensor, lambda x: ta.tensor(x, requires_grad=True), lambda x: ta.tensor(x)[:]],
)
def test_writes_to_an_argument_never_reach_the_caller(make):
    def f(x):
        x[0] = x[1]
        x *= x
        return x.sum()

    x = make([1.0, 3.0])
    assert grad(f)(x).tolist() == [0, 12]
    assert x.tolist() == [1, 3]


def test_gradients_are_independent_of_each_other():
    first, second = grad(lambda x, y: (x + y).sum(), (0, 1))(np.ones(2), np.ones(2))
    first[0] = 5
    assert (first.tolist(), second.tolist()) == ([5, 1], [1, 1])


def test_a_value_that_leaks_out_is_a_constant_afterwards():
    leaked = []

    def failing(x):
        leaked.append(x * x)
        raise KeyError

    with pytest.raises(KeyError):
        grad(failing)(3.0)
    grad(lambda x: leaked.append(x * x) or leaked[-1])(3.0)
    assert [float(value) for value in leaked] == [9, 9]
    assert [grad(ta.multiply)(1.0, value).item() for value in leaked] == [9, 9]
    assert [float(grad(ta.multiply)(1.0, value)) for value in leaked] == [9, 9]
