"""Reshaping, transposing, broadcasting and joining."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from tensorad._backend.dtypes import checked_dtype
from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import apply, common_backend, overwrite
from tensorad._core.node import Node
from tensorad._core.op import Spec
from tensorad._core.registry import FUNCTIONS, numpy_function
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops.creation import as_shape, as_tensor, convert, zeros
from tensorad._ops.families import Stacked, filled
from tensorad._ops.pointwise import broadcast_shapes, cast
from tensorad._ops.views import layout_of, put_view, reshaped, take_view, view

__all__ = [
    "broadcast_to", "concat", "concatenate", "expand_dims", "flip", "matrix_transpose", "moveaxis",
    "permute_dims", "ravel", "reshape", "squeeze", "stack", "swapaxes", "transpose",
]  # fmt: skip

Axes = int | Sequence[int]


def one_axis(name: str, axis: int, ndim: int) -> int:
    """Return `axis` counted from the front, or raise NumPy's AxisError."""
    try:
        axis = operator.index(axis)
    except TypeError:
        raise TypeError(f"{name}: got the axis {axis!r}, expected an integer.") from None
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim, name)
    return axis % ndim


def several_axes(name: str, axes: Axes | None, ndim: int) -> tuple[int, ...]:
    """Return one or several axes counted from the front, or all of them for None."""
    if axes is None:
        return tuple(range(ndim))
    if not isinstance(axes, tuple | list | range) and not getattr(axes, "ndim", 0):
        return (one_axis(name, axes, ndim),)  # type: ignore[arg-type]
    result = tuple([one_axis(name, axis, ndim) for axis in axes])  # type: ignore[union-attr]
    if len(set(result)) < len(result):
        raise ValueError(f"{name}: got the axes {axes}, but each may appear only once.")
    return result


def refuse_out(name: str, out: None) -> None:
    """Raise unless `out`, which only keeps NumPy's order of arguments, is None."""
    if out is not None:
        raise TypeError(f"{name}: out is not supported by position. Pass it as out=.")


def _is_column_major(name: str, order: str | None) -> bool:
    """Whether NumPy's `order` makes the first axis vary fastest."""
    if order in ("C", "c", None, "F", "f"):
        return order in ("F", "f")
    raise ValueError(
        f"{name}: order={order!r} is not supported, since a tensor's order in memory is no part "
        "of its value. Use 'C' or 'F'."
    )


@numpy_function
def reshape(x: Any, /, shape: Axes, order: str | None = "C", *, copy: bool | None = None) -> Tensor:
    """Return the elements in another shape: a view where NumPy gives one, else a copy.

    Examples
    --------
    >>> ta.reshape(ta.arange(4), (2, -1))
    tensor([[0, 1],
            [2, 3]])
    """
    x = as_tensor("reshape", x)
    if order != "C" and _is_column_major("reshape", order):
        return transpose(reshape(transpose(x), as_shape("reshape", shape)[::-1], copy=copy))
    layout = layout_of(x)
    size, asked = prod(layout.shape), as_shape("reshape", shape)
    known = prod([length for length in asked if length != -1])
    sizes = tuple([size // known if length == -1 and known else length for length in asked])
    if prod(sizes) != size or asked.count(-1) > 1 or min(sizes, default=0) < 0:
        raise ValueError(
            f"reshape: cannot put the {size} elements of shape {layout.shape} into shape {asked}."
        )
    in_place = None if copy else layout.reshaped(sizes)
    if in_place is not None:
        return take_view(x, in_place)
    if copy is False:
        raise ValueError(f"reshape: this view needs a copy to take shape {asked}. Allow one.")
    return snapshot(reshaped(x, sizes))


@numpy_function
def ravel(x: Any, /, order: str | None = "C") -> Tensor:
    """Return the elements in one axis: a view if they are adjacent, else a copy."""
    x = as_tensor("ravel", x)
    if order != "C" and _is_column_major("ravel", order):
        x = transpose(x)
    return reshape(x, -1, copy=not layout_of(x).is_contiguous)


@numpy_function
def transpose(x: Any, /, axes: Sequence[int] | None = None) -> Tensor:
    """Return a view with the axes in the order `axes`, by default reversed.

    Examples
    --------
    >>> ta.transpose(ta.zeros((2, 3, 4)), (1, 0, 2)).shape
    (3, 2, 4)
    """
    x = as_tensor("transpose", x)
    layout = layout_of(x)
    ndim = len(layout.shape)
    order = range(ndim - 1, -1, -1) if axes is None else several_axes("transpose", axes, ndim)
    if len(order) != ndim:
        raise ValueError(
            f"transpose: got the axes {axes}, but needs all {ndim} axes of shape {layout.shape}. "
            "Use swapaxes to exchange two."
        )
    return take_view(x, layout.permuted(order))


@numpy_function
def swapaxes(x: Any, /, axis1: int, axis2: int) -> Tensor:
    """Return a view with two axes exchanged."""
    x = as_tensor("swapaxes", x)
    order = list(range(x.ndim))
    first, second = one_axis("swapaxes", axis1, x.ndim), one_axis("swapaxes", axis2, x.ndim)
    order[first], order[second] = second, first
    return take_view(x, layout_of(x).permuted(order))


@numpy_function
def matrix_transpose(x: Any, /) -> Tensor:
    """Return a view with the last two axes exchanged."""
    x = as_tensor("matrix_transpose", x)
    if x.ndim < 2:
        raise ValueError(f"matrix_transpose: got shape {x.shape}, but needs two or more axes.")
    return swapaxes(x, -1, -2)


@numpy_function
def moveaxis(x: Any, /, source: Axes, destination: Axes) -> Tensor:
    """Return a view with the axes `source` moved to `destination`, and the rest in order."""
    x = as_tensor("moveaxis", x)
    moved = several_axes("moveaxis", source, x.ndim)
    places = several_axes("moveaxis", destination, x.ndim)
    if len(moved) != len(places):
        raise ValueError(
            f"moveaxis: source {source} and destination {destination} differ in length."
        )
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved)):
        order.insert(place, axis)
    return take_view(x, layout_of(x).permuted(order))


