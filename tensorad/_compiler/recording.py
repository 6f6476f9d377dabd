"""Runs a function under the recorder, and works out what a replay must do to stand in for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.device import current_backend
from tensorad._backend.errors import DeviceError
from tensorad._backend.protocol import Backend
from tensorad._compiler.arguments import (
    Arguments,
    holds_only_data,
    is_handle,
    stand_in,
    write_back,
    writes_are_shared,
)
from tensorad._compiler.environment import Environment, is_plain
from tensorad._compiler.reach import environment_of
from tensorad._compiler.recorder import Found, Recorder
from tensorad._core.handle import WEAK, View
from tensorad._core.mode import switch
from tensorad._core.node import Node, can_differentiate
from tensorad._core.tensor import Tensor
from tensorad._core.tree import Structure, flatten, unflatten
from tensorad._ops.views import root_of


class Handle(NamedTuple):
    """A tensor that the call leaves behind: the one in `slot`, or a view of it."""

    slot: int
    view: tuple[Any, ...] | None = None
    """The fields of `View` after the root."""


@dataclass
class Effects:
    """What a call reads, writes and returns.

    Slots number the tensors concerned: first the inputs among the arguments, then the captured
    tensors, then the gradients that the call found, and then the tensors that it made.
    """

    inputs: list[Node] = field(default_factory=list)
    captured: list[Tensor] = field(default_factory=list)
    captured_slots: range = range(0)
    grads_found: list[tuple[int, bool]] = field(default_factory=list)
    """Each slot whose `grad` was read, and whether there was one."""
    written: dict[int, Node] = field(default_factory=dict)
    made: list[tuple[Node, int]] = field(default_factory=list)
    """The value and the kind of each new tensor."""
    grads_set: list[tuple[int, Handle | None]] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    """The leaves of the result: handles and plain values."""
    structure: Structure = None

    def handles(self) -> list[Handle]:
        """Return the tensors that the call returns or leaves in a `grad`."""
        left = [*self.results, *[handle for _, handle in self.grads_set]]
        return [handle for handle in left if type(handle) is Handle]


def _home(arguments: Arguments, environment: Environment) -> Backend:
    """Return the device for host arguments: that of the tensors they may meet, if it is clear."""
    tensors = [
        v for v in (*arguments.inputs, *environment.tensors.values()) if isinstance(v, Tensor)
    ]
    devices = {tensor._backend for tensor in tensors} - {CPU}
    return devices.pop() if len(devices) == 1 else current_backend()


def _tests_types(arguments: Arguments, environment: Environment) -> bool:
    """Whether the code may ask something of a float or an array that a tensor answers otherwise."""
    kinds = {type(value) for value in arguments.inputs if not isinstance(value, Tensor)}
    telling = {"Tensor"} if kinds else set()
    for kind in kinds:
        telling |= {"ndarray"} if kind is np.ndarray else {"float", "floating", "Real", "Number"}
        telling |= {n for n in environment.tested if hasattr(kind, n) != hasattr(Tensor, n)}
    # These ask by other means, and NumPy's shuffle garbles the rows of what is no NumPy array.
    asks = not environment.names.isdisjoint(("isscalar", "AttributeError", "shuffle"))
    return bool(kinds and asks) or not telling.isdisjoint(environment.tested)


class Recording:
    """One call of a function, run eagerly while it is recorded.

    Afterwards `result` is what the caller gets. Either `effects` is set, or `refusal` says why the
    call cannot be replayed.
    """

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self._function, self.arguments = function, arguments
        self.environment = environment_of(function, arguments.objects())
        self.home = _home(arguments, self.environment)
        self.result: Any = None
        self.effects: Effects | None = None
        self.changed_state = False
        """Whether the only obstacle was a change to state, which may not recur."""
        self.refusal = self.environment.obstacle
        if arguments.needs_graph:
            self.refusal = "an argument is part of a derivative graph begun outside it"
        elif _tests_types(arguments, self.environment):
            self.refusal = (
                self.refusal or "it tests the type of what may be a float or array argument"
            )
        self._has_run = False
        self._tensors = [stand_in(value, self.home) for value in arguments.inputs]
        self.recorder = Recorder([*self._tensors, *self.environment.tensors.values()])

    def run(self, accept: Callable[[Recording], None]) -> None:
        """Make the call and then `accept` it. If that raises, a recorded call is undone."""
        try:
            if self.refusal is None and not self._record():
                try:
                    accept(self)
                except BaseException:
                    self._undo()
                    raise
                self._hand_back()
                return
            self._undo()
        finally:
            self._unmark()
        self.result = self._function(*self.arguments.args, **self.arguments.kwargs)
        accept(self)

    def rehearse(self) -> None:
        """Record the call, and leave all that it can reach as it was."""
        try:
            if self.refusal is None:
                self._record()
        finally:
            self._undo()
            self._unmark()

    def _undo(self) -> None:
        if self._has_run:
            self.recorder.undo()
            self.environment.restore()

    def _unmark(self) -> None:
        self.recorder.unmark(found.tensor for found in self.recorder.found.values())

    def _record(self) -> bool:
        """Call the function on the stand-ins. Return whether it must be called again without."""
        recorder, arguments = self.recorder, self.arguments
        for tensor in self._tensors:
            recorder.touch(tensor)
        passed = arguments.with_inputs(self._tensors)
        leaves, structure = flatten(passed, holds_only_data)
        self._has_run, failure = True, None
        try:
            with switch(readers=(recorder,)):
                self.result = self._function(*passed[0], **passed[1])
                left = [found.tensor._grad for found in recorder.found.values() if found.grad_set]
                for leaf in flatten(self.result)[0] + left:
                    if isinstance(leaf, Tensor):
                        recorder.touch(leaf)
        except Exception as error:
            if self._was_genuine() and arguments.structure is None:
                raise
            failure = error  # it may be the stand-ins' doing, which only the real arguments tell

        now, structure_now = flatten(passed, holds_only_data)
        if failure is not None:
            self.refusal = f"with tensors in place of its arrays and floats it raises {failure!r}"
            self.changed_state = isinstance(failure, DeviceError)  # state may be on its way there
        elif structure_now != structure or not all(map(is_, now, leaves)):
            self.refusal = "it changes a list, dict or dataclass among its arguments"
        elif self._stand_ins_mislead():
            self.refusal = "it writes an array or view that is read-only, strided or shares memory"
        else:
            self._conclude()
            if self.refusal is None:
                return False
            return not self._was_genuine() or arguments.structure is not None
        return True

    def _was_genuine(self) -> bool:
        """Whether the function met no stand-in, so that it did exactly what an eager call does."""
        return all(map(is_handle, self.arguments.inputs)) and not self.recorder.made_float

    def _is_written(self, found: Found) -> bool:
        return self.recorder.node_of(found.tensor) is not found.input

    def _stand_ins_mislead(self) -> bool:
        found, inputs = self.recorder.found, self.arguments.inputs
        for value, tensor in zip(inputs, self._tensors):
            if tensor is not value and (
                tensor._grad is not None or can_differentiate(tensor._node)
            ):
                return True
        written = {key for key in found if self._is_written(found[key])}
        positions = [at for at, tensor in enumerate(self._tensors) if id(tensor) in written]
        return writes_are_shared(inputs, positions, written, self.environment)

    def _write_back(self) -> None:
        for value, tensor in zip(self.arguments.inputs, self._tensors):
            if tensor is not value and self._is_written(self.recorder.found[id(tensor)]):
                write_back(value, tensor)

    def _hand_back(self) -> None:
        """Write to the caller's arguments, and take the stand-ins out of the result."""
        self._write_back()
        originals = {id(t): value for value, t in zip(self.arguments.inputs, self._tensors)}
        leaves, structure = flatten(self.result)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        grads = [found.tensor._grad for found in self.recorder.found.values()]
        self.recorder.unmark(root_of(t) for t in tensors + grads if t is not None)
        plain = [originals.get(id(leaf), leaf) for leaf in leaves]
        plain = [v.item() if isinstance(v, Tensor) and v._kind == WEAK else v for v in plain]
        if not all(map(is_, plain, leaves)):
            self.result = unflatten(structure, plain)

    def _conclude(self) -> None:
        """Set `effects`, or else `refusal`."""
        if generator := self.environment.generator_used():
            self.refusal = f"it draws from the random generator {generator}; use ta.random"
        elif self.recorder.refusal is not None:
            self.refusal = self.recorder.refusal
        elif changed := self.environment.change():
            self.refusal, self.changed_state = f"it changes Python state: {changed}", True
        else:
            try:
                self.effects = _Survey(self.recorder, self._tensors).effects(self.result)
            except _Unreplayable as obstacle:
                self.refusal, self.changed_state = str(obstacle), isinstance(obstacle, _Altered)


