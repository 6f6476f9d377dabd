"""`jvp`, `vjp` and `hvp`: arguments, nesting, mutation and memory."""

import gc
import tracemalloc
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

import tensorad as ta
from tests.autodiff.modes import MODES

Pair = namedtuple("Pair", "left right")


@dataclass
class Params:
    weight: object
    bias: object


def test_containers_in_and_out(device):
    def f(params, pair):
        return {"y": params.weight * pair.left + params.bias["b"], "z": [pair.right**2, 7.0]}

    primals = Params(np.array([1.0, 2.0]), {"a": 0.0, "b": 3.0}), Pair(2.0, 5.0)
    tangents = Params([10, 20], {"b": 1.0, "a": 9.0}), Pair(1.0, 0.5)
    value, tangent = ta.jvp(f, primals, tangents)
    assert value["y"].tolist() == [5, 7] and tangent["y"].tolist() == [22, 43]
    assert [part.item() for part in tangent["z"]] == [5, 0]

    value, pullback = ta.vjp(f, *primals)
    for _ in range(2):
        params, pair = pullback({"z": [1.0, 3.0], "y": np.array([1.0, 10.0])})
        assert params.weight.tolist() == [2, 20] and type(pair) is Pair
        assert [x.item() for x in (*params.bias.values(), *pair)] == [0, 11, 21, 10]


def test_aux_and_integer_results():
    def f(x):
        return (x * x, x.argmax()), {"note": "text", "sum": x.sum()}

    x = np.array([1.0, 3.0])
    _, (tangent, of_index), aux = ta.jvp(f, (x,), (np.ones(2),), has_aux=True)
    assert (tangent.tolist(), of_index.item(), aux["note"], float(aux["sum"])) == (
        [2, 6],
        0,
        "text",
        4,
    )
    _, pullback, aux = ta.vjp(f, x, has_aux=True)
    assert pullback((np.ones(2), None))[0].tolist() == [2, 6] and float(aux["sum"]) == 4


def test_a_float_is_weakly_typed():
    value, tangent = ta.jvp(lambda x: x * ta.ones(2, ta.float32), (2.0,), (1.0,))
    assert value.dtype == tangent.dtype == np.float32


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: ta.jvp(ta.add, (1.0, np.ones(2)), (1.0, np.ones(3))),
            ValueError,
            r"tangent 1 has shape \(3,\), but primal 1 has \(2,\)",
        ),
        (
            lambda: ta.jvp(lambda p: p["w"], ({"w": np.ones(2)},), ({"w": 1.0},)),
            ValueError,
            r"tangent 0\['w'\] has shape",
        ),
        (
            lambda: ta.jvp(lambda p: p["w"], ({"w": 1.0},), ({"v": 1.0},)),
            ValueError,
            "tangent 0 must have the structure",
        ),
        (lambda: ta.jvp(ta.sin, np.ones(1), np.ones(1)), TypeError, r"write \(x,\)"),
        (lambda: ta.jvp(ta.sin, (1.0,), ()), ValueError, "1 primal"),
        (lambda: ta.jvp(ta.add, (1.0, 2), (1.0, 1.0)), TypeError, "primal 1 has dtype int64"),
        (lambda: ta.jvp(ta.sin, (1.0,), (1j,)), TypeError, "tangent 0 is complex"),
        (lambda: ta.jvp(lambda x: x * 1j, (1.0,), (1.0,)), TypeError, "result has dtype complex"),
        (lambda: ta.jvp(float, (1.0,), (1.0,)), TypeError, "silently drop"),
        (lambda: ta.jvp(np.asarray, (np.ones(2),), (np.ones(2),)), TypeError, "silently drop"),
        (
            lambda: ta.vjp(ta.sin, np.ones(2))[1](1.0),
            ValueError,
            r"cotangent has shape \(\), but the result",
        ),
        (
            lambda: ta.hvp(ta.sum, np.ones(2), np.ones(3)),
            ValueError,
            r"hvp: v has shape \(3,\), but x",
        ),
        (
            lambda: ta.hvp(ta.sin, np.ones(2), np.ones(2)),
            TypeError,
            "hvp: the function returned shape",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("outer", "inner"), list(product(MODES, repeat=2)))
