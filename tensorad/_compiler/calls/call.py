"""How a kernel calls a hand-written function."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

LINE_BYTES = 64  # as in kernels/cpu/lines.h

SMALLEST_SHARED = 60_000
"""Cycles of work, roughly, that repay a call to the thread pool."""


class Call(NamedTuple):
    """A function of `kernels/cpu` that takes operands, results, any scratch, and then its sizes."""

    function: str
    sizes: Sequence[Sequence[int]]
    """The fields of its `Sizes`, for each time that it is called."""
    scratch: int = 0
    """The elements of a buffer that the plan lends it, if it takes one."""
    absent: Sequence[int] = ()
    """The positions of the optional operands that are not there."""

    def statements(self, pointers: int, suffix: str) -> Iterator[str]:
        """Yield the C that makes the calls, for a kernel with that many pointers."""
        arguments = [f"a{number}" for number in range(pointers)]
        for position in self.absent:
            arguments.insert(position, "0")
        for sizes in self.sizes:
            fields = ", ".join([f"@{size:d}" for size in sizes])
            yield f"{self.function}{suffix}({', '.join(arguments)}, (const i64[]){{{fields}}});"


def bits(number: float) -> int:
    """Return what stands among the sizes for a field that is a `double`."""
    return int(struct.unpack("q", struct.pack("d", number))[0])
