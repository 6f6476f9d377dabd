"""Keys of every kind read, write and differentiate as they do in NumPy."""

from math import prod

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import tensorad as ta
from tests.core.strategies import QUICK, SHAPES, keys, view_steps
from tests.ops.record import assert_matches


def numbered(shape, start=0):
    return np.arange(start, start + prod(shape), dtype=float).reshape(shape)


def with_tensors(key):
    parts = key if isinstance(key, tuple) else (key,)
    parts = [ta.tensor(part) if isinstance(part, np.ndarray) else part for part in parts]
    return tuple(ta.tensor(part)[()] if type(part) is np.int32 else part for part in parts)


def draw_case(data, shape, broadcasts=False):
    """Return an array, a step to a view of it, and a key for that view in both spellings."""
    array = numbered(shape)
    step = data.draw(view_steps(shape, broadcasts))
    key = data.draw(keys(step(np, array).shape, valid=data.draw(st.integers(0, 5)) < 5))
    return array, step, key, with_tensors(key) if data.draw(st.booleans()) else key


@QUICK
@given(st.data(), SHAPES)
def test_read(data, shape):
    array, step, key, our_key = draw_case(data, shape, broadcasts=True)
    x = ta.tensor(array, requires_grad=True)
    try:
        expected = step(np, array)[key]
    except IndexError:
        with pytest.raises(IndexError):
            step(ta, x)[our_key]
        return
    result, weights = step(ta, x)[our_key], numbered(expected.shape, 1)
    assert_matches(result, expected)
    result.backward(weights)
    # Each element is its own position, so the result says where each weight belongs.
    counts = np.bincount(np.ravel(expected).astype(int), weights.ravel(), array.size)
    assert_matches(x.grad, counts.astype(float).reshape(shape))
    with ta.no_grad():
        x += 100
    assert_matches(result, expected + 100 * np.shares_memory(expected, array))


@QUICK
@given(st.data(), SHAPES)
def test_write(data, shape):
    array, step, key, our_key = draw_case(data, shape)
    x = ta.tensor(array, requires_grad=True)
    y = x.copy()
    try:
        target = np.shape(step(np, array)[key])
    except IndexError:
        with pytest.raises(IndexError):
            step(ta, y)[our_key] = 0.0
        assert_matches(y, array)
        return
    sizes = [data.draw(st.sampled_from([size, size, 1])) for size in target]
    value = numbered(sizes[data.draw(st.integers(0, len(sizes))) :], array.size)
    try:
        step(np, array)[key] = value
    except TypeError:  # NumPy takes only 0-d and 1-d values through a lone mask
        assume(False)
    v = ta.tensor(value, requires_grad=True)
    step(ta, y)[our_key] = v
    assert_matches(y, array)
    weights = numbered(shape, 1)
    ((y * weights).sum() + 0 * (x.sum() + v.sum())).backward()
    counts = np.bincount(array.ravel().astype(int), weights.ravel(), array.size + value.size)
    assert_matches(x.grad, counts[: array.size].astype(float).reshape(shape))
    assert_matches(v.grad, counts[array.size :].astype(float).reshape(value.shape))


@pytest.mark.parametrize(
    "key",
    [
        1.0, "a", [0.5], (..., ...), (0, 0, 0), np.array([True, False, True]), ([0, 1], [0, 1, 2]),
        np.s_[::0], np.s_[1.5:], -3, np.array([[0], [2]]), {0},
    ],
    ids=repr,
)  # fmt: skip
def test_bad_key_raises_numpys_error_and_writes_nothing(key):
    with pytest.raises(Exception) as theirs:
        np.ones((2, 3))[key]
    x = ta.ones((2, 3))
    with pytest.raises(theirs.type, match="index"):
        x[key]
    with pytest.raises(theirs.type, match="index"):
        x[key] = 5
    assert_matches(x, np.ones((2, 3)))


def test_changing_an_index_afterwards_leaves_the_gradient(device):
    for index in (np.array([0, 0]), ta.tensor([0, 0])):
        x = ta.tensor([1.0, 2.0], requires_grad=True)
        total = x[index].sum()
        index[:] = 1
        total.backward()
        assert x.grad.tolist() == [2, 0]


def test_the_gradient_of_long_rows_adds_up_repeated_indices():
    rows, weights = [2, 0, 2], np.random.default_rng(0).standard_normal((3, 300))
    gradient = ta.grad(lambda x: (x.T[rows] * weights).sum())(np.zeros((300, 4)))
    np.testing.assert_array_equal(gradient.numpy(), (np.eye(4)[:, rows] @ weights).T)
