"""Runs programs that `serve`: they may start side by side, but are timed one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from time import monotonic, sleep

from processes import Child, stop

STARTING_SHARE = 0.75  # of a contest's time; the rest is kept for the turns
TURNS_SHARE = 0.5  # of the time that is left, which is the most that one turn may take
HUNG_SECONDS = 10  # a later turn that is cut off sooner has only met the deadline


@dataclass
class Entrant:
    """A program, and what has become of it."""

    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    first: dict | None = None
    """The report by which it said that it was ready."""
    turns: list[dict] = field(default_factory=list)
    error: str | None = None
    child: Child | None = None
    is_out: bool = False

    def read(self, deadline: float) -> dict | None:
        """Return the next report. If the program has ended, note why and return None."""
        found = self.child.read(deadline)
        if found is None:
            self.error, self.is_out = self.child.last_words(), True
        return found

    def trouble(self) -> dict | None:
        """Return {"error": why} or {"not_run": why} for a program that gave no timing."""
        if self.error:
            return {"error": self.error}
        if self.turns:
            return None
        stage = "before it started" if not self.child else "while it started"
        return {"not_run": f"the time ran out {'before it was timed' if self.first else stage}"}


def hold(entrants: Sequence[Entrant], turns: int, at_once: int = 1, deadline: float = inf) -> None:
    """Start `at_once` programs at a time, give each its turns, and leave none running.

    The first turn comes only when every program is ready, has failed or has been killed.
    """
    try:
        _start(entrants, at_once, _after(STARTING_SHARE, deadline))
        for _ in range(turns):
            for entrant in entrants:
                if not entrant.is_out and monotonic() < deadline:
                    _take_turn(entrant, _after(TURNS_SHARE, deadline))
    finally:
        stop(entrant.child for entrant in entrants if entrant.child)


def _after(share: float, deadline: float) -> float:
    now = monotonic()
    return now + share * (deadline - now)


def _start(entrants: Sequence[Entrant], at_once: int, deadline: float) -> None:
    waiting, starting = list(entrants), []
    while (waiting or starting) and monotonic() < deadline:
        while waiting and len(starting) < at_once:
            entrant = waiting.pop(0)
            entrant.child = Child(entrant.command, **entrant.environment)
            starting.append(entrant)
        sleep(0.02)
        for entrant in starting:
            try:
                entrant.first = entrant.read(deadline=0)
            except TimeoutError:
                continue
        starting = [entrant for entrant in starting if entrant.first is None and not entrant.is_out]
    for entrant in waiting + starting:
        entrant.is_out = True
    stop(entrant.child for entrant in starting)


def _take_turn(entrant: Entrant, deadline: float) -> None:
    entrant.child.ask()
    patience = deadline - monotonic()
    try:
        found = entrant.read(deadline)
    except TimeoutError:
        entrant.is_out = True
        stop([entrant.child])
        if entrant.turns and patience > HUNG_SECONDS:
            entrant.error = f"it hung in turn {len(entrant.turns) + 1}"
    else:
        if found is not None:
            entrant.turns.append(found)
