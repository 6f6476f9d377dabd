"""Guards on Python state: what a recording relied on, and whether it still holds."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sized
from functools import partial
from operator import is_
from types import CellType, CodeType, EllipsisType, MappingProxyType, NoneType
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
    if isinstance(generator, np.random.BitGenerator):
        return pickle.dumps(generator.state)
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.getstate())


def _set_generator_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = pickle.loads(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    else:
        generator.setstate(pickle.loads(state))


def _getter(holder: Any) -> Callable[[Any, Any], Any]:
    """Return `get(name, default)` for a dict's items, or for the attributes of anything else."""
    if isinstance(holder, dict | type):
        return (holder if isinstance(holder, dict) else vars(holder)).get
    return partial(getattr, holder)


def _put_entry(holder: Any, name: str, value: Any) -> None:
    if _getter(holder)(name, MISSING) is value:
        return
    if isinstance(holder, dict):
        holder.pop(name) if value is MISSING else holder.update({name: value})
    else:
        delattr(holder, name) if value is MISSING else setattr(holder, name, value)


def _put_items(container: Any, old: list[Any]) -> None:
    """Refill a container, unless it still holds `old`: its items, or its keys and then values."""
    now = [*container, *container.values()] if isinstance(container, Mapping) else list(container)
    if len(now) != len(old) or not all(map(is_, now, old)):
        container.clear()
        if isinstance(container, Mapping):
            for key, value in zip(old, old[len(old) // 2 :]):
                container[key] = value  # type: ignore[index]
        else:
            (container.update if isinstance(container, set) else container.extend)(old)


def _drop_new_entries(members: dict[str, Any], names: set[str]) -> None:
    for name in members.keys() - names:
        del members[name]


def _put_contents(array: np.ndarray, data: bytes) -> None:
    if array.tobytes() != data:
        array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


class Environment:
    """Values that were found in Python objects, each with the means to look again."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.arrays: list[np.ndarray] = []
        self.names: set[str] = set()
        """The globals and attributes that the user's code names."""
        self.tested: set[str] = set()
        """The names of the types and attributes that it tests values for."""
        self.obstacle: str | None = None
        """Why the state cannot be guarded, if it cannot."""
        self.held: list[Any] = []
        """Objects that are known by their id, and so must stay alive."""

        self._items: list[tuple[Any, Any, Any, str]] = []
        self._entries: list[tuple[Callable[[Any, Any], Any], Any, Any, str]] = []
        self._sizes: list[tuple[Sized, int, str]] = []
        self._orders: list[tuple[Iterable[Any], list[Any], str]] = []
        self._contents: list[tuple[str, Any, tuple[Any, ...]]] = []
        self._restorers: list[Callable[[], None]] = []
        self._generators: list[tuple[str, Any, bytes]] = []

    def __len__(self) -> int:
        return len(self._entries) + len(self._items)

    def watch_entry(self, label: str, holder: Any, name: str, restore: bool = True) -> Any:
        """Guard an item of a dict, or an attribute of anything else. Return it, or MISSING."""
        getter = _getter(holder)
        value = getter(name, MISSING)
        self._entries.append((getter, name, value, label))
        if restore:
            self._restorers.append(partial(_put_entry, holder, name, value))
        return value

    def watch_cell(self, label: str, cell: CellType) -> Any:
        """Guard a closure's variable, and return its value."""
        try:
            return self.watch_entry(label, cell, "cell_contents")
        except ValueError:  # it is not yet assigned
            self._entries.append((lambda key, default: cell == CellType(), None, True, label))
            return MISSING

    def watch_size(self, label: str, sized: Sized) -> None:
        """Guard the length of something."""
        self._sizes.append((sized, len(sized), label))

    def watch_names(self, label: str, members: dict[str, Any]) -> None:
        """Guard that an object gains no attribute."""
        self.watch_size(label, members)
        self._restorers.append(partial(_drop_new_entries, members, set(members)))

    def watch_items(self, label: str, container: Any) -> None:
        """Guard which objects a list, deque, set or mapping holds, and in which order."""
        values = container.values() if isinstance(container, Mapping) else ()
        if not isinstance(container, MappingProxyType):
            self._restorers.append(partial(_put_items, container, [*container, *values]))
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
        if self.arrays[-1].flags.writeable:
            self._restorers.append(
                partial(_put_contents, self.arrays[-1], self._contents[-1][2][-1])
            )
        if isinstance(value, np.ma.MaskedArray) or self.arrays[-1].dtype.hasobject:
            self.obstacle = (
                f"it can reach {label}, a masked or object array that guards cannot follow"
            )

    def watch_generator(self, label: str, generator: Any) -> None:
        """Note the state of a random generator, for `generator_used`."""
        generator = getattr(generator, "bit_generator", generator)
        try:
            state = _generator_state(generator)
            self._generators.append((label, generator, state))
            self._restorers.append(partial(_set_generator_state, generator, state))
        except NotImplementedError:
            self.obstacle = f"it can reach {label}, which draws from the system"

    def generator_used(self) -> str | None:
        """Return the name of a random generator that has been drawn from, if any has."""
        changed = (
            label for label, rng, state in self._generators if _generator_state(rng) != state
        )
        return next(changed, None)

    def restore(self) -> None:
        """Put everything back as it was found, so that a call can be made again."""
        for restorer in self._restorers:
            restorer()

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
