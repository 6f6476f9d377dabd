"""Writes down one call of the user's function as a program, which is all that a solve then runs.

A program names no Python object and holds no value that is likely to change: tensors, arrays and
floats are its inputs. So two calls that do the same ops have equal programs, whichever function
made them, and nothing in one can go stale. Where no derivative flowed in the call, the program has
a `stop_gradient`, so it can be differentiated in the function's place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from tensorad._autodiff.arguments import Inputs
from tensorad._autodiff.graph import Graph
from tensorad._backend.dtypes import DType
from tensorad._backend.protocol import Backend
from tensorad._compiler.output import is_output
from tensorad._compiler.passes import key_of
from tensorad._compiler.strictness import is_strict
from tensorad._core.dispatch import apply, overwrite, promotion_types
from tensorad._core.frames import users_frame
from tensorad._core.mode import Reader, current_mode, switch
from tensorad._core.node import Node, next_serial
from tensorad._core.op import OPS, Op
from tensorad._core.tensor import Tensor, snapshot, wrap
from tensorad._ops.creation import constant, stop_gradient
from tensorad._ops.pointwise import cast
from tensorad.integrate._equation import Equation, Parts


class Untraceable(Exception):
    """No program can stand for the function. The message says why."""


class _Number(NamedTuple):
    """An operand that is an entry of the program's vector of floats."""

    place: int
    dtype: DType


class _Literal(NamedTuple):
    """An operand that is fixed. Its text tells 1 from True."""

    value: Any
    text: str


class _Line(NamedTuple):
    op: Op
    operands: tuple[Any, ...]
    """Each is a slot, a `_Number` or a `_Literal`."""
    params: tuple[Any, ...]


class Program(NamedTuple):
    """A pure function of a state, a time and some inputs. It is hashable.

    Slots count the state's parts, the time, the inputs and then the results of the lines. The last
    input is the vector of floats.
    """

    lines: tuple[_Line, ...]
    results: tuple[int, ...]
    specs: tuple[Any, ...]
    backend: Backend

    def rates(self, y: Parts, t: Tensor, inputs: Parts) -> Parts:
        """Run the lines."""
        values = [*y, cast(t, self.specs[len(y)][1]), *inputs]

        def value(operand: Any) -> Any:
            if type(operand) is _Number:
                return cast(inputs[-1][operand.place], operand.dtype)
            return operand.value if type(operand) is _Literal else values[operand]

        for op, sources, key in self.lines:
            operands, params = list(map(value, sources)), {name: v for name, v, _ in key}
            if op.overwrites:
                overwrite(op, made := snapshot(operands[0]), *operands[1:], **params)
            else:
                made = apply(op, *operands, **params)
            values += made if op.outputs > 1 else [made]
        return [values[slot] for slot in self.results]


