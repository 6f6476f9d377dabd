"""`checkpoint`: saved values are let go, and recomputed from the ops that made them.

The function runs once. Its ops are replayed, not its Python, so the second pass cannot differ
from the first: it has the same branches, the same random draws and the same captured values.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

from tensorad._autodiff.arguments import check_callable
from tensorad._autodiff.saved import Block, Kept, Slot, Step
from tensorad._backend.cpu import CPU
from tensorad._core.mode import Reader, current_mode, switch
from tensorad._core.node import Node, next_serial
from tensorad._core.op import Op
from tensorad._core.tensor import Tensor, wrap
from tensorad._core.tree import flatten


class _Writer(Reader):
    """Writes down the ops of a block, and marks each value with its slot."""

    def __init__(self) -> None:
        self._block, self._start, self._slots = Block(), next_serial(), count()
        self._nodes: list[Node] = []
        self._met: list[weakref.ref[Tensor]] = []  # the tensors from outside, which are marked too
        self._arrays: dict[int, int] = {}  # the slot of the last copy of each NumPy operand
        self._inner: set[Block] = set()

    def _mark(self, tensor: Tensor, slot: int) -> int:
        tensor._mark(self, slot)
        return slot

    def _slot(self, tensor: Tensor) -> int:
        if tensor._marks is not None and self in tensor._marks:
            return tensor._marks[self]
        slot = next(self._slots)
        marks = {key: mark for key, mark in (tensor._marks or {}).items() if not key.is_level}
        self._block.inputs[slot] = Kept(tensor._unpinned(), tensor._backend, marks or None)
        self._met.append(weakref.ref(tensor))
        return self._mark(tensor, slot)

    def _slot_of_copy(self, array: np.ndarray) -> int:
        """Copy a caller's array, once for as long as it stays the same."""
        if (slot := self._arrays.get(id(array))) is not None:
            old = self._block.inputs[slot].array
            if (old.shape, old.dtype, old.tobytes()) == (array.shape, array.dtype, array.tobytes()):
                return slot
        copy = wrap(CPU.copy(array), CPU)
        for reader in current_mode().readers:
            reader.created(copy)
        slot = self._arrays[id(array)] = self._slot(copy)
        return slot

    def _operand(self, operand: Any) -> Any:
        if isinstance(operand, Tensor):
            return self._slot(operand)
        return self._slot_of_copy(operand) if isinstance(operand, np.ndarray) else (operand,)

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> None:
        if op.closure is not None or op.communicates:  # it may not give the same again: keep it
            return
        sources = tuple(map(self._operand, operands))
        slots = [self._mark(result, next(self._slots)) for result in results]
        self._block.steps.append(Step(op, sources, params, slots[0]))

    def touch(self, tensor: Tensor) -> None:
        self._slot(tensor)

    def noted(self, node: Node) -> None:
        if node.saved is not None:
            self._nodes.append(node)

    def _let_go(self, array: Any, marks: dict[Any, Any] | None) -> tuple[Any, Any]:
        """Return what to keep of a saved value's array and marks."""
        if type(array) is Slot:
            self._inner.add(array.block)
        if marks is None:
            return array, None
        slot: Any = marks.get(self)
        is_computed = slot is not None and slot not in self._block.inputs
        if is_computed and type(array) is not Slot:
            self._block.wanted.add(slot)
            array = Slot(self._block, slot)
        kept = {}
        for key, mark in marks.items():
            if isinstance(mark, Tensor):  # a tangent or a batch, which this block may have made
                mark = Kept(mark._value(), mark._backend, mark._marks, mark._node)
            if type(mark) is Kept:
                mark = self._lightened(mark)
            if key.is_level or (key is not self and not is_computed):
                kept[key] = mark
        return array, kept or None

    def _lightened(self, kept: Kept) -> Kept:
        array, marks = self._let_go(kept.array, kept.marks)
        return kept._replace(array=array, marks=marks)

    def finish(self) -> None:
        """Swap the saved values for slots, and keep only the steps that lead to those."""
        block = self._block
        for node in self._nodes:
            if node.saved is not None and node.marks is not None:
                for at, marks in node.marks.items():
                    node.saved[at], node.marks[at] = self._let_go(node.saved[at], marks)
        for inner in list(self._inner):
            inner.inputs = {slot: self._lightened(kept) for slot, kept in inner.inputs.items()}
        needed, steps = set(block.wanted), []
        for step in reversed(block.steps):
            if not needed.isdisjoint(range(step.first, step.first + step.op.outputs)):
                needed.update(step.operands)
                steps.append(step)
        block.steps, block.serials = steps[::-1], range(self._start, next_serial())
        block.inputs = {slot: kept for slot, kept in block.inputs.items() if slot in needed}

    def close(self, results: list[Any]) -> None:
        """Take the marks off what outlives the call. Any that are missed then hold nothing."""
        for tensor in [alive() for alive in self._met] + results:
            if isinstance(tensor, Tensor):
                tensor._unmark(self)
        vars(self).clear()


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function like `f` whose backward pass recomputes values in place of saving them.

    Only what the call reads from outside is kept: its arguments, and any tensors that it captures.
    The recomputation replays the call's operations and does not run `f` again, so it has the same
    branches and random draws, and side effects happen once. Checkpoints nest.

    Examples
    --------
    >>> block = ta.checkpoint(lambda x: ta.exp(2 * x))
    >>> ta.grad(lambda x: block(x) * 3)(0.0)
    tensor(6.)
    """
    check_callable("checkpoint", f)

    @functools.wraps(f, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        mode = current_mode()
        if not mode.grad:
            return f(*args, **kwargs)
        writer, result = _Writer(), None
        try:
            with switch(readers=(*mode.readers, writer)):
                result = f(*args, **kwargs)
            writer.finish()
        finally:
            writer.close(flatten(result)[0])
        return result

    return checkpointed
