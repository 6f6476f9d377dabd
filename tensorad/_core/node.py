"""Nodes: recorded operations, as plain data."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count
from math import prod
from typing import Any

from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Shape
from tensorad._backend.protocol import Backend
from tensorad._core.op import Op

next_serial = count().__next__


RUNNING: set[int] = set()
"""The first serial of each transform, in any thread, whose arguments are being tracked."""


class Marker(Op):
    """The op of a node that computes nothing."""

    def __init__(self, name: str) -> None:
        self.name = name


LEAF = Marker("leaf")
"""A tensor that requires a gradient. `params["tensor"]` is a weak reference to it."""

ARGUMENT = Marker("argument")
"""An argument of a derivative transform that is still running."""

SPENT = Marker("spent")
"""A node whose saved values `backward` has freed."""

CLOSED = Marker("closed")
"""A node of a finished transform. Nothing differentiable feeds it, so it is a constant."""


class _Pick(Op):
    """Result number `params["index"]` of an op with several."""

    def __init__(self) -> None:
        self.name = "pick"

    def pullback(self, node: Node, g: Any, inputs: Any, saved: Any) -> list[Any]:
        return [{node.params["index"]: g}]

    def pushforward(self, node: Node, tangents: Any, saved: Any) -> Any:
        return tangents[0][node.params["index"]]


PICK = _Pick()


class Node:
    """One recorded op. It never refers to its result's tensor, so graphs have no cycles.

    In the derivative graph an input is None where the operand is not differentiable. On the
    compiler's tape every input is a node. Serials rise in the order of recording.
    """

    __slots__ = (
        "__weakref__", "backend", "dtype", "inputs", "marks", "op", "origin", "params", "saved",
        "serial", "shape",
    )  # fmt: skip

    def __init__(
        self,
        op: Op,
        inputs: tuple[Any, ...],
        params: dict[str, Any],
        shape: Shape,
        dtype: DType,
        backend: Backend,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.params = params
        self.shape = shape
        self.dtype = dtype
        self.backend = backend
        self.serial = next_serial()
        self.saved: dict[int, Any] | None = None
        self.marks: dict[int, Any] | None = None  # the marks on the saved values
        self.origin = 0  # no leaf or transform's argument before this serial feeds the node

    def pick(self, index: int, array: Any) -> Node:
        """Return a new node for one of this node's several results, whose value is `array`."""
        return self.followed_by(PICK, {"index": index}, array)

    def followed_by(self, op: Op, params: dict[str, Any], array: Any) -> Node:
        """Return a new node whose only input is this one, and whose value is `array`."""
        node = Node(op, (self,), params, array.shape, array.dtype, self.backend)
        node.origin = self.origin
        return node

    def is_over(self) -> bool:
        """Whether only the arguments of transforms that have ended feed the node."""
        return self.origin > 0 and self.serial < min(RUNNING, default=self.serial + 1)

    def retire(self, marker: Marker) -> None:
        """Let go of the saved values and of the graph behind this node."""
        self.op = marker
        self.inputs = ()
        self.saved = self.marks = None


def nbytes(node: Node) -> int:
    """Return the size of a node's value."""
    return prod(node.shape) * node.dtype.itemsize


def ancestors(roots: Iterable[Node], since: int = 0) -> list[Node]:
    """Return the roots and the nodes that feed them, looking no further back than `since`."""
    found = list(dict.fromkeys(roots))
    seen = {None, *found}
    for node in found:
        if node.serial >= since:
            for source in node.inputs:
                if source not in seen:
                    seen.add(source)
                    found.append(source)
    return found


def can_differentiate(node: Node | None) -> bool:
    """Whether a running transform or a later `backward` could still pass through `node`."""
    if node is None or node.op is SPENT or node.is_over():
        return False
    ops = {ancestor.op for ancestor in ancestors([node])}
    return ARGUMENT in ops or (LEAF in ops and SPENT not in ops)
