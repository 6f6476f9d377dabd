"""What the GPU check needs of CuPy beyond the stand-in: events that tell the time, and a card."""

import sys
from time import perf_counter

from tests.cuda import standin

L2_BYTES = 1 << 15


class Event:
    def record(self):
        self.time = perf_counter()

    def synchronize(self):
        pass


def get_elapsed_time(start_event, end_event):
    return 1e3 * (end_event.time - start_event.time)


def getDeviceProperties(device):
    return {"name": b"Pretended", "major": 9, "minor": 0, "l2CacheSize": L2_BYTES}


def complete(cupy):
    """Give a stand-in what it lacks."""
    cupy.cuda.Event = Event
    cupy.cuda.get_elapsed_time = get_elapsed_time
    cupy.cuda.runtime.getDeviceProperties = getDeviceProperties
    return cupy


def install():
    """Put the completed stand-in in CuPy's place, for the rest of the process."""
    sys.modules.update(standin.new_cupyx(), cupy=complete(standin.new_cupy()))
