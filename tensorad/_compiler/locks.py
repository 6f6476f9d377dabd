"""Locks that keep two replays from writing one tensor at once, and that survive a fork."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from tensorad._core.tensor import Tensor

_every: WeakSet[Lock] = WeakSet()
_by_tensor: WeakValueDictionary[int, Lock] = WeakValueDictionary()


class Lock:
    """Holds a re-entrant lock. A forked child gets a new one, since its holder may be gone."""

    def __init__(self) -> None:
        self.current = threading.RLock()
        _every.add(self)


def _renew() -> None:
    for lock in _every:
        lock.current = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)

_registering = Lock()


def locks_of(tensors: Iterable[Tensor]) -> list[Lock]:
    """Return the locks of these tensors, in the order in which every thread takes them.

    Those that have none yet get one between them, so a training step takes one lock in all.
    """
    new = Lock()
    with _registering.current:
        return sorted({_by_tensor.setdefault(id(tensor), new) for tensor in tensors}, key=id)


def holding(locks: Sequence[Lock], action: Callable[..., Any], *args: Any) -> Any:
    """Return `action(*args)`, called with all the locks held."""
    if not locks:
        return action(*args)
    with locks[0].current:
        return holding(locks[1:], action, *args)