class _Tracer(Reader):
    """Marks each value with a slot. A tensor that has no mark comes from outside."""

    def __init__(self, last: _Tracer | None) -> None:
        self.refusal: str | None = None
        self.varying: set[int] = set()
        """The slots that depend on the state or the time."""
        self._last = last
        self._start, self._slots = next_serial(), count()
        self._lines: list[tuple[Op, list[Any], dict[str, Any], list[int]]] = []
        self._inputs: dict[int, Any] = {}
        self._outside: dict[int, Tensor] = {}

    def refuse(self, reason: str) -> None:
        if self.refusal is None:
            frame, _ = users_frame()
            self.refusal = f"{reason} at {frame.f_code.co_filename}:{frame.f_lineno}"

    def mark(self, tensor: Tensor) -> int:
        tensor._mark(self, slot := next(self._slots))
        return slot

    def _slot(self, tensor: Tensor) -> int:
        if tensor._marks is not None and self in tensor._marks:
            return tensor._marks[self]
        if tensor._node is not None and tensor._node.serial > self._start:
            self.refuse("it uses a tensor that another thread has computed")
        if self._last is not None and (tensor._marks or {}).get(self._last) in self._last.varying:
            self.refuse("it uses a tensor that it has kept from its last call")
        slot = self.mark(tensor)
        self._inputs[slot] = self._outside[slot] = tensor
        return slot

    def source(self, tensor: Tensor) -> int:
        """Return the slot of an operand, behind a `stop_gradient` if none flows from it now."""
        slot, mode, node = self._slot(tensor), current_mode(), tensor._node
        flows = (node is not None and node.serial >= mode.oldest) or tensor._has_tangent()
        if (flows and mode.grad) or tensor.dtype.kind not in "fc":
            return slot
        self._lines.append((OPS["stop_gradient"], [slot], {}, [stopped := next(self._slots)]))
        return stopped

    def _operand(self, op: Op, operands: Sequence[Any], at: int) -> Any:
        operand = operands[at]
        if isinstance(operand, Tensor):
            return self.source(operand)
        if isinstance(operand, np.ndarray):
            self._inputs[slot := next(self._slots)] = operand.copy()
            return slot
        is_simple_power = op.name == "power" and at == 1 and type(operand) is float
        if type(operand) is float and not (is_simple_power and operand % 0.5 == 0):
            if op.overwrites:
                return operand, operands[0].dtype
            if dtypes := op.operand_dtypes(promotion_types(operands)):
                return operand, dtypes[at]
        return _Literal(operand, repr(operand))

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> None:
        if op.closure is not None:
            self.refuse(f"it calls the primitive {op.name}")
        elif "target" in params or op.communicates:
            self.refuse("it moves a tensor to another device or process")
        elif is_strict():
            self.refuse("np.errstate makes floating-point errors raise")
        sources = [self._operand(op, operands, at) for at in range(len(operands))]
        is_varying = any(self._slot(x) in self.varying for x in operands if isinstance(x, Tensor))
        self._lines.append((op, sources, params, made := list(map(self.mark, results))))
        if is_varying:
            self.varying.update(made)

    def created(self, tensor: Tensor) -> None:
        held = wrap(tensor._array, tensor._backend)  # the function may go on to write the tensor
        held._marks = tensor._marks
        self._inputs[self.mark(tensor)] = held

    def touch(self, tensor: Tensor) -> None:
        self._slot(tensor)

    def noted(self, node: Node) -> None:
        self._check_rule(node.op)

    def run_rule(self, subject: Node | Op, rule: Callable[[], Any]) -> Any:
        if isinstance(subject, Op):
            self._check_rule(subject)
        return rule()

    def _check_rule(self, op: Op) -> None:
        if op.aliases:
            self.refuse(f"it uses the derivative rule of {op.name}")

    def failed(self, op: Op) -> None:
        self.refuse(f"it catches an error from {op.name}")

    def grad_accessed(self, tensor: Tensor, writing: bool) -> None:
        self.refuse("it uses .grad")

    def branched(self, tensor: Tensor) -> None:
        self.refuse("it branches on a value; use where,")

    def escaped(self, tensor: Tensor, how: str) -> None:
        self.refuse(f"it uses {how}")

    def formatted(self, tensor: Tensor) -> None:
        if not is_output():
            self.escaped(tensor, "a tensor's text")

    def close(self) -> None:
        """Take the marks off the tensors from outside."""
        for slot, tensor in self._outside.items():
            if (tensor._marks or {}).get(self) != slot and self.refusal is None:
                self.refusal = "it writes to a tensor from outside, or draws random numbers"
            tensor._unmark(self)

    def program(self, given: Parts, results: list[int], backend: Backend) -> tuple[Program, Parts]:
        """Return the lines that lead from the first slots to `results`, and their inputs."""
        needed, kept = set(results), []
        for line in reversed(self._lines):
            if not needed.isdisjoint(line[3]):
                needed.update([source for source in line[1] if type(source) is int])
                kept.append(line)
        inputs = {slot: value for slot, value in self._inputs.items() if slot in needed}
        places = {slot: at for at, slot in enumerate([*range(len(given)), *inputs, None])}
        numbers: list[float] = []

        def renumbered(source: Any) -> Any:
            if type(source) is tuple:
                numbers.append(source[0])
                return _Number(len(numbers) - 1, source[1])
            return places[source] if type(source) is int else source

        lines = []
        for op, sources, params, made in reversed(kept):
            lines.append(_Line(op, tuple(map(renumbered, sources)), key_of(params)))
            places.update(zip(made, count(len(places))))
        tensors = [
            value if isinstance(value, Tensor) else constant(value, backend)
            for value in (*inputs.values(), np.array(numbers, np.float64))
        ]
        specs = tuple([(tensor.shape, tensor.dtype) for tensor in (*given, *tensors)])
        ends = tuple([places[slot] for slot in results])
        return Program(tuple(lines), ends, specs, backend), tensors


def _trace_once(tracer: _Tracer, equation: Equation, given: Parts) -> tuple[Program, Parts]:
    results: list[int] = []

    def call(arguments: Parts) -> Parts:
        tracer.varying.update(map(tracer.mark, arguments))
        with switch(readers=(*current_mode().readers, tracer)):
            rates = equation.rates(arguments[:-1], arguments[-1])
            if any(rate._batch() for rate in rates):
                raise Untraceable("it is under vmap")
            results.extend(map(tracer.source, rates))
        return []

    try:
        try:  # with a derivative in the state and the time, to see where that stops
            Graph("odeint", call, Inputs("odeint", {"y0": given}, "fc"))
        except Exception as error:  # it comes again without the trace, if it is the user's
            raise Untraceable(f"with a differentiable state and time it raises {error!r}") from None
        finally:
            tracer.close()
        if tracer.refusal is not None:
            raise Untraceable(tracer.refusal)
        return tracer.program(given, results, equation.backend)
    finally:
        tracer.__dict__ = {"varying": tracer.varying}  # so a mark that is left holds no tensor


def _is_same(a: Tensor, b: Tensor) -> bool:
    if a._array is b._array:
        return True
    return a._backend.to_host(a._value()).tobytes() == b._backend.to_host(b._value()).tobytes()


def trace(equation: Equation) -> tuple[Program, Parts]:
    """Return the program of the equation's function and its inputs, or raise `Untraceable`.

    Two calls in a row must agree, which they do not if the function draws from NumPy's generator,
    say. The first may differ, since it may set something up.
    """
    given = [*equation.start, cast(equation.times[0], equation.time_dtype)]
    given = list(map(stop_gradient, given))
    last, last_inputs = _trace_once(tracer := _Tracer(None), equation, given)
    for _ in range(2):
        program, inputs = _trace_once(tracer := _Tracer(tracer), equation, given)
        if program == last and all(map(_is_same, inputs, last_inputs)):
            return program, inputs
        last, last_inputs = program, inputs
    raise Untraceable("it does something else each time that it is called")
