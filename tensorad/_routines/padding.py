"""Padding, one axis after another, so that the corners follow from the earlier axes' margins."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor
from tensorad._ops import reduction
from tensorad._ops.creation import as_tensor, copy_of
from tensorad._ops.elementwise import floor, rint
from tensorad._ops.pointwise import cast
from tensorad._ops.shape import flip, joined, one_axis
from tensorad._ops.views import expanded
from tensorad._routines.operands import beside, counting, cut, inexact, lined_up, one_of, resized
from tensorad._routines.quantiles import median
from tensorad._routines.selection import take

__all__ = ["pad"]

_STATISTICS: dict[str, Any] = {
    "maximum": reduction.max, "minimum": reduction.min, "mean": reduction.mean, "median": median,
}  # fmt: skip
_OPTIONS = {
    "constant": "constant_values", "linear_ramp": "end_values", "reflect": "reflect_type",
    "symmetric": "reflect_type", "edge": None, "wrap": None, "empty": None,
    **dict.fromkeys(_STATISTICS, "stat_length"),
}  # fmt: skip


def _check_pairs(argument: str, shape: tuple[int, ...], ndim: int) -> None:
    if len(shape) > 2 or any(size not in (1, full) for size, full in zip(shape[::-1], (2, ndim))):
        raise ValueError(
            f"pad: {argument} has shape {shape}. Give one number, one (before, after) pair, or "
            f"a pair for each of the {ndim} axes."
        )


def _lengths(argument: str, value: Any, ndim: int) -> list[list[int]]:
    if isinstance(value, dict):
        by_axis = {one_axis("pad", axis, ndim): width for axis, width in value.items()}
        value = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(ndim)]
    value = np.asarray(value)
    if value.dtype.kind not in "iu":
        raise TypeError(f"pad: {argument} has dtype {value.dtype}, expected integers.")
    _check_pairs(argument, value.shape, ndim)
    if (value < 0).any():
        raise ValueError(f"pad: {argument} is negative. To remove elements, slice.")
    return np.broadcast_to(value, (ndim, 2)).tolist()


def _sources(mode: str, places: np.ndarray, size: int) -> np.ndarray:
    """Return the element that each place beyond the ends repeats."""
    if mode == "wrap":
        return places % size
    if mode == "edge" or size == 1:
        return places.clip(0, size - 1)
    period = 2 * size if mode == "symmetric" else 2 * size - 2
    places = places % period
    return np.where(places < size, places, period - places - (mode == "symmetric"))


def _margin(x: Tensor, axis: int, after: int, width: int, mode: str, option: Any) -> Tensor:
    """Return what broadcasts to the margin before or `after` one axis."""
    size = x.shape[axis]
    if mode in ("constant", "empty"):
        return option[axis, after]
    if not size:
        raise ValueError(f"pad: axis {axis} is empty, so only mode='constant' can extend it.")
    if mode in _STATISTICS:
        length = size if option is None else min(option[axis][after], size)
        part = cut(x, axis, size - length) if after else cut(x, axis, 0, length)
        value = _STATISTICS[mode](part, axis, keepdims=True)
        return rint(value) if x.dtype.kind in "iu" and value.dtype.kind == "f" else value
    if mode == "linear_ramp":
        edge = cast(cut(x, axis, -1) if after else cut(x, axis, 0, 1), inexact(x.dtype))
        end = option[axis, after]
        ramp = lined_up(counting(x, width), axis, x.ndim) * ((edge - end) / width) + end
        ramp = floor(ramp) if x.dtype.kind in "iu" else ramp
        return flip(ramp, axis) if after else ramp
    return take(x, _sources(mode, np.arange(width) + (size if after else -width), size), axis)


@numpy_function
def pad(x: Any, /, pad_width: Any, mode: str = "constant", **options: Any) -> Tensor:
    """Return a copy with margins of `pad_width` elements before and after each axis.

    The modes and their options are NumPy's, but for a function and `reflect_type="odd"`.
    The result is differentiable in `constant_values` and `end_values` too.

    Examples
    --------
    >>> ta.pad([1, 2, 3], (2, 1), mode="reflect")
    tensor([3, 2, 1, 2, 3, 2])
    """
    x = as_tensor("pad", x, *options.values())
    one_of("pad", "mode", mode, *_OPTIONS)
    argument = _OPTIONS[mode] or ""
    option = options.pop(argument, None)
    if options:
        raise ValueError(f"pad: mode={mode!r} does not take {', '.join(options)}.")
    widths = _lengths("pad_width", pad_width, x.ndim)
    if mode in ("constant", "empty", "linear_ramp"):
        option = beside("pad", x, 0 if option is None else option)
        _check_pairs(argument, option.shape, x.ndim)
        option = expanded(option, (x.ndim, 2))
    elif argument == "reflect_type":
        one_of("pad", argument, option, None, "even")
    elif option is not None:
        option = _lengths(argument, option, x.ndim)
    for axis, pair in enumerate(widths):
        parts = [x]
        for after, width in enumerate(pair):
            if width:
                margin = cast(_margin(x, axis, after, width, mode, option), x.dtype)
                parts.insert(2 * after, expanded(margin, resized(x.shape, axis, width)))
        x = joined(parts, axis) if len(parts) > 1 else x
    return copy_of(x)
