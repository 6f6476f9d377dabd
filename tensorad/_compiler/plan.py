"""A plan: an executor, bound to the tensors that a recorded call reads and writes."""

from __future__ import annotations

from collections import Counter
from operator import attrgetter
from sys import getrefcount
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Array
from tensorad._compiler.arguments import (
    Arguments,
    is_handle,
    stand_in,
    write_back,
    writes_are_shared,
)
from tensorad._compiler.placement import Destination
from tensorad._compiler.recording import Effects, Handle, Recording
from tensorad._compiler.replay import Executor
from tensorad._compiler.tape import Tape
from tensorad._core.handle import WEAK, View
from tensorad._core.node import LEAF, can_differentiate
from tensorad._core.tensor import Tensor, wrap
from tensorad._core.tree import unflatten
from tensorad._ops.views import attach

MISS: Any = object()
"""What a plan returns when it does not apply. Nothing has changed then."""

_array_of = attrgetter("_array")
_version_of = attrgetter("_version")

# What `getrefcount` gives, in `map` over a list, for an object with one holder besides the list.
_probe = [object()]
(_HELD_ONCE,) = map(getrefcount, list(_probe))


def whole_tape(recording: Recording) -> tuple[Tape, list[Destination]]:
    """Return the recorded tape with its inputs and outputs, and the slot of each output."""
    effects = recording.effects
    assert effects is not None
    first = len(effects.inputs)
    reused = _reusable_grads(effects)
    destinations = [Destination(slot, is_state=True) for slot in effects.written]
    destinations += [Destination(first + n, first + n in reused) for n in range(len(effects.made))]
    outputs = [*effects.written.values(), *[node for node, _ in effects.made]]
    return Tape(recording.recorder.builder.nodes, effects.inputs, outputs), destinations


def _reusable_grads(effects: Effects) -> dict[int, int]:
    """Return the owner's slot for each new tensor that only replaces a gradient, unread."""
    handles = [
        h for h in (*effects.results, *dict(effects.grads_set).values()) if type(h) is Handle
    ]
    uses = Counter(handle.slot for handle in handles)
    read = dict(effects.grads_found)
    return {
        handle.slot: owner
        for owner, handle in effects.grads_set
        if handle and handle.slot >= len(effects.inputs) and uses[handle.slot] == 1
        if handle.view is None and owner not in read
    }


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    """Return all that a recording may have relied on in a captured tensor, but for its value."""
    if tensor._view is not None:
        return (tensor._view.layout,)  # its root has a signature of its own
    node = tensor._node
    state = node and (node.op is LEAF, can_differentiate(node))
    return tensor._array.shape, tensor._array.dtype, tensor._backend, tensor._kind, state


def _own(tensor: Tensor) -> None:
    """Give `tensor` a buffer that a replay may overwrite."""
    tensor._drop_views()
    if not tensor._backend.is_exclusive(tensor._array):
        tensor._array = tensor._backend.copy(tensor._array)


