"""A call's arguments, split into the inputs of a plan and the key that selects the plan."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tensorad._backend.device import current_backend
from tensorad._backend.dtypes import SUPPORTED
from tensorad._backend.protocol import Backend
from tensorad._compiler.environment import Environment, is_plain, plain_key
from tensorad._core.handle import ARRAY, COMPUTED, WEAK
from tensorad._core.node import LEAF, can_differentiate
from tensorad._core.tensor import Tensor, wrap
from tensorad._core.tree import Structure, flatten, unflatten
from tensorad._ops.views import root_of

_ndarray = np.ndarray
_FLAT = frozenset({Tensor, _ndarray, float, int, bool, str, type(None)})


class _HostStandIn(Tensor):
    __slots__ = ()
    _is_host = True


def holds_only_data(instance: Any) -> bool:
    """Whether a dataclass is a bundle of values to take apart, and no object like a trainer."""
    return not callable(instance) and all(
        isinstance(leaf, Tensor | _ndarray) or is_plain(leaf) for leaf in flatten(instance)[0]
    )


class Arguments:
    """The leaves of a call's arguments.

    Tensors, NumPy arrays and floats are `inputs`, each distinct one once. Only their shapes, dtypes
    and aliasing are in `key`. Any other leaf is there by value, or by identity if it can change.
    """

    __slots__ = ("args", "inputs", "key", "kwargs", "leaves", "needs_graph", "structure")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], grad: bool) -> None:
        self.args, self.kwargs = args, kwargs
        self.leaves: Sequence[Any] = args
        self.structure: Structure = None
        if kwargs or not _FLAT.issuperset(map(type, args)):
            self.leaves, self.structure = flatten((args, kwargs), holds_only_data)
        self.needs_graph = False
        """Whether an argument is part of a derivative graph, which a replay would not extend."""
        inputs: dict[int, Any] = {}
        key: list[Any] = [self.structure, grad, current_backend()]
        for leaf in self.leaves:
            if id(leaf) in inputs:
                key.append(list(inputs).index(id(leaf)))
            elif isinstance(leaf, Tensor):
                array, node = leaf._value(), leaf._node
                if node is not None and node.op is not LEAF and can_differentiate(node):
                    self.needs_graph = True
                state = node and node.op, leaf._kind, leaf._view is None
                if type(leaf) is not Tensor:  # a subclass may have methods and attributes
                    key.append((type(leaf), getattr(leaf, "__dict__", None) and id(leaf)))
                key.append((array.shape, array.dtype, leaf._backend, state))
                inputs[id(leaf)] = leaf
            elif type(leaf) is _ndarray and leaf.dtype in SUPPORTED:
                key.append((leaf.shape, leaf.dtype))
                inputs[id(leaf)] = leaf
            elif _is_float(leaf):
                key.append(type(leaf))
                inputs[-len(key)] = leaf  # equal floats may be one object, by chance
            else:
                key.append(plain_key(leaf) if is_plain(leaf) else ("object", id(leaf)))
        self.inputs = list(inputs.values())
        self.key = tuple(key)

    def objects(self) -> list[Any]:
        """Return the leaves that are no inputs, and the classes of the containers."""
        inputs = set(map(id, self.inputs))
        found = [leaf for leaf in self.leaves if id(leaf) not in inputs]
        subclassed = [v for v in self.inputs if isinstance(v, Tensor) and type(v) is not Tensor]
        found += [
            value if getattr(value, "__dict__", None) else type(value) for value in subclassed
        ]
        structures = [self.structure]
        while structures:
            if structure := structures.pop():
                found.append(structure[0])
                structures += structure[2]
        return found

    def with_inputs(self, tensors: Sequence[Tensor]) -> tuple[Any, dict[str, Any]]:
        """Return the positional and keyword arguments, with `tensors` in place of the inputs."""
        floats = iter([t for value, t in zip(self.inputs, tensors) if _is_float(value)])
        others = {id(value): tensor for value, tensor in zip(self.inputs, tensors)}
        leaves = [next(floats) if _is_float(v) else others.get(id(v), v) for v in self.leaves]
        return (leaves, {}) if self.structure is None else unflatten(self.structure, leaves)


def _is_float(value: Any) -> bool:
    return type(value) is float or (isinstance(value, np.floating) and value.dtype in SUPPORTED)


def is_handle(value: Any) -> bool:
    """Whether an input is a tensor that the function gets as it is, with no stand-in."""
    return isinstance(value, Tensor) and value._view is None


def stand_in(value: Any, backend: Backend) -> Tensor:
    """Return the tensor that the function gets for an input. Host data goes to `backend`.

    A view gets a stand-in too, so that one plan serves every slice of a data set.
    """
    if isinstance(value, Tensor):
        return value if is_handle(value) else wrap(value._value(), value._backend, ARRAY)
    kind = WEAK if type(value) is float else ARRAY if type(value) is _ndarray else COMPUTED
    tensor = wrap(backend.from_host(np.asarray(value)), backend, kind)
    tensor.__class__ = _HostStandIn
    return tensor


def write_back(value: Any, tensor: Tensor) -> None:
    """Give an array or a view the value that the function left in its stand-in."""
    if isinstance(value, Tensor):
        value.data[...] = tensor
    elif type(value) is _ndarray:
        value[...] = tensor._backend.to_host(tensor._array)


def writes_are_shared(
    inputs: Sequence[Any],
    written: Collection[int],
    state: Collection[int],
    environment: Environment,
) -> bool:
    """Whether stand-ins would hide a write that eager code sees, or allow one that it refuses.

    `written` holds the positions of the inputs that the function writes, and `state` the ids of
    the other tensors that it writes.
    """
    for position, value in enumerate(inputs):
        if isinstance(value, Tensor) and value._view is not None:
            root = value._view.root
            kin = [
                at for at, v in enumerate(inputs) if isinstance(v, Tensor) and root_of(v) is root
            ]
            if id(root) in state or any(at in written for at in kin if at != position):
                return True
            is_visible = len(kin) > 1 or id(root) in environment.tensors or root._node is not None
            # A stand-in is contiguous, so reshaping it gives a view where this one's gives a copy.
            is_odd = value._view.refuses_writes or not value._view.layout.is_contiguous
            if position in written and (is_visible or is_odd):
                return True
        elif type(value) is _ndarray and position in written:
            others = [
                v for v in inputs if type(v) is _ndarray and v is not value
            ] + environment.arrays
            if not value.flags.carray or any(np.may_share_memory(value, v) for v in others):
                return True
    return False
