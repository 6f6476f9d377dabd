"""The device array: its memory, its views, its indexing and its reductions."""

import operator
from functools import wraps
from math import prod
from types import SimpleNamespace

import numpy as np

from tests.cuda.standin.memory import MemoryPointer, UnownedMemory, alloc, using_allocator
from tests.cuda.standin.runtime import getDevice, machine
from tests.cuda.standin.streams import crosses, get_current_stream, queue

_SCALARS = (bool, int, float, complex, np.bool_, np.number)


def on_host(value):
    """Return what NumPy computes with in place of a kernel's operand, or refuse the operand."""
    if isinstance(value, ndarray):
        if value.data.device_id != getDevice():
            raise ValueError(
                f"The array is on device {value.data.device_id}, but the current device is "
                f"{getDevice()}."
            )
        return value._host
    if isinstance(value, _SCALARS):
        return value
    raise TypeError(f"Unsupported type {type(value)}")


def array_on_host(value):
    """Like `on_host`, for an operand that may not be a scalar."""
    if not isinstance(value, ndarray):
        raise TypeError(f"Expected a cupy.ndarray, got {type(value)}")
    return on_host(value)


def deliver(result, out=None):
    """Return what NumPy computed as a new array on the current device, or in `out`."""
    if not machine.thread.is_inside:  # so it is the work of cuBLAS, cuSOLVER, cuFFT or Thrust
        if get_current_stream().is_capturing():
            raise NotImplementedError("calling this library during stream capture is unsupported")
        machine.calls["cupy"] += 1
    result = np.asarray(result)
    if out is None:
        out = ndarray(result.shape, result.dtype)
    if array_on_host(out).shape != result.shape:
        raise ValueError(f"Out shape is mismatched: {out.shape}, expected {result.shape}")
    with np.errstate(all="ignore"):
        np.copyto(out._host, result, "unsafe")
    return out


def _frozen(value, found):
    """Return an argument as a graph keeps it: an array is only an address, and pins nothing."""
    if type(value) in (tuple, list):
        return type(value)(_frozen(item, found) for item in value)
    if not isinstance(value, ndarray):
        return value.copy() if isinstance(value, np.ndarray) else value
    memory, bare = value.data.mem, object.__new__(ndarray)
    unowned = UnownedMemory(memory.ptr, memory.size, memory._host, memory.device_id)
    bare._host, bare.base = value._host, None
    bare.data = MemoryPointer(unowned, value.data.ptr - memory.ptr)
    found.append(bare)
    return bare


def _inside(function, args, options):
    machine.thread.is_inside = True
    try:
        return function(*args, **options)
    finally:
        machine.thread.is_inside = False


def launches(function):
    """Mark a routine that only launches kernels, so that a graph can record it."""

    @wraps(function)
    def routine(*args, **options):
        if machine.thread.is_inside:
            return function(*args, **options)
        if not get_current_stream().is_capturing():
            queue("cupy", lambda: None)
            return _inside(function, args, options)
        found = []
        kept = _frozen(args, found), {key: _frozen(v, found) for key, v in options.items()}
        contents = [array._host.copy() for array in found]
        result = _inside(function, args, options)  # for its errors and its buffer, and then undone
        for array, content in zip(found, contents):
            array._host[...] = content
        target = None
        if result is not None and not any(result._host is array._host for array in found):
            target = result._host
            target.reshape(-1).view(np.uint8).fill(0xFF)

        def work():
            with using_allocator(None):
                again = _inside(function, *kept)
            if target is not None:
                target[...] = again._host

        queue("cupy", work)
        return result

    return routine


def _forwarded(name):
    return property(lambda self: getattr(self._host, name))


