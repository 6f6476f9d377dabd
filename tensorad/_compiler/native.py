"""The native executor: generated C, run in one call with the interpreter lock released.

A step that has no C form runs through NumPy, between two native stretches.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Array
from tensorad._backend.sources import kernel_source
from tensorad._compiler import toolchain
from tensorad._compiler.emit import emit
from tensorad._compiler.errors import ToolchainError
from tensorad._compiler.placement import Program, nbytes
from tensorad._compiler.replay import Arenas, Executor, Stage
from tensorad._compiler.schedule import Step
from tensorad._compiler.tape import CONSTANT

# Where a tuple keeps its items, and an array its data pointer. Both are part of the binary
# interfaces of CPython and NumPy, and `_check_object_layout` confirms them.
_ITEMS_FIELD = tuple.__basicsize__
_DATA_FIELD = object.__basicsize__
_OWN_ARRAYS = 2  # the constants and the arena, which `Place.array` counts as -2 and -1


@cache
def _check_object_layout() -> None:
    arrays = (np.empty(1),)
    read = ctypes.c_void_p.from_address
    if (
        read(id(arrays) + _ITEMS_FIELD).value != id(arrays[0])
        or read(id(arrays[0]) + _DATA_FIELD).value != arrays[0].ctypes.data
    ):
        raise ToolchainError("this Python lays out its objects in a way that is not supported")


def _blas_address(name: str) -> int:
    """Return the address of a BLAS routine, through the entry point that SciPy offers C code."""
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    if not signature.startswith(b"void (char *, char *, int *"):
        raise ToolchainError("SciPy's BLAS does not take 32-bit integers")
    return pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)


class Listing:
    """A program's distinct kernels as C source, and the tables that `ta_run` walks."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._bodies: dict[str, int] = {}
        self._most_operands = 1
        self.stretches: list[np.ndarray | list[Step]] = [
            self._table(list(steps)) if is_native else list(steps)
            for is_native, steps in groupby(program.steps, attrgetter("is_native"))
        ]

    def _table(self, steps: list[Step]) -> np.ndarray:
        table = [self._program.arrays + _OWN_ARRAYS, _DATA_FIELD]
        for step in steps:
            kernel = emit(step)
            table += self._bodies.setdefault(str(kernel), len(self._bodies)), len(kernel.operands)
            self._most_operands = max(self._most_operands, len(kernel.operands))
            for node, layout in kernel.operands:
                array, offset = self._program.places[node]
                table += array + _OWN_ARRAYS, offset + layout.offset * node.dtype.itemsize
        return np.array([*table, -1], np.int64)

    def kernels(self) -> str:
        """Return the generated part of the source."""
        parts = [
            f"static int k{n}(char *const *p) {{\n{body}\n}}\n" for body, n in self._bodies.items()
        ]
        names = ", ".join(f"k{number}" for number in self._bodies.values())
        parts.append(f"static ta_kernel *const ta_kernels[] = {{{names or 0}}};")
        return "\n".join([*parts, f"enum {{ TA_MOST_OPERANDS = {self._most_operands} }};\n"])


def _build(kernels: str) -> ctypes.CDLL:
    """Compile and load `kernels`, and tell them where the matrix products are."""
    parts = [kernel_source("cpu", "prelude.h")]
    parts += [f"#define TA_BITS {bits}\n{kernel_source('cpu', 'real.h')}" for bits in (32, 64)]
    parts += [kernels, kernel_source("cpu", "run.h")]
    units = [toolchain.Unit("\n".join(parts), ("-ffp-contract=off",))]
    products = {"ta_matmulf": "float", "ta_matmul": "double"}
    used = [name for name in products if f"{name}(" in kernels]
    for name in used:
        source = f"typedef {products[name]} real;\n{kernel_source('cpu', 'matmul.c')}"
        units.append(toolchain.Unit(source, ("-ffp-contract=fast",)))
    library, *others = toolchain.load(units)

    addresses = {
        n: ctypes.cast(other.ta_matmul, ctypes.c_void_p).value for n, other in zip(used, others)
    }
    for suffix, routine in (("f", "sgemm"), ("", "dgemm")):
        if f"ta_blas{suffix}(" in kernels:
            addresses[f"ta_gemm{suffix}"] = _blas_address(routine)
    for name, address in addresses.items():
        ctypes.c_void_p.in_dll(library, name).value = address
    return library


class NativeExecutor(Executor):
    """Runs a program on the CPU as generated C. Raises ToolchainError if that cannot be built."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        _check_object_layout()
        self._listing = Listing(program)
        self._walk = _build(self._listing.kernels()).ta_run
        self._walk.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
        self._packed = CPU.empty((program.constant_bytes,), np.dtype(np.uint8))
        for node, (_, offset) in program.places.items():
            if node.op is CONSTANT:
                self._packed[offset : offset + nbytes(node)] = (
                    node.params["value"].ravel().view(np.uint8)
                )

    def _bind(self, arenas: Arenas) -> Stage:
        stages = [
            self._library_calls(part, arenas)
            if isinstance(part, list)
            else self._stretch(part, arenas)
            for part in self._listing.stretches
        ]
        return stages[0] if len(stages) == 1 else lambda arrays: all(s(arrays) for s in stages)

    def _bind_steps(self, arenas: Arenas) -> list[tuple[str, Stage]]:
        def alone(step: Step) -> tuple[str, Stage]:
            table = self._listing._table([step])
            stage = self._stretch(table, arenas)
            vars(stage)["table"] = table  # the stage holds only its address
            return f"k{table[2]}", stage

        return [
            alone(step) if step.is_native else self._library_step(step, arenas)
            for step in self.program.steps
        ]

    def _stretch(self, table: np.ndarray, arenas: Arenas) -> Stage:
        walk, start, constants = self._walk, table.ctypes.data, self._packed
        arena = arenas.get(CPU, constants)

        def stage(arrays: Sequence[Array]) -> bool:
            held = (constants, arena, *arrays)
            return not walk(start, id(held) + _ITEMS_FIELD)

        return stage
