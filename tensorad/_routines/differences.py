"""Differences and integrals of sampled functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorad._backend.dtypes import BOOL
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor, is_scalar
from tensorad._ops.creation import as_tensor
from tensorad._ops.pointwise import cast
from tensorad._ops.shape import Axes, concatenate, one_axis, several_axes
from tensorad._ops.views import expanded
from tensorad._routines.operands import beside, cut, flat, inexact, lined_up, one_of, resized

__all__ = ["diff", "ediff1d", "gradient", "trapezoid"]


@numpy_function
def diff(x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """Return the `n`-th differences of neighbours along `axis`.

    Examples
    --------
    >>> ta.diff([1, 4, 9])
    tensor([3, 5])
    """
    x = as_tensor("diff", x, prepend, append)
    if n < 0:
        raise ValueError(f"diff: got n={n}, expected 0 or more.")
    if n == 0:
        return x
    axis = one_axis("diff", axis, x.ndim)
    parts = [beside("diff", x, part) for part in (prepend, x, append) if part is not None]
    if len(parts) > 1:
        edge = resized(x.shape, axis, 1)
        x = concatenate([part if part.shape else expanded(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = cut(x, axis, 1), cut(x, axis, 0, -1)
        x = later != earlier if x.dtype == BOOL else later - earlier
    return x


@numpy_function
def ediff1d(x: Any, /, to_end: Any = None, to_begin: Any = None) -> Tensor:
    """Return the differences of neighbours in the flattened array, between optional ends."""
    x = flat(as_tensor("ediff1d", x, to_end, to_begin))
    parts = (to_begin, x[1:] - x[:-1], to_end)
    ends = [beside("ediff1d", x, part) for part in parts if part is not None]
    return concatenate(ends, None, dtype=x.dtype)


def _even_slopes(f: Tensor, axis: int, step: Any, edge_order: int) -> list[Tensor]:
    inner = (cut(f, axis, 2) - cut(f, axis, 0, -2)) / (2.0 * step)
    head = [cut(f, axis, i, i + 1) for i in range(edge_order + 1)]
    tail = [cut(f, axis, -1 - i, -i or None) for i in range(edge_order + 1)]
    if edge_order == 1:
        return [(head[1] - head[0]) / step, inner, (tail[0] - tail[1]) / step]
    first, last = (1.5 * near - 2.0 * middle + 0.5 * far for near, middle, far in (head, tail))
    return [-first / step, inner, last / step]


def _uneven_slopes(f: Tensor, axis: int, steps: Tensor, edge_order: int) -> list[Tensor]:
    """Return the slopes of the parabola through each three neighbours, by divided differences."""
    chords = diff(f, axis=axis) / steps
    left, right = cut(steps, axis, 0, -1), cut(steps, axis, 1)
    before, after = cut(chords, axis, 0, -1), cut(chords, axis, 1)
    first, last = cut(chords, axis, 0, 1), cut(chords, axis, -1)
    if edge_order == 2:
        bends = (after - before) / (left + right)
        first = first - cut(bends, axis, 0, 1) * cut(steps, axis, 0, 1)
        last = last + cut(bends, axis, -1) * cut(steps, axis, -1)
    return [first, (right * before + left * after) / (left + right), last]


def _slopes(f: Tensor, axis: int, spacing: Any, edge_order: int) -> Tensor:
    if f.shape[axis] <= edge_order:
        raise ValueError(
            f"gradient: axis {axis} of shape {f.shape} needs {edge_order + 1} elements or more."
        )
    spacing = spacing if is_scalar(spacing) else beside("gradient", f, spacing)
    if is_scalar(spacing) or not spacing.shape:
        parts = _even_slopes(f, axis, spacing, edge_order)
    elif spacing.shape == (f.shape[axis],):
        steps = lined_up(diff(cast(spacing, inexact(spacing.dtype))), axis, f.ndim)
        parts = _uneven_slopes(f, axis, steps, edge_order)
    else:
        raise ValueError(
            f"gradient: the coordinates of axis {axis} have shape {spacing.shape}, expected "
            f"{(f.shape[axis],)} or one step."
        )
    return concatenate(parts, axis, dtype=f.dtype)


@numpy_function
def gradient(f: Any, /, *spacings: Any, axis: Axes | None = None, edge_order: int = 1) -> Any:
    """Return the central differences of samples along each axis. For autodiff, see `grad`.

    Examples
    --------
    >>> ta.gradient([0.0, 1.0, 4.0, 9.0], 0.5)
    tensor([ 2.,  4.,  8., 10.])
    """
    f = as_tensor("gradient", f, *spacings)
    one_of("gradient", "edge_order", edge_order, 1, 2)
    axes = several_axes("gradient", axis, f.ndim)
    if not spacings or (len(spacings) == 1 and not np.ndim(spacings[0])):
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient: got {len(spacings)} spacings for {len(axes)} axes.")
    f = f if f.dtype == BOOL else cast(f, inexact(f.dtype))
    results = [_slopes(f, along, spacing, edge_order) for along, spacing in zip(axes, spacings)]
    return results[0] if len(results) == 1 else tuple(results)


@numpy_function
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """Return the integral along `axis` by the trapezoidal rule, at the points `x` or steps `dx`.

    Examples
    --------
    >>> ta.trapezoid([0.0, 2.0, 2.0], dx=0.5)
    tensor(1.5)
    """
    y = as_tensor("trapezoid", y, x, dx)
    along = one_axis("trapezoid", axis, y.ndim)
    if x is not None:
        x = beside("trapezoid", y, x)
        dx = lined_up(diff(x), along, y.ndim) if x.ndim == 1 else diff(x, axis=axis)
    return ((cut(y, along, 1) + cut(y, along, 0, -1)) * dx / 2.0).sum(axis)
