"""Sorting and searching. NaN counts as the largest value, and ties keep their order."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorad._backend.dtypes import INDEX
from tensorad._backend.protocol import Array, Backend
from tensorad._core.op import Spec
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops.creation import as_tensor
from tensorad._ops.families import OneByOne, Stacked
from tensorad._ops.pointwise import cast
from tensorad._ops.shape import flip, one_axis
from tensorad._routines.operands import cut, integers, one_of, tensors, with_axis
from tensorad._routines.selection import take, take_along_axis

__all__ = ["argsort", "searchsorted", "sort", "topk"]

_KINDS = (None, "stable", "mergesort", "quicksort", "heapsort")


class _ArgSort(Stacked):
    def infer(self, x: Array, axis: int) -> Spec:
        return x.shape, INDEX

    def compute(self, backend: Backend, out: Array, x: Array, axis: int) -> None:
        if out.size:
            backend.xp.copyto(out, backend.xp.argsort(x, axis, kind="stable"))


class _Sort(Stacked):
    """The sorted values alone, which cost far less than their order."""

    def infer(self, x: Array, axis: int) -> Spec:
        return x.shape, x.dtype

    def compute(self, backend: Backend, out: Array, x: Array, axis: int) -> None:
        if out.size:
            backend.xp.copyto(out, backend.xp.sort(x, axis))

    def composite(self, x: Tensor, axis: int) -> Tensor:
        return take_along_axis(x, _argsort(x, axis=axis), axis)


class _SearchSorted(OneByOne):
    def infer(self, table: Array, values: Array, side: str) -> Spec:
        return values.shape, INDEX

    def compute(self, backend: Backend, out: Array, table: Array, values: Array, side: str) -> None:
        backend.xp.copyto(out, backend.xp.searchsorted(table, values, side))

    def batch(self, size: int, operands: Sequence[Any], batched: Any, **params: Any) -> Any:
        if batched[0]:
            return super().batch(size, operands, batched, **params)
        return self(*operands, **params)


_argsort = _ArgSort("argsort")
_sort = _Sort("sort")
_searchsorted = _SearchSorted("searchsorted")


@numpy_function
def argsort(
    x: Any,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool | None = True,
) -> Tensor:
    """Return the indices that sort `x` along `axis`. The sort is always stable.

    Examples
    --------
    >>> ta.argsort([2, 5, 2], descending=True)
    tensor([1, 0, 2])
    """
    one_of("argsort", "kind", kind, *_KINDS)
    x, axis = with_axis("argsort", as_tensor("argsort", x), axis)
    if not descending:
        return _argsort(x, axis=axis)
    return x.shape[axis] - 1 - flip(_argsort(flip(x, axis), axis=axis), axis)


@numpy_function
def sort(
    x: Any,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool | None = True,
) -> Tensor:
    """Return a copy sorted along `axis`. The gradient follows a stable sort.

    Examples
    --------
    >>> ta.sort([3.0, 1.0, 2.0])
    tensor([1., 2., 3.])
    """
    one_of("sort", "kind", kind, *_KINDS)
    x = as_tensor("sort", x)
    x, axis = with_axis("sort", x, axis if axis is None else one_axis("sort", axis, x.ndim))
    if not descending:
        return _sort(x, axis=axis)
    return snapshot(flip(_sort(flip(x, axis), axis=axis), axis))


@numpy_function
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    """Return where the values `v` would go in the sorted vector `a`.

    Examples
    --------
    >>> ta.searchsorted([1, 3, 5], [3, 4])
    tensor([1, 2])
    """
    one_of("searchsorted", "side", side, "left", "right")
    a, v = tensors("searchsorted", a, v)
    if a.ndim != 1:
        raise ValueError(f"searchsorted: got shape {a.shape} to search in, expected a vector.")
    if sorter is not None:
        sorter = integers("searchsorted", a, sorter)
        if sorter.shape != a.shape:
            raise ValueError(f"searchsorted: sorter has shape {sorter.shape}, expected {a.shape}.")
        a = take(a, sorter)
    dtype = np.result_type(a.dtype, v.dtype)
    return _searchsorted(cast(a, dtype), cast(v, dtype), side=side)


class TopK(NamedTuple):
    """The result of `topk`."""

    values: Tensor
    indices: Tensor


def topk(x: Any, /, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """Return the `k` largest, or smallest, elements along `axis` in order, and their indices.

    Examples
    --------
    >>> ta.topk([1.0, 9.0, 4.0], 2)
    TopK(values=tensor([9., 4.]), indices=tensor([1, 2]))
    """
    x = as_tensor("topk", x)
    axis, k = one_axis("topk", axis, x.ndim), operator.index(k)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"topk: got k={k}, but axis {axis} has {x.shape[axis]} elements.")
    indices = snapshot(cut(argsort(x, axis, descending=largest), axis, 0, k))
    return TopK(take_along_axis(x, indices, axis), indices)
