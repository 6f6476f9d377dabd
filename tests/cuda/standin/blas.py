"""The C functions of cuBLAS that the library calls: column-major, on raw addresses, and checked.

A status of 7 means an invalid value. What is undefined in cuBLAS raises here.
"""

import ctypes
from types import SimpleNamespace

import numpy as np

from tests.cuda.standin.runtime import getDevice, machine
from tests.cuda.standin.streams import queue, stream_at

_INVALID, _UNSUPPORTED = 7, 15
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_int64, "z": ctypes.c_size_t}
_DATA = {0: np.float32, 1: np.float64, 2: np.float16, 4: np.complex64, 5: np.complex128}
# The dtype of alpha, beta and the sums, by the type of the data and that of the computation.
_SCALES = {
    (0, 68): np.float32, (0, 77): np.float32, (2, 68): np.float32, (1, 70): np.float64,
    (4, 68): np.complex64, (5, 70): np.complex128,
}  # fmt: skip


class _Function:
    """Without the right `argtypes`, ctypes would cut every address to 32 bits."""

    def __init__(self, prototype, body):
        self._types = [_C_TYPES[letter] for letter in prototype.replace(" ", "")]
        self._body, self.argtypes = body, None

    def __call__(self, *values):
        assert self.argtypes == self._types
        return self._body(*[t(v).value or 0 for t, v in zip(self._types, values, strict=True)])


def _at(address, dtype, shape, steps):
    size = np.dtype(dtype).itemsize
    assert address and not address % size
    span = 1 + sum((n - 1) * step for n, step in zip(shape, steps))
    memory = (ctypes.c_char * (span * size)).from_address(address)
    return np.ndarray(shape, dtype, memory, 0, [step * size for step in steps])


def _to_tf32(x):
    return (np.ascontiguousarray(x).view(np.uint32) & 0xFFFFE000).view(np.float32)


def new_library():
    handles = {}

    def create(address):
        assert not machine.capturing  # it allocates and waits
        number = len(handles) + 1 << 40
        handles[number] = SimpleNamespace(device=getDevice(), stream=0, workspace=None)
        ctypes.c_void_p.from_address(address).value = number
        return 0

    def set_stream(handle, stream):
        handles[handle].stream, handles[handle].workspace = stream, None
        return 0

    def set_workspace(handle, address, size):
        if address % 256:
            return _INVALID
        handles[handle].workspace = address, size
        return 0

    def strided(
        handle, form_a, form_b, m, n, k, alpha, a, a_type, lda, a_stride, b, b_type, ldb, b_stride,
        beta, c, c_type, ldc, c_stride, count, arithmetic, algorithm,
    ):  # fmt: skip
        state, stream = handles[handle], stream_at(handles[handle].stream)
        assert state.device == getDevice()
        assert state.workspace or not stream.is_capturing()  # it would allocate in the graph
        needed = (k if form_a else m), (n if form_b else k), m
        if (
            not {form_a, form_b} <= {0, 1}
            or min(m, n, k, count, a_stride, b_stride) < 0
            or any(lead < max(1, rows) for lead, rows in zip((lda, ldb, ldc), needed))
        ):
            return _INVALID
        if (
            len({a_type, b_type, c_type}) > 1
            or (c_type, arithmetic) not in _SCALES
            or algorithm != -1
        ):
            return _UNSUPPORTED
        assert min(m, n, k, count) > 0 and (count == 1 or c_stride >= ldc * n)
        dtype, wide = _DATA[c_type], _SCALES[c_type, arithmetic]
        alpha, beta = (_at(address, wide, (), ()).copy() for address in (alpha, beta))

        def work():
            left = _at(
                a, dtype, (count, m, k), (a_stride, lda, 1) if form_a else (a_stride, 1, lda)
            )
            right = _at(
                b, dtype, (count, k, n), (b_stride, ldb, 1) if form_b else (b_stride, 1, ldb)
            )
            out = _at(c, dtype, (count, m, n), (c_stride, 1, ldc))
            assert not any(np.may_share_memory(out, factor) for factor in (left, right))
            if arithmetic == 77:
                left, right = _to_tf32(left), _to_tf32(right)
            with np.errstate(all="ignore"):
                product = left.astype(wide, "C") @ right.astype(wide, "C")
                product = product if alpha == 1 else alpha * product
                out[...] = product + beta * out if beta else product
            machine.products.append((count, arithmetic))

        queue("cublas", work, stream)
        return 0

    def single(*values):
        start, a, b, c, how = values[:7], values[7:10], values[10:13], values[13:17], values[17:]
        return strided(*start, *a, 0, *b, 0, *c, 0, 1, *how)

    return SimpleNamespace(
        cublasCreate_v2=_Function("p", create),
        cublasSetStream_v2=_Function("pp", set_stream),
        cublasSetWorkspace_v2=_Function("ppz", set_workspace),
        cublasGemmEx=_Function("piiiiip pii pii p pii ii", single),
        cublasGemmStridedBatchedEx=_Function("piiiiip piil piil p piil iii", strided),
    )
