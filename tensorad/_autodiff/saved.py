"""A node's saved values as tensors again, recomputed where a checkpoint has let them go."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorad._backend.dtypes import PYTHON_SCALARS
from tensorad._backend.protocol import Backend
from tensorad._core.dispatch import apply, overwrite
from tensorad._core.mode import GRAD, current_mode
from tensorad._core.node import Node, next_serial
from tensorad._core.op import OUTPUT, Op
from tensorad._core.tensor import Tensor, snapshot, wrap
from tensorad._ops.creation import recall, stop_gradient


class Step(NamedTuple):
    """An op of a checkpointed block. An operand is a slot, or a Python scalar in a tuple."""

    op: Op
    operands: tuple[Any, ...]
    params: dict[str, Any]
    first: int
    """The slot of the first result."""


class Block:
    """The ops that recompute the saved values of the nodes whose serials are in `serials`."""

    def __init__(self) -> None:
        self.serials = range(0)
        self.inputs: dict[int, Kept] = {}
        self.steps: list[Step] = []
        self.wanted: set[int] = set()


class Slot(NamedTuple):
    """In place of an array: which value of a block it is."""

    block: Block
    number: int


class Kept(NamedTuple):
    """A tensor taken apart. Its array may be a `Slot`, and its marks `Kept` in their turn."""

    array: Any
    backend: Backend
    marks: dict[Any, Any] | None
    node: Node | None = None


class Saved(dict[int, Any]):
    """A node's saved values by position, and whether they are in the derivative graph."""

    __slots__ = ("with_nodes",)
    with_nodes: bool


class SavedValues:
    """Gives one sweep the saved values, and holds a recomputed block while the sweep is in it."""

    def __init__(self, with_nodes: bool, frozen: bool) -> None:
        self._with_nodes, self._is_frozen = with_nodes, frozen
        self._blocks: dict[Block, dict[int, Tensor]] = {}

    def of(self, node: Node) -> Saved:
        """Return the saved values as the tensors that they were, so that rules can be recorded."""
        if self._blocks:
            self._blocks = {b: v for b, v in self._blocks.items() if node.serial in b.serials}
        tensors, marks = Saved(), node.marks or {}
        tensors.with_nodes = self._with_nodes
        for position, value in (node.saved or {}).items():
            if type(value) not in PYTHON_SCALARS:
                value = self._tensor(Kept(value, node.backend, marks.get(position)))
                if node.marks is not None and position not in marks:  # a caller's NumPy array
                    for reader in current_mode().readers:
                        reader.created(value)
                if self._is_frozen and value._has_tangent():
                    value = stop_gradient(value)
                if self._with_nodes:
                    value._node = _node_at(node, position, value)
            tensors[position] = value
        return tensors

    def _tensor(self, kept: Kept) -> Tensor:
        array, backend, marks, node = kept
        if marks is not None:
            marks = {k: self._tensor(m) if type(m) is Kept else m for k, m in marks.items()}
        if type(array) is Slot:
            if array.block not in self._blocks:
                self._blocks[array.block] = self._recomputed(array.block)
            value = self._blocks[array.block][array.number]
            array, marks = value._array, {**(marks or {}), **(value._marks or {})} or None
        tensor = wrap(array, backend)
        tensor._marks, tensor._node = marks, node
        return tensor

    def _recomputed(self, block: Block) -> dict[int, Tensor]:
        last_use = {slot: step for step in block.steps for slot in step.operands}
        values = {slot: self._tensor(kept) for slot, kept in block.inputs.items()}
        with GRAD[False]:
            if current_mode().readers:  # or the compiler would share the first pass's values
                values = {slot: recall(v, serial=next_serial()) for slot, v in values.items()}
            for step in block.steps:
                op, operands = (
                    step.op,
                    [values[s] if type(s) is int else s[0] for s in step.operands],
                )
                for slot in step.operands:
                    if last_use[slot] is step and slot not in block.wanted:
                        values.pop(slot, None)
                if op.overwrites:
                    results = operands[0] = snapshot(operands[0])
                    overwrite(op, *operands, **step.params)
                else:
                    results = apply(op, *operands, **step.params)
                for slot, result in enumerate(results if op.outputs > 1 else [results], step.first):
                    result._array, values[slot] = result._unpinned(), result
                del operands, results, result
        return values


def needs_tensors(node: Node) -> bool:
    """Whether the pullback of `node` cannot run on raw arrays, so that it must keep its marks."""
    return node.op.aliases or any(type(value) is Slot for value in (node.saved or {}).values())


def can_run_raw(node: Node) -> bool:
    """Whether raw arrays will do for the pullback of a node that has kept marks."""
    for marks in (node.marks or {}).values():
        if marks and not all(k.is_level and not (k.running or k.batches) for k in marks):
            return False
    return not needs_tensors(node)


def _node_at(node: Node, position: int, value: Tensor) -> Node | None:
    """Return the node of the operand or result that `node` has saved at `position`."""
    if position >= 0:
        return node.inputs[position]
    if value.dtype.kind not in "fc":
        return None
    return node if node.op.outputs == 1 else node.pick(OUTPUT - position, value._array)
