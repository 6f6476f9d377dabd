"""Nested tuples, lists, dicts, namedtuples and dataclasses, taken apart and put together."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

Structure = tuple[type, Any, tuple["Structure", ...]] | None
"""A container's type, keys and children, or None for a leaf. It is hashable."""


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """Return the leaves of `tree` in order, and the structure that holds them."""
    leaves: list[Any] = []
    return leaves, _take_apart(tree, leaves)


def _take_apart(tree: Any, leaves: list[Any]) -> Structure:
    kind = type(tree)
    keys: Any = None
    children: Iterable[Any]
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_fields")):
        children = tree
    elif kind is dict or kind is OrderedDict:
        keys, children = tuple(tree), tree.values()
    elif dataclasses.is_dataclass(kind):
        keys = tuple(field.name for field in dataclasses.fields(kind))
        children = [getattr(tree, key) for key in keys]
    else:
        leaves.append(tree)
        return None
    return kind, keys, tuple([_take_apart(child, leaves) for child in children])


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """Return a tree of the given structure around `leaves`."""
    return _put_together(structure, iter(leaves))


def _put_together(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    children = [_put_together(part, leaves) for part in parts]
    if kind is tuple or kind is list:
        return kind(children)
    if keys is None:
        return kind(*children)
    if issubclass(kind, dict):
        return kind(zip(keys, children))
    instance: Any = object.__new__(kind)  # a __post_init__ might reject or change the new leaves
    for key, child in zip(keys, children):
        object.__setattr__(instance, key, child)
    return instance
