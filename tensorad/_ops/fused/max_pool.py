"""The largest element of each window, and its index in its flattened plane.

Of equal elements the first wins, and of NaNs the last. The winner takes the whole gradient. To find
it without a branch, each candidate gets a rank: the plane's size less its index if it equals the
maximum, that size plus its index if it is NaN, and otherwise 0. The highest rank is the winner's.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import INDEX
from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import overwrite
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT, Spec
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops.creation import constant, full, stop_gradient, zeros
from tensorad._ops.elementwise import isnan, select
from tensorad._ops.fused.base import Fused
from tensorad._ops.fused.grids import by_elements, require
from tensorad._ops.fused.windows import (
    Axes,
    Axis,
    by_windows,
    launch_windows,
    pooled_zeros,
    sizes_of,
    tap_table,
    windows_of,
)
from tensorad._ops.gather import gather, scatter_add
from tensorad._ops.pointwise import cast
from tensorad._ops.reduction import max_op
from tensorad._ops.views import put_view, reshaped, view

_CHUNK = 1 << 19  # candidates that the NumPy form holds at a time, to stay in the cache


def _taps(axis: Axis) -> np.ndarray:
    """Return each tap's place, by tap and by window. One beyond an end takes the nearest's."""
    first, lengths = axis.spans()
    if not axis.kernel:
        return tap_table(first, lengths)
    starts = np.arange(axis.windows) * axis.stride - axis.padding
    places = starts + np.arange(axis.kernel)[:, None] * axis.dilation
    return places.clip(first, first + (lengths - 1) * axis.dilation)


@lru_cache(maxsize=16)
def _places(axes: Axes) -> np.ndarray:
    """Return each tap's index in its plane, by tap row and column, and window row and column.

    They all name elements of their window, so padding can never win.
    """
    rows, columns = map(_taps, axes)
    return rows[:, None, :, None] * axes[1].size + columns[:, None, :]


def _by_plane(shape: Shape, indices: Tensor) -> tuple[Tensor, Layout]:
    """Return the index and the layout that go with `indices` to select in each plane."""
    planes, lead = prod(shape[:2]), shape[:2] + (1,) * (indices.ndim - 2)
    numbers = constant(np.arange(planes, dtype=INDEX).reshape(lead), indices._backend)
    return numbers, contiguous((planes, prod(shape[2:])))


def _picked(x: Tensor, indices: Tensor) -> Any:
    numbers, layout = _by_plane(x.shape, indices)
    return gather(x, numbers, indices, layout=layout)


def _framed(x: Tensor, axes: Axes) -> Tensor:
    """Return `x` with -inf wherever a tap of regular windows lies beyond an end."""
    sides = [max(axis.extent, axis.padding + axis.size) for axis in axes]
    frame = full((*x.shape[:2], *sides), -np.inf, x.dtype, device=x.device)
    corner = axes[0].padding * sides[1] + axes[1].padding
    overwrite(put_view, frame, x, layout=Layout(x.shape, contiguous(frame.shape).strides, corner))
    return snapshot(frame)


def _candidates(x: Tensor, axes: Axes) -> Any:
    """Return the taps of each plane, as `_places` does. They may overlap, so have no derivative."""
    x, places, (down, across) = stop_gradient(x), _places(axes), axes
    if not (down.kernel and across.kernel):
        return _picked(x, constant(places[None, None], x._backend))
    if down.is_padded or across.is_padded:
        x = _framed(x, axes)
    *lead, row, _ = contiguous(x.shape).strides
    steps = (down.dilation * row, across.dilation, down.stride * row, across.stride)
    return view(x, layout=Layout((*x.shape[:2], *places.shape), (*lead, *steps)))


def _max_pool(x: Tensor, axes: Axes) -> Any:
    candidates, area = _candidates(x, axes), prod(sizes_of(axes))
    places = _places(axes).astype(np.int32 if area < 2**30 else INDEX)
    largest = max_op(candidates, axes=(2, 3), keepdims=True)
    ranks = select(candidates == largest, constant(area - places, x._backend), 0)
    ranks = select(isnan(candidates), constant(area + places, x._backend), ranks)
    indices = cast(abs(max_op(ranks, axes=(2, 3), keepdims=False) - area), INDEX)
    return _picked(x, indices), indices


def _max_pool_adjoint(g: Tensor, indices: Tensor, axes: Axes) -> Any:
    shape = (*g.shape[:2], *sizes_of(axes))
    numbers, layout = _by_plane(shape, indices)
    result = zeros(layout.shape, g.dtype, device=g.device)
    overwrite(scatter_add, result, g, numbers, indices, layout=layout)
    return reshaped(snapshot(result), shape)


def _max_pool_specs(x: Array, axes: Axes) -> tuple[Spec, Spec]:
    shape = (*x.shape[:2], *windows_of(axes))
    return (shape, x.dtype), (shape, INDEX)


def _max_pool_numpy(x: Array, axes: Axes) -> list[Array]:
    planes, area, windows = prod(x.shape[:2]), prod(sizes_of(axes)), prod(windows_of(axes))
    places, small = _places(axes).reshape(-1, windows), np.min_scalar_type(2 * area)
    results = [CPU.empty(*spec) for spec in _max_pool_specs(x, axes)]
    out, indices = [result.reshape(planes, 1, windows) for result in results]
    x, tie_ranks = CPU.contiguous(x).reshape(planes, area), (area - places).astype(small)
    count = max(_CHUNK // places.size, 1)
    for start in range(0, planes, count):
        part = slice(start, start + count)
        candidates = CPU.empty((len(x[part]), *places.shape), x.dtype)
        x[part].take(places, 1, candidates, "wrap")
        largest = np.maximum.reduce(candidates, 1, None, out[part], keepdims=True)
        ranks = np.equal(candidates, largest, CPU.empty(candidates.shape, small))
        ranks *= tie_ranks
        if np.isnan(largest.min()):
            np.copyto(ranks, (area + places).astype(small), where=np.isnan(candidates))
        np.subtract(ranks.max(1, keepdims=True), area, indices[part], dtype=INDEX)
    np.abs(indices, indices)
    return results


def _max_pool_adjoint_numpy(g: Array, indices: Array, axes: Axes) -> Array:
    out = pooled_zeros((*g.shape[:2], *sizes_of(axes)), g.dtype)
    starts = np.arange(0, out.size, prod(sizes_of(axes))).reshape(*g.shape[:2], 1, 1)
    places = np.add(indices, starts, CPU.empty(g.shape, INDEX))
    np.add.at(out.ravel(), places.ravel(), CPU.contiguous(g).ravel())
    return out


def _max_pool_cuda(backend: Backend, out: Sequence[Array], x: Array, axes: Axes) -> None:
    require("max_pool", (*x.shape[:2], *sizes_of(axes)), x)
    require("max_pool", (*x.shape[:2], *windows_of(axes)), *out)
    size = out[0].size
    launch_windows(backend, "max_pool", by_windows(size, axes), axes, *out, x, size)


def _max_pool_adjoint_cuda(
    backend: Backend, out: Array, g: Array, indices: Array, axes: Axes
) -> None:
    name = "max_pool_adjoint"
    require(name, (*g.shape[:2], *sizes_of(axes)), out)
    require(name, (*g.shape[:2], *windows_of(axes)), g, indices)
    launch_windows(backend, name, by_elements(out.size), axes, out, g, indices, out.size)


class _MaxPool(Fused):
    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (OUTPUT - 1,)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [max_pool_adjoint(g[0], saved[OUTPUT - 1], **node.params)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return _picked(tangents[0], saved[OUTPUT - 1]), None


max_pool = _MaxPool(
    "max_pool", _max_pool, _max_pool_specs, _max_pool_numpy, _max_pool_cuda, outputs=2
)
max_pool_adjoint = Fused(
    "max_pool_adjoint",
    _max_pool_adjoint,
    lambda g, indices, axes: ((*g.shape[:2], *sizes_of(axes)), g.dtype),
    _max_pool_adjoint_numpy,
    _max_pool_adjoint_cuda,
)
