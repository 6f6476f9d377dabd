"""Nested tuples, lists, dicts, namedtuples and dataclasses, taken apart and put together."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import NoneType
from typing import Any

Structure = tuple[type, Any, tuple["Structure", ...]] | None
"""A container's type, keys and children, or None for a leaf. It is hashable."""


def flatten(tree: Any, opens: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """Return the leaves of `tree` in order, and the structure that holds them.

    A dataclass instance is a leaf if it has attributes beyond its fields, which a rebuilt one
    would lack, or if `opens` is false for it.
    """
    leaves: list[Any] = []
    return leaves, _take_apart(tree, leaves, opens)


def _take_apart(tree: Any, leaves: list[Any], opens: Callable[[Any], bool] | None) -> Structure:
    kind = type(tree)
    keys: Any = None
    children: Iterable[Any]
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_fields")):
        children = tree
    elif kind is dict or kind is OrderedDict:
        keys, children = tuple(tree), tree.values()
    elif (keys := _fields(tree)) is not None and (opens is None or opens(tree)):
        children = [getattr(tree, key) for key in keys]
    else:
        leaves.append(tree)
        return None
    return kind, keys, tuple([_take_apart(child, leaves, opens) for child in children])


def flatten_values(tree: Any, sort: bool = False) -> tuple[list[Any], Structure]:
    """Like `flatten`, but None is an empty container, and `sort` takes dicts in key order."""
    leaves, structure = flatten(tree)
    if not sort and not any(leaf is None for leaf in leaves):
        return leaves, structure
    return _without_none(structure, iter(leaves), sort)


def _without_none(
    structure: Structure, leaves: Iterator[Any], sort: bool
) -> tuple[list[Any], Structure]:
    if structure is None:
        leaf = next(leaves)
        return ([], (NoneType, None, ())) if leaf is None else ([leaf], None)
    kind, keys, parts = structure
    children = [_without_none(part, leaves, sort) for part in parts]
    if sort and kind is dict:
        order = sorted(range(len(keys)), key=lambda at: (type(keys[at]).__name__, keys[at]))
        keys, children = tuple([keys[at] for at in order]), [children[at] for at in order]
    found = [leaf for own, _ in children for leaf in own]
    return found, (kind, keys, tuple([part for _, part in children]))


def _fields(value: Any) -> tuple[str, ...] | None:
    """Return the fields of a dataclass instance, if they are all its attributes."""
    if not dataclasses.is_dataclass(type(value)):
        return None
    names = tuple(field.name for field in dataclasses.fields(value))
    is_whole = set(names) >= set(getattr(value, "__dict__", ())) and all(
        hasattr(value, n) for n in names
    )
    return names if is_whole else None


def leaves_along(
    structure: Structure, tree: Any, covers: Callable[[Any], bool] = lambda value: False
) -> list[Any] | None:
    """Return what `tree` holds where `structure` has its leaves, or None if it does not fit.

    Dicts match by key, and tuples match lists. A value that `covers` accepts stands for every leaf
    below its place.
    """
    if structure is None:
        return [tree]
    kind, keys, parts = structure
    if covers(tree) or (tree is None and kind is NoneType):
        children = [tree] * len(parts)
    elif keys is None and isinstance(tree, tuple | list) and len(tree) == len(parts):
        children = list(tree)
    elif issubclass(kind, dict) and isinstance(tree, dict) and set(tree) == set(keys):
        children = [tree[key] for key in keys]
    elif keys is not None and type(tree) is kind and not isinstance(tree, dict):
        children = [getattr(tree, key) for key in keys]
    else:
        return None
    leaves = []
    for part, child in zip(parts, children):
        if (found := leaves_along(part, child, covers)) is None:
            return None
        leaves += found
    return leaves


def paths(structure: Structure, root: str) -> list[str]:
    """Return how each leaf is reached from something called `root`, for messages."""
    if structure is None:
        return [root]
    kind, keys, parts = structure
    form = "[{!r}]" if keys is None or issubclass(kind, dict) else ".{}"
    steps = map(form.format, range(len(parts)) if keys is None else keys)
    return [path for step, part in zip(steps, parts) for path in paths(part, root + step)]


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
