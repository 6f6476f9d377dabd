"""A program as C: each distinct kernel once, and the tables that `kernels/cpu/run.h` walks."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

from tensorad._compiler.emit import emit
from tensorad._compiler.placement import Program
from tensorad._compiler.schedule import Step, wiring
from tensorad._ops.gather import gather
from tensorad._ops.views import view

# Constant sizes make the fastest code. But a loop over growing slices has new ones in every turn,
# so a kernel that comes in more sizes than this reads those that vary from its row.
MOST_SIZES = 12

_OWN_ARRAYS = 2  # the constants and the arena, which `Place.array` counts as -2 and -1
_SIZE = re.compile(r"@(-?\d+)")


@dataclass
class _Variant:
    """A kernel at one choice of sizes, and what the rows of its steps begin and end with."""

    operands: int
    kernel: int = 0
    open_sizes: list[int] = field(default_factory=list)


def _form(step: Step) -> tuple[Any, ...]:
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

    def _share(self, steps: list[Step]) -> dict[Step, _Variant]:
        """Write the kernels, and return the one that serves each step."""
        families: dict[tuple[str, ...], dict[tuple[int, ...], _Variant]] = defaultdict(dict)
        by_form: dict[tuple[Any, ...], _Variant] = {}
        by_step = {}
        for step in steps:
            if (variant := by_form.get(form := _form(step))) is None:
                parts = _SIZE.split(emit(step))
                variant = by_form[form] = families[tuple(parts[::2])].setdefault(
                    tuple(map(int, parts[1::2])), _Variant(len(step.reads + step.writes))
                )
            by_step[step] = variant
        for text, family in families.items():
            is_open = len(family) > MOST_SIZES
            for members in [family] if is_open else [{k: v} for k, v in family.items()]:
                self._write(text, members)
        return by_step

    def _write(self, text: tuple[str, ...], members: dict[tuple[int, ...], _Variant]) -> None:
        """Add one kernel for `members`, whose sizes go between the pieces of `text`."""
        columns = list(zip(*members))
        varying = list(dict.fromkeys(column for column in columns if len(set(column)) > 1))
        for at, variant in enumerate(members.values()):
            variant.kernel, variant.open_sizes = len(self._bodies), [c[at] for c in varying]
        start = 1 + 2 * variant.operands
        sizes = [f"n{varying.index(c)}" if c in varying else str(c[0]) for c in columns]
        lines = [f"    const i64 n{n} = row[{start + n}];" for n in range(len(varying))]
        lines.append("".join(piece + size for piece, size in zip(text, [*sizes, ""])))
        self._bodies.append("\n".join([*lines, f"    return row + {start + len(varying)};"]))

    def table(self, steps: list[Step]) -> np.ndarray:
        """Return the table that runs these native steps of the program."""
        table: list[int] = []
        for step in steps:
            variant, last, start = self._variants[step], step.nodes[-1], len(table)
            table.append(variant.kernel)
            for node in step.reads + step.writes:
                if node.op is view:
                    array, offset = self._places[node.inputs[0]]
                    offset += node.params["layout"].offset * node.dtype.itemsize
                else:
                    array, offset = self._places[node]
                table += array + _OWN_ARRAYS, offset
            if last.op is gather or last.op.overwrites:  # the root is read first, or written last
                root = start + 2 if last.op is gather else -1
                table[root] += last.params["layout"].offset * last.dtype.itemsize
            table += variant.open_sizes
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
