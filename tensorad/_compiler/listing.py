"""A program as C: each distinct kernel once, and the tables that `kernels/cpu/run.h` walks."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tensorad._compiler.emit import emit
from tensorad._compiler.placement import SCRATCH, Place, Program
from tensorad._compiler.schedule import Band, Step, wiring
from tensorad._compiler.splits import piece
from tensorad._core.node import Node, nbytes
from tensorad._ops.gather import gather
from tensorad._ops.views import view

# Constant sizes make the fastest code. But a loop over growing slices has new ones in every turn,
# so a kernel that comes in more sizes than this reads those that vary from its row.
MOST_SIZES = 12

_OWN_ARRAYS = 3  # the scratch, the constants and the arena, which `Place.array` counts from -3
_END, _BAND = -1, -2
_MOST_SLOTS = 256
_SIZE = re.compile(r"@(-?\d+)")


class Variant(NamedTuple):
    """A kernel at one choice of sizes: its number, and the sizes that it leaves open."""

    kernel: int
    open_sizes: list[int]


def share(texts: Iterable[str]) -> tuple[list[str], dict[str, Variant]]:
    """Return the distinct kernels, with open sizes named n0, n1 and so on, and each text's own."""
    families: dict[tuple[str, ...], dict[str, tuple[int, ...]]] = defaultdict(dict)
    for text in texts:
        parts = _SIZE.split(text)
        families[tuple(parts[::2])][text] = tuple(map(int, parts[1::2]))
    kernels: list[str] = []
    variants = {}
    for pieces, family in families.items():
        is_open = len(family) > MOST_SIZES
        for members in [family] if is_open else [{k: v} for k, v in family.items()]:
            columns = list(zip(*members.values()))
            varying = list(dict.fromkeys(column for column in columns if len(set(column)) > 1))
            for at, text in enumerate(members):
                variants[text] = Variant(len(kernels), [column[at] for column in varying])
            sizes = [f"n{varying.index(c)}" if c in varying else str(c[0]) for c in columns]
            kernels.append("".join(piece + size for piece, size in zip(pieces, [*sizes, ""])))
    return kernels, variants


def starts(step: Step, places: dict[Node, Place]) -> list[tuple[int, int]]:
    """Return the array and the byte offset that each pointer of a step's kernel points at."""
    found: list[tuple[int, int]] = []
    last = step.nodes[-1]
    for node in step.reads + step.writes:
        if node.op is view:
            array, offset = places[node.inputs[0]]
            found.append((array, offset + node.params["layout"].offset * node.dtype.itemsize))
        else:
            found.append(places[node])
    if last.op is gather or last.op.overwrites:  # the root is read first, or written last
        array, offset = found[root := 0 if last.op is gather else -1]
        found[root] = array, offset + last.params["layout"].offset * last.dtype.itemsize
    return found


def form_of(step: Step) -> tuple[Any, ...]:
    """Return all that a step's kernel depends on. Where its operands start is no part of that."""
    last = step.nodes[-1]
    if step.loop is not None:
        return wiring(step), step.loop
    key = [node.params["layout"][:2] if node.op is view else node.shape for node in step.reads]
    if last.op is gather or last.op.overwrites:
        return wiring(step), *key, last.params["layout"][:2]
    return wiring(step), *key, last.shape, *last.params.values()


def _pieces(step: Step) -> list[Step]:
    """Return the step for each part of `step`, and then that for the last if it is shorter."""
    if step.cut is None:
        return [step]
    band, layouts, axis, _ = step.cut
    rows = layouts[0].shape[axis] // band.units
    shares = filter(None, (band.share, band.units % band.share))
    return [piece(step, layouts, axis, rows * share) for share in shares]


def _united(texts: Sequence[str]) -> tuple[list[str], list[list[int]]]:
    """Give two texts that differ only in sizes one kernel, which reads them as m0, m1 and so on.

    Return each one's text, and the sizes that it is to be given.
    """
    parts = [_SIZE.split(text) for text in texts]
    if len(texts) == 1 or parts[0][::2] != parts[1][::2]:
        return list(texts), [[] for _ in texts]
    pairs = list(zip(parts[0][1::2], parts[1][1::2]))
    varying = list(dict.fromkeys(pair for pair in pairs if pair[0] != pair[1]))
    parts[0][1::2] = [f"m{varying.index(p)}" if p in varying else f"@{p[0]}" for p in pairs]
    return ["".join(parts[0])] * 2, [[int(pair[n]) for pair in varying] for n in (0, 1)]


def _band_of(step: Step) -> Band | None:
    return None if step.cut is None else step.cut.band


