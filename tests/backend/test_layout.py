"""Layouts select what NumPy's views select."""

from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorad._backend.cpu import CPU
from tensorad._backend.layout import Layout, contiguous
from tests.core.strategies import QUICK, SHAPES, shapes_of_size, view_steps


def layout_in(base, view):
    offset = (view.ctypes.data - base.ctypes.data) // 8 if view.size else 0
    return Layout(view.shape, tuple(stride // 8 for stride in view.strides), offset)


def positions(layout):
    grids = np.indices(layout.shape)
    start = np.full(layout.shape, layout.offset)
    return sum((grid * stride for grid, stride in zip(grids, layout.strides)), start)


def some_view(data, shape):
    """Return a base that holds its own positions, and a view of it."""
    view = base = np.arange(prod(shape), dtype=np.int64).reshape(shape)
    for _ in range(data.draw(st.integers(0, 3))):
        taken = data.draw(view_steps(view.shape, broadcasts=True))(np, view)
        view = taken if np.shares_memory(taken, base) or not taken.size else view
    return base, view


@QUICK
@given(st.data(), SHAPES)
def test_window_and_flags(data, shape):
    base, view = some_view(data, shape)
    layout = layout_in(base, view)
    np.testing.assert_array_equal(CPU.window(base, layout), view, strict=True)
    assert layout.is_contiguous == view.flags.c_contiguous
    if view.size:
        assert layout.repeats == (len(np.unique(view)) < view.size)


@QUICK
@given(st.data(), SHAPES)
def test_reshaped_is_a_view_exactly_where_numpys_is(data, shape):
    base, view = some_view(data, shape)
    new_shape = data.draw(shapes_of_size(view.size))
    expected, layout = view.reshape(new_shape), layout_in(base, view).reshaped(new_shape)
    assert (layout is not None) == (np.shares_memory(expected, base) or not view.size)
    if layout is not None:
        np.testing.assert_array_equal(positions(layout), expected, strict=True)


@QUICK
@given(st.data(), SHAPES)
def test_through_composes_two_views(data, shape):
    base, inner = some_view(data, shape)
    middle, outer = some_view(data, data.draw(shapes_of_size(inner.size)))
    layout = layout_in(middle, outer).through(layout_in(base, inner))
    if layout is not None:
        np.testing.assert_array_equal(positions(layout), inner.ravel()[outer])
    else:
        assert not inner.flags.c_contiguous


def test_through_undoes_a_transpose_and_refuses_a_carry():
    transposed = contiguous((2, 3)).permuted((1, 0))
    assert contiguous((3, 2)).permuted((1, 0)).through(transposed) == contiguous((2, 3))
    assert contiguous((6,)).through(transposed) is None


@QUICK
@given(st.data(), SHAPES.filter(all))
def test_storage_order_exists_exactly_for_a_transpose_of_the_whole(data, shape):
    base, view = some_view(data, shape)
    order = layout_in(base, view).storage_order(base.size)
    by_stride = view.transpose(np.argsort([-stride for stride in view.strides]).astype(int))
    assert (order is not None) == np.array_equal(by_stride.ravel(), base.ravel())
    if order is not None:
        np.testing.assert_array_equal(view.transpose(order).ravel(), base.ravel())


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 4)])
def test_contiguous(shape):
    expected = np.arange(prod(shape)).reshape(shape)
    np.testing.assert_array_equal(positions(contiguous(shape)), expected)
