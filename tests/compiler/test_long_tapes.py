"""Python loops: few kernels however long they are, work in proportion, and a limit."""

import gc
import sys
from math import prod

import numpy as np
import pytest

import tensorad as ta
from tensorad._compiler import collector, passes, recorder, schedule
from tests.compiler.support import counts, program, replayed

pytestmark = pytest.mark.usefixtures("c_compiler")


def chain(xp, x):
    y = x[:5]
    for step in range(len(x)):
        y = xp.tanh(y * 1.01 + 0.001 * (step + 1.5)) - 0.3 * y
    return y


def long_body(xp, x):
    """Its 37 ops a turn fit in no kernel, and share no factor with the longest one."""
    y = x[:5]
    for _ in range(len(x)):
        for f in (xp.sin, xp.cos, xp.tanh, xp.abs, xp.square, xp.negative):
            y = f(y * 0.7 - 0.1) * 0.9 + y * 0.2
        y = xp.sin(y)
    return y


def ode(xp, x):
    def slope(y):
        return xp.sin(y) * y[::-1] - 0.1 * y

    y = x[:5]
    for _ in range(len(x)):
        y = y + 0.01 * slope(y + 0.005 * slope(y))
    return y


def rosenbrock(xp, x):
    return sum(100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2 for i in range(len(x) - 1))


def recurrence(xp, x):
    y = xp.zeros_like(x)
    for i in range(1, len(x)):
        y[i] = xp.sin(y[i - 1]) * x[i] + 0.5
    return y


def rows(xp, x):
    """The backward pass takes new views of rows whose array has since been overwritten."""
    y, weights = xp.zeros_like(x[:, None] * x[:3]), x[:9].reshape(3, 3)
    for i in range(1, len(x)):
        y[i] = xp.tanh(weights @ y[i - 1] + x[i])
    return y


def triangle(xp, x):
    y = xp.zeros_like(x)
    for i in range(1, len(x)):
        y[i] = xp.cos(x[:i] @ y[:i] / i) + (x[i:] ** 2).mean()
    return y


def lookups(xp, x):
    index, total = np.array([1, 0, 1]), 0
    for i in range(len(x) - 1):
        total = total * 0.5 + x[i:][index] ** 2
    return total


def data_indices(xp, x):
    y, places = x * 1, (x * (len(x) - 0.37)).astype(int)[::-1]
    for i in range(len(x)):
        y[places[i]] += xp.sin(y[places[i - 1]])
    return y


LOOPS = [chain, long_body, ode, rosenbrock, recurrence, rows, triangle, lookups, data_indices]
every_loop = pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)


def start(size):
    return np.linspace(0.1, 0.9, size)


def with_gradient(loop):
    return ta.value_and_grad(lambda x: loop(ta, x).sum())


def kernel_count(f, x):
    return ta.compile(f).source(x).count("return row")


@every_loop
def test_values_and_gradients_are_numpys(loop, poisoned_pool):
    x, direction = start(40), np.cos(np.arange(40))
    value, gradient = replayed(with_gradient(loop), x)
    above, below = (loop(np, x + step * direction).sum() for step in (1e-6, -1e-6))
    assert value.item() == pytest.approx(loop(np, x).sum(), rel=1e-12)
    assert gradient.numpy() @ direction == pytest.approx((above - below) / 2e-6, 1e-6, 1e-8)


@every_loop
def test_the_number_of_kernels_does_not_grow(loop):
    short, long = (kernel_count(with_gradient(loop), start(size)) for size in (40, 160))
    assert long <= short


@pytest.mark.parametrize(("loop", "most"), [(chain, 4), (long_body, 6)])
def test_a_chain_is_cut_alike_in_every_turn(loop, most):
    assert kernel_count(lambda x: loop(ta, x), start(100)) <= most


def test_a_tape_that_never_repeats_has_a_bounded_source(monkeypatch):
    monkeypatch.setattr(schedule, "MOST_DISTINCT", 200)
    choices = np.random.default_rng(0).integers(4, size=3000).tolist()

    def f(xp, x, length):
        for choice in choices[:length]:
            x = (xp.sin, xp.cos, xp.tanh, xp.negative)[choice](x)
        return x

    short, long = (len(ta.compile(f).source(ta, start(3), length)) for length in (300, 3000))
    assert long < 2 * short
    np.testing.assert_allclose(replayed(f, ta, start(3), 300).numpy(), f(np, start(3), 300))


@pytest.mark.parametrize(
    "loop", [rosenbrock, recurrence, rows, data_indices], ids=lambda loop: loop.__name__
)
def test_reads_and_writes_run_natively_and_in_place(loop):
    size = 60
    steps = program(with_gradient(loop), start(size)).steps
    assert all(step.is_native for step in steps)
    whole = [n for s in steps for n in s.writes if prod(n.shape) >= size and not n.op.overwrites]
    assert len(whole) < 10


def test_a_turn_of_a_scalar_recurrence_is_one_step():
    assert len(program(lambda x: recurrence(ta, x), start(100)).steps) <= 101


def test_a_long_sum_does_not_keep_its_terms():
    def f(x):
        total = x
        for _ in range(400):
            x = x @ x
            total = total + x
        return total

    x = np.eye(4)
    assert sum(program(f, x).arena_bytes.values()) < 40 * x.nbytes


def lines_to_compile(loop, size):
    """Count the lines of Python that the compiler runs. Unlike a time, that is exact."""
    compiled, lines = ta.compile(with_gradient(loop)), 0
    compiled.source(start(10))  # what is done on first use does not count

    def count(frame, event, argument):
        nonlocal lines
        if frame.f_globals.get("__package__") != passes.__package__:
            return None
        lines += 1
        return count

    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        compiled.source(start(size))
    finally:
        sys.settrace(tracer)
    return lines


@pytest.mark.parametrize("loop", [chain, recurrence, triangle], ids=lambda loop: loop.__name__)
def test_the_compilers_work_is_linear(loop):
    short, middle, long = (lines_to_compile(loop, size) for size in (40, 80, 160))
    assert long - middle < 2.05 * (middle - short)


def test_past_the_limit_it_warns_once_and_runs_eagerly(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_NODES", 1000)
    state = ta.zeros(3)

    def f(turns):
        for _ in range(turns):
            state[1] += 1

    f = ta.compile(f)
    with pytest.warns(ta.CompileWarning, match=r"more than 1,000 .*test_long_tapes.py") as caught:
        for turns in (100, 100, 1000, 1000):
            f(turns)
    assert (len(caught), counts(f), state.tolist()) == (1, (1, 1, 2), [0, 2200, 0])


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_cycle_collector_is_left_as_it_was_found(was_enabled, monkeypatch):
    def interrupted(tape):
        assert not gc.isenabled()
        raise KeyboardInterrupt

    monkeypatch.setattr(collector, "_LONG", 0)
    monkeypatch.setattr(passes, "PASSES", [interrupted])
    gc.enable() if was_enabled else gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt):
            ta.compile(ta.exp)(start(3))
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
