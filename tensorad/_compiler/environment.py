"""Guards on Python state: what a recording relied on, and whether it still holds."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Sized
from functools import partial
from itertools import chain, repeat
from operator import call, is_
from types import CellType, CodeType, EllipsisType, NoneType
from typing import Any

import numpy as np

from tensorad._core.tensor import Tensor

MISSING: Any = object()
_PLAIN = (NoneType, bool, int, float, complex, str, bytes, range, EllipsisType, CodeType)
_PLAIN_KINDS = frozenset(_PLAIN)


def is_plain(value: Any) -> bool:
    """Whether `value` is immutable and refers to nothing that is not."""
    if type(value) in _PLAIN_KINDS or isinstance(value, np.number | np.bool_ | np.dtype):
        return True
    return type(value) is slice and all(map(is_plain, (value.start, value.stop, value.step)))


def plain_key(value: Any) -> Any:
    """Return a hashable key for a plain value. It tells 1 from True, and 0.0 from -0.0."""
    return type(value), repr(value) if isinstance(
        value, float | complex | np.inexact | slice
    ) else value


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(_same, old, new))
    return is_plain(old) and is_plain(new) and plain_key(old) == plain_key(new)


def _contents(value: Any) -> tuple[Any, ...]:
    array = np.asarray(value)
    return array.shape, array.dtype, array.tobytes()


def _generator_state(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, np.random.BitGenerator):
        return pickle.dumps(generator.state)
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.getstate())


class Environment:
    """Values that were found in Python objects, each with the means to look again.

    They lie in parallel lists, so that a check is a few loops in C and no Python code runs.
    """

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.arrays: list[np.ndarray] = []
        self.names: set[str] = set()
        """The globals and attributes that the user's code names."""
        self.obstacle: str | None = None
        """Why the state cannot be guarded, if it cannot."""
        self.held: list[Any] = []
        """Objects that are known by their id, and so must stay alive."""

        self._getters: list[Callable[[Any, Any], Any]] = []
        self._keys: list[Any] = []
        self._collections: list[Collection[Any]] = []
        self._sized: list[Sized] = []
        self._entries: list[Any] = []
        self._items: list[Any] = []
        self._sizes: list[int] = []
        self._labels: dict[str, list[str]] = {"entries": [], "items": [], "sizes": []}
        self._contents: list[tuple[str, Any, tuple[Any, ...]]] = []
        self._generators: list[tuple[str, Any, bytes]] = []

    def __len__(self) -> int:
        return len(self._entries) + len(self._items)

    def watch_entry(self, label: str, getter: Callable[[Any, Any], Any], key: Any) -> Any:
        """Guard `getter(key, default)`, and return its value."""
        self._getters.append(getter)
        self._keys.append(key)
        self._entries.append(getter(key, MISSING))
        self._labels["entries"].append(label)
        return self._entries[-1]

    def watch_cell(self, label: str, cell: CellType) -> Any:
        """Guard a closure's variable, and return its value."""
        try:
            cell.cell_contents  # noqa: B018 (raises if the variable is not yet assigned)
        except ValueError:
            return self.watch_entry(label, lambda key, default: cell == CellType(), None)
        return self.watch_entry(label, partial(getattr, cell), "cell_contents")

    def watch_size(self, label: str, sized: Sized) -> None:
        """Guard the length of something."""
        self._sized.append(sized)
        self._sizes.append(len(sized))
        self._labels["sizes"].append(label)

    def watch_items(self, label: str, collection: Collection[Any]) -> None:
        """Guard which objects a collection holds, in order."""
        self.watch_size(label, collection)
        self._collections.append(collection)
        self._items += collection
        self._labels["items"] += [label] * len(collection)

    def watch_contents(self, label: str, value: Any) -> None:
        """Guard the elements of an array. The tape cannot see `A` in `x * (A / 2)`."""
        self._contents.append((label, value, _contents(value)))
        self.arrays.append(np.asarray(value))
        if isinstance(value, np.ma.MaskedArray) or self.arrays[-1].dtype.hasobject:
            self.obstacle = (
                f"it can reach {label}, a masked or object array that guards cannot follow"
            )

    def watch_generator(self, label: str, generator: Any) -> None:
        """Note the state of a random generator, for `generator_used`."""
        try:
            self._generators.append((label, generator, _generator_state(generator)))
        except NotImplementedError:
            self.obstacle = f"it can reach {label}, which draws from the system"

    def generator_used(self) -> str | None:
        """Return the name of a random generator that has been drawn from, if any has."""
        changed = (
            label for label, rng, state in self._generators if _generator_state(rng) != state
        )
        return next(changed, None)

    def change(self) -> str | None:
        """Return the name of something that has changed. An equal number or string has not."""
        try:
            if not (
                all(map(is_, map(call, self._getters, self._keys, repeat(MISSING)), self._entries))
                and list(map(len, self._sized)) == self._sizes
                and all(map(is_, chain.from_iterable(self._collections), self._items))
            ) and (label := self._first_unequal()):
                return label
        except ValueError:
            return "a variable that has been deleted"
        for label, value, old in self._contents:
            if _contents(value) != old:
                return label
        return None

    def _first_unequal(self) -> str | None:
        for kind, old, new in (
            ("sizes", self._sizes, map(len, self._sized)),
            ("entries", self._entries, map(call, self._getters, self._keys, repeat(MISSING))),
            ("items", self._items, chain.from_iterable(self._collections)),
        ):
            for label, before, now in zip(self._labels[kind], old, new):
                if not _same(before, now):
                    return label
        return None
