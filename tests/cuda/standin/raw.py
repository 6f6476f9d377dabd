"""`RawKernel` and `RawModule`, run on the emulator. As in CuPy, next to nothing is checked."""

from math import prod

import numpy as np

from tests.cuda import emulator
from tests.cuda.standin.arrays import ndarray
from tests.cuda.standin.runtime import CUDARuntimeError, getDevice, machine
from tests.cuda.standin.streams import queue

_GRID_LIMITS, _BLOCK_LIMITS = (2**31 - 1, 65535, 65535), (1024, 1024, 64)


def _bytes_of(argument):
    if argument is None:
        return bytes(8)
    if isinstance(argument, ndarray):
        if argument.data.device_id != getDevice():  # on a GPU this surfaces at a later call
            raise CUDARuntimeError(700)
        return np.uint64(argument.data.ptr).tobytes()
    if isinstance(argument, bool | int | float | complex | np.generic) or (
        isinstance(argument, np.ndarray) and argument.size == 1
    ):
        return np.asarray(argument).tobytes()  # a Python number takes its widest type
    raise TypeError(f"Unsupported type {type(argument)}")


class RawKernel:
    def __init__(self, code, name):
        self.code, self.name = code, name

    def __call__(self, grid, block, args):
        if type(grid) is not tuple or type(block) is not tuple:
            raise TypeError("grid and block must be tuples")
        grid, block = [max(size, 1) for size in grid], [max(size, 1) for size in block]
        limited = [*zip(grid, _GRID_LIMITS), *zip(block, _BLOCK_LIMITS), (prod(block), 1024)]
        if any(size > limit for size, limit in limited):
            raise CUDARuntimeError(9)
        arguments = [_bytes_of(argument) for argument in args]
        code, name = self.code, self.name

        def work():
            emulator.run(code, name, grid, block, arguments, machine.descending)
            machine.launches.append(name)

        queue("kernel", work)


class RawModule:
    def __init__(self, code=None, *, options=()):
        self.code = code

    def get_function(self, name):
        emulator.entry(self.code, name)  # this is when CuPy compiles
        return RawKernel(self.code, name)
