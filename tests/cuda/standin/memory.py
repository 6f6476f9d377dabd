"""Device memory. The objects refer to one another as CuPy's do, so reference counts agree."""

import weakref
from collections import defaultdict
from contextlib import contextmanager

import numpy as np

from tests.cuda.standin.runtime import CUDARuntimeError, Device, getDevice, machine
from tests.cuda.standin.streams import get_current_stream

_UNIT = 512
_GARBAGE = 0xFF  # NaN in every floating type, -1 in every signed one
_LARGEST_SOILED = 16 << 20  # bytes; a larger block costs nothing until it is touched


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes (allocated so far: {total:,}).")


class _BaseMemory:
    def _cover(self, host, device_id):
        self._host, self.size, self.device_id = host, host.size, device_id
        self.ptr = host.ctypes.data if host.size else 0


class Memory(_BaseMemory):
    def __init__(self, size):
        if size > machine.largest_allocation:
            raise CUDARuntimeError(2)
        host = np.empty(size + _UNIT, np.uint8)
        host[: _UNIT if size > _LARGEST_SOILED else None] = _GARBAGE
        self._cover(host[-host.ctypes.data % _UNIT :][:size], getDevice())


class UnownedMemory(_BaseMemory):
    def __init__(self, ptr, size, owner, device_id=-1):
        host = np.frombuffer(owner, np.uint8)
        start = ptr - host.ctypes.data if size else 0
        self._cover(host[start : start + size], getDevice() if device_id < 0 else device_id)


class PooledMemory(_BaseMemory):
    def __init__(self, chunk, pool):
        self._cover(chunk._host, chunk.device_id)
        self._chunk, self._pool = chunk, pool
        self._list = get_current_stream().ptr, chunk.size

    def __del__(self):
        if (pool := self._pool()) is not None:
            self._host.fill(_GARBAGE)
            pool.used -= self.size
            pool.free[self._list].append(self._chunk)


class MemoryPointer:
    def __init__(self, mem, offset):
        assert mem.ptr != 0 or offset == 0
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    @property
    def device(self):
        return Device(self.device_id)

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def _malloc(size):
    return MemoryPointer(Memory(size), 0)


class _DevicePool:
    def __init__(self):
        self.free = defaultdict(list)
        self.used = self.total = 0


class MemoryPool:
    """Each method acts on the current device.

    CuPy's pool cuts a buffer from any larger block, which it then cannot give back. This one does
    so only if `machine.splits`, and never hands out the rest of the block.
    """

    def __init__(self, allocator=None):
        self._allocator = allocator or _malloc
        self._pools = defaultdict(_DevicePool)

    def malloc(self, size):
        if not size:
            return _malloc(0)
        pool, size = self._pools[getDevice()], -(-size // _UNIT) * _UNIT
        stream = get_current_stream().ptr  # each has its own blocks
        lists = list(pool.free.items()) if machine.splits else []
        fitting = [n for (of, n), blocks in lists if of == stream and n >= size and blocks]
        if free := pool.free[stream, min(fitting, default=size)]:
            chunk = free.pop()
        else:
            try:
                if pool.total + size > machine.capacity:
                    self.free_all_blocks()
                if pool.total + size > machine.capacity:
                    raise CUDARuntimeError(2)
                chunk = self._allocator(size).mem
            except CUDARuntimeError:
                self.free_all_blocks()
                raise OutOfMemoryError(size, pool.total) from None
            pool.total += size
        pool.used += size
        buffer = PooledMemory(chunk, weakref.ref(pool))
        buffer._cover(chunk._host[:size], chunk.device_id)
        return MemoryPointer(buffer, 0)

    def free_all_blocks(self):
        pool = self._pools[getDevice()]
        while pool.free:
            (_, size), blocks = pool.free.popitem()
            pool.total -= size * len(blocks)

    def used_bytes(self):
        return self._pools[getDevice()].used

    def total_bytes(self):
        return self._pools[getDevice()].total

    def free_bytes(self):
        return self.total_bytes() - self.used_bytes()


def alloc(size):
    return (machine.thread.allocator or _malloc)(size)


@contextmanager
def using_allocator(allocator=None):
    previous, machine.thread.allocator = machine.thread.allocator, allocator
    try:
        yield
    finally:
        machine.thread.allocator = previous
