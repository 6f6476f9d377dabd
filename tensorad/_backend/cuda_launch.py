"""Launches CUDA kernels, with every argument cast and checked against the kernel's declaration.

CuPy copies each argument's bytes and checks nothing: a Python float given for a C `float`, a
transposed array or a forgotten argument is silent garbage. So every launch goes through here.
The signature is read from the source that is compiled, so the two cannot drift apart.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from math import prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tensorad._backend.dtypes import DType
from tensorad._backend.protocol import Backend
from tensorad._backend.sources import kernel_source

Dimensions = tuple[int, ...]

WARP = 32
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
TABLE = 48
"""The entries of a `Table` in prelude.cuh. Ten tables fit the 4 kB that any CUDA passes."""

REALS: dict[DType, str] = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}
"""The dtypes that a hand-written kernel is built for, and what `real` stands for in each."""

_OPENING = r'extern "C" __global__ void (?:__launch_bounds__\((\d+)\)\s+)?'
_C_TYPES: dict[str, DType] = {
    "int": np.dtype(np.int32),
    "bool": np.dtype(np.bool_),
    "i64": np.dtype(np.int64),
    "u64": np.dtype(np.uint64),
    **{name: dtype for dtype, name in REALS.items()},
}


class _ThreadState(threading.local):
    gate: Any = None


_thread = _ThreadState()


@contextmanager
def gated(failed: Any) -> Iterator[None]:
    """Make the kernels that this thread launches do nothing if the int32 array `failed` is set."""
    _thread.gate = failed
    try:
        yield
    finally:
        _thread.gate = None


class Parameter(NamedTuple):
    """One parameter of a kernel: a scalar of `dtype`, or a pointer to such elements.

    A pointer whose name begins with `maybe_` takes None for null. A table takes a list of either.
    """

    name: str
    dtype: DType
    is_pointer: bool
    is_table: bool = False


def _declaration(source: str, name: str, real: DType) -> tuple[tuple[Parameter, ...], int]:
    """Return a kernel's parameters, and the most threads that it allows in a block."""
    code = re.sub(r"//.*", "", source)
    declaration = re.search(rf"{_OPENING}{name}\(([^)]*)\)", code)
    if declaration is None:
        raise ValueError(f'{name}: the source has no `extern "C" __global__ void {name}(...)`.')
    types = {**_C_TYPES, "real": real}
    parameters = []
    for text in map(str.strip, declaration[2].split(",")):
        match = re.fullmatch(r"(Table<)?(?:const )?(\w+)(\*?)(?(1)>) (\w+)", text)
        if match is None or match[2] not in types:
            raise ValueError(
                f"{name}: cannot pass the parameter `{text}`. Write `type name`, "
                f"`[const] type* name` or a `Table<>` of either, with a type among "
                f"{', '.join(types)}."
            )
        parameters.append(Parameter(match[4], types[match[2]], bool(match[3]), bool(match[1])))
    return tuple(parameters), int(declaration[1] or MAX_THREADS)


