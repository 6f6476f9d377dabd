"""Reads what stands between square brackets, by NumPy's rules."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorad._backend.dtypes import INDEX
from tensorad._backend.layout import Layout
from tensorad._core.dispatch import apply, common_backend
from tensorad._core.handle import ARRAY
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import convert, tensors_in
from tensorad._ops.gather import checked_index, index_shape
from tensorad._ops.masks import nonzero
from tensorad._ops.pointwise import cast
from tensorad._ops.views import layout_of

_ONE_AXIS = frozenset([int, slice])
_NOT_INTEGERS = (Tensor, np.ndarray, bool, np.bool_)  # though they may define __index__


class Selection(NamedTuple):
    """The elements that a key names."""

    layout: Layout
    """What the integers and slices leave of the root, with any array-indexed axes first."""

    indices: tuple[Tensor, ...] = ()
    """The checked index array of each of those first axes."""

    position: int = 0
    """How many of the other axes stand before the index arrays' axes in the result."""

    is_scalar: bool = False
    """Whether NumPy gives a scalar here, and so no view."""

    would_be_view: bool = False
    """Whether NumPy gives a view here, which integers that differ by example rule out."""


def _out_of_bounds(axis: int) -> str:
    return f"index: {{index}} is out of bounds for axis {axis} with size {{size}}."


def _entry(x: Tensor, item: Any) -> Any:
    """Return one part of a key as an int, a slice, None, Ellipsis or a tensor."""
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if not isinstance(item, _NOT_INTEGERS) and hasattr(item, "__index__"):
        return operator.index(item)
    try:
        array = convert("index", item, None, x._backend)
    except (TypeError, ValueError):
        array = None
    if array is not None and array.size == 0 and isinstance(item, list | tuple):
        array = cast(array, INDEX)
    if array is None or array.dtype.kind not in "iub":
        got = repr(item) if array is None or not array.shape else f"an array of {array.dtype}"
        raise IndexError(
            f"index: got {got}, but only integers, slices, ..., None and integer or boolean "
            "arrays are valid indices."
        )
    common_backend("index", (x, array))
    return array


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype.kind == "b"


def _axes_used(entry: Any) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if _is_mask(entry) else 1


def select(x: Tensor, key: Any, writing: bool = False) -> Selection:
    """Return what `x[key]` names, or raise IndexError."""
    shape, strides, offset = layout_of(x)
    if type(key) is int and shape and -shape[0] <= key < shape[0]:
        layout = Layout(shape[1:], strides[1:], offset + key % shape[0] * strides[0])
        return Selection(layout, (), 0, len(shape) == 1)

    x._value()
    items = key if isinstance(key, tuple) else (key,)
    entries: Sequence[Any] = items
    arrays, ellipses, spare = [], 0, len(shape) - len(items)
    if not _ONE_AXIS.issuperset(map(type, items)):
        entries = [_entry(x, item) for item in items]
        arrays = [entry for entry in entries if isinstance(entry, Tensor)]
        ellipses = sum([entry is Ellipsis for entry in entries])
        spare = len(shape) - sum(map(_axes_used, entries))
    if spare < 0:
        raise IndexError(f"index: {len(shape) - spare} indices are too many for shape {shape}.")
    if ellipses > 1:
        raise IndexError("index: a key may hold only one ellipsis (...).")
    would_be_view = False
    if arrays and not writing and all(_is_integer(array) for array in arrays):
        gives_scalar = not spare and all(type(e) is int or isinstance(e, Tensor) for e in entries)
        would_be_view = not gives_scalar
        if would_be_view and not any(array._batch() for array in arrays):  # it needs the integers
            entries = [int(e) if isinstance(e, Tensor) else e for e in entries]

    sizes: list[int] = []
    steps: list[int] = []
    indexed: dict[int, Tensor] = {}  # by axis of `sizes`
    advanced: list[int] = []  # the positions in the key of arrays and integers
    axis = position = 0
    for place, (item, entry) in enumerate(zip(items, entries)):
        if type(entry) is slice:
            try:
                taken = range(shape[axis])[entry]
            except (TypeError, ValueError) as error:
                raise type(error)(f"index: {entry} is not valid: {error}.") from None
            sizes.append(len(taken))
            steps.append(strides[axis] * (taken.step if len(taken) > 1 else 1))
            offset += strides[axis] * taken.start if taken else 0
            axis += 1
        elif entry is None:
            sizes.append(1)
            steps.append(1)
        elif entry is Ellipsis:
            sizes += shape[axis : axis + spare]
            steps += strides[axis : axis + spare]
            axis += spare
        else:
            position = position if advanced else len(sizes)
            advanced.append(place)
            if type(entry) is int:
                if not -shape[axis] <= entry < shape[axis]:
                    raise IndexError(_out_of_bounds(axis).format(index=entry, size=shape[axis]))
                offset += entry % shape[axis] * strides[axis]
                axis += 1
                continue
            used = _axes_used(entry)
            covered = shape[axis : axis + used]
            indexed.update(enumerate(_index_arrays(item, entry, axis, covered), len(sizes)))
            sizes += covered or (1,)  # a 0-d mask indexes a new axis
            steps += strides[axis : axis + used] or (1,)
            axis += used
    layout = Layout((*sizes, *shape[axis:]), (*steps, *strides[axis:]), offset)
    if not indexed:
        return Selection(layout, (), 0, not layout.shape and not ellipses)

    indices = tuple(indexed.values())
    try:
        index_shape(indices)
    except ValueError as error:
        raise IndexError(str(error)) from None
    others = [other for other in range(len(layout.shape)) if other not in indexed]
    adjacent = advanced[-1] - advanced[0] == len(advanced) - 1
    layout = layout.permuted([*indexed, *others])
    return Selection(layout, indices, position if adjacent else 0, False, would_be_view)


def _is_integer(array: Tensor) -> bool:
    """Whether `array` stands for a NumPy integer, and not for a 0-d array."""
    return not array.shape and array._kind != ARRAY and array.dtype.kind != "b"


def _index_arrays(item: Any, array: Tensor, axis: int, sizes: tuple[int, ...]) -> list[Tensor]:
    """Return the in-range index arrays for the axes of lengths `sizes` that `array` covers."""
    if not _is_mask(array):
        index = cast(array, INDEX)
        return [apply(checked_index, index, -sizes[0], sizes[0], complaint=_out_of_bounds(axis))]
    if array.shape != sizes:
        raise IndexError(
            f"index: a mask of shape {array.shape} does not match the sizes {sizes} of the axes "
            f"from {axis} on."
        )
    if isinstance(item, np.ndarray | list | bool) and not tensors_in(item):
        rows = np.atleast_1d(item).nonzero()
        return [convert("index", row, INDEX, array._backend) for row in rows]
    return list(nonzero(array if array.ndim else array[None]))
