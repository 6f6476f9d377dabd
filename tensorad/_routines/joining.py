"""Joining arrays, splitting them, and adding or removing slices."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tensorad._backend.dtypes import BOOL
from tensorad._backend.layout import sliced
from tensorad._core.dispatch import common_backend
from tensorad._core.protocols import whole_batch
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_shape, as_tensor, convert, copy_of, ones, zeros
from tensorad._ops.elementwise import where
from tensorad._ops.masks import flatnonzero
from tensorad._ops.shape import concatenate, moveaxis, one_axis, stack
from tensorad._ops.views import layout_of, reshaped, take_view
from tensorad._routines.operands import (
    beside,
    counting,
    flat,
    integers,
    resized,
    tensors,
    with_axis,
)
from tensorad._routines.selection import take
from tensorad._routines.sorting import argsort

__all__ = [
    "append", "apply_along_axis", "array_split", "atleast_1d", "atleast_2d", "atleast_3d", "block",
    "column_stack", "delete", "dsplit", "dstack", "hsplit", "hstack", "insert", "split", "unstack",
    "vsplit", "vstack",
]  # fmt: skip


def with_ndim(x: Tensor, ndim: int) -> Tensor:
    """Return `x`, or a view of it with leading unit axes, so that it has `ndim` axes or more."""
    return x if x.ndim >= ndim else x[(None,) * (ndim - x.ndim)]


def _with_depth(x: Tensor) -> Tensor:
    return x if x.ndim >= 3 else with_ndim(x, 2)[..., None]


def _one_or_all(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


@numpy_function
def atleast_1d(*arrays: Any) -> Any:
    """Return each array as a view with one axis or more."""
    return _one_or_all([with_ndim(as_tensor("atleast_1d", x, *arrays[:1]), 1) for x in arrays])


@numpy_function
def atleast_2d(*arrays: Any) -> Any:
    """Return each array as a view with two axes or more. A vector becomes a row."""
    return _one_or_all([with_ndim(as_tensor("atleast_2d", x, *arrays[:1]), 2) for x in arrays])


@numpy_function
def atleast_3d(*arrays: Any) -> Any:
    """Return each array as a view with three axes or more. A matrix gains a last axis."""
    return _one_or_all([_with_depth(as_tensor("atleast_3d", x, *arrays[:1])) for x in arrays])


@numpy_function
def hstack(tup: Iterable[Any], *, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    """Join arrays along their second axis, or vectors end to end.

    Examples
    --------
    >>> ta.hstack([1.0, ta.zeros(2)])
    tensor([1., 0., 0.])
    """
    parts = [with_ndim(x, 1) for x in tensors("hstack", *tup)]
    axis = 1 if parts and parts[0].ndim > 1 else 0
    return concatenate(parts, axis, dtype=dtype, casting=casting)


@numpy_function
def vstack(tup: Iterable[Any], *, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    """Join arrays along their first axis, with vectors as rows."""
    parts = [with_ndim(x, 2) for x in tensors("vstack", *tup)]
    return concatenate(parts, dtype=dtype, casting=casting)


@numpy_function
def dstack(tup: Iterable[Any]) -> Tensor:
    """Join arrays along their third axis."""
    return concatenate([_with_depth(x) for x in tensors("dstack", *tup)], 2)


@numpy_function
def column_stack(tup: Iterable[Any]) -> Tensor:
    """Join arrays along their second axis, with vectors as columns."""
    parts = tensors("column_stack", *tup)
    return concatenate([x if x.ndim > 1 else reshaped(x, (x.size, 1)) for x in parts], 1)


@numpy_function
def block(arrays: Any) -> Tensor:
    """Assemble nested lists of blocks. The innermost lists join along the last axis."""
    leaves, depth = [arrays], 0
    while any(isinstance(leaf, list | tuple) for leaf in leaves):
        if any(isinstance(leaf, tuple) for leaf in leaves):
            raise TypeError("block: got a tuple, but only lists arrange blocks. Use a list.")
        if not all(isinstance(leaf, list) and leaf for leaf in leaves):
            raise ValueError("block: the lists must all be equally deep, and none may be empty.")
        leaves, depth = [inner for leaf in leaves for inner in leaf], depth + 1
    backend = common_backend("block", leaves)
    ndim = max(depth, *map(np.ndim, leaves))

    def assemble(item: Any, levels: int) -> Tensor:
        if not levels:
            return with_ndim(convert("block", item, None, backend), ndim)
        return concatenate(tensors("block", *[assemble(i, levels - 1) for i in item]), -levels)

    return copy_of(assemble(arrays, depth))


@numpy_function
def append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    """Return a copy with `values` at the end of `axis`, or of the flattened array."""
    return concatenate(tensors("append", arr, values), axis)


@numpy_function
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    """Return a copy with `values` before the positions `obj` of `axis`, or of the flat array."""
    x, axis = with_axis("insert", as_tensor("insert", arr, obj, values), axis)
    size = x.shape[axis]
    places = beside("insert", x, np.arange(size)[obj] if isinstance(obj, slice) else obj)
    if places.ndim > 1:
        raise ValueError(f"insert: the positions have shape {places.shape}, expected a vector.")
    if places.dtype == BOOL:
        places = flatnonzero(places)
    places = integers("insert", x, places if places.size else [])
    if whole_batch((places < -size) | (places > size)).any():
        raise IndexError(f"insert: a position is out of bounds for axis {axis} with size {size}.")
    values, count = beside("insert", x, values, x.dtype), places.size
    if count == 1:  # one position takes any number of slices
        values = with_ndim(values, x.ndim)
        values = values if places.shape else moveaxis(values, 0, axis)
        count = values.shape[axis]
    new = zeros(resized(x.shape, axis, count), x.dtype, device=x.device)
    new[...] = values
    places = where(places < 0, places + size, places) + np.zeros(count, int)
    order = argsort(concatenate([places, counting(x, size)]))
    return take(concatenate([new, x], axis), order, axis)


@numpy_function
def delete(arr: Any, obj: Any, axis: int | None = None) -> Tensor:
    """Return a copy without the positions `obj` of `axis`, or of the flattened array."""
    x, axis = with_axis("delete", as_tensor("delete", arr, obj), axis)
    size = x.shape[axis]
    if isinstance(obj, slice | int | np.integer | np.ndarray):
        return take(x, np.delete(np.arange(size), obj), axis)
    obj = beside("delete", x, obj)
    if obj.dtype == BOOL:
        if obj.shape != (size,):
            raise ValueError(f"delete: the mask has shape {obj.shape}, expected {(size,)}.")
        return take(x, flatnonzero(~obj), axis)
    keep = ones(size, BOOL, device=x.device)
    if obj.size:
        keep[flat(obj)] = False
    return take(x, flatnonzero(keep), axis)


def _split(name: str, x: Any, sections: Any, axis: int, equal: bool) -> list[Tensor]:
    x = as_tensor(name, x)
    axis = one_axis(name, axis, x.ndim)
    size = x.shape[axis]
    if type(sections) is not int and (
        isinstance(sections, range | list | tuple) or np.ndim(sections)
    ):
        bounds = [0, *as_shape(name, list(sections)), size]
    else:
        count = operator.index(sections) if hasattr(sections, "ndim") else int(sections)
        if count <= 0 or (equal and size % count):
            raise ValueError(
                f"{name}: cannot cut {size} elements into {count} sections. The number must be "
                "positive, and only array_split allows unequal sections."
            )
        least, longer = divmod(size, count)
        bounds = list(accumulate([least + 1] * longer + [least] * (count - longer), initial=0))
    whole = layout_of(x)
    return [take_view(x, sliced(whole, axis, start, stop)) for start, stop in pairwise(bounds)]


@numpy_function
def split(x: Any, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Return views of equal sections along `axis`, or of those between the given indices.

    Examples
    --------
    >>> ta.split(ta.arange(4), [1])
    [tensor([0]), tensor([1, 2, 3])]
    """
    return _split("split", x, indices_or_sections, axis, equal=True)


