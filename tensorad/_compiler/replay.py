"""The replay executor: each step as a NumPy or CuPy call that writes into the arena."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorad._backend.layout import Layout, contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._compiler.placement import ARENA, CONSTANTS, Program, nbytes
from tensorad._compiler.schedule import Step, operand
from tensorad._compiler.tape import CONSTANT
from tensorad._core.node import Node

Arenas = dict[Backend, Array]
Stage = Callable[[Sequence[Array]], bool]
"""Runs some steps on the caller's arrays, and returns False if a guard fails."""


class Executor:
    """Runs a program. Each call in flight has arenas of its own, which later calls reuse."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._constants: dict[Node, Array] = {}
        self._idle: list[Stage] = []

    def run(self, arrays: Sequence[Array]) -> bool:
        """Run on the caller's C-ordered arrays. Return False, with state untouched, on a miss."""
        try:
            stage = self._idle.pop()
        except IndexError:
            sizes = self.program.arena_bytes.items()
            stage = self._bind({b: b.empty((size,), np.dtype(np.uint8)) for b, size in sizes})
        try:
            return stage(arrays)
        finally:
            self._idle.append(stage)

    def _bind(self, arenas: Arenas) -> Stage:
        """Return the whole program as a stage that works in `arenas`."""
        return self._library_calls(self.program.steps, arenas)

    def _library_calls(self, steps: Sequence[Step], arenas: Arenas) -> Stage:
        calls = [_Call(step, partial(self._locate, arenas)) for step in steps]

        def stage(arrays: Sequence[Array]) -> bool:
            try:
                with np.errstate(all="ignore"):
                    for call in calls:
                        call(arrays)
            except (IndexError, ValueError):  # the eager run that follows raises the user's error
                return False
            return True

        return stage

    def _locate(self, arenas: Arenas, node: Node) -> Array | tuple[int, Backend, Layout | None]:
        """Return the array that holds `node`, or how to find it among the caller's arrays."""
        base, layout = operand(node)
        array, offset = self.program.places[base]
        backend = base.backend
        if array not in (ARENA, CONSTANTS):
            return array, backend, None if layout == contiguous(base.shape) else layout
        with backend.activate():
            if base.op is CONSTANT:
                if base not in self._constants:
                    self._constants[base] = backend.from_host(base.params["value"])
                whole = self._constants[base]
            else:
                whole = arenas[backend][offset : offset + nbytes(base)].view(base.dtype)
            return backend.window(whole, layout)


class _Call:
    """One step, with the operands that lie in the arena found once and for all."""

    def __init__(self, step: Step, locate: Callable[[Node], Any]) -> None:
        (self._node,) = step.nodes
        sources = self._node.inputs[1:] if self._node.op.overwrites else self._node.inputs
        self._backend = self._node.inputs[0].backend
        self._arrays = [locate(node) for node in (*step.writes, *sources)]
        self._late: list[Any] = [
            (at, *how) for at, how in enumerate(self._arrays) if type(how) is tuple
        ]

    def __call__(self, callers: Sequence[Array]) -> None:
        arrays, op, params = self._arrays.copy(), self._node.op, self._node.params
        with self._backend.activate():
            for at, array, backend, layout in self._late:
                arrays[at] = (
                    callers[array] if layout is None else backend.window(callers[array], layout)
                )
            if op.overwrites:
                op.evaluate(self._backend, *arrays, **params)
            elif op.outputs == 1:
                op.compute(self._backend, *arrays, **params)
            else:
                op.compute(self._backend, arrays[: op.outputs], *arrays[op.outputs :], **params)
