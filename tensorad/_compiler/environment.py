"""Guards on Python state: what a recording relied on, and whether it still holds."""

from __future__ import annotations

import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from operator import getitem, is_
from types import (
    CellType,
    CodeType,
    EllipsisType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any

import numpy as np

from tensorad._compiler.access import Access
from tensorad._compiler.memos import contents_of
from tensorad._compiler.strictness import is_strict, setting
from tensorad._compiler.variable import MISSING, Variable, getter
from tensorad._core.tensor import Tensor
from tensorad._core.tree import flatten

_PLAIN = (NoneType, bool, int, float, complex, str, bytes, range, EllipsisType, CodeType)
_PLAIN_KINDS = frozenset(_PLAIN)
_OWN_FIELDS = ("__code__", "__defaults__", "__kwdefaults__", "cell_contents")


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


def is_owner(value: Any) -> bool:
    """Whether `value` is an instance whose attributes can be guarded without keeping it alive."""
    return (
        type(value).__weakrefoffset__ != 0
        and type(value).__dictoffset__ != 0
        and not isinstance(value, FunctionType | MethodType | partial | type | ModuleType)
    )


def _tensors_in(value: Any) -> list[Tensor]:
    """Return the leaves of a tree that holds only tensors and plain values, or else none."""
    try:
        leaves = [leaf for leaf in flatten(value)[0] if not is_plain(leaf)]
    except RecursionError:  # it holds itself
        return []
    return leaves if all(isinstance(leaf, Tensor) for leaf in leaves) else []


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(_same, old, new))
    return is_plain(old) and is_plain(new) and plain_key(old) == plain_key(new)


def _contents(value: Any) -> tuple[Any, ...]:
    array = np.asarray(value)
    return array.shape, array.dtype, array.tobytes()


def _has_contents(value: Any, shape: Any, dtype: Any, data: bytes) -> bool:
    array = np.asarray(value)
    if array.shape != shape or array.dtype != dtype:
        return False
    if array.flags.c_contiguous and dtype.kind in "biufc":
        return data.startswith(array)  # type: ignore[arg-type]  # compares without a copy
    return array.tobytes() == data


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


def _drop_new_entries(holder: Any, names: set[str], access: Access) -> None:
    for name in _members(holder).keys() - names:
        if access.may_assign(name):
            Variable(holder, name).set(MISSING)


def _put_shell(find: Callable[[], Any], name: str, old: Any) -> None:
    value = find()
    if value is not None and (type(value) if name == "__class__" else vars(value)) is not old:
        object.__setattr__(value, name, old)


def _members(holder: Any) -> Mapping[str, Any]:
    return holder if isinstance(holder, dict) else vars(holder)


def _put_contents(array: np.ndarray, data: bytes) -> None:
    if array.tobytes() != data:
        array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