def test_no_perturbation_confusion(outer, inner):
    outer, inner = MODES[outer], MODES[inner]
    assert outer(lambda x: x * inner(lambda y: x * y * y)(x))(2.0).item() == 24
    assert outer(lambda x: inner(lambda y: y * y * x)(x) * x)(2.0).item() == 24
    assert outer(lambda x: x * inner(lambda y: x + y)(1.0))(2.0).item() == 1


@pytest.mark.parametrize("names", list(product(MODES, repeat=3)), ids="-".join)
def test_third_derivative_through_writes_in_every_nesting(names):
    def f(x):
        y = ta.zeros(3)
        y[0] = x
        tail = y[1:]
        y[[1, 2]] += ta.sin(x) * y[0]
        tail[1] *= x
        return y.sum()  # x + x sin x + x**2 sin x

    for name in names:
        f = MODES[name](f)
    s, c, x = np.sin(0.7), np.cos(0.7), 0.7
    np.testing.assert_allclose(f(x).item(), -3 * s - x * c + 6 * c - 6 * x * s - x * x * c)


@pytest.mark.parametrize("name", MODES)
def test_results_stay_differentiable_in_what_the_function_read(name):
    w = ta.tensor(3.0, requires_grad=True)
    slope = MODES[name](lambda x: ta.sin(w * x))(0.5)
    assert w.grad is None
    slope.backward()
    np.testing.assert_allclose(w.grad.item(), np.cos(1.5) - 1.5 * np.sin(1.5))
    with ta.no_grad():
        slope = MODES[name](lambda x: ta.sin(w * x))(0.5)
    assert not slope.requires_grad
    np.testing.assert_allclose(float(slope), 3 * np.cos(1.5))
    assert not MODES[name](ta.sin)(0.5).requires_grad


@pytest.mark.parametrize("name", MODES)
def test_what_stops_a_derivative_stops_it_in_every_mode(name):
    def f(x):
        y = x * ta.ones(2)
        with ta.no_grad():
            frozen = [y * 1, y.copy(), y[:1], y[[0]], MODES[name](lambda z: z * x)(1.0)]
            y[1] = x * x
        return (y + y.detach() + y.data + sum(frozen) + ta.skip(ta.exp)(x)).sum()

    assert MODES[name](f)(2.0).item() == 1


def test_the_product_is_differentiable_in_its_vector():
    x, v = np.array([1.0, 2.0]), np.ones(2)
    assert ta.grad(lambda v: ta.hvp(lambda x: (x**3).sum(), x, v).sum())(v).tolist() == [6, 12]
    pullback = ta.vjp(lambda x: x**3, x)[1]
    assert ta.grad(lambda v: pullback(v)[0].sum())(v).tolist() == [3, 12]
    assert ta.jvp(pullback, (v,), (2 * v,))[1][0].tolist() == [6, 24]
    assert ta.vmap(pullback)(np.eye(2))[0].tolist() == [[3, 0], [0, 12]]


@pytest.mark.parametrize("name", MODES)
def test_work_handed_to_another_thread(name):
    with ThreadPoolExecutor(1) as thread:
        assert MODES[name](lambda x: thread.submit(ta.square, x).result())(3.0).item() == 6


def test_arguments_are_left_alone():
    def f(x):
        x *= x
        return x

    x, v = ta.tensor([2.0, 3.0]), ta.ones(2)
    value, tangent = ta.jvp(f, (x,), (v,))
    assert [t.tolist() for t in (x, v, value, tangent)] == [[2, 3], [1, 1], [4, 9], [4, 6]]
    _, same = ta.jvp(lambda x: x, (x,), (v,))
    same[0] = 5
    assert v.tolist() == [1, 1]


