"""Streams and graphs. Work runs as soon as it is queued, unless its stream is capturing."""

from itertools import count
from weakref import WeakValueDictionary

from tests.cuda.standin.runtime import CUDARuntimeError, getDevice, machine

_numbers = count(0x1000, 0x10)
_by_pointer = WeakValueDictionary()


class Graph:
    """Like CuPy's, it keeps no memory from being freed, and its scalars and addresses are fixed."""

    def __init__(self, *args):
        self._device, self._work = args

    def launch(self, stream=None):
        if self._device != getDevice() or (stream or get_current_stream()).is_capturing():
            raise CUDARuntimeError(900)
        machine.calls["graph"] += 1
        for work in self._work:
            work()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (next(_numbers), getDevice())
        self._blocks, self._work, self._is_spoilt = not non_blocking, None, False
        self._previous, self._waited_for = [], []
        _by_pointer[self.ptr] = self

    def __enter__(self):
        if self.device_id not in (-1, getDevice()):
            raise RuntimeError("The device that the stream is created on is not the current one")
        self._previous.append((getDevice(), get_current_stream()))
        machine.thread.streams[getDevice()] = self
        return self

    def __exit__(self, *exception):
        device, stream = self._previous.pop()
        machine.thread.streams[device] = stream

    def is_capturing(self):
        return self._work is not None

    def begin_capture(self):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        if self.is_capturing():
            raise CUDARuntimeError(900)
        self._work, self._is_spoilt = [], False
        machine.capturing.add(self)
        machine.calls["capture"] += 1

    def end_capture(self):
        work, self._work = self._work, None
        machine.capturing.discard(self)
        if work is None or self._is_spoilt:
            raise CUDARuntimeError(901)
        return Graph(self.device_id, work)

    def synchronize(self):
        if self.is_capturing():
            self._is_spoilt = True
            raise CUDARuntimeError(900)
        machine.calls["wait"] += 1

    def record(self):
        return self  # all that matters of an event here is whose it is

    def wait_event(self, event):
        self._waited_for.append(event)


_DEFAULT = Stream(null=True)


def get_current_stream():
    return machine.thread.streams.get(getDevice(), _DEFAULT)


def stream_at(pointer):
    return _by_pointer[pointer or 0]


def queue(kind, work, stream=None):
    """Run `work` and count it, or add it to the graph that the stream is capturing."""
    stream = stream or get_current_stream()
    if stream.is_capturing():
        stream._work.append(work)
        return
    if not stream.ptr:  # the default stream would wait for a blocking one
        for other in [other for other in machine.capturing if other._blocks]:
            other.synchronize()
    machine.calls[kind] += 1
    work()


def crosses(kind):
    """Count a copy between host and device. CuPy refuses any during capture."""
    if get_current_stream().is_capturing():
        raise RuntimeError("the current stream is capturing, so host transfers are disallowed")
    machine.calls[kind] += 1
