"""Room on the stack, of which hand-written C takes up to 512 kB.

A frame that large would step over a small stack's guard page, and write into whatever lies beyond.
"""

from __future__ import annotations

import ctypes
import threading
from functools import cache
from typing import Any

from tensorad._backend.sources import kernel_source
from tensorad._compiler import toolchain

_ENOUGH = 1 << 20


def _stack_bytes() -> int:
    """Return the size of this thread's stack, or `_ENOUGH` if the system does not tell."""
    system, thread = ctypes.CDLL(None), ctypes.c_void_p(threading.get_ident())
    size, attributes = ctypes.c_size_t(_ENOUGH), (ctypes.c_int64 * 32)()
    if hasattr(system, "pthread_get_stacksize_np"):  # macOS
        system.pthread_get_stacksize_np.restype = ctypes.c_size_t
        return int(system.pthread_get_stacksize_np(thread))
    if hasattr(system, "pthread_getattr_np") and not system.pthread_getattr_np(thread, attributes):
        system.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        system.pthread_attr_destroy(attributes)
    return size.value


class _Stack(threading.local):
    def __init__(self) -> None:
        self.is_small = _stack_bytes() < _ENOUGH


@cache
def stack() -> _Stack:
    """Return what tells each thread of its own stack."""
    return _Stack()


@cache
def _roomy() -> Any:
    (library,) = toolchain.load([toolchain.Unit(kernel_source("cpu", "roomy.c"), ("-pthread",))])
    library.ta_run_roomy.argtypes = [ctypes.c_void_p] * 3
    return library.ta_run_roomy


def walk_with_room(walk: Any, table: int, arrays: int) -> int:
    """Return `walk(table, arrays)`, having run it on a thread with a large stack."""
    result: int = _roomy()(walk, table, arrays)
    if result < 0:
        raise RuntimeError(
            "compile: this thread's stack is under 1 MB, and the system refused another thread. "
            "Start the thread after threading.stack_size(1 << 20)."
        )
    return result
