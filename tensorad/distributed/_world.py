"""The connection to the other processes.

MPI hangs or gives garbage if processes disagree on a call. So each exchange begins with a roll
call, in which all compare a digest of what they are about to do. A process that exits answers roll
calls too, so that nobody waits for it.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NoReturn

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Array, Backend
from tensorad.distributed._nccl import Nccl

_EXIT = "has exited"
_EAGER_SECONDS = 0.02  # of waiting, after which a process sleeps between looks
_LARGEST_MESSAGE = 1 << 27  # elements; older MPIs count in 32 bits


@lru_cache(256)
def _digest(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=7).digest())


class Disagreement(RuntimeError):
    """The processes are not all making the same call."""


class World:
    """All the processes of a job, on a communicator that the user's own MPI calls never meet."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._all = mpi, mpi.COMM_WORLD.Dup()
        self.rank: int = self._all.rank
        self.size: int = self._all.size
        self.neighbours = self._all.Split_type(mpi.COMM_TYPE_SHARED)
        """The processes on this machine."""
        self._nccl, self._lock = Nccl(self._all), threading.Lock()
        self._is_busy = False  # it stays true if an exchange is broken off

    def _roll_call(self, what: str, is_on_gpu: bool = False) -> bool:
        """Raise unless all are doing `what`. Return whether all have it on their own GPU."""
        if self._is_busy:
            raise RuntimeError(f"distributed: rank {self.rank} has broken off an exchange.")
        self._is_busy = True
        digest = _digest(what)
        answers = np.array([digest, -digest, not is_on_gpu])
        request = self._all.Iallreduce(self._mpi.IN_PLACE, answers, self._mpi.MAX)
        patience = time.monotonic() + _EAGER_SECONDS
        while not request.Test():  # a blocking call would hold a core, and not see Ctrl-C
            if time.monotonic() > patience or not hasattr(os, "sched_yield"):
                time.sleep(2e-4)
            else:
                os.sched_yield()
        if answers[0] != -answers[1]:
            doings = self._all.allgather(what)
            self._is_busy = False
            told = [f"rank {doings.index(each)} {each}" for each in dict.fromkeys(doings)]
            raise Disagreement(
                f"distributed: {', but '.join(told)}. Every rank must make the same calls in the "
                "same order."
            )
        return not answers[2]

    def exchange(self, what: str, backend: Backend, array: Array, how: str | int) -> Array:
        """Return a new array: the reduction `how` of all the ranks' arrays, or that rank's."""
        with self._lock:
            array = backend.contiguous(array)
            on_devices = self._roll_call(f"calls {what}", self._nccl.is_home(backend))
            if on_devices and self._nccl.serves(backend, array.dtype, how):
                result = self._nccl.exchange(backend, array, how)
            elif backend is CPU:
                result = self._on_host(array, how)
            else:
                result = backend.from_host(self._on_host(backend.to_host(array), how))
            self._is_busy = False
            return result

    def _on_host(self, array: np.ndarray, how: str | int) -> np.ndarray:
        if isinstance(how, int):
            result = CPU.copy(array)
            for piece in _pieces(result.reshape(-1).view(np.uint8)):
                self._all.Bcast(piece, how)
            return result
        if array.dtype == np.float16 or array.dtype == np.bool_:  # which MPI does not reduce
            wider = np.float32 if array.dtype == np.float16 else np.int32
            return self._on_host(array.astype(wider), how).astype(array.dtype)
        result, op = CPU.empty(array.shape, array.dtype), getattr(self._mpi, how.upper())
        for given, piece in zip(_pieces(array), _pieces(result)):
            self._all.Allreduce(given, piece, op)
        if how in ("min", "max") and array.dtype.kind == "f":  # MPI's may drop a NaN
            result[self._on_host(np.asarray(np.isnan(array)), "max")] = np.nan
        return result

    def watch_exit(self) -> None:
        """See to it that no other process is left waiting, however this one ends."""
        show, process = sys.excepthook, os.getpid()

        def if_not_forked(action: Callable[[], None]) -> None:
            if os.getpid() == process and not self._mpi.Is_finalized():
                action()

        def excepthook(*error: Any) -> None:
            try:
                show(*error)
            finally:
                if_not_forked(self._abort)

        sys.excepthook = excepthook
        atexit.register(if_not_forked, self._leave)

    def _leave(self) -> None:
        try:
            while True:
                with suppress(Disagreement):  # which those that are still at work raise too
                    self._roll_call(_EXIT)
                    return
        except BaseException:
            self._abort()

    def _abort(self) -> NoReturn:
        with suppress(Exception):
            print(f"tensorad: rank {self.rank} has failed, which ends the job.", file=sys.stderr)
            sys.stderr.flush()
            sys.stdout.flush()
        time.sleep(0.2)  # a launcher drops the output that it has not read when it hears of this
        self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    flat = array.reshape(-1)
    return [flat[at : at + _LARGEST_MESSAGE] for at in range(0, flat.size, _LARGEST_MESSAGE)]
