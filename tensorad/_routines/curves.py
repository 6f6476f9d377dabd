"""Interpolation, polynomials and geometric sequences."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorad._backend.dtypes import FLOAT64, INDEX, checked_dtype
from tensorad._core.protocols import whole_batch
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor, is_scalar
from tensorad._ops.creation import as_tensor, copy_of, linspace, ones, zeros, zeros_like
from tensorad._ops.elementwise import clip, isnan, log10, minimum, power, sign, where
from tensorad._ops.pointwise import cast, scale
from tensorad._ops.shape import concatenate, moveaxis
from tensorad._ops.views import expanded, reshaped
from tensorad._routines.operands import beside, flat, inexact, tensors
from tensorad._routines.scans import cumprod
from tensorad._routines.sorting import argsort, searchsorted

__all__ = ["geomspace", "interp", "logspace", "polyval", "vander"]


def _on_segments(x: Tensor, xp: Tensor, fp: Tensor) -> Tensor:
    """Return the broken line at the vector `x`. Measuring from a knot makes it exact there."""
    knot = clip(searchsorted(xp, x, "right") - 1, 0, len(xp) - 1)
    start = minimum(knot, len(xp) - 2)
    end = start + 1
    low, high, stop = fp[start], fp[end], xp[end]
    slope = (high - low) / (stop - xp[start])
    offset, base = x - xp[knot], fp[knot]
    result = scale(slope, offset) + base
    # Beside an infinite value only the segment's other end, or a level segment, gives a number.
    other = where(low == high, low, slope * (x - stop) + high)
    return where(isnan(x), x, where(isnan(result) & (offset != 0), other, result))


@numpy_function
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Tensor:
    """Return the broken line through the rising `xp` and `fp` at `x`, differentiable in all three.

    At a knot the derivative in `x` is the slope to its right; at the last knot, to its left.

    Examples
    --------
    >>> ta.value_and_grad(ta.interp)(1.5, [1.0, 2.0], [10.0, 30.0])
    (tensor(20.), tensor(20.))
    """
    x, xp, fp = tensors("interp", x, xp, fp)
    if xp.ndim != 1 or xp.shape != fp.shape or (x.size and not xp.size):
        raise ValueError(
            f"interp: xp and fp have shapes {xp.shape} and {fp.shape}, expected two vectors of "
            "one length, not empty."
        )
    if "c" in (x.dtype.kind, xp.dtype.kind):
        raise TypeError("interp: x or xp is complex, but only fp may be.")
    shape, x, xp = x.shape, flat(cast(x, FLOAT64)), cast(xp, FLOAT64)
    fp = cast(fp, np.result_type(fp.dtype, FLOAT64))
    if not xp.size:
        return zeros(shape, fp.dtype, device=x.device)
    if period is not None:
        if period == 0:
            raise ValueError("interp: period is 0. Leave it out for a line that does not repeat.")
        period, left, right = abs(period), None, None
        x, xp = x % period, xp % period
        order = argsort(xp)
        xp, fp = xp[order], fp[order]
        xp = concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = concatenate([fp[-1:], fp, fp[:1]])
    result = _on_segments(x, xp, fp) if len(xp) > 1 else fp
    left = fp[0] if left is None else beside("interp", x, left, fp.dtype)
    right = fp[-1] if right is None else beside("interp", x, right, fp.dtype)
    return reshaped(where(x > xp[-1], right, where(x < xp[0], left, result)), shape)


@numpy_function
def polyval(p: Any, x: Any) -> Tensor:
    """Return the polynomial with the coefficients `p`, highest power first, at `x`.

    Examples
    --------
    >>> ta.polyval([2, 0, 1], 3)
    tensor(19)
    """
    p, x = tensors("polyval", p, x)
    result = zeros_like(x)
    for coefficient in p:
        result = result * x + coefficient
    return result


@numpy_function
def vander(x: Any, /, N: int | None = None, increasing: bool = False) -> Tensor:
    """Return the matrix whose `N` columns are powers of the vector `x`, by default falling."""
    x = as_tensor("vander", x)
    if x.ndim != 1 or (N is not None and N < 0):
        raise ValueError(f"vander: got shape {x.shape} and N={N}, expected a vector and N >= 0.")
    count = len(x) if N is None else N
    x = cast(x, np.promote_types(x.dtype, INDEX))[:, None]
    first = ones((len(x), min(count, 1)), x.dtype, device=x.device)
    powers = concatenate([first, cumprod(expanded(x, (len(x), max(count - 1, 0))), 1)], 1)
    return powers if increasing else copy_of(powers[:, ::-1])


def _finished(name: str, values: Tensor, dtype: Any, axis: int) -> Tensor:
    values = values if dtype is None else cast(values, checked_dtype(name, dtype))
    return copy_of(moveaxis(values, 0, axis))


@numpy_function
def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    """Return `num` powers of `base`, with evenly spaced exponents from `start` to `stop`."""
    values = (start, stop, base)
    start, stop, base = [
        value if is_scalar(value) else x for value, x in zip(values, tensors("logspace", *values))
    ]
    exponents = linspace(start, stop, num, endpoint)
    spare = (1,) * (np.ndim(base) + 1 - exponents.ndim)
    exponents = reshaped(exponents, (num, *spare, *exponents.shape[1:]))
    if isinstance(base, Tensor) and not is_scalar(base):
        exponents = exponents.to(base.device)
    return _finished("logspace", power(base, exponents), dtype, axis)


@numpy_function
def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Tensor:
    """Return `num` values from `start` to `stop`, each a constant multiple of the one before."""
    start, stop = tensors("geomspace", start, stop)
    if whole_batch((start == 0) | (stop == 0)).any():
        raise ValueError("geomspace: an end is 0, which a geometric sequence cannot reach.")
    common = np.result_type(start.dtype, stop.dtype)
    common = np.result_type(inexact(common), FLOAT64 if dtype is None else dtype)
    start, stop = cast(start, common), cast(stop, common)
    direction = start / abs(start) if common.kind == "c" else sign(start)
    values = logspace(log10(start / direction), log10(stop / direction), num, endpoint) * direction
    values[:1] = start
    if endpoint and num > 1:
        values[-1] = stop
    return _finished("geomspace", values, dtype, axis)
