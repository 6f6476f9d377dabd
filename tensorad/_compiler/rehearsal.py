"""Records a call for `ta.record`: for its tape alone, with nothing left changed."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tensorad._backend.device import current_backend
from tensorad._compiler import journal
from tensorad._compiler.arguments import Arguments, holds_only_data
from tensorad._compiler.notation import argument_text
from tensorad._compiler.recording import Effects, Handle, Recording
from tensorad._compiler.tape import expect
from tensorad._compiler.variable import Variable
from tensorad._core.frames import users_frame
from tensorad._core.mode import current_mode, no_grad
from tensorad._core.node import can_differentiate
from tensorad._core.tensor import Tensor, snapshot
from tensorad._core.tree import Structure, flatten, unflatten
from tensorad._ops.views import root_of


class _Raised(BaseException):
    """Carries the function's error past `Recording`, which would turn it into a refusal."""


def _cut_from_graph(f: Callable[..., Any]) -> Callable[..., tuple[Any, int]]:
    """Return `f`, with results that need no gradient, so that a model alone has a tape too.

    It also gives a bit for each leaf of the result, which is set if that needed one.
    """

    def cut(*args: Any, **kwargs: Any) -> tuple[Any, int]:
        try:
            leaves, structure = flatten(f(*args, **kwargs))
        except Exception as error:
            raise _Raised(error) from None
        bits = 0
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and not root_of(leaf)._is_leaf():
                leaf._value()
                if can_differentiate(root_of(leaf)._node):
                    with no_grad():
                        leaves[at] = snapshot(leaf, leaf._kind)
                    bits |= can_differentiate(leaf._node) << at
        return unflatten(structure, leaves), bits

    return cut


def variable_name(number: int) -> str:
    """Return what a listing calls a variable that the function gives new tensors."""
    return f"state{number}"


def _leaf_names(f: Callable[..., Any], arguments: Arguments) -> list[str]:
    """Return a name for each leaf of the arguments: that of its parameter, where there is one."""
    parameters: list[str] = []
    with suppress(TypeError, ValueError):
        signature = inspect.signature(getattr(f, "forward", f)).parameters.values()
        parameters = [p.name for p in signature if p.kind <= p.POSITIONAL_OR_KEYWORD]
    parameters += [f"x{at}" for at in range(len(parameters), len(arguments.args))]
    names: list[str] = []
    state = [(variable_name(at), v.get()) for at, v in enumerate(arguments.variables)]
    for name, value in [*zip(parameters, arguments.args), *arguments.kwargs.items(), *state]:
        while re.fullmatch(r"[vc]\d+", name) or name in names:  # the tape's own names
            name += "_"
        leaves, structure = flatten(value, holds_only_data)
        names += [name] if structure is None else [f"{name}.{at}" for at in range(len(leaves))]
    return names


def structure_of(arguments: Arguments) -> Structure:
    """Return how the leaves of the arguments are nested, even if they are not."""
    return flatten((arguments.args, arguments.kwargs), holds_only_data)[1]


class Rehearsal:
    """A recording whose effects were undone, and what a person needs to follow it."""

    def __init__(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.grad, self.backend = current_mode().grad, current_backend()
        self.lines: dict[int, str] = {}
        """The user's line for each guard, by the id of its `params`, which the passes keep."""
        variables: tuple[Variable, ...] = ()
        for _ in range(2):  # the first time shows which variables it gives new tensors
            self.arguments = Arguments(args, kwargs, self.grad, variables)
            self.recording = Recording(_cut_from_graph(f), self.arguments)
            if not (variables := tuple(self._rehearse())):
                break
        self.structure = structure_of(self.arguments)
        self.forms = list(map(argument_text, self.arguments.leaves))
        if self.recording.effects is None:
            raise RuntimeError(
                f"record: the function has no tape, because {self.recording.refusal}."
            )
        self.effects: Effects = self.recording.effects
        self.results: list[Handle | Any] = self.effects.results[:-1]
        self.leaf_names = _leaf_names(f, self.arguments)

    def _rehearse(self) -> list[Variable]:
        recorder = self.recording.recorder
        branched = recorder.branched

        def noting_the_line(tensor: Tensor) -> None:
            branched(tensor)
            if recorder.refusal is None and (guard := recorder.builder.nodes[-1]).op is expect:
                frame, _ = users_frame()
                self.lines[id(guard.params)] = f"{frame.f_code.co_filename}:{frame.f_lineno}"

        vars(recorder)["branched"] = noting_the_line
        try:
            with journal.rehearsing():
                return self.recording.rehearse()
        except _Raised as raised:
            (error,) = raised.args
        finally:
            del vars(recorder)["branched"]
        if not all(isinstance(value, Tensor) for value in self.arguments.inputs):
            error.add_note("record: while recording, tensors stand in for arrays and floats.")
        raise error

    def input_names(self) -> list[str]:
        """Return a name for each slot that the call reads."""
        names: list[str] = []
        inputs = self.arguments.inputs
        for name, leaf in zip(self.leaf_names, self.arguments.leaves):
            if len(names) < len(inputs) and leaf is inputs[len(names)]:
                names.append(name)
        names += [f"c{number}" for number in range(len(self.effects.captured))]
        return names + [f"{names[slot]}.grad" for slot, found in self.effects.grads_found if found]
