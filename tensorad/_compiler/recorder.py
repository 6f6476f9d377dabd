"""The reader that turns a running function into a tape, and finds the tensors that it uses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from tensorad._backend.dtypes import DType
from tensorad._backend.protocol import Array, Backend
from tensorad._compiler.output import is_output
from tensorad._compiler.strictness import is_strict
from tensorad._compiler.tape import INPUT, Builder, expect
from tensorad._core.dispatch import promotion_types
from tensorad._core.frames import users_frame
from tensorad._core.handle import WEAK
from tensorad._core.mode import Reader
from tensorad._core.node import PICK, Node, can_differentiate
from tensorad._core.op import OPS, Op
from tensorad._core.tensor import Tensor
from tensorad._ops.views import view

# The longest tape. Compiling takes about a kilobyte a node, so a longer one runs eagerly.
MOST_NODES = 2_000_000


@dataclass
class Found:
    """A tensor that existed before the call, and what it was when the call first met it."""

    tensor: Tensor
    array: Array
    backend: Backend
    node: Node | None
    grad: Tensor | None
    input: Node
    grad_read: bool = False
    """Whether the call relied on the `grad` that it found."""
    grad_set: bool = False
    touched: bool = False
    """Whether the call has begun what may be a write, which an interrupt can leave unmarked."""
    exposed: bool = False
    """Whether the call may have written it after a refusal, when values are no longer marked."""


class Recorder(Reader):
    """Marks each value with its node on a tape.

    A tensor with no mark existed before the call, and becomes an input. It must be among `known`,
    the tensors that the guards can find again; otherwise the next call might mean another one.
    Once `refusal` is set the function runs on undisturbed, and its tape is of no use.
    """

    compiles = True

    def __init__(self, known: Iterable[Tensor]) -> None:
        self.builder = Builder()
        self.found: dict[int, Found] = {}
        self.refusal: str | None = None
        self.made_float = False  # a tensor has stood for a Python float
        self._known = {id(tensor): tensor for tensor in known}
        self._numbers: dict[tuple[Any, ...], Node] = {}

    def refuse(self, reason: str) -> None:
        """Give up on the tape, because of something that the running line does."""
        if self.refusal is None:
            frame, _ = users_frame()
            self.refusal = f"{reason} at {frame.f_code.co_filename}:{frame.f_lineno}"

    def node_of(self, tensor: Tensor) -> Node | None:
        """Return the node of the tensor's current value, or None after refusing."""
        if tensor._array is None:
            tensor._value()
        if tensor._marks is not None and self in tensor._marks:
            return tensor._marks[self]
        if tensor._view is not None:
            root = self.node_of(tensor._view.root)
            return root and self._mark(
                tensor, self.builder.derive(view, root, layout=tensor._view.layout)
            )
        if id(tensor) not in self._known:
            self.refuse("it reads a tensor by a route that guards cannot follow")
            return None
        if id(tensor) in self.found:  # it was given an unmarked value, after a refusal
            return None
        if not tensor._is_leaf() and can_differentiate(tensor._node):
            self.refuse("it reads a tensor that is part of a derivative graph begun outside it")
        array, backend = tensor._array, tensor._backend
        node = self.builder.add(INPUT, (), {}, array.shape, array.dtype, backend)
        self.found[id(tensor)] = Found(tensor, array, backend, tensor._node, tensor._grad, node)
        return self._mark(tensor, node)

    def _mark(self, tensor: Tensor, node: Node) -> Node:
        tensor._mark(self, node)
        return node

    def unmark(self, tensors: Iterable[Tensor]) -> None:
        """Take our marks off tensors that outlive the call, so that they do not pin the tape."""
        for tensor in tensors:
            tensor._drop_views()
            tensor._unmark(self)

    def _mark_on(self, found: Found) -> Node | None:
        """Return the tensor's mark. It has none after a write by another thread."""
        return (found.tensor._marks or {}).get(self)

    def undo(self) -> None:
        """Put back each value and gradient that the call has written, and no other thread's."""
        for found in self.found.values():
            tensor, mark = found.tensor, self._mark_on(found)
            if found.grad_set:
                tensor._grad = found.grad
            if mark is None and not found.exposed:
                continue
            tensor._drop_views()
            if found.touched or mark is not found.input:
                tensor._array, tensor._backend = found.array, found.backend
            tensor._node = found.node
            tensor._version += 1

    def _operand(self, operand: Any, dtype: DType | None, backend: Backend) -> Node | None:
        """Return an operand's node, with any promotion made explicit."""
        if isinstance(operand, Tensor):
            node = self.node_of(operand)
            if node is None or dtype is None or node.dtype == dtype:
                return node
            return self.builder.copy(node, dtype)
        key = None  # a loop meets the same few numbers again and again; but 0.0 equals -0.0
        if type(operand) in (float, int) and operand:
            key = (operand, type(operand), dtype, backend)
            if key in self._numbers:
                return self._numbers[key]
        try:
            node = self.builder.constant(np.asarray(operand, dtype), backend)
        except OverflowError:  # NumPy compares such an integer without converting it
            self.refuse(f"it uses the integer {operand}, which does not fit {dtype},")
            return None
        if key is not None:
            self._numbers[key] = node
        return node

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> None:
        if self.refusal is not None:
            return
        if is_strict():
            self.refuse("np.errstate makes floating-point errors raise")
        array, backend = results[0]._array, results[0]._backend
        dtypes: Sequence[DType | None] | None = op.operand_dtypes(promotion_types(operands))
        if dtypes is None:
            dtypes = [None] * len(operands)
            if op.overwrites:
                dtypes[1] = array.dtype
        inputs: Any = tuple(map(self._operand, operands, dtypes, repeat(backend)))
        if len(self.builder.nodes) > MOST_NODES:
            self.refuse(f"it records more than {MOST_NODES:,} operations")
        if self.refusal is not None:
            return
        node = self.builder.add(op, inputs, params, array.shape, array.dtype, backend)
        if op.outputs == 1:
            self._mark(results[0], node)
            return
        for index, result in enumerate(results):
            part = self.builder.add(
                PICK, (node,), {"index": index}, result.shape, result.dtype, backend
            )
            self._mark(result, part)

    def failed(self, op: Op) -> None:
        self.refuse(f"it catches an error from {op.name}")

    def created(self, tensor: Tensor) -> None:
        if self.refusal is None:
            backend = tensor._backend
            self._mark(tensor, self.builder.constant(backend.to_host(tensor._array), backend))

    def touch(self, tensor: Tensor) -> None:
        self.node_of(tensor)
        if (found := self.found.get(id(tensor))) is None:
            return
        found.touched = True
        if self.refusal is not None:
            if not found.exposed and self._mark_on(found) is None:  # another thread's value
                found.array, found.backend = tensor._array, tensor._backend
                found.node = tensor._node
            found.exposed = True

    def grad_accessed(self, tensor: Tensor, writing: bool) -> None:
        self.node_of(tensor)
        found = self.found.get(id(tensor))
        if found is None:
            if tensor._view is not None and (writing or tensor._grad is not None):
                self.refuse("it uses the grad of a view")
        elif writing:
            found.grad_set = True
        elif not found.grad_set and not found.grad_read:
            found.grad_read = True
            if (grad := found.grad) is not None:
                if id(grad) in self._known or grad._view is not None or grad._node is not None:
                    self.refuse("it reads a grad that is shared, a view or differentiable")
                self._known[id(grad)] = grad
                self.node_of(grad)

    def branched(self, tensor: Tensor) -> None:
        node = self.node_of(tensor)
        if node is not None and self.refusal is None:
            self._expect(node, tensor._backend.to_host(tensor._array))

    def _expect(self, node: Node, value: np.ndarray) -> None:
        self.builder.derive(expect, node, self.builder.constant(value, node.backend))

    def escaped(self, tensor: Tensor, how: str) -> None:
        self.refuse(f"it uses {how}")

    def formatted(self, tensor: Tensor) -> None:
        if tensor._kind != WEAK and not is_output():  # a float's value is guarded
            self.escaped(tensor, "a tensor's text, other than to print or log it,")

    def float_arithmetic(self, result: Tensor) -> None:
        self.made_float = True
        # Where Python raises or turns complex, as for 1 / 0.0, NumPy gives infinity or NaN.
        if not np.isfinite(result._backend.to_host(result._array)):
            self.refuse("arithmetic on its float arguments is not finite")
        elif (node := self.node_of(result)) is not None:
            self._expect(self.builder.derive(OPS["isfinite"], node), np.array(True))
