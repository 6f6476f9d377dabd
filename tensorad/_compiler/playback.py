"""What is behind a public `Tape`: a rehearsal, one form of its tape, and the means to replay it."""

from __future__ import annotations

from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from tensorad._compiler.arguments import Arguments
from tensorad._compiler.building import shown_program
from tensorad._compiler.interpreter import Interpreter
from tensorad._compiler.matching import converted, difference
from tensorad._compiler.notation import constant_text, view_text
from tensorad._compiler.passes import optimize
from tensorad._compiler.plan import MISS, Plan, whole_tape
from tensorad._compiler.profiling import compiling
from tensorad._compiler.recording import Handle
from tensorad._compiler.rehearsal import Rehearsal, variable_name
from tensorad._compiler.text import Ending, Text
from tensorad._core.mode import current_mode
from tensorad._core.node import LEAF, Node
from tensorad._core.op import Op
from tensorad._core.tensor import Tensor
from tensorad._core.tree import flatten
from tensorad._ops.views import root_of


class _Replayed(Op):
    """Stands between a replay's result and the tensors in which the function's is differentiable.

    The tape does not say where derivatives stop, so it cannot be differentiated afterwards.
    """

    differentiable = True

    def __init__(self) -> None:
        self.name = "replay"

    def pullback(self, *args: Any) -> list[Any]:
        raise RuntimeError(
            "tape: a replay cannot be differentiated. Record the derivative, as in "
            "ta.record(ta.grad(f), x), or call the function itself."
        )


class Playback:
    """A rehearsal's tape as it was recorded, or after the passes."""

    def __init__(self, rehearsal: Rehearsal, fuses: bool) -> None:
        self._rehearsal, self._fuses, self._is_optimised = rehearsal, fuses, False
        self.tape, self.destinations = whole_tape(rehearsal.recording)
        # Made now, since a plan takes the captured tensors to be as they were when recording.
        no_executor: Any = None
        self._guards = Plan(rehearsal.recording, no_executor)

    @cached_property
    def text(self) -> Text:
        """The names and lines of this tape."""
        return Text(self.tape, self._rehearsal.input_names())

    @compiling
    def optimized(self) -> Playback:
        """Return the same call after the passes."""
        other = copy(self)
        if not self._is_optimised:
            other.tape, other._is_optimised = optimize(self.tape), True
            vars(other).pop("text", None)
            vars(other).pop("_plan", None)
        return other

    def endings(self) -> list[Ending]:
        """Return the statements that write tensors, set gradients and return the result."""
        rehearsal, names = self._rehearsal, self.text.names
        inputs = [names[node] for node in self.tape.inputs]
        outputs = {to.array: node for to, node in zip(self.destinations, self.tape.outputs)}
        nodes = dict(enumerate(self.tape.inputs)) | outputs

        def ending(start: str, leaves: list[Any]) -> Ending:
            parts, used = [], []
            for leaf in leaves:
                if type(leaf) is not Handle:
                    parts.append(repr(leaf))
                    continue
                used.append(node := nodes[leaf.slot])
                name = names[node]
                parts.append(view_text(name, node.shape, leaf.view[0]) if leaf.view else name)
            return f"{start} {', '.join(parts)}".rstrip(), used

        effects = rehearsal.effects
        named = {v: variable_name(at) for at, v in enumerate(rehearsal.arguments.variables)}
        return [
            *[ending(f"{inputs[slot]}[...] =", [Handle(slot)]) for slot in effects.written],
            *[ending(f"{inputs[slot]}.grad =", [grad]) for slot, grad in effects.grads_set],
            *[ending(f"{named.get(v, v.key)} =", leaves) for v, leaves, _ in effects.assigned],
            ending("return", rehearsal.results),
        ]

    def buffer_plan(self) -> str:
        """Return the buffer plan of an optimised tape."""
        tape, effects = self.tape, self._rehearsal.effects
        program = shown_program(tape, self.destinations, self._fuses)
        arrays = {to.array: "result" for to in self.destinations}
        inputs = [self.text.names[node] for node in tape.inputs]
        arrays |= {grad.slot: f"{inputs[slot]}.grad" for slot, grad in effects.grads_set if grad}
        return self.text.buffer_plan(program, arrays | dict(enumerate(inputs)))

    @cached_property
    def _plan(self) -> Plan:
        text, lines = self.text, self._rehearsal.lines  # not `self`, which would be a cycle

        def guard_error(guard: Node, value: np.ndarray) -> Exception:
            line = f" at {lines[id(guard.params)]}" if id(guard.params) in lines else ""
            return _failure(
                f"the guard {text.names[guard]}{line} failed: {text.condition(guard)} was "
                f"{text.names[guard.inputs[1]]} and is now {constant_text(np.asarray(value))}"
            )

        interpreter: Any = Interpreter(self.tape, self.destinations, guard_error)
        plan = copy(self._guards)
        plan.executor = interpreter
        return plan

    def replay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Do what the function would do, or raise an error that names the failed guard."""
        mode, plan = current_mode(), self._plan
        if mode.readers or mode.in_transform:
            raise RuntimeError(
                "tape: a replay cannot be transformed or recorded. Pass the function itself."
            )
        arguments = Arguments(args, kwargs, mode.grad, self._rehearsal.arguments.variables)
        for value in arguments.inputs:
            if isinstance(value, Tensor) and value._is_carried():
                raise RuntimeError("tape: an argument belongs to a transform. Call the function.")
        if arguments.key != self._rehearsal.arguments.key:
            arguments = converted(self._rehearsal, arguments)
        if arguments.key != self._rehearsal.arguments.key or arguments.needs_graph:
            raise _failure(f"the guard on {difference(self._rehearsal, arguments)}")
        if (outcome := plan(arguments)) is MISS:
            changed = plan.environment.change()
            raise _failure(
                f"the guard on Python state failed: {changed} has changed"
                if changed
                else "the guard on tensors failed: one that the function uses has another shape, "
                "dtype, device or requires_grad, has gained or lost its grad, or shares memory "
                "with an argument"
            )
        result, needs_gradient = outcome
        if needs_gradient:
            tensors = [root_of(t) for t in arguments.inputs + plan.watched if isinstance(t, Tensor)]
            leaves = tuple([t._node for t in tensors if t._node and t._node.op is LEAF])
            for at, leaf in enumerate(flatten(result)[0]):
                if needs_gradient >> at & 1:
                    leaf._node = Node(
                        _Replayed(), leaves, {}, leaf.shape, leaf.dtype, leaf._backend
                    )
        return result


def _failure(what: str) -> ValueError:
    return ValueError(f"tape: {what}. Record again, or use ta.compile, which does so when needed.")


@compiling
def play_back(
    f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], fuses: bool = True
) -> Playback:
    """Record a call. `fuses` says whether its buffer plan is that of generated code."""
    return Playback(Rehearsal(f, args, kwargs), fuses)
