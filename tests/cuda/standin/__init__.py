"""A strict stand-in for `cupy`, in host memory, with two devices.

It has only names that CuPy has, refuses what CuPy refuses, and differs from NumPy where CuPy
silently does. Where CuPy leaves a result open, it picks the one least likely to pass by luck.
If an op fails here, mend the op. Add a name only together with CuPy's restrictions on it.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from tensorad._backend import cublas
from tests.cuda.standin import (
    arrays,
    blas,
    fft,
    linalg,
    memory,
    raw,
    routines,
    runtime,
    special,
    streams,
    ufuncs,
)


def _load_cublas(load_real=cublas.load_library):
    """cuBLAS goes with CuPy: wherever the stand-in is in its place, so is the one for cuBLAS."""
    return blas.new_library() if sys.modules["cupy"].ndarray is arrays.ndarray else load_real()


cublas.load_library = _load_cublas


def _module(name, *members, **named):
    module = ModuleType(name)
    module.__spec__ = ModuleSpec(name, None)
    vars(module).update({member.__name__: member for member in members}, **named)
    return module


def _module_of(name, source):
    return _module(name, **{member: getattr(source, member) for member in source.__all__})


def new_cupyx():
    """Return `cupyx` and its submodules, by name."""
    functions = _module_of("cupyx.scipy.special", special)
    solvers = _module("cupyx.scipy.linalg", *linalg.IN_SCIPY)
    scipy = _module("cupyx.scipy", special=functions, linalg=solvers)
    modules = _module("cupyx", *linalg.IN_CUPYX, scipy=scipy), scipy, functions, solvers
    return {module.__name__: module for module in modules}


def new_cupy():
    """Return the module, on a machine in its initial state."""
    runtime.machine.reset()
    pointers = memory.Memory, memory.MemoryPointer, memory.MemoryPool, memory.UnownedMemory
    cuda = _module(
        "cupy.cuda",
        runtime.Device,
        streams.Graph,
        streams.Stream,
        streams.get_current_stream,
        memory.using_allocator,
        *pointers,
        memory=_module("cupy.cuda.memory", memory.PooledMemory, memory.OutOfMemoryError, *pointers),
        runtime=_module(
            "cupy.cuda.runtime",
            runtime.CUDARuntimeError,
            runtime.driverGetVersion,
            runtime.getDevice,
            runtime.getDeviceCount,
            runtime.memGetInfo,
        ),
    )
    return _module(
        "cupy",
        arrays.ndarray,
        raw.RawKernel,
        raw.RawModule,
        cuda=cuda,
        __version__="14.2.0",
        linalg=_module_of("cupy.linalg", linalg),
        fft=_module_of("cupy.fft", fft),
        **{name: getattr(routines, name) for name in routines.__all__},
        **ufuncs.UFUNCS,
    )
