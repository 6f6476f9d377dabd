"""Which recordings a compiled function keeps, and for how long.

Calls that pass the same instances, such as a method's `self`, are one family. Each family has its
own allowance of recordings, and its plans go when one of those instances does.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorad._compiler.plan import Plan
from tensorad._compiler.shortcut import Shortcut
from tensorad._compiler.variable import Variable

MOST_FAMILIES = 64
"""How many families may have plans. Those of an instance that refers to itself keep it alive."""

_MOST_RECENT = 8


@dataclass(eq=False)
class Family:
    """The recordings for one choice of instances. The dicts and sets go by `Arguments.key`."""

    attempts_left: int
    owners: list[weakref.ref[Any]]
    has_replayed: bool = False
    variables: tuple[Variable, ...] = ()
    """The places that are given new tensors, whose values are therefore read as arguments are."""
    plans: dict[Any, list[Plan]] = field(default_factory=dict)
    shortcuts: dict[Plan, Shortcut | None] = field(default_factory=dict)
    refused: dict[Any, Any] = field(default_factory=dict)
    """The objects whose ids are in each key that gave no plan."""
    changed_state: set[Any] = field(default_factory=set)


class Families:
    """The families of one compiled function."""

    def __init__(self, max_recordings: int) -> None:
        self.recent: tuple[Shortcut, ...] = ()
        """The shortcuts to try first, the last one used in front."""
        self._max_recordings = max_recordings
        self._all: dict[tuple[int, ...], Family] = {}
        self._stocked: dict[Family, None] = {}  # those that may have plans, longest unused first
        self._untried = 0  # living families that have never replayed
        self._wasted = 0  # those that died so, less one for each that has replayed since

    def __iter__(self) -> Iterator[Family]:
        return iter(list(self._stocked))

    def find(self, owners: Sequence[Any]) -> Family | None:
        """Return the family of these instances, if they have one."""
        family = self._all.get(tuple(map(id, owners)))
        if family is not None and self._stocked.pop(family, self) is None:
            self._stocked[family] = None
        return family

    def admit(self, owners: Sequence[Any]) -> Family | None:
        """Return a family that is about to record, or None if new ones keep going to waste."""
        if (family := self.find(owners)) is None:
            if owners and (self._wasted >= self._max_recordings or self._untried >= MOST_FAMILIES):
                return None
            key, home = tuple(map(id, owners)), weakref.ref(self)

            def bury(_: object) -> None:
                if (families := home()) is not None:
                    families._bury(key)

            watchers = [weakref.ref(owner, bury) for owner in owners]
            family = self._all[key] = Family(self._max_recordings, watchers)
            self._untried += 1
        if family.attempts_left > 0 and family not in self._stocked:
            self._stocked[family] = None
            self.recent = ()  # so that the families in use show themselves to `find`
            for unused in list(self._stocked)[:-MOST_FAMILIES]:
                self._stocked.pop(unused, None)
                self.restart(unused, ())
        return family

    def restart(self, family: Family, variables: tuple[Variable, ...]) -> None:
        """Drop the family's plans, and have it read `variables` from now on."""
        family.plans, family.shortcuts, family.refused, family.changed_state = {}, {}, {}, set()
        family.variables, self.recent = variables, ()

    def served(self, family: Family, shortcut: Shortcut | None) -> None:
        """Note that a plan of the family, which has this shortcut, has served a call."""
        if not family.has_replayed:
            family.has_replayed = True
            self._untried -= 1
            self._wasted = max(self._wasted - 1, 0)
        if shortcut is not None:
            self.prefer(shortcut)

    def prefer(self, shortcut: Shortcut) -> None:
        """Try this shortcut first on the next call."""
        others = [other for other in self.recent if other is not shortcut]
        self.recent = (shortcut, *others[: _MOST_RECENT - 1])

    def _bury(self, key: tuple[int, ...]) -> None:
        if (family := self._all.pop(key, None)) is not None:
            self._stocked.pop(family, None)
            self.recent = ()
            if not family.has_replayed:
                self._untried -= 1
                self._wasted += 1