def _slots(band: Band) -> int:
    """Return how many parts of a band can be running at once, each with a scratch of its own."""
    return min(band.parts, os.cpu_count() or 1, _MOST_SLOTS)


class Listing:
    """A program's distinct kernels as C source, and a table for each stretch of native steps."""

    def __init__(self, program: Program) -> None:
        self._places, self._scratch = program.places, program.scratch_bytes
        self._bodies: list[str] = []
        self._variants = self._share([step for step in program.steps if step.is_native])
        self.stretches: list[np.ndarray | list[Step]] = [
            self.table(list(steps)) if is_native else list(steps)
            for is_native, steps in groupby(program.steps, attrgetter("is_native"))
        ]

    def _share(self, steps: list[Step]) -> dict[Step, list[Variant]]:
        """Write the kernels, and return the one that serves each of a step's `_pieces`."""
        by_form: dict[tuple[Any, ...], tuple[list[str], list[list[int]]]] = {}
        by_step, lengths = {}, {}
        for step in steps:
            pieces = _pieces(step)
            if (found := by_form.get(form := tuple(map(form_of, pieces)))) is None:
                found = by_form[form] = _united(list(map(emit, pieces)))
                for text, given in zip(*found):
                    lengths[text] = 1 + 2 * len(step.reads + step.writes), len(given)
            by_step[step] = found
        self._bodies, variants = share(lengths)
        rows = {v.kernel: (*lengths[t], len(v.open_sizes)) for t, v in variants.items()}
        for number, (start, given_count, count) in rows.items():
            names = [f"m{n}" for n in range(given_count)] + [f"n{n}" for n in range(count)]
            lines = [f"    const i64 {name} = row[{at}];" for at, name in enumerate(names, start)]
            lines += self._bodies[number], f"    return row + {start + len(names)};"
            self._bodies[number] = "\n".join(lines)
        return {
            step: [Variant(variants[t].kernel, m + variants[t].open_sizes) for t, m in zip(*found)]
            for step, found in by_step.items()
        }

    def kernel_of(self, step: Step) -> int:
        """Return the number of a native step's kernel."""
        return self._variants[step][0].kernel

    def scratch_bytes(self, stepwise: bool = False) -> int:
        """Return how much scratch the tables need."""
        sizes = self._scratch.items()
        return max([size * (b.parts if stepwise else _slots(b)) for b, size in sizes], default=0)

    def table(self, steps: list[Step], stepwise: bool = False) -> np.ndarray:
        """Return the table that runs these native steps of the program.

        With `stepwise`, each part keeps its scratch, so that a band can be run in several tables.
        """
        table: list[int] = []
        for band, run in groupby(steps, _band_of):
            if band is None:
                for step in run:
                    table += self._row(step, 0)
                continue
            members = list(run)
            usual, last = (self._recipe(members, which, stepwise) for which in (0, -1))
            table += _BAND, band.parts, _slots(band), len(usual), len(last), *usual, *last
        table.append(_END)
        return np.array(table, np.int64)

    def _row(self, step: Step, which: int) -> list[int]:
        kernel, sizes = self._variants[step][which]
        row = [kernel]
        for array, offset in starts(step, self._places):
            row += array + _OWN_ARRAYS, offset
        return row + sizes

    def _recipe(self, steps: list[Step], which: int, stepwise: bool) -> list[int]:
        """Return the rows of a band's part, with how each entry moves by part and by slot."""
        recipe: list[int] = []
        for step in steps:
            assert step.cut is not None
            (band, layouts, axis, _), row = step.cut, self._row(step, which)
            by_part, by_slot = [0] * len(row), [0] * len(row)
            rows = layouts[0].shape[axis] // band.units * band.share
            for at, node, layout in zip(range(2, len(row), 2), step.reads + step.writes, layouts):
                if row[at - 1] == SCRATCH + _OWN_ARRAYS:
                    (by_part if stepwise else by_slot)[at] = self._scratch[band]
                elif node is step.writes[-1] and not layout.strides[axis]:  # a partial result
                    by_part[at] = nbytes(node) // band.parts
                else:
                    by_part[at] = rows * layout.strides[axis] * node.dtype.itemsize
            recipe += len(row), *row, *by_part, *by_slot
        return [*recipe, 0]

    def kernels(self) -> str:
        """Return the generated part of the source."""
        parts = [
            f"static const i64 *k{number}(const i64 *row, char *const *arrays) {{\n{body}\n}}\n"
            for number, body in enumerate(self._bodies)
        ]
        names = ", ".join(f"k{number}" for number in range(len(parts)))
        return "\n".join([*parts, f"static ta_kernel *const ta_kernels[] = {{{names or 0}}};\n"])
