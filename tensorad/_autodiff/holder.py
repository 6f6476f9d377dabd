"""The tensors in the arguments and results of a user's function, taken out and put back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._autodiff.arguments import is_array_like, shielded
from tensorad._core.dispatch import common_backend
from tensorad._core.handle import WEAK
from tensorad._core.mode import current_mode
from tensorad._core.tensor import Tensor, snapshot
from tensorad._core.tree import flatten, unflatten
from tensorad._ops.creation import convert, stop_gradient


class Holder:
    """A tree with its tensors taken out, to be filled with others like them."""

    def __init__(self, tree: Any) -> None:
        leaves, self.structure = flatten(tree)
        self._places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._kinds = [leaves[at]._kind for at in self._places]
        self.others = [None if isinstance(leaf, Tensor) else shielded(leaf) for leaf in leaves]

    def pick(self, leaves: Sequence[Any]) -> list[Any]:
        """Return those of a tree's leaves that are where the tensors were."""
        return [leaves[at] for at in self._places]

    def leaves(self, tensors: Sequence[Any], others: Sequence[Any] | None = None) -> list[Any]:
        """Return all the leaves, with new handles to `tensors` in their places."""
        leaves = list(map(shielded, self.others) if others is None else others)
        for at, kind, tensor in zip(self._places, self._kinds, tensors):
            leaves[at] = snapshot(tensor, kind)
        return leaves

    def tree(self, tensors: Sequence[Any]) -> Any:
        """Return the tree around `tensors`."""
        return unflatten(self.structure, self.leaves(tensors))

    def raw(self, values: Sequence[Any]) -> Any:
        """Return the tree with `values`, as they are, where the tensors were."""
        given = dict(zip(self._places, values))
        return unflatten(self.structure, [given.get(*pair) for pair in enumerate(self.others)])

    def derivative(self, tensors: Sequence[Any]) -> Any:
        """Return the tree of tangents or cotangents, with None for what is no tensor."""
        return unflatten(self.structure, self.leaves(tensors, [None] * len(self.others)))


def tensors_of(tree: Any) -> list[Tensor]:
    """Return the tensors among the leaves of `tree`."""
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, Tensor)]


def has_derivative(tree: Any) -> bool:
    """Whether a derivative is being taken through any tensor in `tree`."""
    tensors = tensors_of(tree)
    for tensor in tensors:
        tensor._value()
    return current_mode().grad and any(tensor._has_derivative() for tensor in tensors)


def stopped(tree: Any) -> Any:
    """Return `tree` with no derivative in any of its tensors."""
    leaves, structure = flatten(tree)
    if not any(isinstance(leaf, Tensor) for leaf in leaves):
        return tree
    return unflatten(structure, [stop_gradient(x) if isinstance(x, Tensor) else x for x in leaves])


def as_tensors(name: str, tree: Any, beside: Sequence[Tensor]) -> Any:
    """Return `tree` with its floats and floating arrays as tensors."""
    leaves, structure = flatten(tree)
    backend = common_backend(name, beside)
    for at, leaf in enumerate(leaves):
        is_host = is_array_like(leaf) and not isinstance(leaf, Tensor)
        if is_host and np.asarray(leaf).dtype.kind in "fc":
            leaves[at] = convert(name, leaf, None, backend)
            leaves[at]._kind = WEAK if type(leaf) is float else leaves[at]._kind
    return unflatten(structure, leaves)
