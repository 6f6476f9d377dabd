"""Builds a plan's C beside the hand-written units that it calls, and connects them.

Libraries call each other through function pointers, which are declared and filled in here. A plan
calls a unit's `ta_name` as `ta_namef` in float32 and `ta_name` in float64. A unit is built for one
`real`, and calls another unit's functions by their plain names.
"""

from __future__ import annotations

import ctypes
import re
from functools import cache
from typing import NamedTuple

from tensorad._backend.sources import kernel_source
from tensorad._backend.threads import bound
from tensorad._compiler import toolchain
from tensorad._compiler.errors import ToolchainError


class Handwritten(NamedTuple):
    """Files of `kernels/cpu` that are pasted into one library, after `real` and `NAMED`.

    It exports the functions that begin a line with a one-word type and a name `ta_...`. It may use
    what generated code may: `i64`, `ta_parallel`, `NAMED(ta_exp)` and so on.
    """

    files: tuple[str, ...]
    flags: tuple[str, ...] = ("-ffp-contract=fast",)


UNITS = [
    Handwritten(("tile.h", "multiply.h", "matmul.c")),
    Handwritten(("tile.h", "lines.h", "attention.c")),
    Handwritten(("tile.h", "lines.h", "convolution.c")),
    Handwritten(("tile.h", "lines.h", "layer_norm.c")),
    Handwritten(("tile.h", "lines.h", "max_pool.c")),
]

_REALS = {"f": "float", "": "double"}
_DEFINITION = re.compile(r"^(\w+) (ta_\w+)(\([^{;]*\)) \{", re.MULTILINE)
_CALL = re.compile(r"\b(ta_\w+)\(")

_pool: list[ctypes.CDLL] = []  # the first serves the process, whatever becomes of the cache


class _Export(NamedTuple):
    unit: Handwritten
    suffix: str
    name: str
    result: str
    parameters: str

    def pointer(self, alias: str) -> str:
        """Return the C that defines a pointer to the function."""
        text = f"{self.result} (*{alias}){self.parameters};"
        return re.sub(r"\breal\b", _REALS[self.suffix], text)


def _text(unit: Handwritten) -> str:
    return "\n".join(kernel_source("cpu", file) for file in unit.files)


@cache
def _exports() -> dict[str, _Export]:
    """Return the units' functions, under the names by which plans call them."""
    return {
        name + suffix: _Export(unit, suffix, name, result, parameters)
        for unit in UNITS
        for result, name, parameters in _DEFINITION.findall(_text(unit))
        for suffix in _REALS
    }


def _imports(source: str, suffix: str = "") -> dict[str, _Export]:
    """Return the functions of other libraries that `source` calls, by the names that it uses."""
    names = set(_CALL.findall(source)) - {name for _, name, _ in _DEFINITION.findall(source)}
    return {n: _exports()[n + suffix] for n in sorted(names) if n + suffix in _exports()}


def _preamble(imports: dict[str, _Export]) -> list[str]:
    parts = [kernel_source("cpu", "prelude.h"), kernel_source("common", "integers.h")]
    parts.append(kernel_source("cpu", "parallel.h"))
    for bits in (32, 64):
        parts += [f"#define TA_BITS {bits}", kernel_source("cpu", "real.h")]
        parts.append(kernel_source("common", "scalars.h"))
    return parts + [export.pointer(alias) for alias, export in imports.items()]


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


def _point(library: ctypes.CDLL, name: str, target: object) -> None:
    address = ctypes.cast(target, ctypes.c_void_p)  # type: ignore[arg-type]
    ctypes.c_void_p.in_dll(library, name).value = address.value


def link(source: str, needs_pool: bool) -> ctypes.CDLL:
    """Return a plan's `source` as a loaded library. All that it needs is built side by side."""
    imports = [_imports(source)]
    units = [toolchain.Unit("\n".join([*_preamble(imports[0]), source]), ("-ffp-contract=off",))]
    numbers: dict[tuple[Handwritten, str], int] = {}
    for called in imports:  # which grows, as units call units
        for unit, suffix, *_ in called.values():
            if numbers.setdefault((unit, suffix), len(units)) == len(units):
                imports.append(_imports(_text(unit), suffix))
                parts = [*_preamble(imports[-1]), f"typedef {_REALS[suffix]} real;"]
                parts += [f"#define NAMED(name) name{'##f' * bool(suffix)}", _text(unit)]
                units.append(toolchain.Unit("\n".join(parts), unit.flags))
    if builds_pool := needs_pool and not _pool:
        units.append(toolchain.Unit(kernel_source("cpu", "pool.c"), ("-O1", "-pthread")))
    libraries = toolchain.load(units)
    if builds_pool:
        _point(libraries[-1], "ta_most_threads", ctypes.addressof(bound()))
        _pool.append(libraries.pop())

    for library, called in zip(libraries, imports, strict=True):
        for alias, export in called.items():
            _point(library, alias, libraries[numbers[export.unit, export.suffix]][export.name])
        if _pool:
            _point(library, "ta_parallel", _pool[0].ta_pool_run)
    for suffix, routine in (("f", "sgemm"), ("", "dgemm")):
        if f"ta_blas{suffix}(" in source:
            _point(libraries[0], f"ta_gemm{suffix}", _blas_address(routine))
    return libraries[0]
