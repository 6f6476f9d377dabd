"""The pretended machine: its driver, its devices, and which of them is current."""

import threading
from collections import Counter

_ERRORS = {
    2: "cudaErrorMemoryAllocation: out of memory",
    9: "cudaErrorInvalidConfiguration: invalid configuration argument",
    35: "cudaErrorInsufficientDriver: CUDA driver version is insufficient for CUDA runtime version",
    46: "cudaErrorDevicesUnavailable: CUDA-capable device(s) is/are busy or unavailable",
    100: "cudaErrorNoDevice: no CUDA-capable device is detected",
    101: "cudaErrorInvalidDevice: invalid device ordinal",
    700: "cudaErrorIllegalAddress: an illegal memory access was encountered",
    900: "cudaErrorStreamCaptureUnsupported: operation not permitted when stream is capturing",
    901: "cudaErrorStreamCaptureInvalidated: an earlier error has spoilt the capture",
    999: "cudaErrorUnknown: unknown error",
}


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_ERRORS[status])
        self.status = status


class _ThreadState(threading.local):
    device = 0
    allocator = None
    is_inside = False  # a routine, whose own calls of others are no launches

    def __init__(self):
        self.streams = {}  # the current one of each device, unless that is the default


class Machine:
    """What a test may set or observe. None of it is reachable from the `cupy` module."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.devices = 2
        self.driver_version = 13000
        self.largest_allocation = 1 << 32
        self.capacity = 1 << 40  # of each pool
        self.splits = False  # whether a pool cuts buffers from larger blocks
        self.descending = False  # the order in which blocks, warps and lanes take their turns
        self.launches = []  # the name of each raw kernel that ran
        self.synchronized = []  # the number of each device that was waited for
        self.calls = Counter()
        """What the host asked for, outside captures: "kernel", "cupy", "cublas" and "graph" for
        launches, "upload", "capture", and "wait" for whatever waits for the device."""
        self.products = []  # the batch count and the compute type of each cuBLAS call that ran
        self.capturing = set()  # streams
        self.thread = _ThreadState()


machine = Machine()


def driverGetVersion():
    return machine.driver_version


def getDeviceCount():
    if machine.driver_version < 13000:
        raise CUDARuntimeError(35)
    if not machine.devices:
        raise CUDARuntimeError(100)
    return machine.devices


def memGetInfo():
    return machine.largest_allocation, machine.largest_allocation


def getDevice():
    return machine.thread.device


class Device:
    def __init__(self, device=None):
        self.id = getDevice() if device is None else int(device)
        self._previous = []

    def __enter__(self):
        if not 0 <= self.id < getDeviceCount():
            raise CUDARuntimeError(101)
        self._previous.append(getDevice())
        machine.thread.device = self.id
        return self

    def __exit__(self, *exception):
        machine.thread.device = self._previous.pop()

    def synchronize(self):
        with self:
            for stream in [s for s in machine.capturing if s.device_id == self.id]:
                stream.synchronize()  # which fails, in whatever thread
            machine.synchronized.append(self.id)
            machine.calls["wait"] += 1