def peak_of(call):
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize(
    "run", [lambda f, x: ta.jvp(f, (x,), (x,)), lambda f, x: ta.derivatives(f, x, 2)]
)
def test_memory_does_not_grow_with_a_loop(run):
    w = ta.tensor(0.5, requires_grad=True)

    def peak(steps, factor):
        def f(x):
            for _ in range(steps):
                x = ta.sin(x) * factor - 0.1 * ta.grad(lambda y: ta.tanh(y).sum())(x)
            return x

        return peak_of(lambda: run(f, np.ones(2000)))

    assert peak(100, 0.5) < 1.5 * peak(10, 0.5)
    with ta.no_grad():
        assert peak(100, w) < 1.5 * peak(10, w)


@pytest.mark.parametrize("name", MODES)
def test_a_loop_of_writes_copies_nothing(name):
    def allocations(steps):
        def f(t):
            y = t * ta.ones(2**15)
            for i in range(1, steps):
                y[i] = ta.sin(y[i - 1]) * y[i]
            return y.sum()

        before = ta.memory.stats()
        MODES[name](f)(0.5)
        after = ta.memory.stats()
        return after.allocations + after.reuses - before.allocations - before.reuses

    assert allocations(40) == allocations(10)


@pytest.mark.parametrize("name", MODES)
def test_an_unused_result_is_freed_without_the_collector(name):
    w = ta.ones(2**15).requires_grad_()
    gc.collect()
    gc.disable()
    try:
        before = ta.memory.stats().bytes_in_use
        assert MODES[name](lambda x: ta.tanh(ta.exp(w * x)).sum())(0.5).requires_grad
        assert ta.memory.stats().bytes_in_use == before
    finally:
        gc.enable()


@pytest.mark.parametrize("name", MODES)
def test_state_that_a_function_keeps_does_not_pin_old_graphs(name):
    workspace, state = ta.zeros(2**15), {"guess": ta.ones(2**15)}

    def f(x):
        workspace[1:] = ta.sin(x * state["guess"][1:]) + 0 * workspace[1:]
        state["guess"] = ta.cos(0 * x * state["guess"])
        return workspace[1]

    held = []
    for _ in range(6):
        slope = MODES[name](f)(0.5)
        held.append(ta.memory.stats().bytes_in_use)
        assert not slope.requires_grad and not workspace.requires_grad
        np.testing.assert_allclose(slope.item(), np.cos(0.5))
    assert held[-1] == held[len(held) // 2]


def test_none_is_an_empty_container():
    def f(p):
        return p["w"] ** 2, None

    point = {"w": 3.0, "b": None}
    assert ta.grad(lambda p: f(p)[0])(point) == {"w": 6, "b": None}
    assert ta.jvp(f, (point,), (point,))[1] == (18, None)
    assert ta.jacobian(f)(point) == ({"w": 6, "b": None}, None)


@pytest.mark.parametrize("name", MODES)
def test_deepcopy_and_stop_gradient_of_containers(name):
    def f(x):
        tree = {"a": (x * x, ta.ones(2))}
        return deepcopy(tree)["a"][0] + ta.stop_gradient(tree)["a"][0] * x

    assert MODES[name](f)(3.0).item() == 15


def test_a_pullback_outlives_the_transform_that_it_was_made_in():
    def loss(x):
        y, pullback = ta.vjp(lambda x: ta.sin(x) + x, x)
        return y, pullback

    _, pullback = ta.grad(loss, has_aux=True)(0.5)
    np.testing.assert_allclose(pullback(1.0)[0].item(), np.cos(0.5) + 1)


@pytest.mark.parametrize("name", MODES)
def test_a_pullback_made_under_no_grad_is_differentiable_in_its_cotangent_alone(name):
    def f(a):
        with ta.no_grad():
            _, pullback = ta.vjp(lambda x: x * x * a, 1.0)
        return pullback(a)[0]

    assert MODES[name](f)(3.0).item() == 6
