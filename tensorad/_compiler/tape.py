"""The tape: a whole step as a list of nodes, and the means to rewrite it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Shape
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import PICK, Marker, Node
from tensorad._core.op import Op
from tensorad._ops.pointwise import Elementwise, copy

INPUT = Marker("input")
"""A value that each replay reads anew."""

CONSTANT = Marker("constant")
"""A value fixed when recording. `params["value"]` is a NumPy array, whatever the device."""


def is_operation(node: Node) -> bool:
    """Whether `node` computes something, and is no input, constant or pick."""
    return not isinstance(node.op, Marker) and node.op is not PICK


class GuardFailed(ValueError):
    """A replay met another value than the one that Python branched on when recording."""


def _expect(xp: Any, value: Array, expected: Array, out: Array) -> None:
    if not (value == expected) & (xp.signbit(value) == xp.signbit(expected)):
        raise GuardFailed
    xp.copyto(out, value)


expect = Elementwise("expect", {"fiub": "{x}"}, function=_expect, like=np.maximum)
expect.is_guard = True
expect.c_fails = "({x} != {y}) | (copysign(1, {x}) != copysign(1, {y}))"


@dataclass(frozen=True, repr=False)
class Tape:
    """Nodes in an order in which they can run. `len` and iteration cover the operations."""

    nodes: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]

    def __iter__(self) -> Iterator[Node]:
        return (node for node in self.nodes if is_operation(node))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<Tape of {len(self)} operations>"


class Builder:
    """Collects the nodes of a new tape."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._constants: dict[tuple[Any, ...], Node] = {}

    def add(
        self,
        op: Op,
        inputs: tuple[Node, ...],
        params: dict[str, Any],
        shape: Shape,
        dtype: DType,
        backend: Backend,
    ) -> Node:
        """Append a node and return it."""
        node = Node(op, inputs, params, shape, dtype, backend)
        self.nodes.append(node)
        return node

    def derive(self, op: Op, *inputs: Node, **params: Any) -> Node:
        """Append a node whose shape and dtype follow from the op's rule."""
        shape, dtype = op.infer(*inputs, **params)
        return self.add(op, inputs, params, shape, dtype, inputs[0].backend)

    def keep(self, node: Node, inputs: tuple[Node, ...], backend: Backend | None = None) -> Node:
        """Append `node` of another tape, with these inputs, and this device if one is given."""
        backend = backend or node.backend
        if node.op is CONSTANT:
            return self.constant(node.params["value"], backend)
        return self.add(node.op, inputs, node.params, node.shape, node.dtype, backend)

    def copy(self, node: Node, dtype: DType | None = None) -> Node:
        """Append a node that gives the value of `node` in a buffer of its own."""
        return self.derive(
            copy, node, shape=node.shape, dtype=node.dtype if dtype is None else dtype
        )

    def constant(self, value: np.ndarray, backend: Backend) -> Node:
        """Return a constant's node. Constants are equal by type and bits, so 0.0 is not -0.0."""
        data = value.tobytes()
        key = (data, value.dtype, value.shape, backend)
        if key not in self._constants:
            frozen = np.frombuffer(data, value.dtype).reshape(value.shape)
            self._constants[key] = self.add(
                CONSTANT, (), {"value": frozen}, value.shape, value.dtype, backend
            )
        return self._constants[key]


Rule = Callable[[Builder, Node, tuple[Node, ...]], Node]
"""Given a node and what its inputs have become, returns what the node becomes."""


def rewrite(tape: Tape, rule: Rule) -> Tape:
    """Return the tape that `rule` makes of each node in turn."""
    builder = Builder()
    new: dict[Node, Node] = {}
    for node in tape.nodes:
        new[node] = rule(builder, node, tuple([new[source] for source in node.inputs]))
    return Tape(builder.nodes, [new[n] for n in tape.inputs], [new[n] for n in tape.outputs])


def count_uses(tape: Tape) -> Counter[Node]:
    """Return how often each node is an operand or an output."""
    return Counter([*tape.outputs, *[source for node in tape.nodes for source in node.inputs]])


def validate(tape: Tape) -> None:
    """Raise AssertionError unless the tape is in order and obeys each op's shape and dtype rule."""
    seen: set[Node] = set()
    for node in tape.nodes:
        if node in seen or not seen.issuperset(node.inputs):
            raise AssertionError(f"{node.op.name} is repeated, or comes before one of its inputs")
        seen.add(node)
        if node.op is PICK:
            (source,) = node.inputs
            spec = source.op.infer(*source.inputs, **source.params)[node.params["index"]]
        elif isinstance(node.op, Marker) or node.op.outputs > 1:
            continue
        else:
            spec = node.op.infer(*node.inputs, **node.params)
        if spec != (node.shape, node.dtype):
            raise AssertionError(
                f"{node.op.name} is {(node.shape, node.dtype)}, but its rule gives {spec}"
            )
    if not seen.issuperset([*tape.inputs, *tape.outputs]):
        raise AssertionError("an input or an output is not on the tape")