class Plan:
    """Stands in for calls that have the recorded call's key, while its guards hold."""

    def __init__(self, recording: Recording, executor: Executor) -> None:
        effects, inputs = recording.effects, recording.arguments.inputs
        assert effects is not None
        self.environment, self.executor, self._home = (
            recording.environment,
            executor,
            recording.home,
        )
        self._watched = list(self.environment.tensors.values())
        self._signatures = list(map(_signature, self._watched))
        self._versions: list[int] | None = None
        self._pinned = self._also_captured(inputs)

        self._captured, self._grads_found = effects.captured, effects.grads_found
        captured = range(len(inputs), len(inputs) + len(effects.captured))
        self._state = [effects.captured[s - len(inputs)] for s in effects.written if s in captured]
        self._state_ids = set(map(id, self._state))
        self._state_counts = [_HELD_ONCE] * len(self._state)
        if any(tensor._backend is not CPU for tensor in self._state):
            self._state_counts = []  # only NumPy's views show in an array's reference count
        self._written = {slot for slot in effects.written if slot not in captured}
        self._written_back = [
            at for at, v in enumerate(inputs) if at in self._written and not is_handle(v)
        ]
        self._may_share = bool(self._written_back) or any(
            isinstance(v, Tensor) and not is_handle(v) for v in inputs
        )

        first, reused = len(effects.inputs), _reusable_grads(effects)
        self._made = [
            (node.shape, node.dtype, node.backend, kind, reused.get(first + n))
            for n, (node, kind) in enumerate(effects.made)
        ]
        self._grads_set, self._results = effects.grads_set, effects.results
        self._structure = effects.structure
        handles = [
            h for h in (*effects.results, *dict(effects.grads_set).values()) if type(h) is Handle
        ]
        self._need_stand_in = self._written | {handle.slot for handle in handles if handle.view}

    def _also_captured(self, inputs: list[Any]) -> list[tuple[int, int]]:
        """Return the arguments that the function can also reach by name."""
        captured = self.environment.tensors
        return [(at, id(value)) for at, value in enumerate(inputs) if id(value) in captured]

    def _check_captured(self) -> bool:
        """Check the captured tensors after one has changed, and put their arrays in order."""
        if list(map(_signature, self._watched)) != self._signatures:
            return False
        for tensor in self._captured:
            if id(tensor) in self._state_ids:
                _own(tensor)
            elif (array := tensor._backend.contiguous(tensor._array)) is not tensor._array:
                tensor._drop_views()
                tensor._array = array
        self._versions = list(map(_version_of, self._watched))
        return True

    def _found_grads(self, slots: list[Any]) -> list[Tensor] | None:
        """Return the gradients that the function reads, or None if they are not as recorded."""
        grads, taken = [], {*map(id, slots), *self.environment.tensors}
        for owner, was_there in self._grads_found:
            grad = slots[owner]._grad if isinstance(slots[owner], Tensor) else None
            if (grad is not None) != was_there:
                return None
            if grad is not None:
                is_like = (grad.dtype, grad._backend) == (slots[owner].dtype, slots[owner]._backend)
                if (
                    id(grad) in taken
                    or grad._view is not None
                    or grad._node is not None
                    or not is_like
                ):
                    return None
                taken.add(id(grad))
                grads.append(grad)
        return grads

    def _input_array(self, slots: list[Any], slot: int) -> Array:
        """Return the array of an argument or a found gradient."""
        value = slots[slot]
        if slot in self._need_stand_in:
            value = slots[slot] = stand_in(value, self._home)
            if slot in self._written:
                _own(value)
        if isinstance(value, Tensor):
            return value._backend.contiguous(value._value())
        array = np.asarray(value)
        return CPU.contiguous(array) if self._home is CPU else self._home.from_host(array)

    def __call__(self, arguments: Arguments) -> Any:
        """Do what the function would do and return its result, or return MISS."""
        inputs, environment = arguments.inputs, self.environment
        if environment.change() is not None:
            return MISS
        if list(map(_version_of, self._watched)) != self._versions and not self._check_captured():
            return MISS
        is_apart = not self._pinned and environment.tensors.keys().isdisjoint(map(id, inputs))
        if not is_apart and self._also_captured(inputs) != self._pinned:
            return MISS
        if self._may_share and writes_are_shared(
            inputs, self._written, self._state_ids, environment
        ):
            return MISS

        slots = inputs + self._captured
        grads = self._found_grads(slots) if self._grads_found else []
        if grads is None:
            return MISS
        if list(map(getrefcount, list(map(_array_of, self._state)))) != self._state_counts:
            for tensor in self._state:
                _own(tensor)
        arrays = [self._input_array(slots, slot) for slot in range(len(inputs))]
        arrays += map(_array_of, self._captured)
        if grads:
            slots += grads
            arrays += [self._input_array(slots, slot) for slot in range(len(arrays), len(slots))]
        for shape, dtype, backend, kind, owner in self._made:
            if owner is not None and _has_spare_grad(slots[owner], dtype):
                made = slots[owner]._grad
            else:
                made = wrap(backend.empty(shape, dtype), backend, kind)
            slots.append(made)
            arrays.append(made._array)

        if not self.executor.run(arrays):
            return MISS

        for slot in self._written_back:
            write_back(inputs[slot], slots[slot])
        for owner, handle in self._grads_set:
            slots[owner]._grad = handle and _tensor(handle, slots)
        results = [_result(leaf, slots, inputs) for leaf in self._results]
        return results[0] if self._structure is None else unflatten(self._structure, results)


def _has_spare_grad(owner: Tensor, dtype: Any) -> bool:
    """Whether nothing but `owner` holds its gradient, so that the next can take its place."""
    grad = owner._grad
    if grad is None or grad._node is not None or grad._view is not None or grad._grad is not None:
        return False
    local = object()  # see `Backend.is_exclusive`
    return (
        getrefcount(grad) == getrefcount(local) + 1
        and grad._backend is owner._backend
        and grad._array.dtype == dtype
        and grad._backend.is_exclusive(grad._array)
    )


def _tensor(handle: Handle, slots: list[Any]) -> Tensor:
    root = slots[handle.slot]
    return root if handle.view is None else attach(View(root, *handle.view))


def _result(leaf: Any, slots: list[Any], inputs: list[Any]) -> Any:
    if type(leaf) is not Handle:
        return leaf
    if leaf.view is None and leaf.slot < len(inputs):
        return inputs[leaf.slot]
    tensor = _tensor(leaf, slots)
    return tensor.item() if tensor._kind == WEAK else tensor