@numpy_function
def array_split(x: Any, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Return views of sections along `axis` whose lengths may differ by one; see `split`."""
    return _split("array_split", x, indices_or_sections, axis, equal=False)


@numpy_function
def hsplit(x: Any, /, indices_or_sections: Any) -> list[Tensor]:
    """Return views of sections along the second axis, or of a vector; see `split`."""
    return _split("hsplit", x, indices_or_sections, int(np.ndim(x) > 1), equal=True)


@numpy_function
def vsplit(x: Any, /, indices_or_sections: Any) -> list[Tensor]:
    """Return views of sections along the first of two or more axes; see `split`."""
    if np.ndim(x) < 2:
        raise ValueError(f"vsplit: got shape {np.shape(x)}, but needs two or more axes. Use split.")
    return _split("vsplit", x, indices_or_sections, 0, equal=True)


@numpy_function
def dsplit(x: Any, /, indices_or_sections: Any) -> list[Tensor]:
    """Return views of sections along the third axis; see `split`."""
    return _split("dsplit", x, indices_or_sections, 2, equal=True)


@numpy_function
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Return a view of each slice along `axis`."""
    x = as_tensor("unstack", x)
    return tuple(moveaxis(x, one_axis("unstack", axis, x.ndim), 0))


@numpy_function
def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """Return the results of `func1d` on each line along `axis`, by a Python loop."""
    x = as_tensor("apply_along_axis", arr)
    axis = one_axis("apply_along_axis", axis, x.ndim)
    lines, outer = moveaxis(x, axis, -1), resized(x.shape, axis)
    if 0 in outer:
        raise ValueError(f"apply_along_axis: shape {x.shape} has no line along axis {axis}.")
    results = [
        copy_of(beside("apply_along_axis", x, func1d(lines[index], *args, **kwargs)))
        for index in np.ndindex(outer)
    ]
    inner = results[0].shape
    result = reshaped(stack(results, dtype=results[0].dtype, casting="unsafe"), outer + inner)
    return moveaxis(result, range(len(outer), result.ndim), range(axis, axis + len(inner)))
