"""Order statistics. A NaN in a line makes that line's result NaN."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from tensorad._backend.dtypes import FLOAT64, INDEX
from tensorad._backend.layout import Shape
from tensorad._core.protocols import whole_batch
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor, is_scalar
from tensorad._ops.creation import as_tensor
from tensorad._ops.elementwise import ceil, floor, isnan, minimum, rint, where
from tensorad._ops.pointwise import cast
from tensorad._ops.reduction import mean, reduced_shape
from tensorad._ops.shape import Axes, refuse_out, several_axes
from tensorad._ops.views import permuted, reshaped
from tensorad._routines.operands import beside, flat, one_of
from tensorad._routines.sorting import sort

__all__ = ["median", "percentile", "quantile"]

_ROUNDINGS = {"lower": floor, "higher": ceil, "nearest": rint}


def _ranked(name: str, x: Tensor, axis: Axes | None, keepdims: bool) -> tuple[Tensor, Shape]:
    """Return a matrix with one sorted column for each result, and the results' shape."""
    axes = several_axes(name, axis, x.ndim)
    shape = reduced_shape(x.shape, axes, bool(keepdims))
    others = [other for other in range(x.ndim) if other not in axes]
    lines = reshaped(permuted(x, [*others, *axes]), (prod(shape), prod(x.shape[a] for a in axes)))
    return sort(lines).T, shape


def _unless_nan(ranked: Tensor, result: Tensor) -> Tensor:
    if ranked.dtype.kind not in "fc" or not len(ranked):
        return result
    return where(isnan(ranked[-1]), ranked[-1], result)


@numpy_function
def median(
    x: Any,
    /,
    axis: Axes | None = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Tensor:
    """Return the median over `axis`, by default of all elements.

    Examples
    --------
    >>> ta.grad(ta.median)(np.array([4.0, 1.0, 9.0, 2.0]))
    tensor([0.5, 0. , 0. , 0.5])
    """
    refuse_out("median", out)
    ranked, shape = _ranked("median", as_tensor("median", x), axis, keepdims)
    middle = ranked[(len(ranked) - 1) // 2 : len(ranked) // 2 + 1]
    return reshaped(_unless_nan(ranked, mean(middle, 0)), shape)


def _quantile(
    name: str, x: Any, q: Any, whole: int, axis: Axes | None, method: str, keepdims: bool
) -> Tensor:
    one_of(name, "method", method, "linear", "midpoint", *_ROUNDINGS)
    x = as_tensor(name, x, q)
    if x.dtype.kind == "c":
        raise TypeError(f"{name}: got dtype {x.dtype}, but complex numbers have no order.")
    is_weak, q = is_scalar(q), beside(name, x, q)
    if not whole_batch((q >= 0) & (q <= whole)).all():
        raise ValueError(f"{name}: q must be from 0 to {whole}.")
    ranked, shape = _ranked(name, x, axis, keepdims)
    last = len(ranked) - 1
    if last < 0:
        raise IndexError(f"{name}: shape {x.shape} has no elements along the reduced axes.")
    rank = last * flat(q if whole == 1 else q / whole)
    if method in _ROUNDINGS or (method == "linear" and rank.dtype.kind != "f"):
        result = ranked[cast(_ROUNDINGS.get(method, floor)(rank), INDEX)]
    else:
        below = floor(rank)
        share = (rank - below if method == "linear" else (ceil(rank) - below) / 2)[:, None]
        if is_weak:
            share = cast(share, np.result_type(x.dtype, 1.0))
        index = cast(below, INDEX)
        low, high = ranked[index], ranked[minimum(index + 1, last)]
        if x.dtype.kind == "i":  # their difference might wrap around
            low, high = cast(low, FLOAT64), cast(high, FLOAT64)
        span = high - low
        result = where(share < 0.5, low + span * share, high - span * (1 - share))
    return reshaped(_unless_nan(ranked, result), q.shape + shape)


@numpy_function
def quantile(
    x: Any,
    /,
    q: Any,
    axis: Axes | None = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Tensor:
    """Return the quantiles `q`, from 0 to 1, over `axis`. They are differentiable in `q` too.

    The `method` is "linear", "lower", "higher", "nearest" or "midpoint".

    Examples
    --------
    >>> ta.quantile([1.0, 2.0, 5.0], [0.25, 1.0])
    tensor([1.5, 5. ])
    """
    refuse_out("quantile", out)
    return _quantile("quantile", x, q, 1, axis, method, keepdims)


@numpy_function
def percentile(
    x: Any,
    /,
    q: Any,
    axis: Axes | None = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Tensor:
    """Return the percentiles `q`, from 0 to 100, over `axis`; see `quantile`."""
    refuse_out("percentile", out)
    return _quantile("percentile", x, q, 100, axis, method, keepdims)
