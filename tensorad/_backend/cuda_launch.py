"""Launches CUDA kernels, with every argument cast and checked against the kernel's declaration.

CuPy copies each argument's bytes and checks nothing: a Python float given for a C `float`, a
transposed array or a forgotten argument is silent garbage. So every launch goes through here.
The signature is read from the source that is compiled, so the two cannot drift apart.
"""

import re
from functools import cache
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

REALS: dict[DType, str] = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}
"""The dtypes that a hand-written kernel is built for, and what `real` stands for in each."""

_C_TYPES: dict[str, DType] = {
    "int": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    **{name: dtype for dtype, name in REALS.items()},
}


class Parameter(NamedTuple):
    """One parameter of a kernel: a scalar of `dtype`, or a pointer to such elements."""

    name: str
    dtype: DType
    is_pointer: bool


def _parameters(source: str, name: str, real: DType) -> tuple[Parameter, ...]:
    code = re.sub(r"//.*", "", source)
    declaration = re.search(rf'extern "C" __global__ void {name}\(([^)]*)\)', code)
    if declaration is None:
        raise ValueError(f'{name}: the source has no `extern "C" __global__ void {name}(...)`.')
    types = {**_C_TYPES, "real": real}
    parameters = []
    for text in map(str.strip, declaration[1].split(",")):
        match = re.fullmatch(r"(?:const )?(\w+)(\*?) (\w+)", text)
        if match is None or match[1] not in types:
            raise ValueError(
                f"{name}: cannot pass the parameter `{text}`. Write `type name` or "
                f"`[const] type* name`, with a type among {', '.join(types)}."
            )
        parameters.append(Parameter(match[3], types[match[1]], bool(match[2])))
    return tuple(parameters)


class Kernel:
    """The function `name` of CUDA source, in which the type `real` stands for the dtype `real`."""

    def __init__(self, source: str, name: str, real: DType) -> None:
        self.name = name
        self.source = f"typedef {REALS[real]} real;\n{source}"
        self.parameters = _parameters(source, name, real)
        self._compiled: WeakKeyDictionary[Backend, Any] = WeakKeyDictionary()

    def launch(self, backend: Backend, grid: Dimensions, block: Dimensions, *values: Any) -> None:
        """Queue the kernel on the device of `backend`. An empty grid does nothing."""
        if len(values) != len(self.parameters):
            raise TypeError(
                f"{self.name}: takes {len(self.parameters)} arguments, but got {len(values)}."
            )
        arguments = tuple(
            [
                self._array(backend, parameter, value)
                if parameter.is_pointer
                else self._scalar(parameter, value)
                for parameter, value in zip(self.parameters, values)
            ]
        )
        if 0 in grid:  # CuPy would raise the zero to one and run the kernel on null pointers
            return
        if not (_fits(grid, MAX_GRID) and _fits(block, MAX_BLOCK) and prod(block) <= MAX_THREADS):
            raise ValueError(
                f"{self.name}: got grid {grid} and block {block}, but CUDA allows a grid up to "
                f"{MAX_GRID} and a block up to {MAX_BLOCK} with at most {MAX_THREADS} threads."
            )
        compiled = self._compiled.get(backend)
        if compiled is None:
            compiled = self._compiled[backend] = backend.xp.RawKernel(self.source, self.name)
        with backend.activate():
            compiled(grid, block, arguments)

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
