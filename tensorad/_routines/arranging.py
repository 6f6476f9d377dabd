"""Turning, shifting, repeating and broadcasting."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_shape, as_tensor, copy_of
from tensorad._ops.pointwise import broadcast_shapes
from tensorad._ops.shape import (
    Axes,
    broadcast_to,
    flip,
    joined,
    moveaxis,
    one_axis,
    reshape,
    several_axes,
    swapaxes,
)
from tensorad._ops.views import expanded, reshaped
from tensorad._routines.operands import (
    counting,
    cut,
    flat,
    integers,
    one_of,
    resized,
    tensors,
    with_axis,
)
from tensorad._routines.scans import cumsum
from tensorad._routines.selection import take
from tensorad._routines.sorting import searchsorted

__all__ = [
    "broadcast_arrays", "fliplr", "flipud", "meshgrid", "repeat", "roll", "rollaxis", "rot90",
    "tile",
]  # fmt: skip


@numpy_function
def fliplr(x: Any, /) -> Tensor:
    """Return a view with the second axis reversed."""
    x = as_tensor("fliplr", x)
    return flip(x, one_axis("fliplr", 1, x.ndim))


@numpy_function
def flipud(x: Any, /) -> Tensor:
    """Return a view with the first axis reversed."""
    x = as_tensor("flipud", x)
    return flip(x, one_axis("flipud", 0, x.ndim))


@numpy_function
def rot90(x: Any, /, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    """Return a view turned by `k` quarter turns, from the first of `axes` towards the second."""
    x = as_tensor("rot90", x)
    if len(axes) != 2:
        raise ValueError(f"rot90: got the axes {axes}, expected two.")
    first, second = several_axes("rot90", axes, x.ndim)
    k = operator.index(k) % 4
    x = flip(x, [(), (second,), (first, second), (first,)][k])
    return swapaxes(x, first, second) if k % 2 else x


@numpy_function
def rollaxis(x: Any, /, axis: int, start: int = 0) -> Tensor:
    """Return a view with `axis` moved to just before the axis `start`."""
    x = as_tensor("rollaxis", x)
    axis = one_axis("rollaxis", axis, x.ndim)
    start = start if start == x.ndim else one_axis("rollaxis", start, x.ndim)
    return moveaxis(x, axis, start - (axis < start))


@numpy_function
def roll(x: Any, /, shift: Any, axis: Axes | None = None) -> Tensor:
    """Return a copy shifted cyclically along `axis`, or as if flattened.

    Examples
    --------
    >>> ta.roll([1, 2, 3, 4], 1)
    tensor([4, 1, 2, 3])
    """
    x = as_tensor("roll", x)
    if axis is None:
        return copy_of(reshaped(roll(flat(x), shift, 0), x.shape))
    shifts, axes = as_shape("roll", shift), as_shape("roll", axis)
    (count,) = broadcast_shapes("roll", [(len(shifts),), (len(axes),)])
    for _, steps, along in zip(range(count), shifts * count, axes * count):
        along = one_axis("roll", along, x.ndim)
        if start := -steps % max(x.shape[along], 1):
            x = joined([cut(x, along, start), cut(x, along, 0, start)], along)
    return copy_of(x)


def _refuse_negative(name: str, is_negative: Any) -> None:
    if is_negative:
        raise ValueError(f"{name}: got a negative number of repetitions, expected 0 or more.")


@numpy_function
def tile(x: Any, /, reps: Axes) -> Tensor:
    """Return the whole array repeated `reps` times along each axis.

    Examples
    --------
    >>> ta.tile([1, 2], 2)
    tensor([1, 2, 1, 2])
    """
    x, counts = as_tensor("tile", x), as_shape("tile", reps)
    _refuse_negative("tile", min(counts, default=0) < 0)
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, shape))
    x = reshaped(x, tuple(length for size in shape for length in (1, size)))
    x = expanded(x, tuple(length for pair in pairs for length in pair))
    return copy_of(reshaped(x, tuple(count * size for count, size in pairs)))


@numpy_function
def repeat(x: Any, /, repeats: Any, axis: int | None = None) -> Tensor:
    """Return each element repeated along `axis`, or in the flattened array.

    Examples
    --------
    >>> ta.repeat([1, 2], [3, 1])
    tensor([1, 1, 1, 2])
    """
    x, axis = with_axis("repeat", as_tensor("repeat", x, repeats), axis)
    size = x.shape[axis]
    if isinstance(repeats, int | np.integer):
        count, shape = int(repeats), x.shape
        _refuse_negative("repeat", count < 0)
        x = expanded(reshaped(x, resized(shape, axis, size, 1)), resized(shape, axis, size, count))
        return reshaped(x, resized(shape, axis, size * count))
    counts = integers("repeat", x, repeats)
    if counts.shape not in ((), (1,), (size,)):
        raise ValueError(f"repeat: repeats has shape {counts.shape}, expected () or {(size,)}.")
    _refuse_negative("repeat", (counts < 0).any())
    ends = cumsum(expanded(counts, (size,)))
    return take(x, searchsorted(ends, counting(x, int(ends[-1]) if size else 0), "right"), axis)


@numpy_function
def broadcast_arrays(*arrays: Any) -> tuple[Tensor, ...]:
    """Return the arrays in one shape. Those that had another become read-only views."""
    parts = tensors("broadcast_arrays", *arrays)
    shape = broadcast_shapes("broadcast_arrays", [x.shape for x in parts])
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in parts)


@numpy_function
def meshgrid(
    *arrays: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Tensor, ...]:
    """Return the coordinates of the grid that the vectors span.

    Examples
    --------
    >>> ta.meshgrid([1, 2], [5])
    (tensor([[1, 2]]), tensor([[5, 5]]))
    """
    one_of("meshgrid", "indexing", indexing, "xy", "ij")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids = tuple(
        reshape(x, resized((1,) * len(axes), axis, x.size))
        for axis, x in zip(axes, tensors("meshgrid", *arrays))
    )
    grids = grids if sparse else broadcast_arrays(*grids)
    return tuple(map(copy_of, grids)) if copy else grids
