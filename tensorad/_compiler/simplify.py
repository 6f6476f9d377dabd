"""Constant folding and algebra, in one sweep so that each feeds the other.

Every rewrite keeps NaN and infinity. A broadcast stays a view for as long as possible: work on
what repeats is done once, and its result is broadcast in turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._compiler.tape import CONSTANT, Builder, Tape, expect, rewrite
from tensorad._core.node import Node
from tensorad._core.op import OPS, Op
from tensorad._ops.creation import Alias
from tensorad._ops.gather import survives
from tensorad._ops.matmul import matmul_op
from tensorad._ops.pointwise import Elementwise, broadcast_shapes, copy, scale
from tensorad._ops.reduction import Reduction
from tensorad._ops.views import view

_LARGEST_FOLD = 256  # elements; beyond this, computing a value is as cheap as loading it


def simplify(tape: Tape) -> Tape:
    """Compute now what is small and constant, and do no work twice for a broadcast."""
    with np.errstate(all="ignore"):
        return rewrite(tape, _Rules().apply)


def is_small_view(node: Node) -> bool:
    """Whether `node` is a view that costs much less to copy than its base."""
    return node.op is view and 2 * prod(node.shape) <= prod(node.inputs[0].shape)


def _repeats(node: Node) -> bool:
    return node.op is view and node.params["layout"].repeats and 0 not in node.shape


def _repeated_axes(node: Node) -> list[int]:
    if not _repeats(node):
        return []
    return [axis for axis, stride in enumerate(node.params["layout"].strides) if stride == 0]


def _scalar(node: Node) -> Any:
    """Return the value of a 0-d constant, or None for any other node."""
    return node.params["value"].item() if node.op is CONSTANT and not node.shape else None


class _Rules:
    """The rewrites, and what they remember of the new tape."""

    _builder: Builder

    def __init__(self) -> None:
        self._overwritten: set[Node] = set()
        self._compacted: dict[Node, Node] = {}

    def apply(self, builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        """Return what `node` becomes, given what its inputs have become."""
        self._builder, op = builder, node.op
        if op is view:
            return self._view(inputs[0], node.params["layout"])
        if isinstance(op, Elementwise):
            return inputs[0] if isinstance(op, Alias) else self._elementwise(node, inputs)
        if op is matmul_op:
            return self._product(node, *inputs)
        if op is survives and prod(node.shape) <= 1:  # a lone write is the last one
            return builder.constant(np.ones(node.shape, bool), node.backend)
        if op.overwrites:
            inputs = (self._stored(inputs[0], node.inputs[0]), *inputs[1:])
            self._overwritten.add(inputs[0])
            return builder.keep(node, inputs)
        inputs = tuple(map(self._stored, inputs, node.inputs))
        if isinstance(op, Reduction):
            return self._add(op, inputs, node.params, node.shape, node.dtype)
        return builder.keep(node, inputs)

    def _add(
        self, op: Op, inputs: tuple[Node, ...], params: dict[str, Any], shape: Shape, dtype: Any
    ) -> Node:
        """Append a node, or its value if that is small and constant."""
        backend = inputs[0].backend
        for source in inputs:
            if source.op is not CONSTANT:
                break
        else:
            if op is expect:  # it passed when it was recorded
                return inputs[1]
            if prod(shape) <= _LARGEST_FOLD:
                values = [source.params["value"] for source in inputs]
                return self._builder.constant(op.evaluate(CPU, *values, **params), backend)
        return self._builder.add(op, inputs, params, shape, dtype, backend)

    # Views

    def _view(self, source: Node, layout: Layout) -> Node:
        # A new view of a base that has been overwritten would keep that update from running in
        # place. So it stays a view of the older view, which `add_copies` makes a copy.
        while source.op is view:
            if source.inputs[0] in self._overwritten and is_small_view(source):
                break
            if (composed := layout.through(source.params["layout"])) is None:
                source = self._builder.copy(source)
            else:
                source, layout = source.inputs[0], composed
        if layout.shape == source.shape and layout.offset == 0 and layout.is_contiguous:
            return source
        params = {"layout": layout}
        if source.op is CONSTANT and not layout.repeats:
            return self._add(view, (source,), params, layout.shape, source.dtype)
        return self._builder.add(
            view, (source,), params, layout.shape, source.dtype, source.backend
        )

    def _broadcast(self, node: Node, shape: Shape) -> Node:
        if node.shape == shape:
            return node
        return self._view(node, contiguous(node.shape).broadcast(shape))

    def _first_along(self, node: Node, axes: Sequence[int]) -> Node:
        """Return `node` with each of `axes` cut to its first element."""
        if not axes:
            return node
        shape = tuple([1 if axis in axes else size for axis, size in enumerate(node.shape)])
        return self._view(node, Layout(shape, contiguous(node.shape).strides))

    def _compact(self, node: Node) -> Node:
        """Return the smallest value that is known to broadcast to that of `node`."""
        if not node.shape or (node.op is not view and node.op is not CONSTANT):
            return node
        if node not in self._compacted:
            small = node
            if axes := _repeated_axes(node):
                shape = [1 if axis in axes else size for axis, size in enumerate(node.shape)]
                lead = next((axis for axis, size in enumerate(shape) if size > 1), len(shape))
                strides = contiguous(node.shape).strides
                small = self._view(node, Layout(tuple(shape[lead:]), strides[lead:]))
            if small.op is CONSTANT and (value := small.params["value"]).size:
                data = value.tobytes()
                if data[value.itemsize :] == data[: -value.itemsize]:
                    small = self._builder.constant(np.asarray(value.flat[0]), node.backend)
            self._compacted[node] = small
        return self._compacted[node]

    def _stored(self, node: Node, original: Node | None = None) -> Node:
        """Return `node` in a buffer of its own if it is a broadcast, and `original` was none."""
        if not _repeats(node) or (original is not None and _repeats(original)):
            return node
        params = {"shape": node.shape, "dtype": node.dtype}
        return self._add(copy, (self._compact(node),), params, node.shape, node.dtype)

    # Arithmetic

    def _elementwise(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        op, params, shape = node.op, node.params, node.shape
        if op.name == "power" and node.inputs[1].shape:
            # NumPy takes a square root for one exponent 0.5 but not for many, and -inf tells.
            inputs = tuple(map(self._stored, inputs, node.inputs))
            return self._add(op, inputs, params, shape, node.dtype)
        if shape and 0 not in shape:
            compact = tuple(map(self._compact, inputs))
            if op is copy or compact != inputs:
                inputs, shape = compact, broadcast_shapes(op.name, [s.shape for s in compact])
        if op is copy and shape != node.shape:
            if inputs[0].dtype == node.dtype:
                return self._broadcast(inputs[0], node.shape)
            params = {**params, "shape": shape}
        result = None
        if op.name == "power":
            result = self._power(inputs[0], _scalar(inputs[1]))
        elif op.name in ("multiply", "scale") and node.dtype.kind == "f":
            for factor, other in (inputs, inputs[::-1]):
                if factor.op is not CONSTANT:
                    continue
                if (number := _scalar(factor)) == 1:
                    result = other
                elif op is scale and number == 0:
                    result = self._builder.constant(np.zeros((), node.dtype), node.backend)
                elif op is scale and _is_regular(factor.params["value"]):
                    op = OPS["multiply"]
        if result is None:
            result = self._add(op, inputs, params, shape, node.dtype)
        return self._broadcast(result, node.shape)

    def _power(self, base: Node, exponent: Any) -> Node | None:
        if base.dtype.kind == "c" or base.op is CONSTANT:
            return None
        if exponent == 0:  # of NaN too. The second derivative of a square has it.
            return self._builder.constant(np.ones((), base.dtype), base.backend)
        if exponent in (1, 2, 3, 4):
            result = base
            for _ in range(int(exponent) - 1):
                result = self._add(OPS["multiply"], (result, base), {}, base.shape, base.dtype)
            return result
        # NumPy takes these short cuts too, but not in float16, where -inf to the 0.5 is inf.
        if exponent in (0.5, -1) and base.dtype in (np.float32, np.float64):
            op = OPS["sqrt" if exponent == 0.5 else "reciprocal"]
            return self._add(op, (base,), {}, base.shape, base.dtype)
        return None

    def _product(self, node: Node, a: Node, b: Node) -> Node:
        """Multiply once where `a` repeats its rows, `b` its columns, or either its matrices.

        Repeats along the summed axis stay: `inf * (2 - 1)` is not `inf * 2 - inf * 1`.
        """
        if 0 in node.shape:
            return self._builder.keep(node, (a, b))
        operands = []
        for operand, summed in ((a, 1), (b, 1 if node.params["transposed"] else 2)):
            operand = self._broadcast(self._compact(operand), operand.shape)
            free = [axis for axis in _repeated_axes(operand) if axis != len(operand.shape) - summed]
            operands.append(self._stored(self._first_along(operand, free)))  # as BLAS needs it
        product = self._builder.derive(matmul_op, *operands, **node.params)
        return self._broadcast(product, node.shape)


def _is_regular(factor: np.ndarray) -> bool:
    """Whether all of `factor` is finite and nonzero, so that it makes no NaN of a zero."""
    if not factor.shape:
        return 0 < abs(factor.item()) < np.inf
    return bool(factor.all() and np.isfinite(factor).all())
