"""Layouts: which elements of a C-ordered array a view selects.

Any chain of slices, transposes, reshapes and broadcasts is one layout on the array that the
chain began with. Layouts count elements, not bytes, and never look at real memory, so every
executor agrees on them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """Element `i` of the view is element `offset + dot(i, strides)` of the flattened base."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def repeats(self) -> bool:
        """Whether the view shows some element more than once, as a broadcast does."""
        return 0 in self.strides and any(
            stride == 0 and size > 1 for size, stride in zip(self.shape, self.strides)
        )

    @property
    def is_contiguous(self) -> bool:
        """Whether the view is one run of adjacent elements in rising order."""
        return 0 in self.shape or [stride for _, stride in self.runs()] in ([], [1])

    def runs(self) -> list[tuple[int, int]]:
        """Return (size, stride) pairs, with unit axes dropped and evenly spaced axes merged."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides):
            if size == 1:
                continue
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        return runs

    def permuted(self, axes: Sequence[int]) -> Layout:
        """Return the layout made of the given axes, in that order."""
        shape, strides, offset = self
        return Layout(tuple([shape[a] for a in axes]), tuple([strides[a] for a in axes]), offset)

    def broadcast(self, shape: Shape) -> Layout:
        """Return the layout broadcast to `shape`, which the caller has checked."""
        if shape == self.shape:
            return self
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return Layout(shape, (0,) * (len(shape) - len(kept)) + tuple(kept), self.offset)

    def reshaped(self, shape: Shape) -> Layout | None:
        """Return the same elements in another shape, or None where NumPy would copy."""
        if 0 in shape:
            return contiguous(shape)
        runs = self.runs()
        strides = []
        left = stride = 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left //= size
            stride *= size
        return Layout(shape, tuple(reversed(strides)), self.offset)

    def through(self, inner: Layout) -> Layout | None:
        """Return this view of the view `inner` as one layout, or None if there is none.

        Offset and strides are written as digits in the sizes of `inner`. The two compose exactly
        when no walk over this view carries from one digit to the next.
        """
        if 0 in self.shape:
            return contiguous(self.shape)
        runs = inner.runs()
        places = contiguous(tuple(size for size, _ in runs)).strides

        def digits(number: int) -> list[int]:
            sign = -1 if number < 0 else 1
            return [sign * (abs(number) // place % size) for place, (size, _) in zip(places, runs)]

        def distance(moves: list[int]) -> int:
            return sum(move * stride for move, (_, stride) in zip(moves, runs))

        start = digits(self.offset)
        steps = [digits(stride) for stride in self.strides]
        for run, (limit, _) in enumerate(runs):
            spans = [(size - 1) * step[run] for size, step in zip(self.shape, steps)]
            lowest = start[run] + sum(span for span in spans if span < 0)
            highest = start[run] + sum(span for span in spans if span > 0)
            if lowest < 0 or highest >= limit:
                return None
        return Layout(self.shape, tuple(map(distance, steps)), inner.offset + distance(start))

    def storage_order(self, size: int) -> list[int] | None:
        """Return the axis order that makes this view its whole base of `size` elements, if any."""
        if self.offset or prod(self.shape) != size:
            return None
        order = sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])
        return order if self.permuted(order).is_contiguous else None


@lru_cache(maxsize=4096)
def contiguous(shape: Shape) -> Layout:
    """Return the layout of a whole C-ordered array."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return Layout(shape, tuple(strides))


@lru_cache(maxsize=4096)
def sliced(layout: Layout, axis: int, start: int, stop: int) -> Layout:
    """Return the part `start:stop` of a layout along `axis`."""
    shape, strides, offset = layout
    taken = range(shape[axis])[start:stop]
    offset += strides[axis] * taken.start if taken else 0
    return Layout((*shape[:axis], len(taken), *shape[axis + 1 :]), strides, offset)