@numpy_function
def expand_dims(x: Any, /, axis: Axes = 0) -> Tensor:
    """Return a view with new axes of length 1 at the positions `axis`."""
    x = as_tensor("expand_dims", x)
    ndim = x.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    new, sizes = several_axes("expand_dims", axis, ndim), iter(x.shape)
    return reshape(x, [1 if position in new else next(sizes) for position in range(ndim)])


@numpy_function
def squeeze(x: Any, /, axis: Axes | None = None) -> Tensor:
    """Return a view without the axes `axis`, by default without every axis of length 1."""
    x = as_tensor("squeeze", x)
    axes = several_axes("squeeze", axis, x.ndim)
    if axis is not None and any(x.shape[position] != 1 for position in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} does not have length 1.")
    return reshape(x, [n for position, n in enumerate(x.shape) if n != 1 or position not in axes])


@numpy_function
def flip(x: Any, /, axis: Axes | None = None) -> Tensor:
    """Return a view with the axes `axis` reversed, by default all of them."""
    x = as_tensor("flip", x)
    axes = several_axes("flip", axis, x.ndim)
    return x[tuple(slice(None, None, -1 if a in axes else 1) for a in range(x.ndim))]


@numpy_function
def broadcast_to(x: Any, /, shape: Axes) -> Tensor:
    """Return a read-only view broadcast to `shape`."""
    x = as_tensor("broadcast_to", x)
    sizes = as_shape("broadcast_to", shape)
    if min(sizes, default=0) < 0 or broadcast_shapes("broadcast_to", [x.shape, sizes]) != sizes:
        raise ValueError(f"broadcast_to: shape {x.shape} cannot be broadcast to {sizes}.")
    return take_view(x, layout_of(x).broadcast(sizes), read_only=True)


