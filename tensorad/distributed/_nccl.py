"""Sums and broadcasts between GPUs, through CuPy's binding of NCCL."""

from __future__ import annotations

import platform
import warnings
from importlib import import_module
from typing import Any

from tensorad._backend import cuda
from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import DType
from tensorad._backend.protocol import Array, Backend

_SUMMED = {"float32": "NCCL_FLOAT32", "float64": "NCCL_FLOAT64"}


def _library() -> Any:
    with warnings.catch_warnings():  # CuPy warns where NCCL is not installed
        warnings.simplefilter("ignore")
        try:
            nccl = import_module("cupy.cuda.nccl")
        except ImportError:
            return None
    return nccl if nccl.available else None


class Nccl:
    """A communicator between the ranks' own GPUs, which is set up by the first exchange there."""

    def __init__(self, ranks: Any) -> None:
        self._ranks, self._has_tried = ranks, False
        self._nccl: Any = None
        self._communicator: Any = None

    def is_home(self, backend: Backend) -> bool:
        """Whether this is the rank's own GPU."""
        return backend is not CPU and backend is cuda.own_backend()

    def serves(self, backend: Backend, dtype: DType, how: str | int) -> bool:
        """Whether NCCL can make an exchange. Every rank must ask, and all get the same answer."""
        if not self._has_tried:
            self._has_tried, self._nccl = True, _library()
            with backend.activate():
                gpu = self._nccl and (platform.node(), backend.xp.cuda.Device().pci_bus_id)
                gpus = self._ranks.allgather(gpu)
                if None not in gpus and len(set(gpus)) == len(gpus):  # it takes one rank a GPU
                    rank = self._ranks.rank
                    key = self._ranks.bcast(None if rank else self._nccl.get_unique_id())
                    self._communicator = self._nccl.NcclCommunicator(len(gpus), key, rank)
        is_known = isinstance(how, int) or (how == "sum" and dtype.name in _SUMMED)
        return self._communicator is not None and is_known

    def exchange(self, backend: Backend, array: Array, how: str | int) -> Array:
        """Queue the sum, or the broadcast from rank `how`, of a C-ordered array."""
        nccl, result = self._nccl, backend.empty(array.shape, array.dtype)
        with backend.activate():
            ends, stream = (array.data.ptr, result.data.ptr), backend.xp.cuda.get_current_stream()
            if isinstance(how, int):
                self._communicator.broadcast(*ends, array.nbytes, nccl.NCCL_UINT8, how, stream.ptr)
            else:
                kind = getattr(nccl, _SUMMED[array.dtype.name])
                self._communicator.allReduce(*ends, array.size, kind, nccl.NCCL_SUM, stream.ptr)
        return result
