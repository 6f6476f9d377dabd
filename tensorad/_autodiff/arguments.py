"""What every transform does with its arguments and its results."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorad._core.dispatch import apply
from tensorad._core.handle import COMPUTED, WEAK
from tensorad._core.mode import current_mode, switch
from tensorad._core.node import next_serial
from tensorad._core.protocols import mixed_devices
from tensorad._core.tensor import Tensor, is_scalar, snapshot
from tensorad._core.tree import Structure, flatten_values, leaves_along, paths, unflatten
from tensorad._ops.creation import as_tensor, convert, identity, zeros

ArgNums = int | Sequence[int]
_DERIVING = switch(grad=True, in_transform=True)


def check_callable(name: str, f: Any) -> None:
    """Raise unless `f` is a function."""
    if not callable(f):
        raise TypeError(f"{name}: got {type(f).__name__}, expected a function.")


def deriving() -> switch:
    """Return the mode for a function being differentiated.

    Under `no_grad` it tracks the transform's own arguments, but nothing from before.
    """
    if current_mode().grad:
        return _DERIVING
    return switch(grad=True, in_transform=True, oldest=next_serial())


def is_array_like(leaf: Any) -> bool:
    """Whether a leaf of a tree is a tensor, an array or a number."""
    return isinstance(leaf, float | int | complex) or hasattr(leaf, "__array__")


def fresh_input(name: str, leaf: Any, label: str, kinds: str = "f") -> Tensor:
    """Return a new handle to a differentiated argument. Writes to it never reach the caller."""
    if not is_array_like(leaf):
        raise TypeError(
            f"{name}: {label} holds a {type(leaf).__name__}, but only tensors, arrays and floats, "
            "or containers of them, can be differentiated. Leave it out of argnums."
        )
    source = convert(name, leaf, None, None)
    if source.dtype.kind not in kinds:
        raise TypeError(
            f"{name}: {label} has dtype {source.dtype}, but only real floating values can be "
            "differentiated. Pass floats, such as 1.0 for 1, or leave it out of argnums."
        )
    handle: Tensor = apply(identity, source)
    is_number = isinstance(leaf, float | np.generic)
    handle._kind = WEAK if type(leaf) is float else COMPUTED if is_number else source._kind
    return handle


class Inputs:
    """New handles to the leaves of the differentiated arguments, which are given by label."""

    def __init__(self, name: str, arguments: dict[str, Any], kinds: str = "f") -> None:
        self.tensors: list[Tensor] = []
        self._trees: list[tuple[str, Structure]] = []
        for label, tree in arguments.items():
            leaves, structure = flatten_values(tree)
            self._trees.append((label, structure))
            labels = paths(structure, label)
            self.tensors += [fresh_input(name, *pair, kinds) for pair in zip(leaves, labels)]

    def trees(self, leaves: Iterable[Any]) -> list[Any]:
        """Return one tree for each argument, around `leaves`."""
        remaining = iter(leaves)
        return [unflatten(structure, remaining) for _, structure in self._trees]

    def directions(self, name: str, given: dict[str, Any]) -> list[Tensor]:
        """Return the tangent of each leaf, from one labelled tree for each argument."""
        remaining, found = iter(self.tensors), []
        for (of, structure), (label, tree) in zip(self._trees, given.items()):
            models = [next(remaining) for _ in paths(structure, of)]
            found += conformed(name, label, tree, of, structure, models)
        return found


def conformed(
    name: str, label: str, tree: Any, of: str, structure: Structure, models: Sequence[Any]
) -> list[Any]:
    """Return the leaves of `tree`, the tangent or cotangent of something called `of`.

    Each is a new handle with the dtype of its model, or None where the model has no derivative.
    """
    leaves = leaves_along(structure, tree, covers=lambda value: value is None)
    if leaves is None:
        raise ValueError(f"{name}: {label} must have the structure of {of}, but has another.")
    return [
        _like(name, leaf, model, where, wanted)
        if isinstance(model, Tensor) and model.dtype.kind in "fc"
        else None
        for leaf, model, where, wanted in zip(
            leaves, models, paths(structure, label), paths(structure, of)
        )
    ]


def _like(name: str, leaf: Any, model: Tensor, label: str, of: str) -> Tensor:
    if leaf is None:
        return zeros_like(model)
    if not (is_array_like(leaf) or isinstance(leaf, list | tuple)):
        raise TypeError(f"{name}: {label} is a {type(leaf).__name__}, expected an array like {of}.")
    value = convert(name, leaf, None, model._backend)
    if value.shape != model.shape:
        raise ValueError(f"{name}: {label} has shape {value.shape}, but {of} has {model.shape}.")
    if value.dtype.kind == "c" and model.dtype.kind != "c":
        raise TypeError(f"{name}: {label} is {value.dtype}, but {of} is real.")
    if is_scalar(leaf) or value._stands_for_host_data():
        value = value.to(model._backend.name)
    if value._backend is not model._backend:
        raise mixed_devices(f"{name}: {label}", value._backend.name, model._backend.name)
    return snapshot(convert(name, value, model.dtype, None))


def zeros_like(model: Tensor) -> Tensor:
    """Return the zero tangent of a tensor."""
    return zeros(model.shape, model.dtype, device=model._backend.name)


def shielded(value: Any) -> Any:
    """Return an argument that is not differentiated, such that writes to it stay in the call.

    Lists, dicts and other objects pass as they are: the function may be meant to change them.
    """
    if isinstance(value, Tensor):
        return value if value._is_leaf() else snapshot(value, value._kind)
    if isinstance(value, np.ndarray):
        return value.copy(order="K") if value.flags.writeable else value
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", tuple)(map(shielded, value))
    return value


class Chosen:
    """The positional arguments that `argnums` names."""

    def __init__(self, name: str, argnums: ArgNums) -> None:
        self._name, self._argnums = name, argnums
        self._is_single = not isinstance(argnums, Iterable)
        asked: Any = [argnums] if self._is_single else argnums
        try:
            self._asked = tuple(map(operator.index, asked))
        except TypeError:
            raise TypeError(
                f"{name}: argnums is {argnums!r}, expected an integer or a tuple of them."
            ) from None

    def split(
        self, f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Callable[..., Any], dict[str, Any]]:
        """Return `f` as a function of the chosen arguments alone, and those by label."""
        if any(not -len(args) <= position < len(args) for position in self._asked):
            raise TypeError(
                f"{self._name}: argnums is {self._argnums}, but got {len(args)} positional "
                "argument(s)."
            )
        positions = [position % len(args) for position in self._asked]
        if len(set(positions)) < len(positions):
            raise ValueError(f"{self._name}: argnums {self._argnums} names one argument twice.")

        def of_chosen(*chosen: Any) -> Any:
            given = dict(zip(positions, chosen))
            everything = [given[at] if at in given else shielded(v) for at, v in enumerate(args)]
            return f(*everything, **{key: shielded(value) for key, value in kwargs.items()})

        return of_chosen, {f"argument {position}": args[position] for position in positions}

    def packed(self, trees: list[Any]) -> Any:
        """Return one result for each chosen argument, as `argnums` was given."""
        return trees[0] if self._is_single else tuple(trees)


def split_aux(name: str, output: Any, has_aux: bool) -> tuple[Any, Any]:
    """Return what a function gave to be differentiated, and what it gave beside that."""
    if not has_aux:
        return output, None
    if not (isinstance(output, tuple | list) and len(output) == 2):
        raise TypeError(f"{name}: with has_aux=True the function must return (result, extra).")
    return output[0], output[1]


def outputs_of(name: str, output: Any, kinds: str) -> tuple[list[Tensor], Structure]:
    """Return the leaves of a function's result as tensors, whose dtypes must be of `kinds`."""
    leaves, structure = flatten_values(output)
    tensors = []
    for leaf, label in zip(leaves, paths(structure, "the function's result")):
        tensor = as_tensor(name, leaf, *leaves) if is_array_like(leaf) else None
        if tensor is None or tensor.dtype.kind not in kinds:
            got = f"is a {type(leaf).__name__}" if tensor is None else f"has dtype {tensor.dtype}"
            raise TypeError(
                f"{name}: {label} {got}, but only real floating values can be differentiated. "
                "Split a complex one with ta.real and ta.imag, and leave any other out."
            )
        tensor._touch()
        tensors.append(tensor)
    return tensors, structure


def without_node(tensor: Tensor) -> Tensor:
    """Return a new handle that is in no derivative graph, but keeps its tangents."""
    result = snapshot(tensor)
    result._node = None
    return result


def fill(name: str, out: Any, result: Any) -> Any:
    """Write `result` into the arrays or tensors of `out`, once all are known to fit."""
    if out is None:
        return result
    parts, structure = flatten_values(result)
    targets = leaves_along(structure, out)
    if targets is None or any(isinstance(target, tuple | list | dict) for target in targets):
        raise ValueError(f"{name}: out= must have the structure of the result.")
    for target, part in zip(targets, parts):
        if not isinstance(target, Tensor | np.ndarray) or target.dtype.kind != "f":
            raise TypeError(f"{name}: out= must hold floating NumPy arrays or tensors.")
        if target.shape != part.shape:
            raise ValueError(f"{name}: out= has shape {target.shape}, expected {part.shape}.")
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise ValueError(f"{name}: out= holds a read-only array. Pass a copy.")
    values = [p if isinstance(t, Tensor) else np.asarray(p) for t, p in zip(targets, parts)]
    for target, value in zip(targets, values):
        target[...] = value
    return out
