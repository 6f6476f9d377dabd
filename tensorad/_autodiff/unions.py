"""Sets of input elements, each known by a number.

A union only gets a new number and a note of its parts. So moving sets about costs what moving
integers does, and the members are listed at the end, for those sets alone that an output needs.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from tensorad._autodiff.jacobians import refuse_if_too_large
from tensorad._backend.cpu import CPU

Sets = np.ndarray
"""An int64 array of the numbers of sets."""

EMPTY = 0


class _Parts(NamedTuple):
    """Set `wholes[i]` includes set `parts[i]`, which is older than any of `wholes`."""

    wholes: np.ndarray
    parts: np.ndarray


def _listed(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the ranges with these starts and lengths, end to end."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _firsts(ordered: np.ndarray) -> np.ndarray:
    """Return where each run of equal values begins."""
    return np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))


class Unions:
    """Makes sets of the numbers below `size`. Set i + 1 holds i alone."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size, self._count = name, size, size + 1
        self._notes: list[_Parts] = []

    def singles(self, elements: range) -> Sets:
        """Return the set of each element alone."""
        return np.arange(elements.start + 1, elements.stop + 1, dtype=np.int64)

    def grouped(self, groups: np.ndarray, parts: Sets, count: int) -> Sets:
        """Return `count` unions, where `groups` says which one each of `parts` goes into."""
        first, self._count = self._count, self._count + count
        self._notes.append(_Parts(groups + first, parts))
        return np.arange(first, self._count, dtype=np.int64)

    def pairs(self, a: Sets, b: Sets) -> Sets:
        """Return the union of each two sets, with broadcasting."""
        a, b = np.broadcast_arrays(a, b)
        result, differ = np.array(np.maximum(a, b)), (a != b) & (a != EMPTY) & (b != EMPTY)
        if count := int(np.count_nonzero(differ)):
            groups, parts = np.tile(np.arange(count), 2), np.concatenate([a[differ], b[differ]])
            result[differ] = self.grouped(groups, parts, count)
        return result

    def along(self, sets: Sets, axes: tuple[int, ...]) -> Sets:
        """Return the unions along `axes`, which are kept with length 1."""
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(sets.shape))
        groups = np.broadcast_to(np.arange(prod(shape)).reshape(shape), sets.shape)
        return self.grouped(groups.ravel(), sets.flatten(), prod(shape)).reshape(shape)

    def _needed(self, sets: Sets) -> list[_Parts]:
        """Return the notes that `sets` rest on, oldest first."""
        is_needed, notes = np.zeros(self._count, bool), []
        is_needed[sets] = True
        for wholes, parts in reversed(self._notes):
            if (kept := is_needed[wholes]).any():
                notes.append(_Parts(wholes[kept], parts[kept]))
                is_needed[notes[-1].parts] = True
        return notes[::-1]

    def _refuse_if_dense(self, entries: int) -> None:
        remedy = "It is not sparse. Use products with it: ta.jvp, ta.vjp or ta.hvp."
        what = f"working out a pattern of {entries:,} entries"
        refuse_if_too_large(self._name, what, 40 * entries, CPU, remedy)

    def members(self, sets: Sets) -> tuple[np.ndarray, np.ndarray]:
        """Return where each of `sets` starts in a list of their rising members, and that list."""
        size, used = self._size, self._size
        starts, lengths = np.arange(-1, self._count - 1), np.zeros(self._count, np.int64)
        starts[EMPTY], lengths[1 : size + 1], pool = 0, 1, np.arange(size)
        for wholes, parts in self._needed(sets):
            counts = lengths[parts]
            self._refuse_if_dense(int(counts.sum()))
            if not counts.any():
                continue
            first = wholes.min()
            keys = np.repeat((wholes - first) * size, counts) + pool[_listed(starts[parts], counts)]
            keys.sort()
            owners, members = np.divmod(keys[_firsts(keys)], size)
            if used + members.size > pool.size:
                pool = np.concatenate([pool[:used], np.empty(used + members.size, np.int64)])
            pool[used : used + members.size], begins = members, _firsts(owners)
            starts[owners[begins] + first] = used + begins
            lengths[owners[begins] + first] = np.diff(begins, append=members.size)
            used += members.size
        counts = lengths[sets]
        self._refuse_if_dense(int(counts.sum()))
        return np.concatenate([[0], np.cumsum(counts)]), pool[_listed(starts[sets], counts)]
