"""The functions that are no ufuncs."""

import numpy as np

from tests.cuda.standin.arrays import array_on_host, deliver, launches, ndarray, on_host
from tests.cuda.standin.runtime import getDevice
from tests.cuda.standin.streams import crosses

__all__ = [
    "arange", "argsort", "asarray", "broadcast_to", "concatenate", "copyto", "cumprod", "cumsum",
    "empty", "full", "matmul", "max", "min", "prod", "searchsorted", "sort", "sum", "where",
    "zeros",
]  # fmt: skip


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


@launches
def zeros(shape, dtype=float):
    return deliver(np.zeros(shape, dtype))


@launches
def full(shape, fill_value, dtype=None):
    return deliver(np.full(shape, on_host(fill_value), dtype))


@launches
def arange(start, stop=None, step=1, dtype=None):
    return deliver(np.arange(start, stop, step, dtype=dtype))


def asarray(a, dtype=None):
    if not isinstance(a, ndarray):
        host = np.asarray(a, dtype)
        if not host.ndim:  # a kernel's argument, which a graph freezes
            result = ndarray((), host.dtype)
            result.fill(host[()])
            return result
        crosses("upload")
        result = ndarray(host.shape, host.dtype)
        result._host[...] = host
        return result
    a = a if a.data.device_id == getDevice() else a.copy()
    return a if dtype is None else a.astype(dtype, copy=False)


@launches
def copyto(dst, src, casting="same_kind", where=None):
    if isinstance(src, np.ndarray):
        if src.size != 1:
            raise ValueError("non-scalar numpy.ndarray cannot be used for copyto")
        src = src.ravel()[0]
    is_plain = where is None and isinstance(src, ndarray)  # which needs no current device
    target, source = (dst._host, src._host) if is_plain else (array_on_host(dst), on_host(src))
    with np.errstate(all="ignore"):
        np.copyto(target, source, casting, True if where is None else on_host(where))


@launches
def where(condition, x=None, y=None):
    return deliver(np.where(on_host(condition), on_host(x), on_host(y)))


def broadcast_to(array, shape):
    if not isinstance(array, ndarray):
        raise TypeError(f"Expected a cupy.ndarray, got {type(array)}")
    host = np.broadcast_to(array._host, shape)
    host.flags.writeable = True  # CuPy has no read-only arrays
    return array._view(host)


@launches
def concatenate(tup, axis=0, out=None):
    result = np.concatenate([array_on_host(part) for part in tup], axis)
    if len(tup) > 8 and len({part.dtype for part in tup}) == 1 and result.nbytes < len(tup) << 21:
        crosses("upload")  # of a table of pointers
    if out is not None and not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"Cannot cast array data from {result.dtype} to {out.dtype}")
    return deliver(result, out)


def matmul(a, b, /, *, out=None):
    with np.errstate(all="ignore"):
        result = np.matmul(array_on_host(a), array_on_host(b))
    if out is not None and not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"Cannot cast the output from {result.dtype} to {out.dtype}")
    return deliver(result, out)


def argsort(a, axis=-1, kind=None):
    if kind not in (None, "stable"):
        raise ValueError("kind can only be None or 'stable'")
    return deliver(np.argsort(array_on_host(a), axis, "stable"))


def sort(a, axis=-1, kind=None):
    order = argsort(a, axis, kind)
    return deliver(np.take_along_axis(array_on_host(a), on_host(order), axis))


@launches
def cumsum(a, axis=None, dtype=None, out=None):
    with np.errstate(all="ignore"):
        return deliver(np.cumsum(array_on_host(a), axis, dtype), out)


@launches
def cumprod(a, axis=None, dtype=None, out=None):
    with np.errstate(all="ignore"):
        return deliver(np.cumprod(array_on_host(a), axis, dtype), out)


@launches
def searchsorted(a, v, side="left"):
    return deliver(np.searchsorted(array_on_host(a), array_on_host(v), side))


def sum(a, axis=None, dtype=None, out=None, keepdims=False):
    return ndarray.sum(a, axis, dtype, out, keepdims)


def prod(a, axis=None, dtype=None, out=None, keepdims=False):
    return ndarray.prod(a, axis, dtype, out, keepdims)


def max(a, axis=None, out=None, keepdims=False):
    return ndarray.max(a, axis, out, keepdims)


def min(a, axis=None, out=None, keepdims=False):
    return ndarray.min(a, axis, out, keepdims)
