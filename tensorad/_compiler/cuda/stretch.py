"""A run of steps as one CUDA graph, and the check of its first launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorad._backend import cublas
from tensorad._backend.cuda_arrays import CuPyBackend
from tensorad._backend.cuda_graphs import Scratch
from tensorad._backend.protocol import Array, Backend
from tensorad._compiler.errors import warn
from tensorad._compiler.fusion import base_of
from tensorad._compiler.interrupts import held_interrupt
from tensorad._compiler.placement import ARENA, CONSTANTS, Place, Program
from tensorad._compiler.schedule import Step
from tensorad._core.node import nbytes

Queue = Callable[[Sequence[Array]], Any]
"""Queues one step's work on the caller's arrays."""

Regions = dict[Place, int]
"""The number of bytes at each place."""


class Footprint(NamedTuple):
    """The memory that some steps write."""

    written: Regions
    needed: Regions
    """What they may overwrite, though they read it first or it is state."""
    results: Regions
    """What a later step or the caller gets from them."""


def footprints(
    program: Program, backend: Backend, runs: Sequence[Sequence[Step]]
) -> list[Footprint]:
    """Return the footprint of each of the runs that a program's steps are divided into."""
    places, found = program.places, []
    state = {array for array, is_state in program.destinations if is_state}
    live: Regions = {}
    for steps in reversed(runs):
        after, used = dict(live), set()
        written: Regions = {}
        for step in reversed(steps):
            for node in [node for node in step.writes if node.backend is backend]:
                written[places[node]] = max(nbytes(node), written.get(places[node], 0))
                live.pop(places[node], None)
            for node in [*map(base_of, step.reads), *[n for n in step.writes if n.op.overwrites]]:
                if node.backend is backend and places[node].array != CONSTANTS:
                    live[places[node]] = nbytes(node)
                    used.add(places[node])
        needed = {
            at: live[at] for at in used if at in live and (at.array == ARENA or at in written)
        }
        needed |= {at: size for at, size in written.items() if at.array in state}
        results = {
            at: after.get(at, n) for at, n in written.items() if at in after or at.array >= 0
        }
        found.append(Footprint(written, needed, results))
    return found[::-1]


@dataclass
class Capturing:
    """Whether a plan still uses graphs."""

    is_on: bool = True

    def give_up(self, reason: str) -> None:
        """Stop, with one warning."""
        if self.is_on:
            self.is_on = False
            warn(f"compile: {reason}. Kernels are launched one by one, which is slower.")


@dataclass
class Workshop:
    """What the stretches of one call in flight share."""

    backend: CuPyBackend
    arena: Array
    flag: Array
    scratch: Scratch
    capturing: Capturing
    is_new: bool = True
    """Whether this is the first call. Many a plan has no other, and needs no graph."""

    def has_failed(self) -> bool:
        """Wait for the device, and return whether a guard has failed."""
        return bool(self.flag.get()[0])


class Stretch:
    """Steps that can be captured. Their graph holds addresses, so the arrays must stay put.

    With a `footprint`, the first launch of a graph is compared with an uncaptured run.
    """

    def __init__(self, shop: Workshop, queues: list[Queue], footprint: Footprint | None) -> None:
        self._shop, self._queues, self._footprint = shop, queues, footprint
        self._graphs: dict[bool, tuple[Any, list[Any]]] = {}  # by the setting of TF32

    def __call__(self, arrays: Sequence[Array]) -> bool:
        shop = self._shop
        if shop.is_new or not shop.capturing.is_on:
            self._one_by_one(arrays)
        elif (captured := self._graphs.get(cublas.allows_tf32)) is not None:
            shop.backend.graphs.launch(captured[0])
        elif self._footprint is not None:
            with held_interrupt():
                self._checked(arrays, self._footprint)
        elif not self._capture_and_launch(arrays):
            self._one_by_one(arrays)
        return True

    def _one_by_one(self, arrays: Sequence[Array]) -> None:
        shop = self._shop
        with shop.backend.lending(shop.scratch), np.errstate(all="ignore"):
            for queue in self._queues:
                shop.scratch.next_step()
                queue(arrays)

    def _capture_and_launch(self, arrays: Sequence[Array]) -> bool:
        """Return False if that fails, and nothing has been queued."""
        shop, setting = self._shop, cublas.allows_tf32
        kept = shop.scratch.begin_keeping()
        try:
            graph = shop.backend.graphs.capture(lambda: self._one_by_one(arrays))
            shop.backend.graphs.launch(graph)
        except MemoryError:
            raise
        except Exception as error:
            shop.capturing.give_up(f"the step could not be captured in a CUDA graph ({error})")
            return False
        finally:
            shop.scratch.end_keeping()
        self._graphs[setting] = graph, kept
        return True

    def _checked(self, arrays: Sequence[Array], footprint: Footprint) -> None:
        """Run uncaptured, go back, and require the same bits of the graph. State moves on once.

        The copies are kept on the host, since the device may have no room for them.
        """
        shop = self._shop

        def views(regions: Regions) -> list[Array]:
            return [
                shop.backend.xp.ndarray(
                    (size,), np.uint8, (shop.arena if at == ARENA else arrays[at]).data + offset
                )
                for (at, offset), size in regions.items()
                if size
            ]

        written, needed, results = map(views, footprint)
        before = [view.get() for view in needed]

        def go_back() -> None:
            shop.flag.fill(0)
            for view in written:  # or a launch that the graph lacks would go unnoticed
                view.fill(0)
            for view, content in zip(needed, before):
                view.set(content)

        try:
            self._one_by_one(arrays)
            if shop.has_failed():
                return
            expected = [view.get() for view in results]
            go_back()
            if self._capture_and_launch(arrays):
                agree = (np.array_equal(v.get(), e) for v, e in zip(results, expected))
                if not shop.has_failed() and all(agree):
                    self._footprint = None
                    return
                self._graphs.clear()
                shop.capturing.give_up("the step's CUDA graph disagrees with an uncaptured run")
            go_back()
            self._one_by_one(arrays)
        except BaseException:
            go_back()
            raise
