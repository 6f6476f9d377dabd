"""One call in flight: the caller's arrays, brought to the fixed addresses that graphs need.

Design note: addresses. An array that a captured step touches is in one of three conditions.
- It stays put, as a parameter does. The graph holds its address, which every call checks.
- It has a slot. One launch fills the slots before the graph, and one empties them afterwards.
- It is so large that a copy would cost more than launches. Its steps stay outside the graph.
An array that was expected to stay put and has moved makes for a new capture. If that happens
twice in short order, it gets a slot for a while.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tensorad._backend.cuda_graphs import Turn
from tensorad._backend.protocol import Array
from tensorad._compiler.cuda.service import Service
from tensorad._compiler.cuda.steps import has_guard
from tensorad._compiler.cuda.stretch import Queue, Stretch, Workshop, footprints
from tensorad._compiler.fusion import base_of
from tensorad._compiler.interrupts import held_interrupt
from tensorad._compiler.placement import Program
from tensorad._compiler.replay import Stage
from tensorad._compiler.schedule import Step

BYTES_OF_A_LAUNCH = 8 << 20  # copying so many takes about as long as a launch from Python
SHORT_ORDER = 32  # calls
FIRST_PARDON = 256  # calls until the arrays that kept moving are trusted again; it doubles


class Kind(Enum):
    """How a unit of work may be run."""

    QUEUED = auto()
    """It only queues work on the device, so it can be captured."""
    FALLIBLE = auto()
    """It waits for the device or runs elsewhere, and returns False if it fails."""
    COMMIT = auto()
    """It writes state that lies elsewhere."""


class Unit(NamedTuple):
    """Steps that run as one."""

    steps: list[Step]
    kind: Kind
    run: Queue


class Binding:
    """Runs a program in one arena. `resident` are the arrays that are expected to stay put."""

    def __init__(
        self,
        program: Program,
        units: list[Unit],
        shop: Workshop,
        service: Service,
        resident: Collection[int],
    ) -> None:
        self._program, self._units, self._shop, self._service = program, units, shop, service
        self._resident = frozenset(resident)
        self._touched = [self._arrays_of(unit) for unit in units]
        self._turn = Turn(shop.backend.xp.cuda)
        self._zero = shop.backend.from_host(np.zeros(1, np.int32))
        has_guards = any(map(has_guard, program.steps))
        self._gate = shop.flag if has_guards else None
        self._reset = [(shop.flag.data.ptr, self._zero.data.ptr, 4)] * has_guards
        self._writes_state = any(is_state for _, is_state in program.destinations)
        self._restless: set[int] = set()
        self._calls, self._last_move = 0, -SHORT_ORDER
        self._pardon, self._patience = -1, FIRST_PARDON
        self._is_checked = False
        self._fixed: list[int] = []
        self._addresses: list[int] | None = None
        self._slots: dict[int, Array] = {}

    def _arrays_of(self, unit: Unit) -> set[int]:
        nodes = [node for step in unit.steps for node in (*map(base_of, step.reads), *step.writes)]
        return {array for node in nodes if (array := self._program.places[node].array) >= 0}

    def __call__(self, arrays: Sequence[Array]) -> bool:
        shop = self._shop
        with shop.backend.activate():
            self._turn.take()
            self._calls += 1
            shop.is_new = self._calls == 1
            addresses = [arrays[at].data.ptr for at in self._fixed]
            if addresses != self._addresses or self._calls == self._pardon:
                self._note_moves(addresses)
                self._arrange(arrays)
            copies = [(slot, arrays[at].data.ptr, size) for at, slot, size in self._filled]
            self._service.copy(copies + self._reset)
            bound = list(arrays)
            for at, slot in self._slots.items():
                bound[at] = slot
            for stage in self._before_state:
                if not stage(bound):
                    return False
            with held_interrupt() if self._writes_state else nullcontext():
                for stage in self._from_state:
                    if not stage(bound):
                        return False
                copies = [(arrays[at].data.ptr, slot, size) for at, slot, size in self._emptied]
                self._service.copy(copies, self._gate)
                if self._ends_unsure and shop.has_failed():
                    return False
        self._is_checked = not shop.is_new
        return True

    def _note_moves(self, addresses: list[int]) -> None:
        """Decide which of the resident arrays have slots from now on."""
        if self._calls == self._pardon:
            self._restless.clear()
        elif self._addresses is not None and self._is_checked:
            if self._calls - self._last_move < SHORT_ORDER:
                pairs = zip(self._fixed, addresses, self._addresses)
                if not self._restless:
                    self._pardon, self._patience = self._calls + self._patience, 2 * self._patience
                self._restless.update(at for at, new, old in pairs if new != old)
            self._last_move = self._calls

    def _arrange(self, arrays: Sequence[Array]) -> None:
        """Give out the slots, and divide the units into stretches that are yet to be captured."""
        self._addresses = None  # until this has succeeded
        program, shop, stay = self._program, self._shop, self._resident - self._restless
        pairs = list(zip(self._units, self._touched))
        uses = Counter(at for unit, touched in pairs if unit.kind is Kind.QUEUED for at in touched)
        large = {at for at, n in uses.items() if arrays[at].nbytes >= n * BYTES_OF_A_LAUNCH} - stay
        in_graph = [unit.kind is Kind.QUEUED and large.isdisjoint(used) for unit, used in pairs]
        held = {at for (_, touched), inside in zip(pairs, in_graph) if inside for at in touched}
        held = {at for at in held if arrays[at].size}

        old = self._slots
        self._slots = {
            at: old[at] if at in old else shop.backend.empty(arrays[at].shape, arrays[at].dtype)
            for at in sorted(held - stay)
        }
        slots = [(at, slot.data.ptr, slot.nbytes) for at, slot in self._slots.items()]
        written = {array for array, _ in program.destinations}
        self._filled = [slot for slot in slots if slot[0] < program.inputs]
        self._emptied = [slot for slot in slots if slot[0] in written]
        self._divide(in_graph)
        self._fixed = sorted(held & stay)
        self._addresses = [arrays[at].data.ptr for at in self._fixed]

    def _divide(self, in_graph: list[bool]) -> None:
        """Make the stages. The flag is read before anything that could not ignore a failure."""
        shop, runs = self._shop, []
        for inside, group in groupby(zip(in_graph, self._units), key=lambda pair: pair[0]):
            units = [unit for _, unit in group]
            runs += [(True, units)] if inside else [(False, [unit]) for unit in units]
        steps = [[step for unit in units for step in unit.steps] for _, units in runs]
        prints = (
            [None] * len(runs)
            if self._is_checked
            else footprints(self._program, shop.backend, steps)
        )
        stages: list[Stage] = []
        cut, is_unsure = 0, False
        for (inside, units), of_run, footprint in zip(runs, steps, prints):
            _, kind, run = units[0]
            if inside:
                stages.append(Stretch(shop, [unit.run for unit in units], footprint))
            elif kind is Kind.QUEUED:
                stages.append(_always(run))
            else:
                stages += [lambda arrays: not shop.has_failed()] * is_unsure + [run]
                cut, is_unsure = len(stages) if kind is Kind.FALLIBLE else cut, False
            is_unsure |= any(map(has_guard, of_run))
        self._before_state, self._from_state = stages[:cut], stages[cut:]
        self._ends_unsure = is_unsure


def _always(queue: Queue) -> Stage:
    def stage(arrays: Sequence[Array]) -> bool:
        with np.errstate(all="ignore"):
            queue(arrays)
        return True

    return stage
