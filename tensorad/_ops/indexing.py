"""Reading and writing through square brackets, and the in-place operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._core.dispatch import apply, common_backend, overwrite
from tensorad._core.handle import ARRAY, WEAK
from tensorad._core.mode import current_mode, switch
from tensorad._core.registry import hook
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops.creation import convert, stop_gradient
from tensorad._ops.elementwise import where
from tensorad._ops.gather import gather, index_shape, scatter, scatter_add
from tensorad._ops.keys import Selection, select
from tensorad._ops.pointwise import cast, copy
from tensorad._ops.views import (
    add_view,
    expanded,
    is_tracked,
    layout_of,
    permuted,
    put_view,
    read,
    reshaped,
    root_of,
    take_view,
)

_IN_BATCH = " If it is x[i] with an i that differs by example, assign: x[i] = x[i] + value."


def _result_order(selection: Selection) -> list[int]:
    """Return the permutation from the axes that `gather` gives to the axes that NumPy gives."""
    lead = len(index_shape(selection.indices))
    others = range(lead, lead + len(selection.layout.shape) - len(selection.indices))
    return [*others[: selection.position], *range(lead), *others[selection.position :]]


@hook
def getitem(x: Tensor, key: Any) -> Tensor:
    """Implement `x[key]`."""
    selection = select(x, key)
    layout, root = selection.layout, root_of(x)
    if selection.is_scalar:
        element = read(root, layout, is_tracked(x))
        element._array = root._backend.copy(element._array)  # so that it does not pin the root
        return element
    if not selection.indices:
        return take_view(x, layout)
    if not is_tracked(x):
        root = stop_gradient(root)
    if layout.repeats:  # the adjoint cannot scatter into a broadcast
        root, layout = read(root, layout, current_mode().grad), contiguous(layout.shape)
    root._array = root._backend.contiguous(root._array)
    result: Tensor = apply(gather, root, *selection.indices, layout=layout)
    if selection.position:
        result = permuted(result, _result_order(selection))
    if selection.would_be_view:  # a write could not reach `x`, so it must not seem to
        return take_view(result, contiguous(result.shape), read_only=True)
    return result


@hook
def setitem(x: Tensor, key: Any, value: Any) -> None:
    """Implement `x[key] = value`."""
    root = root_of(x)
    if isinstance(key, Tensor) and key.dtype.kind == "b" and key.shape == x.shape[: key.ndim]:
        value = _conformed("setitem", value, root)
        # `where` needs no count of the mask, so it replays, but it goes over every element.
        mode = current_mode()
        if not value.shape and (
            key._batch() or (mode.grad and (mode.readers or key.ndim == x.ndim))
        ):
            mask = reshaped(key, key.shape + (1,) * (x.ndim - key.ndim))
            if x._view is None or x._view.tracked or key._batch():
                key, value = ..., where(mask, value, x)
    _write("setitem", x, select(x, key, writing=True), value)


def _conformed(name: str, value: Any, root: Tensor) -> Tensor:
    """Return `value` as a tensor with the dtype and device of `root`."""
    if not isinstance(value, Tensor):
        value = convert(name, value, root._array.dtype, root._backend)
    if value._kind == WEAK:
        value = value.to(root._backend.name)
    common_backend(name, (root, value))
    return cast(value, root._array.dtype)


def _fitted(name: str, value: Tensor, shape: Shape) -> Tensor:
    """Return `value` without surplus unit axes, or raise unless it broadcasts to `shape`."""
    sizes = value.shape
    if sizes == shape:
        return value
    while len(sizes) > len(shape) and sizes[0] == 1:
        sizes = sizes[1:]
    if len(sizes) > len(shape) or any(n not in (1, m) for n, m in zip(sizes[::-1], shape[::-1])):
        raise ValueError(
            f"{name}: a value of shape {value.shape} cannot be broadcast to the shape {shape} "
            "that it is written to."
        )
    return reshaped(value, sizes)


def add_at(name: str, x: Tensor, key: Any, value: Any, subtract: bool) -> None:
    """Add `value` to `x[key]`, or subtract it, once for each time that the key names an element."""
    root = root_of(x)
    value = convert(name, value, None, root._backend)
    if (
        not np.can_cast(value.dtype, x.dtype, "same_kind")
        and value.dtype.kind + x.dtype.kind != "iu"
    ):
        raise TypeError(f"{name}: {value.dtype} values cannot be added in place to {x.dtype} ones.")
    value = snapshot(_conformed(name, value, root))
    _write(name, x, select(x, key, writing=True), -value if subtract else value, adds=True)


def _write(name: str, x: Tensor, selection: Selection, value: Any, adds: bool = False) -> None:
    """Give the root of `x` a new value, in which the selected elements are, or gain, `value`."""
    root, layout = root_of(x), selection.layout
    tracked = current_mode().grad and not (x._view is not None and x._view.is_data)
    if x._view is not None and x._view.refuses_writes:
        raise ValueError(
            f"{name}: this view is read-only. Write to a .copy() of it."
            + _IN_BATCH * bool(x._batch())
        )
    if tracked and root._is_leaf():
        raise RuntimeError(
            f"{name}: this tensor, or its base, is a leaf that requires a gradient. Write to it "
            "under ta.no_grad() or through .data, or write to a .copy()."
        )
    is_own_view = isinstance(value, Tensor) and value._view is not None and value._view.root is root
    if is_own_view and value._view[1:3] == (layout, True) and not selection.indices:
        return  # the second half of `x[key] += y`, which has already written through the view

    value = _conformed(name, value, root)
    if selection.indices:
        shape = index_shape(selection.indices) + layout.shape[len(selection.indices) :]
        order = _result_order(selection)
        result_shape = tuple([shape[axis] for axis in order])
        value = _fitted(name, value, result_shape)
        if selection.position and value.shape:
            value = permuted(expanded(value, result_shape), np.argsort(order).tolist())
    else:
        value = _fitted(name, value, layout.shape)
    if is_own_view:  # a copy of the value is cheaper than the copy of the root that it would force
        value = apply(copy, value, shape=value.shape, dtype=value.dtype)
    elif value is root:  # a second holder, so that the write cannot overlap what it reads
        value = snapshot(value)
    if not tracked and value._has_derivative():
        value = stop_gradient(value)

    # What an untracked write leaves of a computed tensor is still differentiable.
    if (grad := not root._is_leaf()) == current_mode().grad:
        _store(root, layout, selection.indices, value, adds)
    else:
        with switch(grad=grad):
            _store(root, layout, selection.indices, value, adds)


def _store(
    root: Tensor, layout: Layout, indices: tuple[Tensor, ...], value: Tensor, adds: bool
) -> None:
    if indices:
        overwrite(scatter_add if adds else scatter, root, value, *indices, layout=layout)
    elif adds:
        overwrite(add_view, root, value, layout=layout)
    elif layout.shape == value.shape and layout == contiguous(root._array.shape):
        root._rebind(snapshot(value))
    else:
        overwrite(put_view, root, value, layout=layout)


@hook
def write_result(name: str, out: Tensor, result: Tensor) -> Tensor:
    """Write the result of the op `name` to all of `out`, with the checks of NumPy's `out=`."""
    if result.dtype != out.dtype and not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(
            f"{name}: the result has dtype {result.dtype} and cannot be written in place to a "
            f"tensor of dtype {out.dtype}. Convert that with .astype(), or make a new tensor."
        )
    if result.ndim > out.ndim:
        raise ValueError(
            f"{name}: the result has shape {result.shape} and cannot be written in place to a "
            f"tensor of shape {out.shape}. Make a new tensor instead."
        )
    _write(name, out, Selection(layout_of(out)), result)
    return out


@hook
def update_in_place(name: str, x: Tensor, result: Tensor) -> Tensor:
    """Finish `x += y` and its kin, given `x + y`."""
    if x._kind != ARRAY and not x.shape:
        return result
    return write_result(name, x, result)


@hook
def set_data(x: Tensor, value: Any) -> None:
    """Implement `x.data = value`, which may change the dtype and device of a tensor."""
    if not isinstance(value, Tensor):
        value = convert("data", value, x.dtype, x._backend)
    if value.shape != x.shape:
        raise ValueError(f"data: got shape {value.shape}, but the tensor has shape {x.shape}.")
    if x._view is not None or (value.dtype == x.dtype and value._backend is x._backend):
        setitem(x.data, ..., value)
        return
    if x._is_leaf() and value.dtype.kind != "f":
        raise TypeError(f"data: got dtype {value.dtype}, but a leaf must stay floating.")
    grad = x.grad
    x._rebind(stop_gradient(value))
    if grad is not None:
        x.grad = stop_gradient(grad).astype(x.dtype).to(x.device)
