"""Levels: the transforms that carry something forward beside each value.

A running `jvp`, `vmap` or Taylor expansion is a level. It keeps its tangent, batch or series in
the marks of each tensor that it has reached, and `apply` shows it every op on such a tensor, in
any thread. A level that began later is an inner one. Its rules run on operands that are lowered,
which means stripped of its own marks and those of inner levels. So outer levels see a rule as
ordinary ops, and no level can take another's perturbation for its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

from tensorad._core.node import Node, next_serial
from tensorad._core.op import Op

if TYPE_CHECKING:
    from tensorad._core.tensor import Tensor


class Level:
    """A transform that runs for the length of a `with` block."""

    is_level = True

    batches = False
    """Whether the level runs each op itself, on a batch. It carries a derivative otherwise."""

    def __init__(self) -> None:
        self.serial = next_serial()
        self.running = True
        self._savers: WeakSet[Node] = WeakSet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.running = False
        # A tangent's node follows its primal's, so a saved result's mark would close a cycle.
        for node in list(self._savers):
            for position, marks in (node.marks or {}).items():
                if marks is not None and self in marks:
                    node.marks[position] = {**marks, self: None}  # type: ignore[index]

    def noted(self, node: Node) -> None:
        """An op that this level has read has been added to the derivative graph."""
        if node.marks is not None:
            self._savers.add(node)

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> Sequence[Any]:
        """Return the mark of each result, or None. A level that batches makes the results."""
        raise NotImplementedError

    def passed_over(self, op: Op) -> None:
        """An op that has no derivative has run on a marked value."""

    def escaped(self, how: str) -> None:
        """A marked value is about to reach Python or NumPy, through the call `how`."""

    def enters(self, tensor: Tensor) -> None:
        """`tensor`, which this level has not batched, is about to be given a batched value."""

    def mark_of(self, operand: Any) -> Any:
        """Return this level's mark on an operand, or None."""
        marks = getattr(operand, "_marks", None)
        return None if marks is None else marks.get(self)

    def mark(self, tensor: Tensor, mark: Any) -> Tensor:
        """Put a mark on a tensor, and return the tensor."""
        tensor._mark(self, mark)
        return tensor

    def unmark(self, tensor: Tensor) -> None:
        """Take the mark off a tensor that is about to be overwritten.

        If no other tensor has that mark, its buffers can then be overwritten too.
        """
        if self.mark_of(tensor) is not None:
            self.mark(tensor, None)


_outermost_first = attrgetter("serial")


def levels_of(operands: Sequence[Any]) -> list[Level]:
    """Return the levels that must see an op on `operands`, outermost first.

    Those outside one that batches are left out, since they see the batched op in its place.
    """
    found: list[Level] = []
    for operand in operands:
        for key in getattr(operand, "_marks", None) or ():
            if key.is_level and key not in found:
                if key.running:
                    found.append(key)
                elif key.batches:
                    key.escaped("an operation")  # raises
    if len(found) > 1:
        found.sort(key=_outermost_first)
        for position in range(len(found) - 1, 0, -1):
            if found[position].batches:
                return found[position:]
    return found
