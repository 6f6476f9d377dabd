"""Convolution's gather and scatter: `unfold` makes a column of each window, `fold` adds them back.

With K = channels * taps and L windows, the columns are (images, K, L), or (K, images * L) if
`merged`. Either way a convolution is the weight times them.

On the CPU, windows are spread out along the width and then along the height. That takes as many
copies as the kernel has rows plus columns, and the large ones move whole planes at a time. No
copy shows an element twice, so the same layouts serve `fold`, and any derivative of the composites.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import overwrite
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops.creation import zeros
from tensorad._ops.fused.grids import by_elements, require
from tensorad._ops.fused.windows import (
    Axes,
    Axis,
    LinearMap,
    launch_windows,
    pooled_zeros,
    sizes_of,
)
from tensorad._ops.views import add_view, put_view, reshaped, view

# Layouts here have six axes: image, channel, the two of the kernel, and the two of the plane.
_TAPS, _PLANE = 2, 4
_MERGED = (1, 2, 3, 0, 4, 5)
_SHORT_RUN = 8  # NumPy would make a block of fewer adjacent taps its inner loop, and crawl


class _Stage(NamedTuple):
    """Copies from a buffer of `source` elements to one of `target`, as pairs of layouts."""

    source: int
    target: int
    copies: list[tuple[Layout, Layout]]
    fills: bool = True
    """Whether the copies write all of the target."""


def _blocks(axis: Axis) -> list[tuple[range, range]]:
    """Return few blocks of taps and windows that cover them all, none with two on one element."""
    taps, windows, common = range(axis.kernel), range(axis.windows), gcd(axis.stride, axis.dilation)
    if (axis.kernel - 1) * axis.dilation < axis.stride:
        return [(taps, windows)]
    few_taps, few_windows = axis.stride // common, axis.dilation // common
    if few_taps < _SHORT_RUN:
        few_taps = 1
    by_taps = [(taps[at : at + few_taps], windows) for at in taps[::few_taps]]
    if len(by_taps) * few_windows <= axis.windows:
        return by_taps
    return [(taps, windows[at : at + few_windows]) for at in windows[::few_windows]]


def _stored(shape: Shape, order: Shape) -> Layout:
    """Return the layout of a buffer that holds the axes of `shape` in that order."""
    return contiguous(tuple([shape[a] for a in order])).permuted(np.argsort(order).tolist())


def _part(layout: Layout, ranges: dict[int, range]) -> Layout:
    shape = tuple([len(ranges.get(a, range(size))) for a, size in enumerate(layout.shape)])
    offset = sum(span.start * layout.strides[a] for a, span in ranges.items())
    return Layout(shape, layout.strides, offset)


def _padding(source: Layout, axes: Axes, order: Shape) -> tuple[_Stage, Layout]:
    target = _stored((*source.shape[:_PLANE], *[axis.extent for axis in axes]), order)
    inner = {
        at: range(axis.padding, min(axis.padding + axis.size, axis.extent))
        for at, axis in enumerate(axes, _PLANE)
    }
    kept = _part(source, {at: range(len(span)) for at, span in inner.items()})
    copies = [(kept.permuted(order), _part(target, inner).permuted(order))]
    return _Stage(prod(source.shape), prod(target.shape), copies, fills=False), target


def _spreading(source: Layout, axes: dict[int, Axis], order: Shape) -> tuple[_Stage, Layout]:
    shape, strides = list(source.shape), list(source.strides)
    for at, axis in axes.items():
        step = strides[_PLANE + at]
        shape[_TAPS + at], strides[_TAPS + at] = axis.kernel, step * axis.dilation
        shape[_PLANE + at], strides[_PLANE + at] = axis.windows, step * axis.stride
    windows, target = Layout(tuple(shape), tuple(strides)), _stored(tuple(shape), order)
    copies = []
    for blocks in product(*map(_blocks, axes.values())):
        ranges = {}
        for at, block in zip(axes, blocks):
            ranges[_TAPS + at], ranges[_PLANE + at] = block
        copies.append(
            (_part(windows, ranges).permuted(order), _part(target, ranges).permuted(order))
        )
    return _Stage(prod(source.shape), prod(shape), copies), target


@lru_cache(maxsize=256)
def _stages(lead: Shape, axes: Axes, merged: bool) -> list[_Stage]:
    """Return the way from images to columns."""
    order = _MERGED if merged else tuple(range(6))
    layout, stages = contiguous((*lead, 1, 1, *sizes_of(axes))), []
    if any(axis.is_padded for axis in axes):
        stage, layout = _padding(layout, axes, order)
        stages.append(stage)
    is_separable = all(len(_blocks(axis)) > 1 for axis in axes)
    for chosen in [(1,), (0,)] if is_separable else [(0, 1)]:
        stage, layout = _spreading(layout, {at: axes[at] for at in chosen}, order)
        stages.append(stage)
    return stages


def columns_shape(lead: Shape, axes: Axes, merged: bool) -> Shape:
    """Return the shape of the unfolded images."""
    (images, channels), (down, across) = lead, axes
    rows, windows = channels * down.kernel * across.kernel, down.windows * across.windows
    return (rows, images * windows) if merged else (images, rows, windows)


def _images_shape(lead: Shape, axes: Axes, merged: bool) -> Shape:
    return (*lead, *sizes_of(axes))


def _unfold(x: Tensor, **how: Any) -> Any:
    for stage in _stages(**how):
        if stage.fills and len(stage.copies) == 1:
            x = view(x, layout=stage.copies[0][0])
            continue
        result = zeros(stage.target, x.dtype, device=x.device)
        for source, target in stage.copies:
            overwrite(put_view, result, view(x, layout=source), layout=target)
        x = snapshot(result)
    return reshaped(x, columns_shape(**how))


def _fold(x: Tensor, **how: Any) -> Any:
    for stage in reversed(_stages(**how)):
        result = zeros(stage.source, x.dtype, device=x.device)
        for number, (source, target) in enumerate(stage.copies):
            update = add_view if number else put_view
            overwrite(update, result, view(x, layout=target), layout=source)
        x = snapshot(result)
    return reshaped(x, _images_shape(**how))


def _unfold_numpy(x: Array, **how: Any) -> Array:
    x = CPU.contiguous(x)
    for stage in _stages(**how):
        result = (CPU.empty if stage.fills else pooled_zeros)((stage.target,), x.dtype)
        for source, target in stage.copies:
            np.copyto(CPU.window(result, target), CPU.window(x, source))
        x = result
    return x.reshape(columns_shape(**how))


def _fold_numpy(x: Array, **how: Any) -> Array:
    x = CPU.contiguous(x)
    for stage in reversed(_stages(**how)):
        result = pooled_zeros((stage.source,), x.dtype)
        for number, (source, target) in enumerate(stage.copies):
            sums, part = CPU.window(result, source), CPU.window(x, target)
            if number:
                np.add(sums, part, sums)
            else:
                np.copyto(sums, part)
        x = result
    return x.reshape(_images_shape(**how))


def _unfold_cuda(
    backend: Backend, out: Array, x: Array, lead: Shape, axes: Axes, merged: bool
) -> None:
    require("unfold", _images_shape(lead, axes, merged), x)
    require("unfold", columns_shape(lead, axes, merged), out)
    division = by_elements(out.size // (axes[0].kernel * axes[1].kernel))
    launch_windows(backend, "unfold", division, axes, out, x, *lead, merged)


def _fold_cuda(
    backend: Backend, out: Array, x: Array, lead: Shape, axes: Axes, merged: bool
) -> None:
    require("fold", columns_shape(lead, axes, merged), x)
    require("fold", _images_shape(lead, axes, merged), out)
    launch_windows(backend, "fold", by_elements(out.size), axes, out, x, *lead, merged)


# Both take `lead`, the numbers of images and channels, and then `axes` and `merged`.
unfold = LinearMap(
    "unfold",
    _unfold,
    lambda x, **how: (columns_shape(**how), x.dtype),
    _unfold_numpy,
    _unfold_cuda,
)
fold = LinearMap(
    "fold", _fold, lambda x, **how: (_images_shape(**how), x.dtype), _fold_numpy, _fold_cuda
)
unfold.adjoint, fold.adjoint = fold, unfold
