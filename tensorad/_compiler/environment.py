"""Guards on Python state: what a recording relied on, and whether it still holds."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sized
from functools import partial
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
    """Values that were found in Python objects, each with the means to look again."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.arrays: list[np.ndarray] = []
        self.names: set[str] = set()
        """The globals and attributes that the user's code names."""
        self.obstacle: str | None = None
        """Why the state cannot be guarded, if it cannot."""
        self.held: list[Any] = []
        """Objects that are known by their id, and so must stay alive."""

        self._items: list[tuple[Any, Any, Any, str]] = []
        self._entries: list[tuple[Callable[[Any, Any], Any], Any, Any, str]] = []
        self._sizes: list[tuple[Sized, int, str]] = []
        self._orders: list[tuple[Iterable[Any], list[Any], str]] = []
        self._contents: list[tuple[str, Any, tuple[Any, ...]]] = []
        self._generators: list[tuple[str, Any, bytes]] = []

    def __len__(self) -> int:
        return len(self._entries) + len(self._items)

    def watch_entry(self, label: str, getter: Callable[[Any, Any], Any], key: Any) -> Any:
        """Guard `getter(key, default)`, and return its value."""
        value = getter(key, MISSING)
        self._entries.append((getter, key, value, label))
        return value

    def watch_cell(self, label: str, cell: CellType) -> Any:
        """Guard a closure's variable, and return its value."""
        try:
            cell.cell_contents  # noqa: B018 (raises if the variable is not yet assigned)
        except ValueError:
            return self.watch_entry(label, lambda key, default: cell == CellType(), None)
        return self.watch_entry(label, partial(getattr, cell), "cell_contents")

    def watch_size(self, label: str, sized: Sized) -> None:
        """Guard the length of something."""
        self._sizes.append((sized, len(sized), label))

    def watch_items(self, label: str, container: Any) -> None:
        """Guard which objects a list, deque, set or mapping holds, and in which order."""
        if isinstance(container, list | deque):
            self.watch_size(label, container)
            self._items += [(container, at, item, label) for at, item in enumerate(container)]
            return
        self._orders.append((container, list(container), label))
        if isinstance(container, Mapping):
            self._items += [(container, key, item, label) for key, item in container.items()]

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

    def conditions(self, name: Callable[[Any], str]) -> list[str]:
        """Return Python expressions that imply no `change`. `name` binds an object to a name."""
        missing, contents = name(MISSING), name(_contents)
        return [
            *[f"len({name(sized)}) == {size}" for sized, size, _ in self._sizes],
            *[f"[*{name(container)}] == {name(keys)}" for container, keys, _ in self._orders],
            *[f"{name(held)}[{name(key)}] is {name(old)}" for held, key, old, _ in self._items],
            *[f"{name(get)}({name(k)}, {missing}) is {name(v)}" for get, k, v, _ in self._entries],
            *[f"{contents}({name(value)}) == {name(old)}" for _, value, old in self._contents],
        ]

    def change(self) -> str | None:
        """Return the name of something that has changed. An equal number or string has not."""
        label = None
        try:
            for sized, size, label in self._sizes:
                if len(sized) != size:
                    return label
            for container, keys, label in self._orders:
                if [*container] != keys:
                    return label
            for container, key, old, label in self._items:
                if container[key] is not old and not _same(old, container[key]):
                    return label
            for getter, key, old, label in self._entries:
                if getter(key, MISSING) is not old and not _same(old, getter(key, MISSING)):
                    return label
            for label, value, contents in self._contents:
                if _contents(value) != contents:
                    return label
        except Exception:  # a variable is deleted, or a new key cannot be compared with the old
            return label
        return None
