"""Derivatives against finite differences of SciPy's solution, and against closed forms."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorad as ta
from tensorad import nn
from tensorad.integrate import odeint
from tests.integrate.systems import (
    PACKED,
    SOLVERS,
    TIGHT,
    branching,
    by_scipy,
    differences,
    packed,
    reference,
)

WEIGHTS = np.arange(1.0, 7.0).reshape(3, 2)


@cache
def jacobian():
    return differences(reference, PACKED)


def loss_of(solution):
    return lambda x: (WEIGHTS * solution(x) ** 2).sum()


def test_the_gradient_in_the_state_the_times_and_the_arguments(solve):
    expected = np.tensordot(2 * WEIGHTS * reference(PACKED), jacobian())
    assert_allclose(ta.grad(loss_of(packed(solve)))(PACKED).numpy(), expected, rtol=1e-5)


def test_the_tangent_in_all_of_them(solve):
    direction = np.cos(np.arange(9))
    _, tangent = ta.jvp(packed(solve), (PACKED,), (direction,))
    assert_allclose(tangent.numpy(), jacobian() @ direction, rtol=1e-5)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_jacobian(mode):
    found = ta.jacobian(packed(SOLVERS["compiled"]), mode=mode)(PACKED)
    assert_allclose(found.numpy(), jacobian(), atol=1e-7)


def test_a_sparse_jacobian():
    found = ta.sparse_jacobian(packed(SOLVERS["compiled"]))(PACKED)
    assert_allclose(found.toarray(), jacobian().reshape(6, 9), atol=1e-7)


def test_falling_times(solve):
    x = PACKED[[0, 1, 4, 3, 2, 5, 6, 7, 8]] * [1, 1, 0.5, 0.5, 0.5, 1, 1, 1, 1]
    expected = differences(loss_of(reference), x)
    assert_allclose(ta.grad(loss_of(packed(solve)))(x).numpy(), expected, rtol=1e-5)


def decayed(solve):
    """Return y0 exp(-k (t1 - t0)) as a function of those four, with the rate captured."""
    return lambda x: solve(lambda y, t: -x[1] * y, x[0], x[2:])[1]


def exact(x):
    return x[0] * np.exp(-x[1] * (x[3] - x[2]))


X = np.array([2.0, 0.7, 0.1, 0.5])
SECOND = {
    "hessian": ta.hessian,
    "reverse twice": lambda f: ta.jacobian(ta.grad(f), mode="reverse"),
    "reverse of forward": lambda f: ta.grad(lambda x: ta.jvp(f, (x,), (X,))[1]),
    "hvp": lambda f: lambda x: ta.hvp(f, x, X),
    "laplacian": ta.laplacian,
    "taylor": lambda f: lambda x: ta.stack(ta.derivatives(f, x, 2, X)),
}


@pytest.mark.parametrize("name", SECOND)
def test_second_derivatives(solve, name):
    found, expected = (SECOND[name](lambda x, f=f: f(x) ** 2)(X) for f in (decayed(solve), exact))
    assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4)


def test_a_third_derivative():
    def last(k):
        return odeint(lambda y, t: -k * y, 1.0, [0, 2], **TIGHT)[1]

    assert_allclose(ta.grad(ta.grad(ta.grad(last)))(0.5).item(), -8 / np.e, rtol=1e-7)


def test_times_that_do_not_move_have_the_slope_of_f(solve):
    found = ta.jacobian(lambda t: solve(lambda y, t: 3 * y, 2.0, t))(np.array([1.0, 1.0]))
    assert_allclose(found.numpy(), [[0, 0], [-6, 6]], atol=1e-12)


def test_backward_reaches_a_captured_model_and_nothing_else(solve):
    model, unused = nn.Linear(2, 2, dtype=ta.float64), nn.Linear(2, 2)
    y0, t = np.array([1.0, -2.0]), np.array([0, 0.3, 0.5])

    def plain(w):
        return (by_scipy(lambda y, t: np.tanh(w[:4].reshape(2, 2) @ y + w[4:]), y0, t) ** 2).sum()

    loss = (solve(lambda y, t: ta.tanh((model, unused)[0](y)), y0, t) ** 2).sum()
    w = np.append(model.weight.numpy(), model.bias.numpy())
    with ta.no_grad():
        model.weight += 1  # the gradient is that of the values which the solve used
    loss.backward()
    found = np.append(model.weight.grad.numpy(), model.bias.grad.numpy())
    assert_allclose(found, differences(plain, w), rtol=1e-5)
    assert unused.weight.grad is None


def test_a_loop_variable_that_f_captures_is_read_at_the_solve(solve):
    y0, total = ta.tensor(1.0, requires_grad=True), 0
    for k in (1.0, 2.0):
        total = total + solve(lambda y, t: -k * y, y0, [0, 1])[1]  # noqa: B023
    total.backward()
    assert_allclose(y0.grad.item(), np.exp(-1) + np.exp(-2), rtol=1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, branching])
@pytest.mark.parametrize("slope", [ta.grad, lambda f: lambda x: ta.jvp(f, (x,), (1.0,))[1]])
def test_a_solution_at_rest_still_has_the_right_derivative(wrap, slope):
    def from_rest(y0):
        return odeint(wrap(lambda y, t: -y), y0, [0, 5])[1]

    def unforced(a):
        return odeint(wrap(lambda y, t: a * ta.cos(3 * t)), 1.0, [0, 4])[1]

    assert_allclose(slope(from_rest)(0.0).item(), np.exp(-5), rtol=1e-5)
    assert_allclose(slope(unforced)(0.0).item(), np.sin(12) / 3, rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_the_loss_does_not_change_the_accuracy(scale):
    slope = ta.grad(lambda y0: scale * odeint(lambda y, t: -y, y0, [0, 5])[1])(0.0)
    assert_allclose(slope.item(), scale * np.exp(-5), rtol=1e-5)


SLOPES = [ta.grad, lambda f: ta.jacobian(f, mode="forward")]


@pytest.mark.parametrize("wrap", [lambda f: f, branching])
@pytest.mark.parametrize("slope", SLOPES)
@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_the_units_of_a_parameter_do_not_change_the_accuracy(wrap, slope, unit):
    def last(p):
        return odeint(wrap(lambda y, t: p[0] / unit * ta.sin(9 * t) + p[1] - y), 0.0, [0, 2])[1]

    expected = [(np.sin(18) - 9 * np.cos(18) + 9 * np.exp(-2)) / 82 / unit, 1 - np.exp(-2)]
    assert_allclose(slope(last)(np.zeros(2)).numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, branching])
def test_a_tiny_tangent_is_as_accurate_as_any(wrap):
    def last(angle):
        return odeint(wrap(lambda y, t: [y[1], -ta.sin(y[0])]), [angle, 0.0], [0, 6])[1, 0]

    assert_allclose(ta.jvp(last, (0.0,), (1e-15,))[1].item(), 1e-15 * np.cos(6), rtol=1e-5)


@pytest.mark.parametrize("slope", SLOPES)
def test_each_piece_of_a_constant_schedule_has_its_slope(slope):
    def last(u):
        return odeint(lambda y, t: u[ta.minimum(t.astype(int), 9)] - y / 4, 4.0, [0, 10], **TIGHT)[
            1
        ]

    assert_allclose(slope(last)(np.ones(10)), 4 * np.diff(np.exp(np.arange(-10, 1) / 4)), rtol=1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, branching])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_gradient_that_is_only_rounding_error_does_not_stall_the_solver(wrap, dtype):
    def last(k, shift):
        def f(y, t):
            return -k * y * ta.special.softmax(ta.stack([y, 2 * y, y * y]) + shift)[:2].sum()

        return odeint(wrap(f), dtype(1), [0, 1], rtol=1e-5, max_steps=400)[1]

    def plain(k):
        return by_scipy(
            lambda y, t: -k * y / (1 + 1 / (np.exp(y - y * y) + np.exp(2 * y - y * y))), [1], [0, 1]
        )[1]

    found = ta.grad(last, (0, 1))(dtype(1), dtype(0.3))
    assert_allclose(
        ta.stack(found), [differences(lambda k: plain(k[0]), np.ones(1)).item(), 0], atol=1e-5
    )


def test_a_tolerance_below_the_dtypes_rounding_is_met_as_far_as_it_can_be(adaptive):
    def last(k):
        return adaptive(lambda y, t: -k * y, np.float32(1), [0, 1], rtol=1e-9, max_steps=300)[1]

    assert_allclose(ta.grad(last)(1.0).item(), -1 / np.e, rtol=1e-5)


def test_a_strongly_damped_system_has_a_stable_gradient():
    def last(k):
        return odeint(lambda y, t: k * (ta.sin(t) - y), 5.0, [0, 3])[1]

    def closed(k):
        return (k * k * np.sin(3) - k * np.cos(3)) / (k * k + 1)

    assert_allclose(ta.grad(last)(200.0).item(), ta.grad(closed)(200.0).item(), rtol=1e-3)


def stopped_by_no_grad(y):
    with ta.no_grad():
        return y * 1


def stopped_by_a_write(y):
    out = ta.zeros(())
    out.data[...] = y
    return out


@pytest.mark.parametrize(
    "stop", [ta.stop_gradient, stopped_by_no_grad, stopped_by_a_write, ta.skip(lambda y: y)]
)
def test_a_derivative_stops_in_f_where_it_does_in_eager_code(stop):
    before = odeint.stats.eager_calls
    slope = ta.grad(lambda y0: odeint(lambda y, t: stop(y) - 2 * y, y0, [0, 1])[1])(1.0)
    assert_allclose(slope.item(), np.exp(-2), rtol=1e-5)
    assert odeint.stats.eager_calls == before


@pytest.mark.parametrize("slope", [ta.grad, lambda f: lambda x: ta.jvp(f, (x,), (1.0,))[1]])
def test_a_custom_rule_in_f_is_used(slope):
    tripled = ta.custom_jvp(lambda k: k * 1)
    tripled.defjvp(lambda primals, tangents: (tripled(*primals), 3 * tangents[0]))
    found = slope(lambda k: odeint(lambda y, t: -tripled(k) * y, 1.0, [0, 1])[1])(1.0)
    assert_allclose(found.item(), -3 / np.e, rtol=1e-5)


def test_f_may_take_a_gradient_itself():
    def last(k):
        force = ta.grad(lambda x: -k * x**2 / 2)
        return odeint(lambda y, t: (y[1], force(y[0])), (1.0, 0.0), [0, 1], **TIGHT)[0][1]

    before = odeint.stats.eager_calls
    assert_allclose(ta.grad(last)(4.0).item(), -np.sin(2) / 4, rtol=1e-8)
    assert odeint.stats.eager_calls == before


def test_a_complex_state_between_real_ends(solve):
    def last(x):
        return solve(lambda y, t: 1j * x[0] * y, x[1] + 0j, ta.stack([0 * x[2], x[2]]))[1].imag

    x = np.array([2.0, 3.0, 0.4])
    expected = ta.grad(lambda x: x[1] * np.sin(x[0] * x[2]))(x)
    assert_allclose(ta.grad(last)(x).numpy(), expected.numpy(), rtol=1e-5)


def test_a_rejected_step_that_overflows_leaves_no_nan(adaptive):
    def last(y0):
        return adaptive(lambda y, t: ta.where(t < 1, 0.0, -ta.exp(20 * y)), y0, [0, 2])[1]

    assert_allclose(ta.grad(last)(0.1).item(), np.exp(-2) / (np.exp(-2) + 20), rtol=1e-4)


def test_a_gradient_that_is_not_finite_raises_with_the_time():
    with pytest.raises(RuntimeError, match="the gradient, going back, reached only t = 1,"):
        ta.grad(lambda y0: odeint(lambda y, t: ta.sqrt(y), y0, [0, 1])[1])(0.0)


def test_a_loss_that_is_not_finite_has_a_nan_gradient(solve):
    assert np.isnan(ta.grad(lambda x: np.nan * decayed(solve)(x))(X).numpy()).all()


def test_under_a_checkpoint(solve):
    found = ta.grad(lambda x: ta.checkpoint(decayed(solve))(x) ** 2)(X)
    assert_allclose(found.numpy(), ta.grad(lambda x: exact(x) ** 2)(X).numpy(), rtol=1e-5)


def test_rk4_runs_under_vmap():
    rows = np.array([[2.0, 0.7], [4.0, 2.1]])

    def last(x):
        return SOLVERS["rk4"](lambda y, t: -x[1] * y, x[0], [0, 0.4])[1]

    for transform in (lambda f: f, ta.grad):
        found = ta.vmap(transform(last))(rows)
        expected = ta.vmap(transform(lambda x: x[0] * np.exp(-0.4 * x[1])))(rows)
        assert_allclose(found.numpy(), expected.numpy(), rtol=1e-6)


@pytest.mark.parametrize("batched", range(3))
def test_the_adaptive_solver_refuses_vmap(adaptive, batched):
    def last(value):
        y0, k, end = (value if at == batched else 1.0 for at in range(3))
        return adaptive(lambda y, t: -k * y, y0, [0, end])[1]

    with pytest.raises(TypeError, match="cannot run under vmap"):
        ta.vmap(last)(np.array([1.0, 2.0]))