class ndarray:
    """It is no NumPy array and never turns into one unasked. ufuncs.py adds the operators."""

    __slots__ = ("__weakref__", "_host", "base", "data")
    __module__ = "cupy"
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        shape, dtype = np.broadcast_shapes(shape), np.dtype(dtype)
        if dtype.char not in "?bhilqBHILQefdFD" or not dtype.isnative:
            raise ValueError(f"Unsupported dtype {dtype}")
        self.base = None
        self.data = alloc(prod(shape) * dtype.itemsize) if memptr is None else memptr
        memory = self.data.mem
        self._host = np.ndarray(shape, dtype, memory._host, self.data.ptr - memory.ptr, strides)

    shape, strides, dtype = _forwarded("shape"), _forwarded("strides"), _forwarded("dtype")
    ndim, size = _forwarded("ndim"), _forwarded("size")
    itemsize, nbytes = _forwarded("itemsize"), _forwarded("nbytes")

    @property
    def device(self):
        return self.data.device

    @property
    def flags(self):
        flags = self._host.flags
        return SimpleNamespace(
            c_contiguous=flags.c_contiguous,
            f_contiguous=flags.f_contiguous,
            owndata=self.base is None,
        )

    def __len__(self):
        return len(self._host)

    # To and from the host

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def get(self, stream=None, order="C"):
        crosses("wait")
        return np.array(self._host, order=order)

    def set(self, arr):
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError(f"Only a numpy.ndarray of {self.dtype} can be set to this array")
        if arr.shape != self.shape:
            raise ValueError(f"Shape mismatch: {self.shape} and {arr.shape}")
        if not self._host.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        crosses("wait")  # from pageable memory, the driver may
        self._host[...] = arr

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __repr__(self):
        return repr(self.get())

    # Views. Each holds the first array of its chain, and shares its pointer unless sliced.

    def _view(self, host, offset=None):
        view = object.__new__(ndarray)
        view._host = host
        view.base = self if self.base is None else self.base
        view.data = self.data if offset is None or not self.size else self.data + offset
        return view

    def view(self, dtype=None):
        return self._view(self._host.view(self.dtype if dtype is None else dtype))

    def reshape(self, *shape):
        host = self._host.reshape(*shape)
        if not self.size or np.may_share_memory(host, self._host):
            return self._view(host)
        return self.copy().reshape(host.shape)

    def ravel(self):
        return self.reshape(-1)

    def transpose(self, *axes):
        return self._view(self._host.transpose(*axes))

    def swapaxes(self, axis1, axis2):
        return self._view(self._host.swapaxes(axis1, axis2))

    @property
    def real(self):
        return self._view(self._host.real) if self.dtype.kind == "c" else self

    @property
    def imag(self):
        if self.dtype.kind != "c":
            return launches(deliver)(np.zeros_like(self._host))
        return self._view(self._host.imag, self.itemsize // 2)

    T = property(transpose)
    mT = property(lambda self: self.swapaxes(-1, -2))

    # Copies

    @launches
    def copy(self):
        return deliver(self._host)  # to the current device, from any

    @launches
    def astype(self, dtype, *, copy=True):
        if not copy and self.dtype == dtype:
            return self
        return deliver(on_host(self), ndarray(self.shape, dtype))

    def nonzero(self):
        crosses("wait")
        return tuple(map(deliver, on_host(self).nonzero()))

    @launches
    def fill(self, value):
        value = np.asarray(on_host(value), self.dtype)
        is_memset = value == 0 and self._host.flags.c_contiguous  # which loses the sign of -0.0
        on_host(self).fill(0 if is_memset else value)

    # Indexing

    def _key(self, key):
        """Return NumPy's form of a key, with index arrays wrapped, and whether it has arrays."""
        parts = []
        for part in key if isinstance(key, tuple) else (key,):
            if isinstance(part, _INDEX_ARRAYS):
                if not isinstance(part, ndarray):
                    crosses("upload")
                elif part.dtype == bool:
                    crosses("wait")
                part = np.asarray(on_host(part) if isinstance(part, ndarray) else part)
            elif part is not None and part is not ... and not isinstance(part, slice):
                part = operator.index(part)
            parts.append(part)
        if not any(part is ... for part in parts):
            parts.append(...)  # so that one element is a 0-d view, not a scalar

        def span(part):
            if isinstance(part, np.ndarray) and part.dtype == bool:
                return part.ndim
            return part is not None and part is not ...

        spare, axis = self.ndim - sum(map(span, parts)), 0
        for place, part in enumerate(parts):
            is_index = isinstance(part, np.ndarray) and part.dtype.kind in "iu"
            if is_index and spare >= 0 and self.shape[axis]:
                parts[place] = np.asarray(part.astype(np.int64) % self.shape[axis])
            axis += spare if part is ... else span(part)
        return tuple(parts), any(isinstance(part, np.ndarray) for part in parts)

    @launches
    def _take(self, key):
        return deliver(on_host(self)[self._key(key)[0]])

    def __getitem__(self, key):
        parts = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, _INDEX_ARRAYS) for part in parts):
            return self._take(key)
        host = self._host[self._key(key)[0]]
        return self._view(host, host.ctypes.data - self._host.ctypes.data)

    @launches
    def __setitem__(self, key, value):
        key, has_arrays = self._key(key)
        host = on_host(self)
        if not has_arrays:
            host[key] = on_host(value)
            return
        # A GPU lets any write to a place win. NumPy's winner is the last, so here it is the first.
        places = [
            np.broadcast_to(axis, host.shape)[key] for axis in np.indices(host.shape, sparse=True)
        ]
        values = np.empty(host[key].shape, host.dtype)
        values[...] = on_host(value)
        if host.ndim:
            order = np.arange(values.size)[::-1]  # NumPy would walk a reversed view backwards
            host[tuple(place.ravel()[order] for place in places)] = values.ravel()[order]
        else:
            host[key] = values

    # Reductions. They give 0-d arrays, and `out` has no say in the dtype that they add in.

    @launches
    def _reduce(self, name, out, **options):
        with np.errstate(all="ignore"):
            return deliver(getattr(on_host(self), name)(**options), out)

    def sum(self, axis=None, dtype=None, out=None, keepdims=False):
        return self._reduce("sum", out, axis=axis, dtype=dtype, keepdims=keepdims)

    def prod(self, axis=None, dtype=None, out=None, keepdims=False):
        return self._reduce("prod", out, axis=axis, dtype=dtype, keepdims=keepdims)

    def max(self, axis=None, out=None, keepdims=False):
        return self._reduce("max", out, axis=axis, keepdims=keepdims)

    def min(self, axis=None, out=None, keepdims=False):
        return self._reduce("min", out, axis=axis, keepdims=keepdims)

    def any(self, axis=None, out=None, keepdims=False):
        return self._reduce("any", out, axis=axis, keepdims=keepdims)

    def all(self, axis=None, out=None, keepdims=False):
        return self._reduce("all", out, axis=axis, keepdims=keepdims)

    def argmax(self, axis=None, out=None):
        return self._reduce("argmax", out, axis=axis)

    def argmin(self, axis=None, out=None):
        return self._reduce("argmin", out, axis=axis)


_INDEX_ARRAYS = ndarray, np.ndarray, list, tuple, bool
