"""How the work of a hand-written CUDA kernel is checked, divided and launched.

The launcher checks types. What it cannot know is settled here: that the shapes agree, so that no
kernel leaves its buffers, and how the work is divided. The division depends on the shapes alone,
never on the device, so that sums repeat bit for bit.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorad._backend.cuda_launch import MAX_THREADS, WARP, Dimensions, hand_written
from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Shape
from tensorad._backend.protocol import Array, Backend

THREADS = 256  # in a block
BLOCKS = 2048  # enough to fill the largest GPU; beyond that, threads loop
ROW_BLOCKS = 16384  # of kernels on rows, whose small blocks would leave the last wave half empty
BATCH = 8  # the elements that a thread takes before more threads are worth another reduction
HELD = 4  # packs of a row that a thread keeps in registers: HELD in prelude.cuh
PACK_BYTES = 16  # of the widest load and store
LINE_BYTES, SECTOR_BYTES = 128, 32  # of the cache, and the least that it fetches


def pieces(size: int, piece: int) -> int:
    """Return how many pieces of that length cover `size`."""
    return -(-size // piece)


def power_of_two(size: int, lowest: int, highest: int) -> int:
    """Return the first power of two that reaches `size`, kept within two such powers."""
    return min(max(1 << max(size - 1, 0).bit_length(), lowest), highest)


def require(name: str, shape: Shape, *arrays: Array) -> None:
    """Raise unless each array has that shape."""
    for array in arrays:
        if array.shape != shape:
            raise ValueError(f"{name}: got an array of shape {array.shape}, expected {shape}.")


def _in_rows(rows: int, width: int) -> tuple[Dimensions, Dimensions]:
    height = 1 if width > WARP else power_of_two(rows, WARP // width, THREADS // width)
    return (min(pieces(rows, height), ROW_BLOCKS),), (width, height)


def by_rows(name: str, rows: int, columns: int) -> tuple[Dimensions, Dimensions]:
    """Return the grid and the block in which the threads along x share a row."""
    if not columns:
        raise ValueError(f"{name}: got no classes, but needs at least one.")
    width = power_of_two(columns, 1, WARP)
    if columns > WARP * HELD:  # so that the rows in progress fit the first cache together
        width = power_of_two(pieces(columns, HELD), WARP, MAX_THREADS)
    return _in_rows(rows, width)


def threads_to_hold(packs: int, pack_bytes: int) -> int:
    """Return how many threads keep a row in registers, and read a cache line of it at a time."""
    return max(pieces(packs, HELD), min(packs, LINE_BYTES // pack_bytes))


def by_held_rows(rows: int, threads: int) -> tuple[Dimensions, Dimensions]:
    """Return the grid and the block in which about that many threads keep a `RowPart` each."""
    return _in_rows(rows, power_of_two(threads, 1, MAX_THREADS // 2))


def by_columns(rows: int, columns: int, depth: int) -> tuple[Dimensions, Dimensions]:
    """Return the grid and the block in which a thread takes `depth` or more rows of a column."""
    width = power_of_two(columns, 1, WARP)
    height = power_of_two(rows, WARP // width, THREADS // width)
    across = pieces(columns, width)
    down = min(pieces(rows, height * depth), BLOCKS // max(across, 1))
    return (across, max(down, 1)), (width, height)


def by_elements(size: int) -> tuple[Dimensions, Dimensions]:
    """Return the grid and the block in which the threads stride over `size` elements."""
    return (min(pieces(size, THREADS), BLOCKS),), (THREADS,)


def pack_width(run: int, *arrays: Array) -> int:
    """Return how many elements one access may take from arrays that are read in runs of `run`.

    That is 16 bytes' worth if every run starts on such a boundary, else 1.
    """
    width = PACK_BYTES // arrays[0].itemsize
    is_aligned = all(array is None or not array.data.ptr % PACK_BYTES for array in arrays)
    return width if is_aligned and not run % width else 1


def launch(
    backend: Backend,
    file: str,
    name: str,
    real: DType,
    grid: Dimensions,
    block: Dimensions,
    *arguments: Any,
) -> None:
    """Queue the kernel `name` of `kernels/cuda/<file>`."""
    hand_written(file, name, real).launch(backend, grid, block, *arguments)


@contextmanager
def partial_sums(backend: Backend, count: int, *sums: Array) -> Iterator[list[Array]]:
    """Give room for `count` partial sums of one array or of two alike, and then add them up.

    A single one is the sum already, and takes no scratch and no launch.
    """
    if count == 1:
        yield list(sums)
        return
    size, real = sums[0].size, sums[0].dtype
    parts = backend.empty((len(sums), count, size), real)
    yield [parts[number] for number in range(len(sums))]
    width = power_of_two(size, 1, WARP if count <= WARP * BATCH else SECTOR_BYTES // real.itemsize)
    height = power_of_two(pieces(count, 4), WARP // width, MAX_THREADS // width)
    width = THREADS if height == 1 else width
    grid, arguments = (pieces(size, width), len(sums)), (*(*sums, None)[:2], parts, count, size)
    launch(backend, "sums.cu", "column_sums", real, grid, (width, height), *arguments)
