"""A strict stand-in for `cupy`, in host memory, with two devices.

It has only names that CuPy has, refuses what CuPy refuses, and differs from NumPy where CuPy
silently does. Where CuPy leaves a result open, it picks the one least likely to pass by luck.
If an op fails here, mend the op. Add a name only together with CuPy's restrictions on it.
"""

from importlib.machinery import ModuleSpec
from types import ModuleType

from tests.cuda.standin import arrays, memory, raw, routines, runtime, ufuncs


def _module(name, *members, **named):
    module = ModuleType(name)
    module.__spec__ = ModuleSpec(name, None)
    vars(module).update({member.__name__: member for member in members}, **named)
    return module


def new_cupy():
    """Return the module, on a machine in its initial state."""
    runtime.machine.reset()
    pointers = memory.Memory, memory.MemoryPointer, memory.MemoryPool, memory.UnownedMemory
    cuda = _module(
        "cupy.cuda",
        runtime.Device,
        memory.using_allocator,
        *pointers,
        memory=_module("cupy.cuda.memory", memory.PooledMemory, memory.OutOfMemoryError, *pointers),
        runtime=_module(
            "cupy.cuda.runtime",
            runtime.CUDARuntimeError,
            runtime.driverGetVersion,
            runtime.getDevice,
            runtime.getDeviceCount,
        ),
    )
    functions = {name: getattr(routines, name) for name in routines.__all__}
    return _module(
        "cupy",
        arrays.ndarray,
        raw.RawKernel,
        cuda=cuda,
        __version__="14.2.0",
        **functions,
        **ufuncs.UFUNCS,
    )
