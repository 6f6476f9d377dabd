"""Distinct values, membership and counts. A compiled function guards each result's length."""

from __future__ import annotations

import operator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorad._backend.dtypes import BOOL, FLOAT64, INDEX
from tensorad._backend.layout import contiguous
from tensorad._core.dispatch import overwrite
from tensorad._core.protocols import whole_batch
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor, full, stop_gradient, zeros
from tensorad._ops.elementwise import isnan, minimum
from tensorad._ops.gather import scatter_add
from tensorad._ops.masks import flatnonzero
from tensorad._ops.pointwise import cast
from tensorad._ops.shape import Axes, concatenate, moveaxis
from tensorad._ops.views import reshaped
from tensorad._routines.operands import beside, counting, flat, integers, tensors, with_axis
from tensorad._routines.scans import cumsum
from tensorad._routines.selection import take
from tensorad._routines.sorting import argsort, searchsorted, sort

__all__ = [
    "array_equal", "bincount", "count_nonzero", "isin", "unique", "unique_all", "unique_counts",
    "unique_inverse", "unique_values",
]  # fmt: skip


class UniqueAll(NamedTuple):
    """The result of `unique_all`."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """The result of `unique_counts`."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The result of `unique_inverse`."""

    values: Tensor
    inverse_indices: Tensor


def _runs(x: Tensor, axis: int, equal_nan: bool) -> tuple[Tensor, Tensor]:
    """Return the order of the slices along `axis`, and whether each, so ordered, begins a run."""
    count = x.shape[axis]
    rows = moveaxis(stop_gradient(x), axis, 0)
    rows = reshaped(rows, (count, prod(rows.shape[1:])))
    order = counting(x, count)
    for column in reversed(range(rows.shape[1])):
        order = order[argsort(rows[:, column][order])]
    rows = rows[order]
    differs = rows[1:] != rows[:-1]
    if equal_nan and x.ndim == 1:
        differs &= ~(isnan(rows[1:]) & isnan(rows[:-1]))
    return order, concatenate([np.ones(min(count, 1), bool), differs.any(1)])


@numpy_function
def unique(
    x: Any,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """Return the sorted distinct elements. The gradient goes to the first occurrence of each.

    Examples
    --------
    >>> ta.unique([3, 1, 3], return_counts=True)
    (tensor([1, 3]), tensor([1, 2]))
    """
    x = as_tensor("unique", x)
    items, along = with_axis("unique", x, axis)
    order, begins = _runs(items, along, equal_nan)
    starts = flatnonzero(begins)
    first = order[starts]
    results = [take(items, first, along)]
    if return_index:
        results.append(first)
    if return_inverse:
        inverse = zeros(order.shape, INDEX, device=x.device)
        inverse[order] = cumsum(begins) - 1
        results.append(reshaped(inverse, x.shape) if axis is None else inverse)
    if return_counts:
        results.append(concatenate([starts, [order.size]])[1:] - starts)
    return tuple(results) if len(results) > 1 else results[0]


@numpy_function
def unique_all(x: Any, /) -> UniqueAll:
    """Return the distinct elements, their first indices, the inverse indices and the counts."""
    return UniqueAll(*unique(x, True, True, True, equal_nan=False))


@numpy_function
def unique_counts(x: Any, /) -> UniqueCounts:
    """Return the distinct elements and how often each occurs. Every NaN is distinct."""
    return UniqueCounts(*unique(x, return_counts=True, equal_nan=False))


@numpy_function
def unique_inverse(x: Any, /) -> UniqueInverse:
    """Return the distinct elements and the indices that rebuild `x` from them."""
    return UniqueInverse(*unique(x, return_inverse=True, equal_nan=False))


@numpy_function
def unique_values(x: Any, /) -> Tensor:
    """Return the sorted distinct elements. Every NaN is distinct."""
    return unique(x, equal_nan=False)


@numpy_function
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Return whether each element is among `test_elements`."""
    element, table = tensors("isin", element, test_elements)
    if not table.size:
        return full(element.shape, bool(invert), device=element.device)
    table = sort(stop_gradient(table), None)
    nearest = take(table, minimum(searchsorted(table, element), table.size - 1))
    return nearest != element if invert else nearest == element


@numpy_function
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    """Return whether two arrays have the same shape and elements, as a Python bool."""
    a1, a2 = tensors("array_equal", a1, a2)
    if a1.shape != a2.shape:
        return False
    same = a1 == a2
    return bool((same | isnan(a1) & isnan(a2) if equal_nan else same).all())


@numpy_function
def count_nonzero(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the number of elements over `axis` that are not zero."""
    return cast(as_tensor("count_nonzero", x), BOOL).sum(axis, keepdims=keepdims)


@numpy_function
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    """Return how often each integer from 0 up occurs, or the sum of its `weights`.

    Examples
    --------
    >>> ta.bincount([0, 2, 2], weights=[0.5, 1.0, 2.0])
    tensor([0.5, 0. , 3. ])
    """
    bins = integers("bincount", as_tensor("bincount", x, weights), x)
    length = operator.index(minlength)
    if bins.ndim != 1 or length < 0:
        raise ValueError(
            f"bincount: got shape {bins.shape} and minlength={length}, expected a vector and a "
            "length of 0 or more."
        )
    if bins.size:
        if whole_batch(bins).min() < 0:
            raise ValueError("bincount: got a negative integer, but the bins begin at 0.")
        length = (
            int(whole_batch(bins).max(initial=length - 1)) + 1
        )  # so the guard holds up to minlength
    amounts = beside("bincount", bins, 1 if weights is None else weights)
    if weights is not None:
        if amounts.shape != bins.shape:
            raise ValueError(f"bincount: weights has shape {amounts.shape}, expected {bins.shape}.")
        if amounts.dtype.kind == "c":
            raise TypeError("bincount: weights is complex. Count its two parts separately.")
        amounts = cast(amounts, FLOAT64)
    result = zeros(length, amounts.dtype, device=bins.device)
    overwrite(scatter_add, result, amounts, flat(bins), layout=contiguous((length,)))
    return result
