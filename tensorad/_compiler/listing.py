"""A program as C: each distinct kernel once, and the tables that `kernels/cpu/run.h` walks."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tensorad._compiler.emit import emit
from tensorad._compiler.placement import Place, Program
from tensorad._compiler.schedule import Step, wiring
from tensorad._core.node import Node
from tensorad._ops.gather import gather
from tensorad._ops.views import view

# Constant sizes make the fastest code. But a loop over growing slices has new ones in every turn,
# so a kernel that comes in more sizes than this reads those that vary from its row.
MOST_SIZES = 12

_OWN_ARRAYS = 2  # the constants and the arena, which `Place.array` counts as -2 and -1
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
    key = [node.params["layout"][:2] if node.op is view else node.shape for node in step.reads]
    if last.op is gather or last.op.overwrites:
        return wiring(step), *key, last.params["layout"][:2]
    return wiring(step), *key, last.shape, *last.params.values()


class Listing:
    """A program's distinct kernels as C source, and a table for each stretch of native steps."""

    def __init__(self, program: Program) -> None:
        self._places = program.places
        self._bodies: list[str] = []
        self._variants = self._share([step for step in program.steps if step.is_native])
        self.stretches: list[np.ndarray | list[Step]] = [
            self.table(list(steps)) if is_native else list(steps)
            for is_native, steps in groupby(program.steps, attrgetter("is_native"))
        ]

    def _share(self, steps: list[Step]) -> dict[Step, Variant]:
        """Write the kernels, and return the one that serves each step."""
        by_form: dict[tuple[Any, ...], str] = {}
        by_step, operands = {}, {}
        for step in steps:
            if (text := by_form.get(form := form_of(step))) is None:
                text = by_form[form] = emit(step)
                operands[text] = len(step.reads + step.writes)
            by_step[step] = text
        self._bodies, variants = share(operands)
        rows = {v.kernel: (1 + 2 * operands[t], len(v.open_sizes)) for t, v in variants.items()}
        for number, (start, count) in rows.items():
            lines = [f"    const i64 n{n} = row[{start + n}];" for n in range(count)]
            lines += self._bodies[number], f"    return row + {start + count};"
            self._bodies[number] = "\n".join(lines)
        return {step: variants[text] for step, text in by_step.items()}

    def table(self, steps: list[Step]) -> np.ndarray:
        """Return the table that runs these native steps of the program."""
        table: list[int] = []
        for step in steps:
            kernel, open_sizes = self._variants[step]
            table.append(kernel)
            for array, offset in starts(step, self._places):
                table += array + _OWN_ARRAYS, offset
            table += open_sizes
        table.append(-1)
        return np.array(table, np.int64)

    def kernels(self) -> str:
        """Return the generated part of the source."""
        parts = [
            f"static const i64 *k{number}(const i64 *row, char *const *arrays) {{\n{body}\n}}\n"
            for number, body in enumerate(self._bodies)
        ]
        names = ", ".join(f"k{number}" for number in range(len(parts)))
        return "\n".join([*parts, f"static ta_kernel *const ta_kernels[] = {{{names or 0}}};\n"])
