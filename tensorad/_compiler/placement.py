"""Memory planning: a place for every value of a schedule.

Temporaries share one arena a device, by liveness. Results are written straight into the arrays
that the caller gets. State is overwritten only after the last step that can fail: directly where
its old value is no longer needed, and otherwise by a copy at the end.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Backend
from tensorad._compiler.fusion import base_of
from tensorad._compiler.schedule import Band, Schedule, Step, copy_step, last_reads
from tensorad._compiler.tape import CONSTANT, Tape
from tensorad._core.node import Node, nbytes
from tensorad._ops.pointwise import Elementwise, copy

ARENA = -1
CONSTANTS = -2
SCRATCH = -3
_ALIGNMENT = 64
# Buffers whole pages apart compete for the same few places in a CPU's cache, so they are skewed.
_PAGE, _SKEW = 4096, 5 * _ALIGNMENT
_SCALAR = 8  # bytes; a value of up to this size takes just as many


class Place(NamedTuple):
    """A byte offset in the arena, the constants, a part's scratch or an array of the caller's."""

    array: int
    offset: int = 0


class Destination(NamedTuple):
    """The caller's array that receives an output. Inputs are arrays 0, 1 and so on."""

    array: int
    is_state: bool
    """Whether its old contents must survive a replay that fails."""


@dataclass
class Program:
    """All that an executor needs."""

    steps: list[Step]
    places: dict[Node, Place]
    arena_bytes: dict[Backend, int]
    constant_bytes: int
    arrays: int
    """How many arrays the caller passes."""
    inputs: int
    """How many of those hold a value beforehand."""
    destinations: Sequence[Destination]
    scratch_bytes: dict[Band, int]
    """What one part of each band needs for the values that never leave the band."""


