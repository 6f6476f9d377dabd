"""One compiled step serves every solve that does the same ops, and never a solve that differs."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import tensorad as ta
from tensorad import nn, optim
from tensorad.integrate import _system, odeint
from tests.integrate.systems import SOLVERS


@pytest.fixture
def builds(monkeypatch):
    """Give the list of the steps that are compiled."""
    built, build = [], _system.build
    monkeypatch.setattr(_system, "build", lambda *args: built.append(args) or build(*args))
    return built


def test_new_step_counts_values_and_functions_compile_nothing(builds):
    calls = []

    def slope(k, end, tolerance):
        def f(y, t):
            calls.append(end)
            return ta.stack([y[1], -k * y[0] * (1 + 0 * end)])

        t = np.linspace(0, end, int(end) + 1)
        return ta.grad(lambda y0: odeint(f, y0, t, rtol=tolerance)[-1, 0])(np.array([0.0, 1.0]))

    for k, end, tolerance in [(1.0, 1.0, 1e-6), (4.0, 30.0, 1e-8), (0.3, 7.0, 1e-7)]:
        expected = [np.cos(k**0.5 * end), np.sin(k**0.5 * end) / k**0.5]
        assert_allclose(slope(k, end, tolerance).numpy(), expected, rtol=1e-5)
        assert len(builds) == 2  # the step and its adjoint
        assert calls.count(end) == 2


def test_what_f_reads_is_never_stale():
    state = {"number": 1.0, "array": np.ones(1), "tensor": ta.ones(1), "power": 1, "flip": False}

    def f(y, t):
        rate = state["number"] * state["array"] * state["tensor"] * t ** state["power"]
        return -rate if state["flip"] else rate

    def last():
        return odeint(f, [0.0], [0, 1])[1].item()

    assert last() == pytest.approx(1 / 2)
    state["array"] *= 2
    state["tensor"] *= 3
    assert last() == pytest.approx(3)
    for key, value, expected in [("number", 2.0, 6), ("power", 2, 4), ("flip", True, -4)]:
        state[key] = value
        assert last() == pytest.approx(expected)


def test_a_cached_step_holds_none_of_the_users_objects():
    def solved():
        model = nn.Linear(2, 2)
        odeint(lambda y, t: model(y), ta.ones(2, ta.float32), [0, 1]).sum().backward()
        return weakref.ref(model), weakref.ref(model.weight)

    references = solved()
    gc.collect()
    assert [alive() for alive in references] == [None, None]


j0 = ta.primitive(scipy.special.j0)


@pytest.mark.parametrize(
    ("f", "expected", "reason"),
    [
        (lambda y, t: 1.0 if t < 0.5 else 3.0, 2, "branches on a value"),
        (lambda y, t: np.interp(t.item(), [0, 1], [0, 4]), 2, r"uses item()"),
        (lambda y, t: j0(t), 0.9197304101, "primitive j0"),
        (lambda y, t: 1 + 1e-12 * np.random.default_rng().normal(), 1, "something else each time"),
        (lambda y, t: 1 + 1e-12 * ta.random.normal(), 1, "draws random numbers"),
    ],
)
def test_a_function_without_a_program_runs_op_by_op(f, expected, reason):
    before = odeint.stats.eager_calls
    assert odeint(f, 0.0, [0, 1])[1].item() == pytest.approx(expected, rel=1e-4)
    assert odeint.stats.eager_calls == before + 1
    assert any(reason in each for each in odeint.stats.reasons)


def test_a_tensor_that_f_keeps_between_calls_is_not_taken_for_a_constant():
    guesses = [ta.tensor(1.0)]

    def root(y, t):
        for _ in range(3):  # Newton's method, from the last call's answer
            guesses[0] = (guesses[0] + y / guesses[0]) / 2
        return guesses[0]

    assert odeint(root, 1.0, [0, 10])[1].item() == pytest.approx(36, rel=1e-4)


def test_work_in_another_thread_is_not_taken_for_a_constant():
    with ThreadPoolExecutor(1) as pool:
        found = odeint(lambda y, t: pool.submit(lambda: -y).result(), 1.0, [0, 1])
    assert found[1].item() == pytest.approx(np.exp(-1), rel=1e-5)


def test_threads_share_a_step():
    def slope(k):
        return ta.grad(lambda k: odeint(lambda y, t: -k * y * y, 1.0, [0, 1])[1])(k).item()

    rates = np.linspace(0.5, 4, 16).tolist()
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(slope, rates)), -1 / (1 + np.array(rates)) ** 2, rtol=1e-4)


def test_detect_anomaly_names_the_op_in_f():
    with ta.detect_anomaly(), np.errstate(all="ignore"), pytest.raises(FloatingPointError) as error:
        odeint(lambda y, t: ta.sqrt(0.5 - t), 0.0, [0, 1])
    assert "sqrt made a NaN" in str(error.value)


@pytest.mark.parametrize("name", ["compiled", "rk4"])
def test_a_compiled_function_follows_its_arguments(device, name):
    slope = ta.compile(ta.grad(lambda k, t: SOLVERS[name](lambda y, t: -k * y, 1.0, t)[1]))
    ends = (0.03, 0.04, 0.035) if name == "rk4" else (0.03, 0.1, 0.5)
    for k, end in zip((1.0, 2.0, 0.5), ends):
        assert slope(k, np.array([0, end])).item() == pytest.approx(-end * np.exp(-k * end))
    assert (slope.stats.recordings, slope.stats.replays) == (1, 2)
    with pytest.raises(ValueError, match="must be finite"):
        slope(1.0, np.array([0, np.nan]))


def test_a_compiled_training_step_records_once_whatever_the_step_count():
    def train(wrap):
        ta.random.seed(0)
        model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2)).to(dtype=ta.float64)
        opt = optim.SGD(model.parameters(), lr=0.01)

        @wrap
        def step(y0, t):
            opt.zero_grad()
            first = odeint(lambda y, t: model(y), y0, t)
            loss = (odeint(lambda y, t: model(y), first[-1], t) ** 2).mean()
            loss.backward()
            opt.step()
            return loss

        return step, [step(np.eye(2) * end, np.array([0.0, end])).item() for end in (0.1, 3, 1, 2)]

    (step, found), (_, expected) = train(ta.compile), train(lambda f: f)
    assert_allclose(found, expected, rtol=1e-9)
    assert (step.stats.recordings, step.stats.replays) == (1, 3)


def test_a_failed_solve_in_a_replay_raises_the_eager_error():
    last = ta.compile(lambda y0: odeint(lambda y, t: y * y, y0, [0, 1])[1])
    assert last(0.5).item() == pytest.approx(1, rel=1e-5)
    with pytest.raises(RuntimeError, match=r"reached only t = 0\.5"):
        last(2.0)
