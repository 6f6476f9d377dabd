"""A call's arguments, split into the inputs of a plan and the key that selects the plan."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tensorad._backend.device import current_backend
from tensorad._backend.dtypes import SUPPORTED
from tensorad._backend.protocol import Backend
from tensorad._compiler.environment import Environment, is_owner, is_plain, plain_key
from tensorad._compiler.variable import Variable
from tensorad._core.handle import ARRAY, COMPUTED, WEAK
from tensorad._core.node import CLOSED, LEAF, SPENT, Node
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


def standing(node: Node | None) -> Any:
    """Return all that a plan may rely on in an argument's node. It looks at no ancestor."""
    return node and (node.op if node.op in (LEAF, SPENT, CLOSED) else Node)


def kind_of(tensor: Tensor) -> int:
    """Return what a tensor stands for, which makes a difference only if it has no axes."""
    return ARRAY if tensor.shape else tensor._kind


def in_graph(tensor: Tensor) -> bool:
    """Whether a tensor was computed from one that required a gradient."""
    return standing(tensor._node) is Node


def _number_keys(structure: Structure) -> list[Any]:
    """Return the dict keys that equal others of another type, as 1 does 1.0 and True."""
    if structure is None:
        return []
    own = [key for key in structure[1] or () if isinstance(key, int | float)]
    return own + [key for part in structure[2] if part for key in _number_keys(part)]


class Arguments:
    """The leaves of a call's arguments, and of the values of `variables`.

    Tensors, NumPy arrays and floats are `inputs`, each distinct one once. Only their shapes, dtypes
    and aliasing are in `key`. Any other leaf is there by value, or by identity if it can change.
    """

    __slots__ = ("args", "inputs", "key", "kwargs", "leaves", "owners", "structure", "variables")

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        grad: bool,
        variables: tuple[Variable, ...] = (),
    ) -> None:
        self.args, self.kwargs, self.variables = args, kwargs, variables
        self.leaves: Sequence[Any] = args
        self.structure: Structure = None
        if kwargs or variables or not _FLAT.issuperset(map(type, args)):
            values = [variable.get() for variable in variables]
            self.leaves, self.structure = flatten((args, kwargs, *values), holds_only_data)
        self.owners: list[Any] = []
        """The instances among the leaves, which no plan should outlive."""
        self.inputs: list[Any] = []
        positions: dict[int, int] = {}
        key: list[Any] = [self.structure, grad, current_backend(), variables]
        for leaf in self.leaves:
            if id(leaf) in positions:
                key.append(positions[id(leaf)])
                continue
            if isinstance(leaf, Tensor):
                array = leaf._value()
                state = standing(leaf._node), kind_of(leaf), leaf._view is None
                if type(leaf) is not Tensor:  # a subclass may have methods and attributes
                    key.append((type(leaf), getattr(leaf, "__dict__", None) and id(leaf)))
                key.append((array.shape, array.dtype, leaf._backend, state))
                positions[id(leaf)] = len(self.inputs)
            elif type(leaf) is _ndarray and leaf.dtype in SUPPORTED:
                key.append((leaf.shape, leaf.dtype))
                positions[id(leaf)] = len(self.inputs)
            elif is_float(leaf):
                key.append(type(leaf))  # with no position: equal floats may be one object by chance
            else:
                key.append(plain_key(leaf) if is_plain(leaf) else ("object", id(leaf)))
                if is_owner(leaf):
                    self.owners.append(leaf)
                continue
            self.inputs.append(leaf)
        self.key = (*key, *map(plain_key, _number_keys(self.structure)))

    @property
    def needs_graph(self) -> bool:
        """Whether an argument is part of a derivative graph, which a call may extend."""
        return any(isinstance(value, Tensor) and in_graph(value) for value in self.inputs)

    def objects(self) -> list[Any]:
        """Return the leaves that are no inputs, and the classes and keys of the containers."""
        inputs = set(map(id, self.inputs))
        found = [leaf for leaf in self.leaves if id(leaf) not in inputs]
        subclassed = [v for v in self.inputs if isinstance(v, Tensor) and type(v) is not Tensor]
        found += [
            value if getattr(value, "__dict__", None) else type(value) for value in subclassed
        ]
        structures = [self.structure]
        while structures:
            if structure := structures.pop():
                found += [structure[0], *(structure[1] or ())]
                structures += structure[2]
        return found

    def containers(self) -> list[Any]:
        """Return the containers among the arguments and keywords, each before those in it."""
        found: list[Any] = []
        pending = (
            list(zip((self.args, self.kwargs), self.structure[2]))[::-1] if self.structure else []
        )
        while pending:
            tree, structure = pending.pop()
            if structure is not None:
                found.append(tree)
                pending += reversed(list(_parts(tree, structure)))
        return [tree for tree in found if tree is not self.args and tree is not self.kwargs]

    def with_inputs(self, tensors: Sequence[Tensor], kept: Collection[int]) -> tuple[Any, ...]:
        """Return the arguments, the keywords and each variable's value, around `tensors`.

        A container whose id is in `kept` is passed as it is, with what it holds.
        """
        floats = iter([t for value, t in zip(self.inputs, tensors) if is_float(value)])
        others = {id(value): tensor for value, tensor in zip(self.inputs, tensors)}
        leaves = [next(floats) if is_float(v) else others.get(id(v), v) for v in self.leaves]
        if self.structure is None:
            return leaves, {}
        args, kwargs, *values = unflatten(self.structure, leaves)
        if kept:
            args = _with_originals(args, self.args, self.structure[2][0], kept)
            kwargs = _with_originals(kwargs, self.kwargs, self.structure[2][1], kept)
        return args, kwargs, *values


def _parts(tree: Any, structure: Any) -> Iterator[tuple[Any, Structure]]:
    """Return what a container holds, each with its structure."""
    kind, keys, parts = structure
    if keys is None:
        return zip(tree, parts)
    return zip(tree.values() if issubclass(kind, dict) else [getattr(tree, k) for k in keys], parts)


def _with_originals(rebuilt: Any, tree: Any, structure: Structure, kept: Collection[int]) -> Any:
    if structure is None:
        return rebuilt
    if id(tree) in kept:
        return tree
    pairs = zip(_parts(rebuilt, structure), _parts(tree, structure))
    children = [_with_originals(new, old, part, kept) for (new, _), (old, part) in pairs]
    return unflatten((structure[0], structure[1], (None,) * len(children)), children)


def is_float(value: Any) -> bool:
    """Whether `value` is a Python or NumPy float that a plan takes as an input."""
    return type(value) is float or (isinstance(value, np.floating) and value.dtype in SUPPORTED)


def is_handle(value: Any) -> bool:
    """Whether an input is a tensor that the function gets as it is, with no stand-in."""
    return isinstance(value, Tensor) and value._view is None


def stand_in(value: Any, backend: Backend) -> Tensor:
    """Return the tensor that the function gets for an input. Host data goes to `backend`.

    A view gets a stand-in too, so that one plan serves every slice of a data set.
    """
    if isinstance(value, Tensor):
        if is_handle(value):
            return value
        tensor = wrap(value._value(), value._backend, ARRAY)
        tensor._node = value._node
        return tensor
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