class Kernel:
    """The function `name` of CUDA source, in which the type `real` stands for the dtype `real`."""

    def __init__(self, source: str, name: str, real: DType) -> None:
        self.name = name
        self.source = f"typedef {REALS[real]} real;\n{source}"
        self.parameters, self.most_threads = _declaration(source, name, real)
        self._real, self._text = real, source
        self._compiled: WeakKeyDictionary[Backend, Any] = WeakKeyDictionary()
        self._is_gated = "ta_failed" in source

    @cached_property
    def with_gate(self) -> "Kernel":
        """This kernel with one more parameter in front: a flag that makes it return at once."""
        source = re.sub(
            rf"({_OPENING}{self.name}\()([^{{]*{{)",
            r"\1const int* ta_failed, \3 if (*ta_failed) return;",
            re.sub(r"//.*", "", self._text),
        )
        return Kernel(source, self.name, self._real)

    def launch(self, backend: Backend, grid: Dimensions, block: Dimensions, *values: Any) -> None:
        """Queue the kernel on the device of `backend`. An empty grid does nothing."""
        if _thread.gate is not None and not self._is_gated:
            self.with_gate.launch(backend, grid, block, _thread.gate, *values)
            return
        if len(values) != len(self.parameters):
            raise TypeError(
                f"{self.name}: takes {len(self.parameters)} arguments, but got {len(values)}."
            )
        arguments = tuple(
            [
                (self._table if parameter.is_table else self._argument)(backend, parameter, value)
                for parameter, value in zip(self.parameters, values)
            ]
        )
        if 0 in grid:  # CuPy would raise the zero to one and run the kernel on null pointers
            return
        if not (
            _fits(grid, MAX_GRID) and _fits(block, MAX_BLOCK) and prod(block) <= self.most_threads
        ):
            raise ValueError(
                f"{self.name}: got grid {grid} and block {block}, but CUDA allows a grid up to "
                f"{MAX_GRID} and a block up to {MAX_BLOCK} with at most {self.most_threads} "
                "threads."
            )
        compiled = self._compiled.get(backend)
        if compiled is None:
            compiled = self._compiled[backend] = backend.xp.RawKernel(self.source, self.name)
        with backend.activate():
            compiled(grid, block, arguments)

    def _argument(self, backend: Backend, parameter: Parameter, value: Any) -> Any:
        if not parameter.is_pointer:
            return self._scalar(parameter, value)
        if value is None and parameter.name.startswith("maybe_"):
            return None
        return self._array(backend, parameter, value)

    def _table(self, backend: Backend, parameter: Parameter, values: Any) -> np.ndarray:
        """Return the struct as an array of one element, which CuPy passes by value."""
        if not isinstance(values, list | tuple) or len(values) > TABLE:
            raise TypeError(f"{self.name}: `{parameter.name}` must be a list of at most {TABLE}.")
        entries = [self._argument(backend, parameter, value) for value in values]
        if parameter.is_pointer:
            entries = [0 if entry is None else entry.data.ptr for entry in entries]
        table = np.zeros(1, [("at", np.uint64 if parameter.is_pointer else parameter.dtype, TABLE)])
        table["at"][0, : len(entries)] = entries
        return table

    def _array(self, backend: Backend, parameter: Parameter, value: Any) -> Any:
        if not isinstance(value, backend.xp.ndarray):
            got = f"a {type(value).__module__}.{type(value).__name__}"
        elif value.dtype != parameter.dtype:
            got = f"one of {value.dtype}"
        elif f"cuda:{value.data.device_id}" != backend.name:
            got = f"one on cuda:{value.data.device_id}"
        elif not value.flags.c_contiguous:
            got = f"one with strides {value.strides}"
        elif value.data.ptr % value.itemsize:
            got = "a misaligned one"
        else:
            return value
        raise TypeError(
            f"{self.name}: `{parameter.name}` must be a C-ordered {parameter.dtype} array on "
            f"{backend.name}, but got {got}."
        )

    def _scalar(self, parameter: Parameter, value: Any) -> Any:
        if parameter.dtype.kind == "f" and isinstance(value, float | np.floating):
            return parameter.dtype.type(value)
        if isinstance(value, int | np.integer):
            # NumPy checks the range of a Python integer, but would wrap one of its own around.
            return parameter.dtype.type(int(value))
        raise TypeError(
            f"{self.name}: `{parameter.name}` must be a number that converts to "
            f"{parameter.dtype}, but got a {type(value).__name__}."
        )


def _fits(sizes: Dimensions, limits: Dimensions) -> bool:
    return 0 < len(sizes) <= 3 and all(0 < size <= limit for size, limit in zip(sizes, limits))


@cache
def hand_written(file: str, name: str, real: DType) -> Kernel:
    """Return the kernel `name` of `kernels/cuda/<file>`."""
    # The prelude is pasted in, because CuPy's disk cache misses changes to an included file.
    source = kernel_source("cuda", "prelude.cuh") + kernel_source("cuda", file)
    return Kernel(source, name, real)
