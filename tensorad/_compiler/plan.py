"""A plan: an executor, bound to the tensors that a recorded call reads and writes."""

from __future__ import annotations

from collections import Counter
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Shape
from tensorad._backend.protocol import Array, Backend
from tensorad._compiler.arguments import (
    Arguments,
    kind_of,
    stand_in,
    write_back,
    writes_are_shared,
)
from tensorad._compiler.effects import Effects, Handle
from tensorad._compiler.locks import holding, locks_of
from tensorad._compiler.placement import Destination
from tensorad._compiler.recording import Recording
from tensorad._compiler.replay import Runner
from tensorad._compiler.tape import Tape
from tensorad._core.handle import WEAK, View
from tensorad._core.node import LEAF, SPENT, Node, can_differentiate
from tensorad._core.tensor import Tensor, wrap
from tensorad._core.tree import Structure, unflatten
from tensorad._ops.views import attach, root_of

MISS: Any = object()
"""What a plan returns when it does not apply. Nothing has changed then."""

UNTOUCHED = -(1 << 28)
"""The version of a gradient that a replay made and nothing has changed since.

Its buffer is its own and in C order, so the next replay can write there if nobody else holds it.
"""

_probe = wrap(np.empty(0), CPU)
HELD_ONCE = getrefcount(_probe._array)
"""What `getrefcount(holder.attribute)` gives when nothing else holds the value."""


class Made(NamedTuple):
    """A tensor that each call makes."""

    shape: Shape
    dtype: DType
    backend: Backend
    kind: int
    owner: Tensor | None
    """The captured tensor whose gradient it replaces, unread, if it does nothing else."""
    node: Node | None
    """Its node, if that is a spent one, which all calls can share."""


def _made(effects: Effects) -> list[Made]:
    uses = Counter(handle.slot for handle in effects.handles())
    read, captured = dict(effects.grads_found), dict(zip(effects.captured_slots, effects.captured))
    owners = {
        handle.slot: captured.get(owner)
        for owner, handle in effects.grads_set
        if handle and handle.view is None and uses[handle.slot] == 1 and owner not in read
    }
    for slot in [*effects.leaves, *dict(effects.graph.results if effects.graph else ())]:
        owners.pop(slot, None)
    made = []
    for slot, (node, kind) in enumerate(effects.made, len(effects.inputs)):
        spec = node.shape, node.dtype, node.backend
        spent = Node(SPENT, (), {}, *spec) if slot in effects.spent else None
        made.append(Made(*spec, kind, None if spent else owners.get(slot), spent))
    return made


def whole_tape(recording: Recording) -> tuple[Tape, list[Destination]]:
    """Return the recorded tape with its inputs and outputs, and the slot of each output."""
    effects = recording.effects
    assert effects is not None
    destinations = [Destination(slot, is_state=True) for slot in effects.written]
    for slot, made in enumerate(_made(effects), len(effects.inputs)):
        destinations.append(Destination(slot, is_state=made.owner is not None))
    outputs = [*effects.written.values(), *[node for node, _ in effects.made]]
    return Tape(recording.recorder.builder.nodes, effects.inputs, outputs), destinations


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    """Return all that a recording may have relied on in a captured tensor, but for its value."""
    if tensor._view is not None:
        return (tensor._view.layout,)  # its root has a signature of its own
    node = tensor._node
    state = node and (node.op is LEAF, can_differentiate(node)), tensor._is_carried()
    return tensor._array.shape, tensor._array.dtype, tensor._backend, kind_of(tensor), state


def _has_spare_grad(owner: Tensor) -> bool:
    """Whether nobody could tell if the gradient of `owner` were overwritten, not replaced."""
    return (
        owner._grad is not None
        and owner._grad._version == UNTOUCHED
        and getrefcount(owner._grad) == HELD_ONCE
        and owner._backend.is_exclusive(owner._grad._array)
    )


