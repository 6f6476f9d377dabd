"""Makes each exchange with other processes happen once in a call of a compiled function.

A call may make several attempts: a replay that meets another path, a recording that is put back, a
plan run for its numbers. The other processes cannot know, as theirs may take one. So the first
attempt to come to an exchange makes it and notes the outcome, and the later ones read that.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

is_needed = False
"""Whether there are other processes."""


class _Journal(threading.local):
    def __init__(self) -> None:
        self.entries: list[tuple[Any, Any]] = []
        self.position = 0
        self.starts: list[int | None] = []
        """Where each running call began, or None once it is in its last attempt."""
        self.is_rehearsing = False

    def forget_the_past(self) -> None:
        if all(start is None for start in self.starts):
            del self.entries[: self.position if self.starts else None]
            self.position = 0


_journal = _Journal()


@contextmanager
def one_call() -> Iterator[None]:
    """Keep the outcomes of a block's exchanges until it ends."""
    _journal.starts.append(_journal.position)
    try:
        yield
    finally:
        _journal.starts.pop()
        _journal.forget_the_past()


def rewind() -> None:
    """Begin another attempt at the running call."""
    if is_needed and _journal.starts and (start := _journal.starts[-1]) is not None:
        _journal.position = start


def conclude() -> None:
    """Begin the last attempt, whose outcomes need not be kept."""
    if is_needed and _journal.starts:
        rewind()
        _journal.starts[-1] = None


@contextmanager
def repeated() -> Iterator[None]:
    """Go through the finished call again, perhaps not to its end."""
    position = _journal.position
    rewind()
    try:
        yield
    finally:
        _journal.position = position


@contextmanager
def rehearsing() -> Iterator[None]:
    """Exchange nothing in a block, which one process may run alone."""
    before, _journal.is_rehearsing = _journal.is_rehearsing, True
    try:
        yield
    finally:
        _journal.is_rehearsing = before


def once(what: Any, exchange: Callable[[], Any], own: Any) -> Any:
    """Return what `exchange` gives or gave, or `own` in a rehearsal. It must not be changed."""
    journal = _journal
    if journal.is_rehearsing:
        return own
    if not journal.starts:
        return exchange()
    if journal.position == len(journal.entries):
        try:
            journal.entries.append((what, exchange()))
        except Exception as error:  # a plan drops it, and the next attempt must raise it
            journal.entries.append((what, error))
    noted, outcome = journal.entries[journal.position]
    journal.position += 1
    journal.forget_the_past()
    if noted != what:
        raise RuntimeError(
            f"compile: the call has already made {noted}, but run again it makes {what}. The "
            "function reads something that guards cannot see; pass that as an argument."
        )
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
