"""Compiled functions inside transforms and around them."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tensorad as ta
from tests.autodiff.modes import MODES

pytestmark = pytest.mark.filterwarnings("ignore:compile. .*C compiler")


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_inside_and_around(mode, device):
    inner = ta.compile(lambda x: x**3 if x > 0 else -4 * x * x)
    outer = ta.compile(mode(mode(inner)))
    assert [outer(x).item() for x in (2.0, -1.0, 3.0, -5.0)] == [12, -8, 18, -8]
    assert outer.stats.replays == 2


@pytest.mark.parametrize("name", sorted(set(MODES) - {"sweep"}))
def test_called_in_another_thread_by_a_transform(name):
    held = [ta.tensor(1.0)]
    passed, captured = ta.compile(lambda x: x * x), ta.compile(lambda: held[0] * held[0])
    for _ in range(3):  # so that each has a plan that must not be used
        passed(ta.tensor(1.0) * 1), captured()

    def f(x):
        held[0][...] = x
        return thread.submit(lambda: passed(held[0] * 1) + 2 * captured()).result()

    with ThreadPoolExecutor(1) as thread, warnings.catch_warnings(action="ignore"):
        assert MODES[name](f)(3.0).item() == 18


def test_a_replayed_call_takes_batches_and_tangents_of_cotangents():
    f, x = ta.compile(lambda x: ta.sin(x) * x[0]), ta.tensor([2.0, 1.0], requires_grad=True)
    y = [f(x) for _ in range(2)][1]
    expected = np.diag(2 * np.cos([2, 1])) + np.outer(np.sin([2, 1]), [1, 0])
    (rows,) = ta.autograd.grad(y, x, np.eye(2), retain_graph=True, is_grads_batched=True)
    np.testing.assert_allclose(rows.numpy(), expected)
    _, row = ta.jvp(
        lambda g: ta.autograd.grad(y, x, g, create_graph=True)[0], (np.zeros(2),), (np.eye(2)[1],)
    )
    np.testing.assert_allclose(row.numpy(), expected[1])
    assert f.stats.replays == 1


def doubled_slope():
    f = ta.custom_vjp(ta.exp)
    f.defvjp(lambda x: (f(x), x), lambda x, g: (2 * g * ta.exp(x),))
    return f


@pytest.mark.parametrize(
    ("make", "factor"), [(doubled_slope, 2), (lambda: ta.checkpoint(ta.exp), 1)]
)
def test_a_rule_or_a_checkpoint_before_backward_runs_eagerly(make, factor):
    f = ta.compile(make())
    with pytest.warns(ta.CompileWarning):
        for at in (0.0, 1.0, 2.0):
            x = ta.tensor(at, requires_grad=True)
            f(x).backward()
            np.testing.assert_allclose(x.grad.item(), factor * np.exp(at))


def test_autograd_grad_sees_how_each_argument_was_made():
    w = ta.tensor(3.0, requires_grad=True)
    f = ta.compile(lambda h: ta.autograd.grad(h * w, w)[0])
    with pytest.warns(ta.CompileWarning, match="autograd.grad"):
        others = [f(ta.tensor(2.0, requires_grad=True) * 1).item() for _ in range(2)]
    assert [*others, f(w * 1).item()] == [2, 2, 6]


def closing_over_an_argument(x, t):
    return ta.primitive(lambda a: a * float(t))(x)


def closing_over_a_loop_variable(x, t):
    for k in (2.0, 3.0):
        x = ta.primitive(lambda a: a * k)(x)  # noqa: B023
    return x * t


def changing_an_option(x, t):
    scaled, options = ta.primitive(lambda o, a: a * o.k), SimpleNamespace(k=2.0)
    y = scaled(options, x)
    options.k = 3.0
    y = y + scaled(options, x)
    options.k = 2.0
    return y * t


@pytest.mark.parametrize(
    "f", [closing_over_an_argument, closing_over_a_loop_variable, changing_an_option]
)
def test_a_primitive_is_not_replayed_with_another_closure(f):
    compiled, x = ta.compile(f), ta.tensor(1.0)
    with pytest.warns(ta.CompileWarning, match="primitive"):
        results = [compiled(x, t).item() for t in (1.0, 2.0, 3.0)]
    assert results == [f(x, t).item() for t in (1.0, 2.0, 3.0)]


def test_dict_keys_that_are_equal_but_of_other_types():
    f = ta.compile(lambda d: ta.ones(1, ta.int8) * next(iter(d)))
    dtypes = [f({key: ta.ones(1)}).dtype for key in (1, 1, 1, 1.0)]
    assert dtypes == [np.int8] * 3 + [np.float64]
