"""A place in a Python object that holds a value, and can be read and assigned from outside."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

MISSING: Any = object()
"""The value of a place that holds none."""


def _item(items: list[Any], index: int, default: Any) -> Any:
    return items[index] if index < len(items) else default


def getter(holder: Any) -> Callable[[Any, Any], Any]:
    """Return `get(key, default)` for a dict's or list's items, or anything else's attributes."""
    if isinstance(holder, dict | type):
        return (holder if isinstance(holder, dict) else vars(holder)).get
    return partial(_item if type(holder) is list else getattr, holder)


class Variable:
    """A global, a closure's variable, an attribute, or an item of a dict or list."""

    __slots__ = ("holder", "key")

    def __init__(self, holder: Any, key: Any) -> None:
        self.holder, self.key = holder, key

    @property
    def place(self) -> tuple[int, Any]:
        """What two variables have in common exactly if they are the same one."""
        return id(self.holder), self.key

    def get(self) -> Any:
        """Return the value, or MISSING."""
        try:
            return getter(self.holder)(self.key, MISSING)
        except ValueError:  # a closure's variable that is not assigned
            return MISSING

    def set(self, value: Any) -> None:
        """Assign the value, or delete it if it is MISSING. No `__setattr__` of a user's runs."""
        holder, key = self.holder, self.key
        if self.get() is value:
            return
        if isinstance(holder, dict) or type(holder) is list:
            holder.pop(key) if value is MISSING else holder.__setitem__(key, value)
        else:
            base: Any = type if isinstance(holder, type) else object
            base.__delattr__(holder, key) if value is MISSING else base.__setattr__(
                holder, key, value
            )
