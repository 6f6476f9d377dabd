"""What an op gets from its kind: the forward rule of a linear op, and the usual batching rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._core.node import Node
from tensorad._core.op import OPS, Op
from tensorad._core.registry import HOOKS


def filled(value: Any, shape: Shape, like: Any) -> Any:
    """Return one number, broadcast, in the dtype and on the device of a tensor or a node."""
    backend = like.backend if isinstance(like, Node) else like._backend
    number = HOOKS["convert"]("fill", value, like.dtype, backend)
    return OPS["view"](number, layout=Layout(shape, (0,) * len(shape))) if shape else number


def total(*terms: Any) -> Any:
    """Return the sum of those terms that are not None, or None if there are none."""
    result = None
    for term in terms:
        if term is not None:
            result = term if result is None else OPS["add"](result, term)
    return result


def repeated(x: Any, size: int) -> Any:
    """Return `x` as a batch of `size` equal examples."""
    return OPS["view"](x, layout=contiguous(x.shape).broadcast((size, *x.shape)))


def padded(batch: Any, ndim: int) -> Any:
    """Return a batch whose examples have `ndim` axes, so that it broadcasts as they would."""
    size, *shape = batch.shape
    if len(shape) >= ndim:
        return batch
    return OPS["view"](batch, layout=contiguous((size, *[1] * (ndim - len(shape)), *shape)))


def aligned(operands: Sequence[Any], batched: Sequence[bool], ndim: int = 0) -> list[Any]:
    """Return operands that broadcast as their examples do, with at least `ndim` axes to each."""
    ndim = max(ndim, *[getattr(x, "ndim", 0) - is_batch for x, is_batch in zip(operands, batched)])
    return [padded(x, ndim) if is_batch else x for x, is_batch in zip(operands, batched)]


class Linear(Op):
    """An op that is linear in operand 0. It saves its other operands, which have no derivative."""

    differentiable = True

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return self(tangents[0], *saved.values(), **node.params)


class Bilinear(Op):
    """A product of two operands."""

    differentiable = bilinear = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (0,) if tracked[0] is None else (1,) if tracked[1] is None else (0, 1)

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        left, right = tangents
        return total(
            None if left is None else self(left, saved[1], **node.params),
            None if right is None else self(saved[0], right, **node.params),
        )


class Stacked(Op):
    """An op that works along `axis` or `axes`, or on its last axes, whatever axes come before."""

    def batch(
        self, size: int, operands: Sequence[Any], batched: Sequence[bool], **params: Any
    ) -> Any:
        if "axis" in params:
            params["axis"] += 1
        if "axes" in params:
            params["axes"] = tuple([axis + 1 for axis in params["axes"]])
        batches = [x if is_batch else repeated(x, size) for x, is_batch in zip(operands, batched)]
        return self(*batches, **params)


def examples(size: int, operands: Sequence[Any], batched: Sequence[bool]) -> list[list[Any]]:
    """Return the operands of each example."""
    return [
        [x[number] if is_batch else x for x, is_batch in zip(operands, batched)]
        for number in range(size)
    ]


def stacked(results: Sequence[Any]) -> Any:
    """Return the results of the examples as a batch."""
    rows = [repeated(result, 1) for result in results]
    return OPS["concatenate"](*rows, axis=0, sizes=(1,) * len(rows))


class OneByOne(Op):
    """An op with one result and no batched form. It runs once for each example."""

    def batch(
        self, size: int, operands: Sequence[Any], batched: Sequence[bool], **params: Any
    ) -> Any:
        if size:
            return stacked([self(*each, **params) for each in examples(size, operands, batched)])
        backend = operands[list(batched).index(True)]._backend
        specs = [
            Node(self, (), {}, x.shape[is_batch:], x.dtype, backend)
            for x, is_batch in zip(operands, batched)
        ]
        shape, dtype = self.infer(*specs, **params)
        return filled(0, (0, *shape), Node(self, (), {}, shape, dtype, backend))
