"""Matrix products by cuBLAS, called directly, because CuPy refuses it during graph capture."""

from __future__ import annotations

import ctypes
import threading
from ctypes import c_int, c_int64, c_size_t, c_void_p
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Layout, Shape
from tensorad._backend.protocol import Array

if TYPE_CHECKING:
    from tensorad._backend.cuda_arrays import CuPyBackend

allows_tf32 = False
"""Whether float32 products may round their factors to 10 bits."""

_WORKSPACE = 32 << 20  # what NVIDIA recommends for the H100
_LARGEST = 2**31 - 1  # sizes are C ints
_PLAIN, _TRANSPOSED = 0, 1
_IN_FLOAT, _IN_DOUBLE, _IN_TF32 = 68, 70, 77
_ANY_ALGORITHM = -1
_OUT_OF_MEMORY = 3


class _Type(NamedTuple):
    code: int
    arithmetic: int
    factors: np.ndarray
    """Alpha and beta, 1 and 0, which cuBLAS reads through pointers."""


_TYPES: dict[DType, _Type] = {
    np.dtype(np.float16): _Type(2, _IN_FLOAT, np.array([1, 0], np.float32)),
    np.dtype(np.float32): _Type(0, _IN_FLOAT, np.array([1, 0], np.float32)),
    np.dtype(np.float64): _Type(1, _IN_DOUBLE, np.array([1, 0], np.float64)),
    np.dtype(np.complex64): _Type(4, _IN_FLOAT, np.array([1, 0], np.complex64)),
    np.dtype(np.complex128): _Type(5, _IN_DOUBLE, np.array([1, 0], np.complex128)),
}
_ONE = {dtype: kind.factors.ctypes.data for dtype, kind in _TYPES.items()}

_START = [c_void_p, *[c_int] * 5, c_void_p]  # handle, two forms, m, n, k, alpha
_MATRIX = [c_void_p, c_int, c_int]  # address, type, leading dimension
_STACK = [*_MATRIX, c_int64]  # and the stride from one matrix to the next
_PROTOTYPES: dict[str, list[Any]] = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [*_START, *_MATRIX * 2, c_void_p, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [*_START, *_STACK * 2, c_void_p, *_STACK, c_int, c_int, c_int],
}


def load_library() -> Any:
    """Open the library that CuPy uses, by the means that CuPy uses."""
    from importlib import import_module

    return ctypes.CDLL(import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path)


def serves(dtype: DType, *shapes: Shape) -> bool:
    """Whether cuBLAS can multiply stacks of matrices of this dtype and these shapes."""
    return dtype in _TYPES and all(max(prod(s[:-2]), *s[-2:]) <= _LARGEST for s in shapes)


@lru_cache(maxsize=1024)
def _form(shape: Shape, steps: Shape, width: int, stack: Shape) -> tuple[int, int, int] | None:
    """Return an operand's form, leading dimension and stride, or None if it must be copied."""
    *outer, row, column = [step // width for step in steps]
    runs = Layout(shape[:-2], tuple(outer)).broadcast(stack).runs()
    stride = runs[0][1] if runs else 0
    if len(runs) > 1 or stride < 0:
        return None
    rows, columns = shape[-2:]
    for form, (lines, length, gap, step) in [
        (_PLAIN, (rows, columns, row, column)),
        (_TRANSPOSED, (columns, rows, column, row)),
    ]:
        lead = gap if lines > 1 else length
        if (step == 1 or length == 1) and length <= lead <= _LARGEST:
            return form, lead, stride
    return None


class Blas:
    """A handle of our own on the current device. CuPy resets the stream of its own at each call."""

    def __init__(self, cuda: Any) -> None:
        self._cuda, self._library = cuda, load_library()
        for name, types in _PROTOTYPES.items():
            getattr(self._library, name).argtypes = types
        handle = c_void_p()
        self._call("cublasCreate_v2", ctypes.addressof(handle))
        self._handle = handle.value
        self._stream: int | None = None
        self._workspaces: dict[int, Any] = {}  # never freed, as graphs hold their addresses
        self._lock = threading.Lock()

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            error = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
            raise error(f"matmul: {name} failed with cuBLAS status {status}.")

    def _follow_stream(self) -> None:
        """Move to the current stream. Without a workspace, cuBLAS would allocate inside a graph."""
        stream = self._cuda.get_current_stream().ptr
        if stream == self._stream:
            return
        if stream not in self._workspaces:
            try:
                self._workspaces[stream] = self._cuda.Memory(_WORKSPACE)
            except self._cuda.runtime.CUDARuntimeError as error:
                raise MemoryError(
                    f"matmul: found no {_WORKSPACE:,} bytes for cuBLAS to work in ({error})."
                ) from None
        self._stream = None
        self._call("cublasSetStream_v2", self._handle, stream)  # first: it drops the workspace
        self._call("cublasSetWorkspace_v2", self._handle, self._workspaces[stream].ptr, _WORKSPACE)
        self._stream = stream

    def multiply(self, backend: CuPyBackend, out: Array, a: Array, b: Array) -> None:
        """Write `a @ b` into the C-ordered `out`. The device must be current."""
        stack, (m, n), k = out.shape[:-2], out.shape[-2:], a.shape[-1]
        if not out.size:
            return
        if not k:
            out.fill(0)
            return
        dtype, count = out.dtype, prod(stack)
        code, arithmetic, _ = _TYPES[dtype]
        if allows_tf32 and dtype == np.float32:
            arithmetic = _IN_TF32
        # cuBLAS is column-major, so it is asked for the transpose, b' a'.
        operands: list[int] = []
        held, forms, used = [], [], 3 if count == 1 else 4
        for x in (b, a):
            while (form := _form(x.shape, x.strides, dtype.itemsize, stack)) is None:
                is_shared = prod(x.shape[:-2]) == 1
                x = backend.copy(
                    x if is_shared else backend.xp.broadcast_to(x, stack + x.shape[-2:])
                )
            held.append(x)
            forms.append(form[0])
            operands += (x.data.ptr, code, *form[1:])[:used]
        result = (out.data.ptr, code, n) if count == 1 else (out.data.ptr, code, n, m * n, count)
        one = _ONE[dtype]
        zero = one + _TYPES[dtype].factors.itemsize
        with self._lock:
            self._follow_stream()
            self._call(
                "cublasGemmEx" if count == 1 else "cublasGemmStridedBatchedEx",
                self._handle, *forms, n, m, k, one, *operands, zero, *result,
                arithmetic, _ANY_ALGORITHM,
            )  # fmt: skip
