"""A search along a line for a step that meets the strong Wolfe conditions.

It is the bracketing and zooming of Nocedal and Wright, with PyTorch's constants and safeguards,
so that both try the same steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_DECREASE, _CURVATURE = 1e-4, 0.9
_MARGIN = 0.1  # of a bracket, at each end, in which a trial makes too little progress
_MOST_RETREATS = 64  # from points that are not finite; they do not count against the budget


class Point(NamedTuple):
    """The function at `length` along the line."""

    length: float
    loss: float
    slope: float
    grad: Any

    @property
    def is_finite(self) -> bool:
        """Whether the loss and the slope both are."""
        return math.isfinite(self.loss) and math.isfinite(self.slope)


def _cubic_minimum(a: Point, b: Point, lowest: float, highest: float) -> float:
    """Return where the cubic through both points is least, or else the middle of the bounds."""
    a, b = (a, b) if a.length <= b.length else (b, a)
    with np.errstate(all="ignore"):
        width = np.float64(b.length - a.length)
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
        root = np.sqrt(bend * bend - a.slope * b.slope)
        best = float(b.length - width * ((b.slope + root - bend) / (b.slope - a.slope + 2 * root)))
    if math.isnan(best) or not (a.is_finite and b.is_finite):
        return (lowest + highest) / 2
    return min(max(best, lowest), highest)


class _Search:
    def __init__(self, evaluate: Callable[[float], Point], start: Point, budget: int) -> None:
        self._evaluate, self._start = evaluate, start
        self._left, self._retreats = budget + 1, 0

    def _try(self, length: float) -> Point:
        point = self._evaluate(length)
        if point.is_finite:
            self._left -= 1
            return point
        self._retreats += 1
        self._left = max(self._left, 1) if self._retreats < _MOST_RETREATS else 0
        return point._replace(loss=math.inf)

    def _is_too_high(self, point: Point) -> bool:
        return point.loss > self._start.loss + _DECREASE * point.length * self._start.slope

    def _is_flat(self, point: Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * self._start.slope

    def bracket(self, length: float) -> list[Point]:
        """Lengthen the step. Return the answer, or two points between which a good one lies."""
        before, point, turn = self._start, self._try(length), 0
        while self._left > 0:
            if self._is_too_high(point) or (turn > 1 and point.loss >= before.loss):
                return [before, point]
            if self._is_flat(point):
                return [point]
            if point.slope >= 0:
                return [before, point]
            shortest = point.length + 0.01 * (point.length - before.length)
            length = _cubic_minimum(before, point, shortest, 10 * point.length)
            before, point, turn = point, self._try(length), turn + 1
        return [point if point.loss < self._start.loss else self._start]

    def zoom(self, ends: list[Point], narrowest: float) -> Point:
        """Shrink a bracket, and return the best point that it has held."""
        low, was_stuck = int(ends[1].loss < ends[0].loss), False
        while self._left > 0:
            left, right = sorted(end.length for end in ends)
            if right - left < narrowest:
                break
            length, margin = _cubic_minimum(ends[0], ends[1], left, right), _MARGIN * (right - left)
            is_stuck = min(right - length, length - left) < margin
            if is_stuck and (was_stuck or length in (left, right)):
                length = right - margin if right - length < length - left else left + margin
                is_stuck = False
            was_stuck, point = is_stuck, self._try(length)
            if self._is_too_high(point) or point.loss >= ends[low].loss:
                ends[1 - low] = point
                low = int(ends[1].loss < ends[0].loss)
                continue
            if self._is_flat(point):
                return point
            if point.slope * (ends[1 - low].length - ends[low].length) >= 0:
                ends[1 - low] = ends[low]
            ends[low] = point
        return ends[low]


def strong_wolfe(
    evaluate: Callable[[float], Point], start: Point, length: float, narrowest: float, budget: int
) -> Point:
    """Return a point that meets the conditions, or the best that `budget` more trials find.

    `length` is tried first. The search ends once the step is known to within `narrowest`. It backs
    away from a point whose loss or slope is not finite.
    """
    if not start.is_finite:
        return start
    search = _Search(evaluate, start, budget)
    ends = search.bracket(length)
    return ends[0] if len(ends) == 1 else search.zoom(ends, narrowest)