def _padded(node: Node, band: Band | None = None) -> int:
    size = nbytes(node) if band is None else nbytes(node) // band.units * band.share
    if size >= _PAGE and node.backend is CPU:
        size += _SKEW
    return _SCALAR if size <= _SCALAR else -(-size // _ALIGNMENT) * _ALIGNMENT


class _Arena:
    """Hands out offsets: the best fit among the gaps, which merge with their neighbours.

    Scalars share cache lines, which stay theirs. Only the distinct sizes of gaps are kept sorted,
    since a long tape leaves very many gaps of few sizes.
    """

    def __init__(self) -> None:
        self.size = 0
        self._scalars: list[int] = []
        self._sizes: list[int] = []
        self._gaps: dict[int, dict[int, None]] = {}  # their starts, by size
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        alike = self._gaps[end - start]
        alike.pop(start, None)
        if not alike:
            del self._gaps[end - start], self._sizes[bisect_left(self._sizes, end - start)]
        return end

    def take(self, size: int) -> int:
        if size == _SCALAR:
            if not self._scalars:
                line = self.take(_ALIGNMENT)
                self._scalars += reversed(range(line, line + _ALIGNMENT, _SCALAR))
            return self._scalars.pop()
        best = bisect_left(self._sizes, size)
        if best < len(self._sizes):
            start, _ = self._gaps[self._sizes[best]].popitem()
        else:
            start = self._start_of.get(self.size, self.size)  # grow, from a gap at the end if any
        end = self._remove(start) if start < self.size else start
        if end > start + size:
            self.give(start + size, end - start - size)
        self.size = max(self.size, start + size)
        return start

    def give(self, start: int, size: int) -> None:
        if size == _SCALAR:
            self._scalars.append(start)
            return
        end = start + size
        if end in self._end_of:
            end = self._remove(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        self._end_of[start], self._start_of[end] = end, start
        if end - start not in self._gaps:
            insort(self._sizes, end - start)
        self._gaps.setdefault(end - start, {})[start] = None


def _can_fail(step: Step) -> bool:
    return not step.is_native or any(node.op.is_guard for node in step.nodes)


def _overwrites_safely(step: Step, old: Node, new: Node) -> bool:
    """Whether `step` reads each element of `old` only in the turn that writes it for `new`."""
    through_views = [s for s in step.reads if s is not old and base_of(s) is old]
    if isinstance(new.op, Elementwise):  # a library may take several passes over its operands
        return (step.is_native or new.op is copy) and not through_views
    node, result = step.nodes[-1], step.writes.index(new)
    return (
        result < len(node.op.shares)
        and node.inputs[node.op.shares[result]] is old
        and node.inputs.count(old) == 1
        and not through_views
    )


def place(
    tape: Tape,
    plan: Schedule,
    destinations: Sequence[Destination],
    is_native: Callable[[Node], bool],
    can_fail: Callable[[Step], bool] = _can_fail,
    unstoppable: Iterable[Step] = (),
) -> Program:
    """Give every value a place, with one destination for each output of the tape.

    The `unstoppable` steps run even after an earlier one has failed, so they write no state.
    """
    steps, donors = list(plan.steps), plan.donors
    places = {node: Place(array) for array, node in enumerate(tape.inputs)}
    last_read = last_reads(steps)
    written_at = {node: at for at, step in enumerate(steps) for node in step.writes}
    last_failure = next((at for at in reversed(range(len(steps))) if can_fail(steps[at])), -1)
    kept_off = {donors.get(node, node) for step in unstoppable for node in step.writes}

    for output, (array, is_state) in zip(tape.outputs, destinations, strict=True):
        first = donors.get(output, output)
        at = written_at[first]
        is_free = not is_state or (at > last_failure and first not in kept_off)
        if array < len(tape.inputs):
            old = tape.inputs[array]
            needed_until = last_read.get(old, -1)
            is_free &= needed_until < at or (
                needed_until == at and _overwrites_safely(steps[at], old, first)
            )
        if not is_free:
            steps.append(copy_step(output, is_native))
            first = steps[-1].writes[0]
        places[first] = Place(array)

    constant_bytes = 0
    constants = [node for node in tape.nodes if node.op is CONSTANT]
    for node in sorted(constants, key=lambda node: nbytes(node) <= _SCALAR):  # the aligned first
        places[node] = Place(CONSTANTS, constant_bytes)
        constant_bytes += _padded(node)

    arena_bytes, scratch_bytes = _share_arenas(steps, donors, places)
    places.update({update: places[donor] for update, donor in donors.items()})
    steps = [step for step in steps if not _copies_onto_itself(step, places)]
    arrays = max([len(tape.inputs), *[array + 1 for array, _ in destinations]])
    inputs = len(tape.inputs)
    return Program(
        steps, places, arena_bytes, constant_bytes, arrays, inputs, destinations, scratch_bytes
    )


def _share_arenas(
    steps: list[Step], donors: dict[Node, Node], places: dict[Node, Place]
) -> tuple[dict[Backend, int], dict[Band, int]]:
    """Place the values that have no place yet. Return the size of each arena and each scratch."""
    last_use: dict[Node, int] = {}
    ends: dict[Band, int] = {}
    for at, step in enumerate(steps):
        for node in (*map(base_of, step.reads), *step.writes):
            last_use[donors.get(node, node)] = at
        if step.cut is not None:
            ends[step.cut.band] = at
    arenas: dict[Backend, _Arena] = defaultdict(_Arena)
    scratches: dict[Band, _Arena] = defaultdict(_Arena)
    dying: dict[int, list[tuple[_Arena, int, int]]] = defaultdict(list)
    for at, step in enumerate(steps):
        for number, node in enumerate(step.writes, len(step.reads)):
            if node in places or node in donors:
                continue
            until, cut = last_use[node], step.cut
            if cut is not None and cut.by_rows[number] and until <= ends[cut.band]:
                array, arena, size = SCRATCH, scratches[cut.band], _padded(node, cut.band)
            else:
                array, arena, size = ARENA, arenas[node.backend], _padded(node)
                if (reader := steps[until].cut) is not None:  # another part may still be reading
                    until = ends[reader.band]
            places[node] = Place(array, arena.take(size))
            dying[until].append((arena, places[node].offset, size))
        for arena, start, size in dying.pop(at, ()):
            arena.give(start, size)
    return (
        {backend: arena.size for backend, arena in arenas.items()},
        {band: scratches[band].size for band in ends},
    )


def _copies_onto_itself(step: Step, places: dict[Node, Place]) -> bool:
    """Whether `step` is the copy before an update of state that turned out to be in place."""
    node = step.nodes[0]
    return len(step.nodes) == 1 and node.op is copy and places.get(node.inputs[0]) == places[node]
