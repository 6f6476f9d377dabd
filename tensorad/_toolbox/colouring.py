"""Colours a sparsity pattern, so that one sweep gives many columns, or many rows, at once."""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np


class Colouring(NamedTuple):
    """The directions to sweep, and where each entry of the Jacobian is among the results.

    The results are laid end to end: all outputs for each column colour, and then all inputs for
    each row colour. A colour of -1 is in no direction.
    """

    of_columns: np.ndarray
    of_rows: np.ndarray
    places: np.ndarray


def _greedy(starts: np.ndarray, crossed: np.ndarray, lines: int) -> np.ndarray:
    """Give each list of `crossed` lines the lowest colour that none of its lines has yet."""
    taken, colours, entries = [0] * lines, [], crossed.tolist()  # a bit for each colour
    for start, stop in pairwise(starts.tolist()):
        own, forbidden = entries[start:stop], 0
        for line in own:
            forbidden |= taken[line]
        bit = ~forbidden & (forbidden + 1)
        for line in own:
            taken[line] |= bit
        colours.append(bit.bit_length() - 1 if own else -1)
    return np.array(colours, np.int32)


def _coloured(own: np.ndarray, crossed: np.ndarray, count: int, lines: int) -> np.ndarray:
    """Colour `count` columns, or rows, given the own and the crossed number of each entry."""
    starts = np.concatenate([[0], np.cumsum(np.bincount(own, minlength=count))])
    return _greedy(starts, crossed[np.argsort(own, kind="stable")], lines)


def _rows_for_reverse_mode(lengths: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Choose the longest rows, as many as gives the fewest sweeps.

    A row needs a column colour for each of its entries, but only one row colour. So a pattern with
    a dense row and a dense column, as a constraint or a shared parameter gives, stays cheap.
    """
    order, tallest = np.argsort(-lengths, kind="stable"), np.bincount(columns).max(initial=0)
    sweeps = np.append(lengths[order], 0) + np.minimum(np.arange(lengths.size + 1), tallest)
    is_chosen = np.zeros(lengths.size, bool)
    is_chosen[order[: np.argmin(sweeps)]] = True
    return is_chosen


@lru_cache(maxsize=2)  # for a function that cannot be replayed, and finds its pattern each time
def _colouring(starts: bytes, entries: bytes, width: int, by_rows: bool) -> Colouring:
    bounds, columns = np.frombuffer(starts, np.int64), np.frombuffer(entries, np.int64)
    lengths = bounds[1:] - bounds[:-1]
    height, rows = lengths.size, np.repeat(np.arange(lengths.size), lengths)
    back = _rows_for_reverse_mode(lengths, columns)[rows] | by_rows
    of_columns = _coloured(columns[~back], rows[~back], width, height)
    of_rows = _coloured(rows[back], columns[back], height, width)
    forward = of_columns[columns] * np.int64(height) + rows
    reverse = count_of(of_columns) * height + of_rows[rows] * np.int64(width) + columns
    return Colouring(of_columns, of_rows, np.where(back, reverse, forward))


def colouring_of(starts: Any, columns: Any, width: int, by_rows: bool = False) -> Colouring:
    """Return the colouring of a pattern in CSR form. The caller must not change it."""
    return _colouring(
        starts.astype(np.int64).tobytes(), columns.astype(np.int64).tobytes(), width, by_rows
    )


def count_of(colours: np.ndarray) -> int:
    """Return how many colours there are."""
    return int(colours.max(initial=-1)) + 1
