"""Assignment, in-place operators and views mean what they mean in NumPy."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorad as ta
from tests.core.strategies import QUICK, SHAPES, view_steps
from tests.ops import differences
from tests.ops.record import assert_matches

MOVES = {
    "scale": lambda xp, x, y: operator.imul(x, 1.5),
    "square": lambda xp, x, y: operator.imul(x, x),
    "fill": lambda xp, x, y: x.__setitem__(..., xp.sin(y.sum())),
    "add": lambda xp, x, y: operator.iadd(x, y if y.shape == x.shape else xp.cos(y).sum()),
    "reverse": lambda xp, x, y: x.__setitem__(..., xp.flip(x)),
}


def draw_program(data, shape):
    """Return a function `(xp, x)` that takes views and copies, writes to them, and lists them."""
    steps, arrays = [], [np.zeros(shape)]
    for _ in range(data.draw(st.integers(2, 8))):
        first, second = (data.draw(st.integers(0, len(arrays) - 1)) for _ in range(2))
        kind = data.draw(st.sampled_from(["view"] * 5 + ["copy", *MOVES]))
        if kind in MOVES:
            steps.append((MOVES[kind], first, second))
            continue
        step = data.draw(view_steps(arrays[first].shape)) if kind == "view" else None
        steps.append((step or (lambda xp, x: x.copy()), first, None))
        arrays.append(steps[-1][0](np, arrays[first]))

    def program(xp, x):
        made = [x.copy()]
        for step, first, second in steps:
            if second is None:
                made.append(step(xp, made[first]))
            else:
                step(xp, made[first], made[second])
        return made

    return program


@QUICK
@given(st.data(), SHAPES)
def test_programs_of_views_and_writes(poisoned_pool, data, shape):
    program, rng = draw_program(data, shape), np.random.default_rng(0)
    x, direction = (np.array(rng.uniform(-0.5, 0.5, shape)) for _ in range(2))
    for actual, expected in zip(program(ta, ta.tensor(x)), program(np, x), strict=True):
        assert_matches(actual, expected)

    def loss(xp, x):
        return sum(xp.sin(a.ravel() + np.arange(a.size)).sum() for a in program(xp, x))

    def along(x):
        return (ta.grad(lambda x: loss(ta, x))(x) * direction).sum()

    first = differences.slope(lambda x: loss(np, x), [x], [direction])
    np.testing.assert_allclose(along(x).item(), first, 1e-6, 1e-6)
    second = differences.slope(lambda x: along(x).item(), [x], [direction])
    np.testing.assert_allclose((ta.grad(along)(x) * direction).sum().item(), second, 1e-6, 1e-6)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor",
             "lshift", "rshift", "matmul"],
)  # fmt: skip
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_in_place_operator(name, dtype):
    update = getattr(operator, f"i{name}")
    square = np.array([[1, 2], [3, 1]])
    for other in (
        2,
        0.5,
        square,
        square / 2,
        square[0],
        square[:, :1],
        np.ones((3, 2, 2)),
        [1, 2, 3],
    ):
        array = np.array([[1, 2], [3, 4]], dtype)
        x = ta.tensor(array)
        row, copy, before = x[1], x.copy(), array.copy()
        try:
            update(array, other)
        except (TypeError, ValueError):
            with pytest.raises((TypeError, ValueError)):
                update(x, other)
        else:
            assert update(x, other) is x
        assert_matches(x, array)
        assert_matches(row, array[1])
        assert_matches(copy, before)


def test_a_float_result_is_not_written_to_integers():
    x = ta.arange(3)
    with pytest.raises(TypeError, match="astype"):
        x /= 2


SCALARS = {
    "sum": lambda xp, x: x.sum(),
    "element": lambda xp, x: x[1],
    "arithmetic": lambda xp, x: x[1, ...] * 2,
    "dot": lambda xp, x: x @ x,
    "0-d view": lambda xp, x: x[1, ...],
    "0-d array": lambda xp, x: xp.zeros(()),
    "asarray of a scalar": lambda xp, x: xp.asarray(x.sum()),
    "0-d index": lambda xp, x: x[xp.asarray(1)],
    "squeezed": lambda xp, x: x[:1].squeeze(),
}


@pytest.mark.parametrize("make", SCALARS.values(), ids=SCALARS)
@pytest.mark.parametrize(
    "view", [lambda s: s, lambda s: s[...], lambda s: s[None], lambda s: s.reshape(1)]
)
def test_scalars_and_0d_arrays(make, view):
    def run(xp):
        x = xp.asarray([1.0, 2.0])
        first = make(xp, x)
        second = view(first)
        second += 10
        return x, first, second

    for actual, expected in zip(run(ta), run(np)):
        assert_matches(actual, expected)


@pytest.mark.parametrize(
    "take",
    [
        ta.tensor, ta.Tensor, ta.stop_gradient, ta.Tensor.copy, ta.Tensor.detach, ta.Tensor.numpy,
        ta.Tensor.flatten, np.array, operator.pos, lambda x: x.astype(x.dtype),
        lambda x: ta.asarray(x, copy=True), lambda x: ta.concatenate([x]),
        lambda x: x.sum(axis=()), lambda x: ta.clip(x),
    ],
)  # fmt: skip
def test_copies_are_independent_both_ways(take, device):
    x = ta.tensor([1.0, 2.0])
    first, second = take(x), take(x[:])
    first[0] = 7
    x[1] = 9
    assert (x.tolist(), first.tolist(), second.tolist()) == ([1, 9], [7, 2], [1, 2])


def test_numpy_input_is_copied():
    array = np.ones(2)
    made = [ta.tensor(array), ta.asarray(array), ta.reshape(array, 2), ta.stop_gradient(array)]
    array[:] = 0
    assert [x.tolist() for x in made] == [[1, 1]] * 4


def test_a_broadcast_is_read_only_and_follows_its_base():
    x = ta.zeros(2)
    wide = ta.broadcast_to(x, (3, 2))
    with pytest.raises(ValueError, match="read-only"):
        wide[0, 0] = 1
    x[1] = 5
    assert wide.tolist() == [[0, 5]] * 3


@pytest.mark.parametrize(
    "write",
    [
        lambda w: operator.iadd(w, 1),
        lambda w: w.__setitem__(np.s_[:], [2, 3]),
        lambda w: operator.iadd(w[::-1], 1),
        lambda w: w.__setitem__([1, 0], [3, 2]),
        lambda w: np.add(w, 1, out=w),
    ],
)
def test_a_leaf_is_written_under_no_grad_or_through_data(write):
    w = ta.tensor([1.0, 2.0], requires_grad=True)
    with pytest.raises(RuntimeError, match=r"no_grad\(\) or through .data"):
        write(w)
    assert w.tolist() == [1, 2]
    for allowed in (ta.no_grad()(write), lambda w: write(w.data)):
        w = ta.tensor([1.0, 2.0], requires_grad=True)
        first, before = w[:1], (w * w).sum()
        allowed(w)
        assert w.tolist() == [2, 3] and w.requires_grad
        (before + (first * first).sum()).backward()
        assert w.grad.tolist() == [2 + 4, 4]


def test_data_reads_and_assigns_without_derivatives():
    w = ta.tensor([1.0, 2.0], requires_grad=True)
    w.data -= 0.5 * w
    assert w.tolist() == [0.5, 1] and not w.data.requires_grad
    (w * w.data).sum().backward()
    assert w.grad.tolist() == [0.5, 1]
    w.data = w.astype(ta.float32)
    assert w.dtype == w.grad.dtype == np.float32
    with pytest.raises(ValueError, match="shape"):
        w.data = [1.0]


def test_an_untracked_write_makes_constants_of_the_elements_that_it_covers():
    x = ta.tensor([1.0, 2.0], requires_grad=True)
    y = 3 * x
    with ta.no_grad():
        y[0] = x[1]
    y.sum().backward()
    assert x.grad.tolist() == [0, 3]


def test_an_earlier_view_of_a_constant_sees_a_differentiable_write():
    x, buffer = ta.tensor(2.0, requires_grad=True), ta.zeros(3)
    with ta.no_grad():
        tail = buffer[1:]
    buffer[2] = x * x
    tail.sum().backward()
    assert x.grad.item() == 4
