"""Loads generated kernels, and launches those of `kernels/cuda/generated/service.cu`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from struct import Struct
from typing import Any

import numpy as np

from tensorad._backend.protocol import Backend
from tensorad._backend.sources import kernel_source
from tensorad._compiler.cuda.emit import THREADS
from tensorad._compiler.cuda.listing import OPTIONS
from tensorad._compiler.errors import ToolchainError

BLOCK = (THREADS,)

_CHUNK, _ENTRIES = 16384, 48  # as in service.cu
_TABLE = Struct(f"{4 * _ENTRIES}Q")
_AS_ONE = np.dtype([("at", np.uint64, 4 * _ENTRIES)])  # CuPy passes one element by value

Copy = tuple[int, int, int]
"""The address to copy to, the address to copy from, and the number of bytes."""


def load(backend: Backend, source: str, names: Iterable[str]) -> list[Any]:
    """Compile a module for the device, unless CuPy has it cached, and return these kernels."""
    try:
        with backend.activate():
            module = backend.xp.RawModule(code=source, options=OPTIONS)
            return [module.get_function(name) for name in names]
    except MemoryError:
        raise
    except Exception as error:
        complaint = str(error).strip()[:500]
        raise ToolchainError(f"the generated CUDA could not be built ({complaint})") from error


class Service:
    """The kernels that every plan shares."""

    def __init__(self, backend: Backend) -> None:
        source = kernel_source("cuda", "generated/service.cu")
        self._copy, self.merge = load(backend, source, ["ta_copy", "ta_merge"])

    def copy(self, copies: Sequence[Copy], flag: Any = None) -> None:
        """Queue many copies in few launches, which do nothing if the array `flag` is set."""
        for start in range(0, len(copies), _ENTRIES):
            words: list[int] = []
            blocks = 0
            for to, source, size in copies[start : start + _ENTRIES]:
                blocks -= size // -_CHUNK
                words += to, source, size, blocks
            if blocks:
                table = _TABLE.pack(*words, *[0] * (4 * _ENTRIES - len(words)))
                self._copy((blocks,), BLOCK, (np.frombuffer(table, _AS_ONE), flag))
