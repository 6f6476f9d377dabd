"""Children that crash, hang or chatter cost the others nothing, and none is left running."""

import fcntl
import sys
from itertools import pairwise
from math import inf
from time import monotonic

import contest
import pytest
from contest import Entrant, hold

PRELUDE = "import os, subprocess, sys, time; from processes import report, serve\n"
GOOD = "serve({'ready': time.monotonic()}, lambda: {'turn': time.monotonic()})"


def program(code):
    return Entrant([sys.executable, "-S", "-c", PRELUDE + code])


def test_a_crash_stops_only_its_own_program():
    entrants = [
        program("raise ValueError('two\\nlines')"),
        program("os.kill(os.getpid(), 9)"),
        program("serve({}, lambda: os._exit(7))"),
        program("os.write(1, b'{\\xff\\n@report {\\nno newline'); " + GOOD),
    ]
    hold(entrants, turns=2, at_once=4)
    assert [entrant.trouble() for entrant in entrants] == [
        {"error": "ValueError: two lines"},
        {"error": "killed by signal 9 (Killed)"},
        {"error": "exit status 7"},
        None,
    ]
    assert len(entrants[-1].turns) == 2


def test_turns_begin_when_all_are_ready_and_never_overlap():
    turn = "lambda: {'span': [time.monotonic(), time.sleep(0.02) or time.monotonic()]}"
    code = "time.sleep({}); serve({{'ready': time.monotonic()}}, {})"
    entrants = [program(code.format(delay, turn)) for delay in (0, 0.2, 0)]
    hold(entrants, turns=2, at_once=2)
    spans = [entrant.turns[number]["span"] for number in range(2) for entrant in entrants]
    assert max(entrant.first["ready"] for entrant in entrants) < spans[0][0]
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))


def test_what_is_late_is_killed_with_its_children_and_gets_no_timing(tmp_path, monkeypatch):
    """The clock stands still until the grandchild holds its lock, so no speed is assumed."""
    lock, held = tmp_path / "lock", tmp_path / "held"
    grandchild = (
        f"import fcntl, time; file = open({str(lock)!r}, 'w'); fcntl.flock(file, fcntl.LOCK_EX); "
        f"open({str(held)!r}, 'w'); time.sleep(600)"
    )
    hanging = f"subprocess.run([sys.executable, '-S', '-c', {grandchild!r}])"
    entrants = [program(GOOD), program(hanging), program(GOOD)]
    start = monotonic()
    monkeypatch.setattr(contest, "monotonic", lambda: start + 800 * held.exists())
    hold(entrants, turns=1, deadline=start + 1000)
    assert [entrant.trouble() for entrant in entrants] == [
        None,
        {"not_run": "the time ran out while it started"},
        {"not_run": "the time ran out before it started"},
    ]
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # returns only once the grandchild is dead


@pytest.mark.parametrize(
    ("good_turns", "trouble"),
    [(0, {"not_run": "the time ran out before it was timed"}), (1, {"error": "it hung in turn 2"})],
)
def test_a_turn_that_hangs_is_killed(monkeypatch, good_turns, trouble):
    turn = "lambda: left.pop() if left else time.sleep(600)"
    code = f"left = [{{}}] * {good_turns}; serve({{'ready': 0}}, {turn})"
    entrants = [program(code), program(GOOD)]
    limits = iter([1000, *[1000, 1000] * good_turns, 0.1, 1000])  # to start, and for each turn
    monkeypatch.setattr(contest, "_after", lambda share, deadline: monotonic() + next(limits))
    monkeypatch.setattr(contest, "HUNG_SECONDS", -inf)
    hold(entrants, turns=good_turns + 1, at_once=2)
    assert [entrant.trouble() for entrant in entrants] == [trouble, None]
    assert entrants[0].child.status() == -9