class Environment:
    """Values that were found in Python objects, each with the means to look again.

    What the `variables` hold is not guarded: a call passes it as it does its arguments.
    """

    def __init__(self, variables: Iterable[Variable] = ()) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.labels: dict[int, str] = {}
        """How each of the tensors was reached."""
        self.arrays: list[np.ndarray] = []
        self.containers: dict[int, type] = {}
        """The type of each list, dict and dataclass, by id. As an argument, none is rebuilt."""
        self.names: set[str] = set()
        """The globals and attributes that the user's code names."""
        self.tested: set[str] = set()
        """The names of the types and attributes that it tests values for."""
        self.classes: list[tuple[str, type]] = []
        """The classes that it can reach, each with every route to it."""
        self.assigned = {"training"}
        """The names that it assigns, and the one that `Module.train` does."""
        self.lines: dict[str, str] = {}
        """Where in the user's code each name is assigned or mentioned."""
        self.obstacle: str | None = None
        """Why the state cannot be guarded, if it cannot."""
        self.access = Access()
        self.memos: list[Any] = []
        """The caches of the user's functions."""

        self._passed = {variable.place for variable in variables}
        self._cells: dict[int, str] = {}
        self._held: list[Any] = []
        self._owners: list[weakref.ref[Any]] = []
        self._items: list[tuple[Any, Any, Any, str]] = []
        self._entries: list[tuple[Callable[[Any, Any], Any], Any, Any, str, Any]] = []
        self._facts: list[tuple[Callable[[], bool], str]] = []
        self._shells: list[tuple[Callable[[], Any], type, dict[str, Any], str]] = []
        self._sizes: list[tuple[Sized, int, str]] = []
        self._orders: list[tuple[Iterable[Any], list[Any], str]] = []
        self._contents: list[tuple[str, Any, tuple[Any, ...]]] = []
        self._restorers: list[tuple[Any, Callable[[], None]]] = []
        """Each after the name or the object that it puts back, or None if it is always due."""
        self._generators: list[tuple[str, Any, bytes]] = []

    def __len__(self) -> int:
        return len(self._entries) + len(self._items)

    def watch_identity(self, value: Any) -> None:
        """Guard that the id of `value` stands for no other object."""
        self._owners.append(weakref.ref(value)) if is_owner(value) else self._held.append(value)

    def watch_entry(self, label: str, holder: Any, name: str, restore: bool = True) -> Any:
        """Guard an item of a dict, or an attribute of anything else. Return it, or MISSING."""
        get = getter(holder)
        value = get(name, MISSING)
        if (id(holder), name) in self._passed:
            return MISSING
        word = label if isinstance(holder, CellType) else name
        self.access.named(word, value)
        if restore:
            self._restorers.append((word, partial(Variable(holder, name).set, value)))
        self._entries.append((get, name, value, label, holder))
        return value

    def watch_cell(self, label: str, cell: CellType) -> Any:
        """Guard a closure's variable, and return its value."""
        self._cells[id(cell)] = label
        try:
            return self.watch_entry(label, cell, "cell_contents")
        except ValueError:  # it is not yet assigned
            self._entries.append((lambda key, default: cell == CellType(), None, True, label, None))
            return MISSING

    def watch_fact(self, label: str, holds: Callable[[], bool]) -> None:
        """Guard that something stays true."""
        self._facts.append((holds, label))

    def watch_size(self, label: str, sized: Sized) -> None:
        """Guard the length of something."""
        self._sizes.append((sized, len(sized), label))

    def watch_shell(self, label: str, value: Any) -> None:
        """Guard that an instance is given no other `__class__` or `__dict__`."""
        find = weakref.ref(value) if is_owner(value) else partial(getitem, (value,), 0)
        self._shells.append((find, type(value), vars(value), label))
        for name, old in (("__class__", type(value)), ("__dict__", vars(value))):
            self._restorers.append((name, partial(_put_shell, find, name, old)))

    def watch_names(self, label: str, holder: Any) -> None:
        """Guard that a class, or the dict of an object or module, gains no attribute."""
        self.watch_size(label, members := _members(holder))
        drop = partial(_drop_new_entries, holder, set(members), self.access)
        self._restorers.append((None, drop))

    def watch_items(
        self, label: str, container: Any, ordered: bool = True
    ) -> list[tuple[Any, Any]]:
        """Guard which objects a list, deque, set or mapping holds, and in which order.

        Without `ordered`, a dict's order is left out, which is much quicker to check.
        Return the items that are guarded, each with its index or key.
        """
        values = container.values() if isinstance(container, Mapping) else ()
        if not isinstance(container, MappingProxyType):
            put = partial(_put_items, container, [*container, *values])
            self._restorers.append((container, put))
        if isinstance(container, list | deque):
            self.watch_size(label, container)
            items = list(enumerate(container))
        elif not ordered:
            self.watch_size(label, container)
            items = list(container.items())
        else:
            self._orders.append((container, list(container), label))
            items = list(container.items()) if isinstance(container, Mapping) else []
        if self._passed:
            items = [pair for pair in items if (id(container), pair[0]) not in self._passed]
        self._items += [(container, key, item, label) for key, item in items]
        return items

    def watch_contents(self, label: str, value: Any) -> None:
        """Guard the elements of an array. The tape cannot see `A` in `x * (A / 2)`."""
        self._contents.append((label, value, _contents(value)))
        self.arrays.append(np.asarray(value))
        if self.arrays[-1].flags.writeable:
            put = partial(_put_contents, self.arrays[-1], self._contents[-1][2][-1])
            self._restorers.append((value, put))
        if isinstance(value, np.ma.MaskedArray) or self.arrays[-1].dtype.hasobject:
            self.obstacle = (
                f"it can reach {label}, a masked or object array that guards cannot follow"
            )

    def watch_memo(self, label: str, memo: Any) -> list[Any]:
        """Guard that a function's cache keeps the results that it has, and return them."""
        if (contents := contents_of(memo)) is None:
            self.obstacle = f"it can reach the cache of {label}, which guards cannot see into"
            return []
        table, results = contents
        label = f"the cache of {label}"
        self.memos.append(memo)
        self._entries += [(table.get, key, old, label, None) for key, old in list(table.items())]
        if (info := memo.cache_info()).maxsize is not None:  # it gives an old link a new result
            self.watch_fact(label, lambda: memo.cache_info().misses == info.misses)
        return results

    def watch_generator(self, label: str, generator: Any) -> None:
        """Note the state of a random generator, for `generator_used`."""
        generator = getattr(generator, "bit_generator", generator)
        try:
            state = _generator_state(generator)
            self._generators.append((label, generator, state))
            self._restorers.append((None, partial(_set_generator_state, generator, state)))
        except NotImplementedError:
            self.obstacle = f"it can reach {label}, which draws from the system"

    def generator_used(self) -> str | None:
        """Return the name of a random generator that has been drawn from, if any has."""
        changed = (
            label for label, rng, state in self._generators if _generator_state(rng) != state
        )
        return next(changed, None)

    def restore(self) -> None:
        """Put back all that the function may have changed, so that a call can be made again."""
        access = self.access
        for subject, restorer in self._restorers:
            may = access.may_assign if type(subject) is str else access.may_change
            if subject is None or may(subject):
                restorer()

    def may_assign(self, variable: Variable) -> bool:
        """Whether a new value in `variable` may be the function's doing."""
        key, holder = variable.key, variable.holder
        if isinstance(holder, CellType):
            return self.access.may_assign(self._cells.get(id(holder), key))
        return self.access.may_assign(key) or self.access.may_replace_items(holder)

    def settle(self) -> None:
        """Let go of what only a recording needs."""
        self._restorers, self._generators, self.classes, self.access = [], [], [], Access()

    def located(self, label: str) -> str:
        """Return `label` with the line of the user's code that names it, if one does."""
        words = label.rpartition(" ")[2].split(".")
        where = next((self.lines[word] for word in reversed(words) if word in self.lines), None)
        return f"{label} at {where}" if where else label

    def conditions(self, name: Callable[[Any], str]) -> list[str]:
        """Return Python expressions that imply no `change`, and may raise after one.

        `name` binds an object to a name.
        """
        missing, has_contents = name(MISSING), name(_has_contents)
        shelled = {id(find) for find, *_ in self._shells}  # an object has but one plain reference

        def entry(get: Any, key: Any, old: Any, holder: Any) -> str:
            if old is not MISSING and type(holder) is dict:  # these forms spare a call each
                return f"{name(holder)}[{name(key)}]"
            if old is not MISSING and isinstance(holder, type):
                return f"{name(vars(holder))}[{name(key)}]"
            if type(holder) in (FunctionType, CellType) and key in _OWN_FIELDS:
                return f"{name(holder)}.{key}"
            return f"{name(get)}({name(key)}, {missing})"

        return [
            *[f"{name(owner)}() is not None" for owner in self._owners if id(owner) not in shelled],
            *[
                f"type(o := {name(find)}()) is {name(kind)} and o.__dict__ is {name(members)}"
                for find, kind, members, _ in self._shells
            ],
            f"({name(setting)}(None) is None or not {name(is_strict)}())",
            *[f"{name(holds)}()" for holds, _ in self._facts],
            *[f"len({name(sized)}) == {size}" for sized, size, _ in self._sizes],
            *[f"[*{name(container)}] == {name(keys)}" for container, keys, _ in self._orders],
            *[f"{name(held)}[{name(key)}] is {name(old)}" for held, key, old, _ in self._items],
            *[f"{entry(get, k, v, held)} is {name(v)}" for get, k, v, _, held in self._entries],
            *[f"{has_contents}({name(value)}, *{name(old)})" for _, value, old in self._contents],
        ]

    def _changes(self) -> Iterator[tuple[str, Variable | None, Any]]:
        """Yield each change: its name, the variable if it is an assignment, and the old value."""
        label = "an argument"
        try:
            if any(owner() is None for owner in self._owners):
                yield label, None, None
            for find, kind, members, label in self._shells:
                if type(find()) is not kind or vars(find()) is not members:
                    yield label, None, None
            if is_strict():
                yield "np.errstate", None, None
            for holds, label in self._facts:
                if not holds():
                    yield label, None, None
            for sized, size, label in self._sizes:
                if len(sized) != size:
                    yield label, None, None
            for container, keys, label in self._orders:
                if [*container] != keys:
                    yield label, None, None
            for container, key, old, label in self._items:
                if container[key] is not old and not _same(old, container[key]):
                    yield label, _item_variable(container, key), old
            for get, key, old, label, holder in self._entries:
                if get(key, MISSING) is not old and not _same(old, get(key, MISSING)):
                    yield label, None if holder is None else Variable(holder, key), old
            for label, value, contents in self._contents:
                if not _has_contents(value, *contents):
                    yield label, None, None
        except Exception:  # a variable is deleted, or a new key cannot be compared with the old
            yield label, None, None

    def change(self) -> str | None:
        """Return the name of something that has changed. An equal number or string has not."""
        for label, _, _ in self._changes():
            return label
        return None

    def switched(self) -> list[Variable] | None:
        """Return the switches that the function has set, or None if anything else has changed.

        A switch is given True, False, None or a word from the code. There are few of those, so a
        plan for each state that the function can start from is soon had. A counter has no end.
        """
        switches = []
        for label, variable, _ in self._changes():
            if variable is None:
                return None
            value = variable.get()
            is_setting = type(value) in (bool, NoneType) or (
                type(value) is str and value in self.names
            )
            name = label if isinstance(variable.holder, CellType) else variable.key
            if not is_setting or name not in self.assigned:  # another thread may have set it
                return None
            switches.append(variable)
        return switches

    def rebound(self) -> list[Variable]:
        """Return the variables that held tensors, and now hold others."""
        return [
            variable
            for _, variable, old in self._changes()
            if variable is not None and _tensors_in(old) and _tensors_in(variable.get())
        ]

    def holders_of(self, tensors: Iterable[Tensor]) -> list[Variable]:
        """Return the variables that hold one of `tensors`, alone or in a tuple."""
        if not (ids := set(map(id, tensors))):
            return []
        held = [(_item_variable(container, key), old) for container, key, old, _ in self._items]
        held += [(Variable(holder, key), old) for _, key, old, _, holder in self._entries]
        return [
            variable
            for variable, value in held
            if variable is not None
            and isinstance(value, Tensor | tuple)
            and not ids.isdisjoint(map(id, _tensors_in(value)))
        ]


def _item_variable(container: Any, key: Any) -> Variable | None:
    """Return an item as a variable, unless reading or assigning it may run the user's code."""
    is_simple = type(container) in (dict, list) and type(key) in (str, int)
    return Variable(container, key) if is_simple else None
