"""The ops that read and write a layout, and the view handles built on them.

`view`, `put_view` and `add_view` are closed under differentiation. Each costs what its layout
covers, never the whole root, forward and backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import apply, overwrite
from tensorad._core.handle import ARRAY, View
from tensorad._core.mode import current_mode, switch
from tensorad._core.node import Node
from tensorad._core.op import Op, Patch, Spec
from tensorad._core.registry import hook
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops.families import Linear, filled, padded, repeated
from tensorad._ops.pointwise import copy, fit, summed

_storage_order = lru_cache(maxsize=1024)(Layout.storage_order)


class _View(Linear):
    """The elements of the operand that `layout` selects. The result shares its buffer."""

    def infer(self, x: Array, layout: Layout) -> Spec:
        return layout.shape, x.dtype

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        return backend.window(backend.contiguous(operands[0]), params["layout"])

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        layout: Layout = node.params["layout"]
        shape = inputs[0].shape
        if 0 not in layout.strides and g.size < prod(shape):
            return [Patch(add_view, (g,), node.params)]
        if layout.repeats:
            axes = tuple(axis for axis, stride in enumerate(layout.strides) if stride == 0)
            g = summed(g, axes, keepdims=True)
            layout = layout._replace(shape=g.shape)
        order = _storage_order(layout, prod(shape))
        if order is None:
            return [Patch(add_view, (g,), {"layout": layout})]
        if order != sorted(order):
            g = permuted(g, order)
        return [reshaped(g, shape)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return _part_of(tangents[0], node.params["layout"])

    def batch(self, size: int, operands: Sequence[Any], batched: Any, layout: Layout) -> Any:
        return _part_of(operands[0], in_each(operands[0], layout))


def _part_of(x: Tensor, layout: Layout) -> Tensor:
    """Read a tangent or a batch. Nothing tells it of writes, so a small part must not pin it."""
    x._array = x._backend.contiguous(x._value())
    part: Tensor = view(x, layout=layout)
    part._array = part._unpinned()
    return part


def in_each(batch: Tensor, layout: Layout) -> Layout:
    """Return the layout that selects `layout` in each example of `batch`."""
    stride = contiguous(batch.shape).strides[0]
    return Layout((batch.shape[0], *layout.shape), (stride, *layout.strides), layout.offset)


view = _View("view")


def reshaped(x: Any, shape: Shape) -> Any:
    """Return the value of `x` in another shape of the same size. It is no view handle."""
    return x if x.shape == shape else view(x, layout=contiguous(shape))


def permuted(x: Any, axes: Sequence[int]) -> Any:
    """Return the value of `x` with its axes permuted. It is no view handle."""
    return view(x, layout=contiguous(x.shape).permuted(axes))


def expanded(x: Any, shape: Shape) -> Any:
    """Return the value of `x` broadcast to `shape`. It is no view handle."""
    return x if x.shape == shape else view(x, layout=contiguous(x.shape).broadcast(shape))


def extracted(x: Any, layout: Layout) -> Any:
    """Return a copy of what `layout` selects, which does not pin the buffer of `x`."""
    return copy(view(x, layout=layout), shape=layout.shape, dtype=x.dtype)


class Update(Op):
    """An op that gives operand 0 with some elements replaced by, or increased by, operand 1."""

    differentiable = overwrites = True

    def __init__(self, name: str, adds: bool) -> None:
        super().__init__(name)
        self.adds = adds

    def infer(self, root: Array, *operands: Any, layout: Layout) -> Spec:
        return root.shape, root.dtype

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        root, value = tangents[:2]
        if value is None and self.adds:
            return root
        if root is None:
            root = filled(0, node.shape, node)
        overwrite(self, root, 0.0 if value is None else value, *saved.values(), **node.params)
        return snapshot(root)  # `vmap` would take a written handle that lives on for the user's


class _ViewUpdate(Update):
    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        root, value = operands
        target = backend.window(root, params["layout"])
        if self.adds:
            backend.xp.add(target, value, out=target)
        else:
            backend.xp.copyto(target, value)
        return root

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        part = inputs[1] and fit(extracted(g, node.params["layout"]), inputs[1])
        return [g if self.adds else Patch(self, (0.0,), node.params), part]

    def batch(self, size: int, operands: Sequence[Any], batched: Any, layout: Layout) -> Any:
        root = operands[0] if batched[0] else repeated(operands[0], size)
        value = padded(operands[1], len(layout.shape)) if batched[1] else operands[1]
        overwrite(self, root, value, layout=in_each(root, layout))
        return root


put_view = _ViewUpdate("put_view", adds=False)
add_view = _ViewUpdate("add_view", adds=True)


def layout_of(x: Tensor) -> Layout:
    """Return where `x` lies in its root."""
    return contiguous(x._array.shape) if x._view is None else x._view.layout


def root_of(x: Tensor) -> Tensor:
    """Return the tensor that `x` is a view of, or `x` itself."""
    return x if x._view is None else x._view.root


def read(root: Tensor, layout: Layout, tracked: bool) -> Tensor:
    """Return the part of `root` that `layout` selects, as a value. It is no view handle."""
    # Storing the root in C order once keeps every later read as cheap as its layout.
    root._array = root._backend.contiguous(root._array)
    if tracked == current_mode().grad or not root._has_derivative():
        return apply(view, root, layout=layout)
    with switch(grad=tracked):
        return apply(view, root, layout=layout)


def is_tracked(x: Tensor) -> bool:
    """Whether derivatives flow from a read of `x`, made now, to its root."""
    if x._view is not None and not x._view.tracked:
        return False
    return current_mode().grad or not root_of(x)._has_derivative()


def attach(how: View) -> Tensor:
    """Return a view handle."""
    root = how.root
    result = read(root, how.layout, how.tracked)
    result._view, result._kind = how, ARRAY
    root._watch(result)
    return result


def take_view(x: Tensor, layout: Layout, read_only: Any = False) -> Tensor:
    """Return a view handle on the root of `x`, with `layout` counted in that root.

    The layout may repeat elements only by a stride of 0.
    """
    if x._kind != ARRAY and not x._array.shape:  # a scalar is immutable, so NumPy views a copy
        x = snapshot(x, ARRAY)
    if (parent := x._view) is None:
        return attach(View(x, layout, is_tracked(x), False, read_only))
    read_only = read_only or parent.read_only
    return attach(View(parent.root, layout, is_tracked(x), parent.is_data, read_only))


@hook
def data_view(x: Tensor) -> Tensor:
    """Implement `Tensor.data`."""
    read_only = False if x._view is None else x._view.read_only
    return attach(View(root_of(x), layout_of(x), False, True, read_only))


@hook
def refresh_view(x: Tensor) -> None:
    """Read a view's root again, after the root has moved on."""
    assert x._view is not None
    root, layout, tracked, *_ = x._view
    fresh = read(root, layout, tracked)
    x._array, x._node, x._marks, x._backend = fresh._array, fresh._node, fresh._marks, root._backend
    root._watch(x)