class Plan:
    """Stands in for calls that have the recorded call's key, while its guards hold."""

    def __init__(self, recording: Recording, executor: Runner) -> None:
        effects, inputs = recording.effects, recording.arguments.inputs
        assert effects is not None
        self.effects, self.environment = effects.without_tape(), recording.environment
        self.executor = executor
        self.literal: Any = None
        """With `check=True`, an executor that runs the ops as they were recorded."""
        self.made = _made(effects)
        self.watched = list(self.environment.tensors.values())
        """Every tensor that the function can reach, whether or not it reads the value."""
        self.versions: list[int] = []
        """The versions of those when `check_captured` last passed."""
        captured = dict(zip(effects.captured_slots, effects.captured))
        self.state = [captured[slot] for slot in effects.written if slot in captured]
        """The captured tensors that the function writes."""
        self.state_ids = set(map(id, self.state))
        self.locks = locks_of(
            self.state + [captured[slot] for slot, _ in effects.grads_set if slot in captured]
        )
        self.written = {slot for slot in effects.written if slot not in captured}
        """The slots of the arguments and the found gradients that the function writes."""
        self.stood_in = {handle.slot for handle in effects.handles() if handle.view}
        """The slots for which a replay needs a tensor, and not just an array."""

        self.home = recording.home
        """The device that arrays and floats among the arguments go to."""
        self._signatures = list(map(_signature, self.watched))
        self._pinned = self._also_captured(recording.arguments)
        for slot in self.written:  # a plan on the CPU writes straight into a caller's array
            if slot >= len(inputs) or type(inputs[slot]) is not np.ndarray or self.home is not CPU:
                self.stood_in.add(slot)

    def _also_captured(self, arguments: Arguments) -> list[tuple[int, int]]:
        """Return the tensors and containers among the arguments that the function can name."""
        tensors, containers = self.environment.tensors, self.environment.containers
        values = arguments.inputs + (arguments.containers() if containers else [])
        return [
            (at, key)
            for at, key in enumerate(map(id, values))
            if key in tensors or key in containers
        ]

    def check_captured(self) -> bool:
        """Check the captured tensors if one has changed, and put their arrays in C order."""
        versions = [tensor._version for tensor in self.watched]
        if versions != self.versions:
            if list(map(_signature, self.watched)) != self._signatures:
                return False
            for tensor in self.effects.captured:
                if id(tensor) in self.state_ids:
                    tensor._own()
                elif (ordered := tensor._backend.contiguous(array := tensor._array)) is not array:
                    tensor._array = ordered  # only then, as another thread may be writing it
            self.versions[:] = versions
        return True

    def _found_grads(self, slots: list[Any]) -> list[Tensor] | None:
        """Return the gradients that the function reads, or None if they are not as recorded."""
        roots = [root_of(value) for value in slots if isinstance(value, Tensor)]
        grads, taken = [], {*map(id, roots), *self.environment.tensors}
        for slot, was_there in self.effects.grads_found:
            grad = slots[slot]._grad if isinstance(slots[slot], Tensor) else None
            if (grad is not None) != was_there:
                return None
            if grad is not None:
                if id(grad) in taken or _signature(grad)[:3] != _signature(slots[slot])[:3]:
                    return None
                if grad._node is not None:
                    return None
                taken.add(id(grad))
                grads.append(grad)
        return grads

    def _array(self, slots: list[Any], slot: int) -> Array:
        """Return the array of an argument, a captured tensor or a found gradient."""
        value = slots[slot]
        if slot in self.stood_in:
            value = slots[slot] = stand_in(value, self.home)
            if slot in self.written:
                value._own()
        if isinstance(value, Tensor):
            return value._backend.contiguous(value._value())
        array = np.asarray(value)
        return CPU.contiguous(array) if self.home is CPU else self.home.from_host(array)

    def _applies(self, arguments: Arguments) -> bool:
        """Whether the guards on Python state, on captured tensors and on aliasing hold."""
        return (
            self.environment.change() is None
            and self.check_captured()
            and self._also_captured(arguments) == self._pinned
            and not writes_are_shared(
                arguments.inputs, self.written, self.state_ids, self.environment
            )
        )

    def __call__(self, arguments: Arguments) -> Any:
        """Do what the function would do and return its result, or return MISS."""
        return holding(self.locks, self._replay, arguments)

    def _replay(self, arguments: Arguments) -> Any:
        effects, inputs = self.effects, arguments.inputs
        slots = inputs + effects.captured
        if (
            not self._applies(arguments)
            or (found := self._found_grads(slots) if effects.grads_found else []) is None
        ):
            return MISS

        for tensor in self.state:
            tensor._own()
        slots += found
        arrays = [self._array(slots, slot) for slot in range(len(slots))]
        for shape, dtype, backend, kind, owner, node in self.made:
            if owner is not None and _has_spare_grad(owner):
                slots.append(owner._grad)
            else:
                slots.append(wrap(backend.empty(shape, dtype), backend, kind))
                slots[-1]._version, slots[-1]._node = 0 if owner is None else UNTOUCHED, node
            arrays.append(slots[-1]._array)
        if not self.executor.run(arrays):
            return MISS
        try:
            return self._hand_over(inputs, slots, arrays)
        except KeyboardInterrupt:  # the state has moved on, so all else must too
            self._hand_over(inputs, slots, arrays)
            raise

    def _hand_over(self, inputs: list[Any], slots: list[Any], arrays: list[Array]) -> Any:
        """Leave what the executor has computed where the function would. It can be repeated."""
        effects = self.effects
        for slot, value in enumerate(inputs):
            if slot in self.written and slots[slot] is not value:
                write_back(value, slots[slot])
        for slot in effects.leaves:
            slots[slot]._make_leaf()
        if effects.graph is not None:
            effects.graph.attach(slots, arrays)
        for slot, handle in effects.grads_set:
            slots[slot]._grad = handle and _tensor(handle, slots)
        for variable, leaves, structure in effects.assigned:
            variable.set(_tree(leaves, structure, slots, inputs))
        return _tree(effects.results, effects.structure, slots, inputs)


def _tensor(handle: Handle, slots: list[Any]) -> Tensor:
    root = slots[handle.slot]
    return root if handle.view is None else attach(View(root, *handle.view))


def _leaf(leaf: Any, slots: list[Any], inputs: list[Any]) -> Any:
    if type(leaf) is not Handle:
        return leaf
    if leaf.view is None and leaf.slot < len(inputs):
        return inputs[leaf.slot]
    tensor = _tensor(leaf, slots)
    return tensor.item() if tensor._kind == WEAK else tensor


def _tree(leaves: list[Any], structure: Structure, slots: list[Any], inputs: list[Any]) -> Any:
    return unflatten(structure, [_leaf(leaf, slots, inputs) for leaf in leaves])