class _Concatenate(Stacked):
    """Operands of one dtype, joined along `axis`, where they have the lengths `sizes`."""

    differentiable = True

    @staticmethod
    def _places(shape: Shape, axis: int, sizes: Shape) -> list[Layout]:
        strides = contiguous(shape).strides
        return [
            Layout((*shape[:axis], size, *shape[axis + 1 :]), strides, start * strides[axis])
            for start, size in zip(accumulate(sizes, initial=0), sizes)
        ]

    def infer(self, *parts: Any, axis: int, sizes: Shape) -> Spec:
        shape = parts[0].shape
        return (*shape[:axis], sum(sizes), *shape[axis + 1 :]), parts[0].dtype

    def compute(self, backend: Backend, out: Array, *parts: Array, axis: int, sizes: Shape) -> None:
        backend.xp.concatenate(parts, axis, out=out)

    def composite(self, *parts: Tensor, axis: int, sizes: Shape) -> Tensor:
        result = zeros(*self.infer(*parts, axis=axis, sizes=sizes), device=parts[0].device)
        for part, layout in zip(parts, self._places(result.shape, axis, sizes)):
            overwrite(put_view, result, part, layout=layout)
        return result

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        if isinstance(g, Tensor):  # in C order once, not once for every part
            g._array = g._backend.contiguous(g._value())
        else:
            g = node.backend.contiguous(g)
        places = self._places(node.shape, **node.params)
        return [source and view(g, layout=layout) for source, layout in zip(inputs, places)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        places = self._places(node.shape, **node.params)
        parts = [filled(0, at.shape, node) if t is None else t for t, at in zip(tangents, places)]
        return self(*parts, **node.params)


_concatenate = _Concatenate("concatenate")


def joined(parts: Sequence[Any], axis: int) -> Any:
    """Return values of one dtype, joined along `axis` unchecked. Rules may call it."""
    return _concatenate(*parts, axis=axis, sizes=tuple([part.shape[axis] for part in parts]))


def _parts(name: str, arrays: Iterable[Any]) -> list[Tensor]:
    arrays = list(arrays)
    if not arrays:
        raise ValueError(f"{name}: got nothing to join, but needs at least one array.")
    backend = common_backend(name, arrays)
    return [convert(name, array, None, backend) for array in arrays]


@numpy_function
def concatenate(
    arrays: Iterable[Any],
    /,
    axis: int | None = 0,
    out: None = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Tensor:
    """Join arrays along an existing axis, or flattened if `axis` is None.

    Examples
    --------
    >>> ta.concatenate([ta.ones(2), [5.0]])
    tensor([1., 1., 5.])
    """
    refuse_out("concatenate", out)
    parts = _parts("concatenate", arrays)
    if axis is None:
        parts, axis = [reshaped(part, (part.size,)) for part in parts], 0
    first = parts[0].shape
    if not first:
        raise ValueError("concatenate: 0-d arrays have no axis to join along. Use stack.")
    axis = one_axis("concatenate", axis, len(first))
    for position, part in enumerate(parts):
        shape = part.shape
        same = shape[:axis] == first[:axis] and shape[axis + 1 :] == first[axis + 1 :]
        if len(shape) != len(first) or not same:
            raise ValueError(
                f"concatenate: array 0 has shape {first} and array {position} has shape {shape}, "
                f"but they may differ only along axis {axis}."
            )
    kinds = {part.dtype for part in parts}
    dtype = np.result_type(*kinds) if dtype is None else checked_dtype("concatenate", dtype)
    for kind in kinds:
        if kind != dtype and not np.can_cast(kind, dtype, casting):
            raise TypeError(
                f"concatenate: cannot convert {kind} to {dtype} with casting={casting!r}. "
                "Convert the arrays with .astype()."
            )
    sizes = tuple([part.shape[axis] for part in parts])
    return apply(_concatenate, *[cast(part, dtype) for part in parts], axis=axis, sizes=sizes)


@numpy_function
def stack(
    arrays: Iterable[Any],
    /,
    axis: int = 0,
    out: None = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Tensor:
    """Join arrays of one shape along a new axis.

    Examples
    --------
    >>> ta.stack([ta.zeros(2), ta.ones(2)], axis=1)
    tensor([[0., 1.],
            [0., 1.]])
    """
    refuse_out("stack", out)
    parts = _parts("stack", arrays)
    first = parts[0].shape
    for position, part in enumerate(parts):
        if part.shape != first:
            raise ValueError(
                f"stack: array 0 has shape {first} and array {position} has shape {part.shape}, "
                "but all must have the same shape."
            )
    axis = one_axis("stack", axis, len(first) + 1)
    shape = (*first[:axis], 1, *first[axis:])
    return concatenate(
        [reshaped(part, shape) for part in parts], axis, dtype=dtype, casting=casting
    )


concat, permute_dims = concatenate, transpose
FUNCTIONS.update(
    shape=lambda x: x.shape,
    ndim=lambda x: x.ndim,
    size=lambda x, axis=None: x.size if axis is None else x.shape[axis],
)
