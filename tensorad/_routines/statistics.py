"""Weighted means, covariances, and the reductions that skip NaN."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan
from typing import Any

import numpy as np

from tensorad._backend.dtypes import FLOAT64
from tensorad._core.protocols import whole_batch
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor
from tensorad._ops import elementwise, reduction
from tensorad._ops.creation import as_tensor, copy_of
from tensorad._ops.elementwise import clip, isnan, maximum, rint, sqrt
from tensorad._ops.pointwise import cast, conj_of, imag_part, real_of
from tensorad._ops.shape import Axes, concatenate, refuse_out, several_axes, squeeze
from tensorad._ops.views import expanded, permuted, reshaped
from tensorad._routines.joining import with_ndim
from tensorad._routines.operands import beside, counting

__all__ = [
    "average", "corrcoef", "cov", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum",
    "nanvar", "ptp",
]  # fmt: skip


@numpy_function
def ptp(x: Any, /, axis: Axes | None = None, out: None = None, keepdims: bool = False) -> Tensor:
    """Return the largest element less the smallest, over `axis`."""
    refuse_out("ptp", out)
    x = as_tensor("ptp", x)
    return x.max(axis, keepdims=keepdims) - x.min(axis, keepdims=keepdims)


def _spread_weights(x: Tensor, weights: Tensor, axis: Axes | None) -> Tensor:
    if weights.shape == x.shape:
        return weights
    axes = several_axes("average", axis, x.ndim)
    if axis is None or weights.shape != tuple(x.shape[a] for a in axes):
        raise (TypeError if axis is None else ValueError)(
            f"average: weights has shape {weights.shape}, but needs the array's shape {x.shape}, "
            "or the lengths of the axes that axis= names."
        )
    shape = tuple(size if a in axes else 1 for a, size in enumerate(x.shape))
    return reshaped(permuted(weights, np.argsort(axes).tolist()), shape)


@numpy_function
def average(
    x: Any,
    /,
    axis: Axes | None = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """Return the weighted mean over `axis`, and the sum of the weights if `returned`.

    Examples
    --------
    >>> ta.average([1.0, 5.0], weights=[3, 1])
    tensor(2.)
    """
    x = as_tensor("average", x, weights)
    if weights is None:
        result = x.mean(axis, keepdims=keepdims)
        total = beside("average", x, x.size / max(result.size, 1), result.dtype)
    else:
        weights = _spread_weights(x, beside("average", x, weights), axis)
        dtype = np.result_type(x.dtype, weights.dtype, x.dtype if x.dtype.kind in "fc" else FLOAT64)
        total = weights.sum(axis, dtype, keepdims=keepdims)
        if whole_batch(total == 0).any():
            raise ZeroDivisionError("average: the weights sum to zero, so there is no mean.")
        result = (cast(x, dtype) * weights).sum(axis, keepdims=keepdims) / total
    return (result, copy_of(expanded(total, result.shape))) if returned else result


def _observation_weights(argument: str, x: Tensor, value: Any) -> Tensor:
    weights = beside("cov", x, value, FLOAT64)
    if weights.shape != x.shape[1:]:
        raise RuntimeError(f"cov: {argument} has shape {weights.shape}, expected {x.shape[1:]}.")
    if argument == "fweights" and whole_batch(weights != rint(weights)).any():
        raise TypeError("cov: fweights must be whole numbers. Use aweights for others.")
    if whole_batch(weights < 0).any():
        raise ValueError(f"cov: {argument} has a negative entry, expected 0 or more.")
    return weights


@numpy_function
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Tensor:
    """Return the covariance matrix of the rows, or of the columns unless `rowvar`.

    Examples
    --------
    >>> ta.cov([[0, 1, 2], [4, 2, 0]])
    tensor([[ 1., -2.],
            [-2.,  4.]])
    """
    m = as_tensor("cov", m, y, fweights, aweights)
    parts = [m] if y is None else [m, beside("cov", m, y)]
    if any(part.ndim > 2 for part in parts):
        raise ValueError(f"cov: got the shapes {[p.shape for p in parts]}, expected matrices.")
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"cov: got ddof={ddof}, expected an integer.")
    if dtype is None:
        dtype = np.result_type(*[part.dtype for part in parts], FLOAT64)
    rows = [with_ndim(part, 2) for part in parts]
    if not rowvar:  # NumPy takes a `y` of one row for one variable, but not such an `m`
        rows = [
            rows[0] if m.ndim == 1 else rows[0].T,
            *[r if len(r) == 1 else r.T for r in rows[1:]],
        ]
    if not len(rows[0]):
        return beside("cov", m, np.empty((0, 0)))
    x = concatenate(rows, dtype=dtype, casting="unsafe")
    ddof = int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        x = x - x.mean(1, keepdims=True)
        return squeeze(x @ conj_of(x).T / max(x.shape[1] - ddof, 0))
    counts = 1 if fweights is None else _observation_weights("fweights", x, fweights)
    trust = 1 if aweights is None else _observation_weights("aweights", x, aweights)
    weights: Any = counts * trust
    x = cast(x - average(x, 1, weights, keepdims=True), x.dtype)
    freedom = weights.sum() - ddof * (weights * trust).sum() / weights.sum()
    return squeeze(x @ conj_of(x * weights).T / maximum(freedom, 0))


@numpy_function
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    """Return the matrix of Pearson's correlation coefficients; see `cov`."""
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.shape:
        return c / c
    diagonal = counting(c, len(c))
    spread = sqrt(real_of(c[diagonal, diagonal]))
    c = c / spread[:, None] / spread
    if c.dtype.kind == "c":
        return clip(real_of(c), -1, 1) + 1j * clip(imag_part(c), -1, 1)
    return clip(c, -1, 1)


