"""Solutions against SciPy and closed forms, and what is refused."""

import re
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
from tensorad.integrate import odeint
from tests.integrate.systems import RATES, START, branching, by_scipy, predators


def decay(y, t):
    return -y


@pytest.mark.parametrize("t", [np.linspace(0, 2, 41), np.array([1, 0.5, -0.25]), np.arange(3)])
def test_agrees_with_scipy(solve, t):
    expected = by_scipy(predators, START, t, RATES)
    assert_allclose(solve(predators, START, t, (RATES,)).numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize("rtol", [1e-3, 1e-6, 1e-9, 1e-12])
def test_the_error_follows_the_tolerance(rtol):
    t = np.linspace(0, 3, 200)
    found = odeint(predators, START, t, (RATES,), rtol=rtol, atol=rtol).numpy()
    assert rtol / 100 < abs(found - by_scipy(predators, START, t, RATES)).max() < 50 * rtol


def test_rk4_is_the_classical_rule_in_the_fewest_equal_steps():
    def factor(h):
        return 1 - h + h**2 / 2 - h**3 / 6 + h**4 / 24

    found = odeint(decay, 1.0, [0, 0.1 * 3, 0.55], method="rk4", step_size=0.1)
    middle = factor(0.1) ** 3
    assert_allclose(found.numpy(), [1, middle, middle * factor(0.25 / 3) ** 3], rtol=1e-14)


def test_the_first_state_is_exact_and_times_may_repeat(solve):
    found = solve(decay, np.array([0.1, 0.7]), [1, 1, 2, 2, 3]).numpy()
    assert_array_equal(found[:2], [[0.1, 0.7]] * 2)
    assert_allclose(found[2:], np.exp([[-1], [-1], [-2]]) * [0.1, 0.7], rtol=1e-6)
    assert solve(decay, [3.0], [5.0]).tolist() == [[3.0]]


def test_a_result_does_not_depend_on_the_times_before_the_last():
    few, many = (odeint(predators, START, t, (RATES,)) for t in ([0, 1, 4], np.arange(33) / 8))
    assert_array_equal(few.numpy(), many.numpy()[[0, 8, 32]])


def test_f_is_not_called_past_the_last_time(adaptive):
    found = adaptive(lambda y, t: (1 - t) ** 2.5, 0, [0, 1])
    assert_allclose(found.numpy(), [0, 1 / 3.5], rtol=1e-6)


def test_a_state_may_be_a_container(solve):
    Pair = namedtuple("Pair", "x v")

    def f(y, t):
        return {"grid": -y["grid"], "pair": Pair(y["pair"].v, -y["pair"].x), "none": y["none"]}

    y0 = {"pair": Pair(0.0, 1), "none": np.zeros((0, 2)), "grid": np.ones((2, 3), np.float32)}
    found = solve(f, y0, [0.0, 1.0])
    assert found["grid"].dtype == np.float32 and found["none"].shape == (2, 0, 2)
    assert_allclose(found["grid"][1].numpy(), np.full((2, 3), np.exp(-1)), rtol=1e-5)
    assert_allclose([part[1].item() for part in found["pair"]], [np.sin(1), np.cos(1)], rtol=1e-6)


def test_a_state_may_be_complex(solve):
    found = solve(lambda y, t: 2j * y, np.array([1 + 0j]), [0, 1])
    assert_allclose(found.numpy()[1], np.exp(2j), rtol=1e-6)


def test_float32_stays_float32_in_f():
    def f(y, t):
        assert y.dtype == t.dtype == np.float32
        return -t * y

    for options in ({}, {"method": "rk4", "step_size": 0.05}):
        found = odeint(f, np.ones(2, np.float32), ta.tensor([0, 2], ta.float32), **options)
        assert found.dtype == np.float32
        assert_allclose(found.numpy()[1], np.exp(-2), rtol=1e-5)


def test_a_float32_state_does_not_round_the_times(solve):
    found = solve(lambda y, t: ta.cos(t - 1.7e9), np.float32(0), [1.7e9, 1.7e9 + 1])
    assert found.dtype == np.float32 and found[1].item() == pytest.approx(np.sin(1), rel=1e-5)


def test_f_may_write_its_state_and_reuse_a_workspace(solve):
    out, y0 = ta.zeros(2), np.array([0.0, 1.0])

    def f(y, t):
        y[0] *= -1
        out[0], out[1] = y[1], y[0]
        return out

    assert_allclose(solve(f, y0, [0, 1]).numpy()[1], [np.sin(1), np.cos(1)], rtol=1e-6)
    assert y0.tolist() == [0, 1]


def test_f_may_be_plain_numpy(solve):
    found = solve(lambda y, t: np.array([y[1], -float(y[0])]), [0.0, 1.0], [0, 1])
    assert_allclose(found.numpy()[1], [np.sin(1), np.cos(1)], rtol=1e-6)


def test_a_switch_in_time_is_resolved(adaptive):
    found = adaptive(lambda y, t: ta.where(t < 1, 1.0, -2.0), 0.0, [0, 3])
    assert_allclose(found[1].item(), -3, rtol=1e-5)


def test_on_each_device(device, solve):
    rate = ta.tensor([1.0, 2.0], requires_grad=True)
    found = solve(lambda y, t: -rate * y, [1.0, 3.0], [0, 0.1])
    found[1].sum().backward()
    assert found.device == device
    assert_allclose(found.numpy()[1], [1, 3] * np.exp([-0.1, -0.2]), rtol=1e-6)
    assert_allclose(rate.grad.numpy(), [-0.1, -0.3] * np.exp([-0.1, -0.2]), rtol=1e-6)


def time_reached(error):
    return float(re.search(r"t = ([-+.e\d]*\d)", str(error.value))[1])


@pytest.mark.parametrize("wrap", [lambda f: f, branching])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_diverging_solution_raises_at_its_pole(wrap, sign):
    with pytest.raises(RuntimeError, match="diverges") as error:
        odeint(wrap(lambda y, t: sign * y * y), 1.0, [0, 2 * sign], rtol=1e-4)
    assert time_reached(error) == pytest.approx(sign, abs=1e-3)


def test_an_overflow_raises_and_is_never_returned():
    with pytest.raises(RuntimeError, match="diverge") as error:
        odeint(lambda y, t: 1e37 + 0 * t, np.float32(0), [0, 100], max_steps=500)
    assert time_reached(error) == pytest.approx(np.finfo(np.float32).max / 1e37, rel=1e-3)


def test_a_stiff_system_raises_with_the_time_reached(adaptive):
    with pytest.raises(RuntimeError, match=r"max_steps=100 .* stiff") as error:
        adaptive(lambda y, t: -1e6 * (y - np.cos(t)), 1.0, [0, 1], max_steps=100, rtol=1e-6)
    assert 1e-4 < time_reached(error) < 4e-4  # stability allows steps of 3.3e-6


def test_a_nan_from_f_raises_where_it_begins(adaptive):
    with pytest.raises(RuntimeError, match="not finite") as error:
        adaptive(lambda y, t: ta.where(t < 0.5, 1.0, np.nan), 1.0, [0, 1])
    assert time_reached(error) == pytest.approx(0.5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rk4_raises_when_it_diverges_or_has_too_many_steps():
    with pytest.raises(RuntimeError, match=r"t = 0.5, but the state at 2 is not finite"):
        odeint(lambda y, t: y * y, 1.0, [0, 0.5, 2], method="rk4", step_size=0.05)
    with pytest.raises(RuntimeError, match="more than max_steps=100,000"):
        odeint(decay, 1.0, [0, 1], method="rk4", step_size=1e-320)


def test_an_error_in_the_middle_of_a_solve_is_the_users():
    table = ta.tensor([1.0, 2.0])
    with pytest.raises(IndexError, match="out of"):
        odeint(lambda y, t: table[t.astype(int)] * y, 1.0, [0, 3])
    with pytest.raises(ZeroDivisionError):
        odeint(lambda y, t: 1 / 0, 1.0, [0, 3])


@pytest.mark.parametrize("t", [[0, 2, 1], [0, np.nan], [0, np.inf], [1, 2, 1]])
@pytest.mark.parametrize("kind", [np.array, ta.tensor])
def test_times_out_of_order_are_refused(solve, t, kind):
    with pytest.raises(ValueError, match="only rise or only fall"):
        solve(decay, 1.0, kind(t))


@pytest.mark.parametrize(
    ("f", "y0", "error", "message"),
    [
        (lambda t, y: -y, [1.0, 2.0], ValueError, r"shape \(\), but y0 has \(2,\).*state first"),
        (lambda y, t: None, 1.0, TypeError, "returned None for y0"),
        (lambda y, t: y[0], (1.0, 2.0), ValueError, "structure of y0"),
        (lambda y, t: 1j * y, 1.0, TypeError, "y0 is real"),
        (decay, {"a": "text"}, TypeError, r"y0\['a'\] is a str"),
        (decay, [], ValueError, "no number"),
        (3, 1.0, TypeError, "expected a function"),
    ],
)
def test_a_function_or_state_that_does_not_fit_is_refused(f, y0, error, message):
    for options in ({}, {"method": "rk4", "step_size": 0.1}):
        with pytest.raises(error, match=message):
            odeint(f, y0, [0, 1], **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"t": 1.0}, ValueError, "vector of real times"),
        ({"t": []}, ValueError, "vector of real times"),
        ({"t": [0, 1j]}, ValueError, "vector of real times"),
        ({"args": np.ones(2)}, TypeError, r"args=\(x,\)"),
        ({"method": "euler"}, ValueError, '"dopri5" or "rk4"'),
        ({"method": "rk4"}, ValueError, "needs step_size"),
        ({"step_size": 0.1}, ValueError, "takes none"),
        ({"method": "rk4", "step_size": 0}, ValueError, "positive"),
        ({"method": "rk4", "step_size": -1}, ValueError, "not negative"),
        ({"rtol": np.nan}, ValueError, "rtol is nan"),
        ({"atol": [1, 2]}, TypeError, "one number"),
        ({"rtol": 0, "atol": 0}, ValueError, "both 0"),
        ({"max_steps": 0}, ValueError, "at least 1"),
        ({"max_steps": 1e5}, TypeError, "an integer"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        odeint(decay, 1.0, **{"t": [0, 1]} | options)