class _Unreplayable(Exception):
    """The call left something behind that a replay could not."""


class _Altered(_Unreplayable):
    """The call changed what a tensor is, as an optimizer does once after `Module.to`."""


class _Survey:
    """Gives a slot to each tensor that a finished call touched or left behind."""

    def __init__(self, recorder: Recorder, arguments: list[Tensor]) -> None:
        self._recorder, self._effects = recorder, Effects()
        found = recorder.found
        grads = {id(f.grad) for f in found.values() if f.grad_read and f.grad is not None}
        others = grads | set(map(id, arguments))
        self._effects.captured = [f.tensor for key, f in found.items() if key not in others]
        self._existing = [found[id(tensor)] for tensor in arguments + self._effects.captured]
        self._effects.captured_slots = range(len(arguments), len(self._existing))
        for slot, owner in enumerate(list(self._existing)):
            if owner.grad_read:
                self._effects.grads_found.append((slot, owner.grad is not None))
                self._existing += [] if owner.grad is None else [found[id(owner.grad)]]
        if any(f.grad_read or f.grad_set for key, f in found.items() if key in grads):
            raise _Unreplayable("it uses the grad of a grad")
        self._slots = {id(f.tensor): slot for slot, f in enumerate(self._existing)}

    def effects(self, result: Any) -> Effects:
        effects = self._effects
        for slot, found in enumerate(self._existing):
            tensor, old = found.tensor, found.input
            effects.inputs.append(old)
            if (tensor.dtype, tensor._backend) != (old.dtype, old.backend):
                raise _Altered("it changes the dtype or device of a tensor from outside")
            if tensor._node is not found.node and (
                can_differentiate(tensor._node) or can_differentiate(found.node)
            ):
                raise _Unreplayable("it changes whether a tensor from outside requires a gradient")
            if (node := self._node(tensor)) is not old:
                effects.written[slot] = node
        leaves, effects.structure = flatten(result)
        effects.results = [self._leaf(leaf) for leaf in leaves]
        for slot, found in enumerate(self._existing):
            if found.grad_set:
                grad = found.tensor._grad
                effects.grads_set.append((slot, None if grad is None else self._handle(grad)))
        return effects

    def _node(self, tensor: Tensor) -> Node:
        node = self._recorder.node_of(tensor)
        if node is None:
            raise _Unreplayable(self._recorder.refusal)
        return node

    def _leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self._handle(leaf)
        if not is_plain(leaf):
            raise _Unreplayable(f"it returns a {type(leaf).__name__}, which a replay cannot make")
        if isinstance(leaf, str | bytes) and self._recorder.made_text:
            raise _Unreplayable("it returns text that may show a tensor's value")
        return leaf

    def _handle(self, tensor: Tensor) -> Handle:
        root = root_of(tensor)
        if id(root) not in self._slots:
            node = self._node(root)
            if can_differentiate(root._node) or root._grad is not None:
                raise _Unreplayable(
                    "its result still needs a gradient; call backward() inside it, or call it "
                    "under ta.no_grad()"
                )
            self._slots[id(root)] = len(self._existing) + len(self._effects.made)
            self._effects.made.append((node, root._kind))
        view: View | None = tensor._view
        return Handle(self._slots[id(root)], view and view[1:])
