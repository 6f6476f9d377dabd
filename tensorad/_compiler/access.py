"""Which of the state that a function can reach it may also change.

A refused recording is undone, and what has changed meanwhile may be another thread's work. So
only what the code could have changed is put back. In doubt, it could.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from math import inf
from typing import Any

import numpy as np

from tensorad._compiler.names import Names

# Code that uses one of these may assign an attribute whose name it does not hold.
_ANY_ASSIGNMENT = {"setattr", "delattr", "vars", "__dict__", "__setattr__", "__delattr__"}
_ANY_ASSIGNMENT |= {"add_module", "register_buffer", "register_parameter", "__setstate__"}
_ANY_READ = {"getattr", "attrgetter", "__getattribute__", "locals", "copy", "replace"}
_CONTAINERS = (dict, OrderedDict, list, deque, set, tuple)  # reading these changes nothing


class Access:
    """The routes by which a walk has reached each object, and what code does with each name."""

    def __init__(self) -> None:
        self._assigned = {"training"}
        self._assigns_anything = self._reads_anything = False
        self._depths: dict[str, float] = {}
        self._viewed: set[str] = set()
        self._unexplained: Counter[int] = Counter()
        self._named: list[tuple[str, int]] = []
        self._items: dict[int, list[int]] = {}
        self._open: tuple[set[int], set[int]] | None = None

    def read(self, names: Names) -> None:
        """Take in what some code does."""
        mentioned = names.globals | names.attributes
        self._assigns_anything |= not _ANY_ASSIGNMENT.isdisjoint(mentioned)
        self._reads_anything |= not _ANY_READ.isdisjoint(names.globals)
        self._assigned |= names.assigned
        for name, depth, is_viewed in names.uses:
            self._depths[name] = min(depth, self._depths.get(name, inf))
            if is_viewed:
                self._viewed.add(name)

    def expose(self, names: Iterable[str]) -> None:
        """Note that code which is not searched may do anything with these names."""
        for name in names:
            self._assigned.add(name)
            self._viewed.add(name)
            self._depths[name] = 0

    def reached(self, value: Any) -> None:
        """Count a route to `value`. Unless `named` or `holds` explains it, it is open to change."""
        self._unexplained[id(value)] += 1

    def named(self, name: str, value: Any) -> None:
        """Explain a route: a variable or attribute holds `value`."""
        self._unexplained[id(value)] -= 1
        self._named.append((name, id(value)))

    def holds(self, container: Any, items: list[Any]) -> None:
        """Explain a route to each of the items of a container."""
        if type(container) in _CONTAINERS:
            self._items[id(container)] = ids = list(map(id, items))
            self._unexplained.subtract(ids)

    def may_assign(self, name: str) -> bool:
        """Whether the code may assign or delete a variable or attribute of this name."""
        return self._assigns_anything or name in self._assigned

    def may_change(self, value: Any) -> bool:
        """Whether the code may change the contents of a container or an array."""
        if self._assigns_anything or self._reads_anything:
            return True
        if self._open is None:
            self._open = self._handed_on()
        changed, viewed = self._open
        if type(value) is np.ndarray:
            return id(value) in changed or id(value) in viewed
        return id(value) in changed or type(value) not in _CONTAINERS

    def may_replace_items(self, holder: Any) -> bool:
        """Whether `holder` is a container that the code may change, and no dict of attributes."""
        return id(holder) in self._unexplained and self.may_change(holder)

    def _handed_on(self) -> tuple[set[int], set[int]]:
        """Return the ids of what code gets hold of, and of what it may take views of."""
        pending = [(key, 0.0, True) for key, count in self._unexplained.items() if count > 0]
        pending += [
            (key, self._depths.get(name, 0), name in self._viewed) for name, key in self._named
        ]
        seen = set()
        while pending:
            if (route := pending.pop()) not in seen:
                seen.add(route)
                key, depth, is_viewed = route
                pending += [(k, max(depth - 1, 0), is_viewed) for k in self._items.get(key, ())]
        return {key for key, depth, _ in seen if depth == 0}, {key for key, _, v in seen if v}
