"""The ops behind indexing by integer arrays.

Each takes a layout whose first axes are the indexed ones, and one int64 array for each of them,
which `checked_index` has brought into range. They are closed under differentiation.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import BOOL, INDEX
from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import overwrite
from tensorad._core.node import Node
from tensorad._core.op import Op, Patch, Spec
from tensorad._ops.creation import constant
from tensorad._ops.families import Linear, aligned, padded, repeated
from tensorad._ops.pointwise import Elementwise, broadcast_shapes, fit, scale
from tensorad._ops.views import Update, in_each, reshaped


def _check_index(xp: Any, index: Array, lowest: Any, size: Any, out: Array, complaint: str) -> None:
    if index.size and ((index < lowest) | (index >= size)).any():
        outlier = int(index.max() if index.max() >= size else index.min())
        raise IndexError(complaint.format(index=outlier, size=int(size), last=int(size) - 1))
    xp.remainder(index, size, out=out)


class _CheckedIndex(Elementwise):
    """The int64 index x counted from the front. It raises unless y <= x < z."""

    is_guard = True
    c_fails = "({x} < {y}) | ({x} >= {z})"

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        index, _, size = operands
        # Read as unsigned, a negative index is huge, so one pass shows the usual case.
        is_plain = backend is CPU and index.flags.c_contiguous
        if is_plain and np.maximum.reduce(index.view(np.uint64), None, initial=0) < size:
            return index
        return super().evaluate(backend, *operands, **params)


checked_index = _CheckedIndex(
    "checked_index",
    {"i": "{x} < 0 ? {x} + {z} : {x}"},
    function=_check_index,
    like=lambda *dtypes: [INDEX] * 4,
)


def index_shape(indices: Sequence[Any]) -> Shape:
    """Return the shape that the index arrays broadcast to."""
    return broadcast_shapes("index", [index.shape for index in indices])


def _flat_targets(xp: Any, indices: Sequence[Array], layout: Layout) -> Array:
    """Return one number for each position of the indices, equal where they name one place."""
    places = contiguous(layout.shape[: len(indices)]).strides
    return xp.asarray(sum(index * place for index, place in zip(indices, places))).ravel()


def _last_writers(xp: Any, indices: Sequence[Array], layout: Layout) -> Array:
    """Return, for each flat position of the indices, the last position that names its place."""
    targets = _flat_targets(xp, indices, layout)
    order = xp.argsort(targets, kind="stable")
    return order[xp.searchsorted(targets[order], targets, side="right") - 1]


def _with_example(size: int, indices: Sequence[Any], batched: Sequence[bool]) -> list[Any]:
    """Return the indices of a batch: the number of the example, and then those within it."""
    numbers = constant(np.arange(size, dtype=INDEX), indices[0]._backend)
    return aligned([numbers, *indices], [True, *batched])


class _Survives(Op):
    """Whether each write of a scatter is the last one to its place."""

    def infer(self, *indices: Array, layout: Layout) -> Spec:
        return index_shape(indices), BOOL

    def compute(self, backend: Backend, out: Array, *indices: Array, layout: Layout) -> None:
        xp = backend.xp
        xp.copyto(
            out, (_last_writers(xp, indices, layout) == xp.arange(out.size)).reshape(out.shape)
        )

    def batch(self, size: int, operands: Sequence[Any], batched: Any, layout: Layout) -> Any:
        whole = contiguous((size, *layout.shape))
        return self(*_with_example(size, operands, batched), layout=whole)


class _Gather(Linear):
    def infer(self, root: Array, *indices: Array, layout: Layout) -> Spec:
        return index_shape(indices) + layout.shape[len(indices) :], root.dtype

    def compute(
        self, backend: Backend, out: Array, root: Array, *indices: Array, layout: Layout
    ) -> None:
        source = backend.window(backend.contiguous(root), layout)
        if backend is CPU and len(indices) == 1 and source.flags.c_contiguous and out.size:
            np.take(source, indices[0], 0, out, "clip")  # "raise" would go through a temporary
        else:
            backend.xp.copyto(out, source[indices])

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return range(1, len(tracked))

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [Patch(scatter_add, (g, *saved.values()), node.params)]

    def batch(self, size: int, operands: Sequence[Any], batched: Any, layout: Layout) -> Any:
        root, *indices = operands
        if not batched[0]:
            return self(root, *aligned(indices, batched[1:]), layout=layout)
        root._array = root._backend.contiguous(root._value())
        return self(root, *_with_example(size, indices, batched[1:]), layout=in_each(root, layout))


def _has_long_rows(target: Array, value: Any, indices: Sequence[Array]) -> bool:
    """Whether a loop over rows beats `np.add.at`, which is slow for each element of a row."""
    return (
        len(indices) == 1
        and indices[0].ndim == 1
        and getattr(value, "shape", None) == indices[0].shape + target.shape[1:]
        and value.dtype == target.dtype
        and value.size > 256 * len(value)
    )


class Scatter(Update):
    """Writes or adds operand 1 at the indices that follow it. The last write to a place wins."""

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        root, value, *indices = operands
        layout, xp = params["layout"], backend.xp
        target = backend.window(root, layout)
        if self.adds:
            if backend is CPU and _has_long_rows(target, value, indices):
                for place, row in zip(indices[0].tolist(), value):
                    np.add(target[place], row, target[place])
            elif backend is CPU or root.dtype.kind != "c":
                xp.add.at(target, tuple(indices), value)
            else:  # CuPy has no atomic addition of complex numbers
                xp.add.at(target.real, tuple(indices), value.real)
                xp.add.at(target.imag, tuple(indices), value.imag)
            return root
        if backend is not CPU and getattr(value, "size", 1) > 1:
            # A GPU writes in no fixed order, so give every write the value of the last one.
            shape, rest = index_shape(indices), layout.shape[len(indices) :]
            writers = _last_writers(xp, indices, layout)
            rows = xp.broadcast_to(value, shape + rest).reshape((writers.size, *rest))
            value = rows[writers].reshape(shape + rest)
        target[tuple(indices)] = value
        return root

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return range(2, len(tracked))

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        indices, part = tuple(saved.values()), None
        if inputs[1] is not None:
            part = gather(g, *indices, **node.params)
            if not self.adds:
                last = survives(*indices, **node.params)
                part = scale(part, reshaped(last, last.shape + (1,) * (part.ndim - last.ndim)))
            part = fit(part, inputs[1])
        return [g if self.adds else Patch(self, (0.0, *indices), node.params), part]

    def batch(self, size: int, operands: Sequence[Any], batched: Any, layout: Layout) -> Any:
        root = operands[0] if batched[0] else repeated(operands[0], size)
        indices, value = _with_example(size, operands[2:], batched[2:]), operands[1]
        if batched[1]:
            value = padded(value, indices[0].ndim + len(layout.shape) - len(indices))
        overwrite(self, root, value, *indices, layout=in_each(root, layout))
        return root


gather = _Gather("gather")
scatter = Scatter("scatter", adds=False)
scatter_add = Scatter("scatter_add", adds=True)
survives = _Survives("survives")