def _numbers(name: str, x: Any, out: None, where: Any) -> tuple[Tensor, Any]:
    """Return `x`, and where it counts: what `where` selects, less any NaN."""
    refuse_out(name, out)
    x = as_tensor(name, x)
    if x.dtype.kind not in "fc":
        return x, where
    return x, ~isnan(x) if where is True else ~isnan(x) & where


@numpy_function
def nansum(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Return the sum over `axis`, skipping NaN, whose gradient is 0.

    Examples
    --------
    >>> ta.nansum([1.0, ta.nan, 2.0])
    tensor(3.)
    """
    x, where = _numbers("nansum", x, out, where)
    return reduction.sum(x, axis, dtype, None, keepdims, initial, where)


@numpy_function
def nanprod(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Return the product over `axis`, skipping NaN."""
    x, where = _numbers("nanprod", x, out, where)
    return reduction.prod(x, axis, dtype, None, keepdims, initial, where)


@numpy_function
def nanmean(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    """Return the mean over `axis`, skipping NaN."""
    x, where = _numbers("nanmean", x, out, where)
    return reduction.mean(x, axis, dtype, None, keepdims, where=where)


@numpy_function
def nanvar(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: float = 0,
) -> Tensor:
    """Return the variance over `axis`, skipping NaN; see `var`."""
    x, where = _numbers("nanvar", x, out, where)
    result = reduction.var(x, axis, dtype, None, ddof, keepdims, where=where, correction=correction)
    if x.dtype.kind not in "fc":
        return result
    return elementwise.where(where.sum(axis, keepdims=keepdims) > ddof + correction, result, nan)


@numpy_function
def nanstd(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: float = 0,
) -> Tensor:
    """Return the standard deviation over `axis`, skipping NaN; see `var`."""
    refuse_out("nanstd", out)
    return sqrt(nanvar(x, axis, dtype, None, ddof, keepdims, where=where, correction=correction))


def _nan_extreme(
    extreme: Callable[..., Tensor],
    loser: float,
    x: Tensor,
    axis: Axes | None,
    keepdims: bool,
    initial: Any,
    where: Any,
) -> Tensor:
    if x.dtype.kind not in "fc":
        return extreme(x, axis, None, keepdims, initial, where)
    missing = isnan(x)
    result = extreme(elementwise.where(missing, loser, x), axis, None, keepdims, initial, where)
    if initial is not None:
        return result
    return elementwise.where(missing.all(axis, keepdims=keepdims), nan, result)


@numpy_function
def nanmax(
    x: Any,
    /,
    axis: Axes | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Return the largest element over `axis`, skipping NaN unless there is nothing else."""
    refuse_out("nanmax", out)
    return _nan_extreme(reduction.max, -inf, as_tensor("nanmax", x), axis, keepdims, initial, where)


@numpy_function
def nanmin(
    x: Any,
    /,
    axis: Axes | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Return the smallest element over `axis`, skipping NaN unless there is nothing else."""
    refuse_out("nanmin", out)
    return _nan_extreme(reduction.min, inf, as_tensor("nanmin", x), axis, keepdims, initial, where)
