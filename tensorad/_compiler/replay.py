"""The replay executor: each step as a NumPy or CuPy call that writes into the arena."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, Protocol

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.layout import Layout, contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._compiler.interrupts import held_interrupt, write_all
from tensorad._compiler.notation import type_text
from tensorad._compiler.placement import ARENA, CONSTANTS, Program
from tensorad._compiler.profiling import measure, running, thread, written_bytes
from tensorad._compiler.schedule import Step, operand
from tensorad._compiler.tape import CONSTANT
from tensorad._core.node import Node, nbytes
from tensorad._ops.pointwise import copy

Arenas = dict[Backend, Array]
Stage = Callable[[Sequence[Array]], bool]
"""Runs some steps on the caller's arrays, and returns False if a guard fails."""


class Runner(Protocol):
    """What a plan asks of an executor."""

    def run(self, arrays: Sequence[Array]) -> bool:
        """Run on the caller's C-ordered arrays. Return False, with state untouched, on a miss."""


class Executor:
    """Runs a program. Each call in flight has arenas of its own, which later calls reuse."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._constants: dict[Node, Array] = {}
        self._idle: list[Stage] = []
        for backend in program.arena_bytes:
            backend.on_shortage(self)

    def release(self) -> None:
        """Give up the arenas that no call is using."""
        self._idle.clear()

    def run(self, arrays: Sequence[Array]) -> bool:
        """Run on the caller's C-ordered arrays. Return False, with state untouched, on a miss."""
        if running and thread.profiles:
            return self._run_profiled(arrays)
        try:
            stage = self._idle.pop()
        except IndexError:
            stage = self._bind(self._arenas())
        try:
            return stage(arrays)
        finally:
            self._idle.append(stage)

    def _arenas(self) -> Arenas:
        sizes = self.program.arena_bytes.items()
        return {backend: backend.empty((size,), np.dtype(np.uint8)) for backend, size in sizes}

    def _run_profiled(self, arrays: Sequence[Array]) -> bool:
        """Run the same steps one at a time, in arenas that last as long as the profile."""
        if (timed := thread.bindings.pop(self, None)) is None:
            bound = self._bind_steps(self._arenas())
            timed = [_timed(step, *pair) for step, pair in zip(self.program.steps, bound)]
        try:
            with held_interrupt():
                return all(stage(arrays) for stage in timed)
        finally:
            thread.bindings[self] = timed

    def _bind_steps(self, arenas: Arenas) -> list[tuple[str, Stage]]:
        """Return each step alone as a stage, after the name of the code that runs it."""
        return [self._library_step(step, arenas) for step in self.program.steps]

    def _library_step(self, step: Step, arenas: Arenas) -> tuple[str, Stage]:
        code = "numpy" if step.nodes[-1].backend is CPU else "cupy"
        return code, self._library_calls([step], arenas)

    def _bind(self, arenas: Arenas) -> Stage:
        """Return the whole program as a stage that works in `arenas`."""
        return self._library_calls(self.program.steps, arenas)

    def _library_calls(self, steps: Sequence[Step], arenas: Arenas) -> Stage:
        calls = [Call(step, partial(self._locate, arenas)) for step in steps]
        last = len(list(takewhile(self._commits, reversed(steps))))
        calls, commits = calls[: len(calls) - last], calls[len(calls) - last :]

        def stage(arrays: Sequence[Array]) -> bool:
            try:
                with np.errstate(all="ignore"):
                    for call in calls:
                        call(arrays)
            except Exception:  # the eager run that follows raises the user's error
                return False
            write_all(commits, arrays)
            return True

        return stage

    def _commits(self, step: Step) -> bool:
        """Whether `step` only copies a finished value from the arena to the caller's array."""
        node, places = step.nodes[0], self.program.places
        return (
            node.op is copy
            and node.dtype == node.inputs[0].dtype
            and places[operand(node.inputs[0]).node].array == ARENA
            and places[node].array >= 0
        )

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


def _timed(step: Step, code: str, stage: Stage) -> Stage:
    """Return `stage`, adding its time to the thread's profiles."""
    counts = Counter(node.op.name for node in step.nodes)
    ops = " ".join([name if n == 1 else f"{name}*{n}" for name, n in counts.items()])
    name = f"{code}: {ops} -> {type_text(step.nodes[-1])}"
    size = sum(written_bytes(node.op, node.inputs, node.params, node) for node in step.writes)
    return lambda arrays: measure("kernel", name, partial(stage, arrays), lambda passed: size)


class Call:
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
