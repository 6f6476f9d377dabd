"""The native executor: generated C, run in one call with the interpreter lock released.

A step that has no C form runs through NumPy, between two native stretches.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Array
from tensorad._backend.sources import kernel_source
from tensorad._compiler.errors import ToolchainError
from tensorad._compiler.fusion import loop_shape
from tensorad._compiler.linking import link
from tensorad._compiler.listing import Listing
from tensorad._compiler.placement import Program
from tensorad._compiler.replay import Arenas, Executor, Stage
from tensorad._compiler.schedule import Step
from tensorad._compiler.stacks import stack, walk_with_room
from tensorad._compiler.tape import CONSTANT
from tensorad._core.node import nbytes

__all__ = ["Listing", "NativeExecutor"]

# Where a tuple keeps its items, and an array its data pointer. Both are part of the binary
# interfaces of CPython and NumPy, and `_check_object_layout` confirms them.
_ITEMS_FIELD = tuple.__basicsize__
_DATA_FIELD = object.__basicsize__

_SMALLEST_SHARED_CALL = 20_000  # elements; no product on fewer takes 15 microseconds


@cache
def _check_object_layout() -> None:
    arrays = (np.empty(1),)
    read = ctypes.c_void_p.from_address
    if (
        read(id(arrays) + _ITEMS_FIELD).value != id(arrays[0])
        or read(id(arrays[0]) + _DATA_FIELD).value != arrays[0].ctypes.data
    ):
        raise ToolchainError("this Python lays out its objects in a way that is not supported")


def _needs_pool(step: Step) -> bool:
    """Whether `step` is in a band, or may call hand-written C on enough data to be shared."""
    if step.cut is not None:
        return True
    if not step.is_native or loop_shape(step.nodes[-1]) is not None:
        return False
    return sum([prod(node.shape) for node in step.reads + step.writes]) >= _SMALLEST_SHARED_CALL


def _build(kernels: str, steps: Sequence[Step]) -> ctypes.CDLL:
    """Compile and load the `kernels` of `steps`."""
    parts = [f"#define TA_DATA_FIELD {_DATA_FIELD}", kernel_source("cpu", "rows.h")]
    parts.append(kernels)
    if any(step.cut is not None for step in steps):
        parts.append(kernel_source("cpu", "band.h"))
    parts.append(kernel_source("cpu", "run.h"))
    return link("\n".join(parts), any(map(_needs_pool, steps)))


class NativeExecutor(Executor):
    """Runs a program on the CPU as generated C. Raises ToolchainError if that cannot be built."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        _check_object_layout()
        self._listing = Listing(program)
        self._walk = _build(self._listing.kernels(), program.steps).ta_run
        self._walk.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
        self._packed = CPU.empty((program.constant_bytes,), np.dtype(np.uint8))
        packed = self._packed.data
        for node, (_, offset) in program.places.items():
            if node.op is CONSTANT:
                packed[offset : offset + nbytes(node)] = node.params["value"].tobytes()

    def _bind(self, arenas: Arenas) -> Stage:
        return self._stage(self._listing.stretches, arenas, self._scratch(stepwise=False))

    def _bind_steps(self, arenas: Arenas) -> list[tuple[str, Stage]]:
        """Return each step alone as a stage, after the name of the code that runs it."""
        scratch = self._scratch(stepwise=True)

        def alone(step: Step) -> tuple[str, Stage]:
            if not step.is_native:
                return "numpy", self._library_calls([step], arenas)
            table = self._listing.table([step], stepwise=True)
            return f"k{self._listing.kernel_of(step)}", self._stage([table], arenas, scratch)

        return list(map(alone, self.program.steps))

    def _scratch(self, stepwise: bool) -> Array:
        size = self._listing.scratch_bytes(stepwise)
        return CPU.empty((size,), np.dtype(np.uint8)) if size else self._packed

    def _stage(
        self, stretches: Sequence[np.ndarray | list[Step]], arenas: Arenas, scratch: Array
    ) -> Stage:
        here, constants, own_stack = self._walk, self._packed, stack()
        elsewhere = partial(walk_with_room, here)
        arena = arenas.get(CPU, constants)
        parts: list[tuple[int, Any]] = [  # a table is held for the sake of its address
            (0, self._library_calls(part, arenas))
            if isinstance(part, list)
            else (part.ctypes.data, part)
            for part in stretches
        ]

        def stage(arrays: Sequence[Array]) -> bool:
            walk = elsewhere if own_stack.is_small else here
            held = (scratch, constants, arena, *arrays)
            for address, part in parts:
                if walk(address, id(held) + _ITEMS_FIELD) if address else not part(arrays):
                    return False
            return True

        return stage
