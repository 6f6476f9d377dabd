"""Error control: how wrong a step is, and how long the next may be.

A derivative has no `atol` to go by, and its entries may have any units. So it is judged *strictly*,
by its own size. Two kinds of derivative can never meet that. One jumps from zero, and is let pass
in a very short step. The other is only rounding error, and makes the solver turn *lenient*.
"""

from __future__ import annotations

from functools import reduce
from math import copysign, isfinite, nan, ulp
from typing import Any, NamedTuple

import numpy as np

from tensorad._core.tensor import Tensor
from tensorad._ops.elementwise import maximum
from tensorad._ops.pointwise import cast
from tensorad.integrate._dopri import in_dtype
from tensorad.integrate._equation import Parts

_SAFETY, _MOST_SHRINKING, _MOST_GROWTH = 0.9, 0.2, 10.0
_MOST_MIXED = 32  # entries; a larger array is a field or a weight, whose entries share their units
_PATIENCE = 40  # steps that are rejected only because of strictness


class Settings(NamedTuple):
    """The user's bounds on the error and on the work."""

    rtol: float
    atol: float
    max_steps: int

    @property
    def derivative_tolerance(self) -> float:
        """The relative tolerance of a derivative, in which `atol` has no units to go by."""
        return max(self.rtol, min(self.atol, 1e-3))


def sizes_of(before: Parts, after: Parts) -> Parts:
    """Return the larger magnitude of each entry at a step's two ends."""
    return [maximum(abs(old), abs(new)) for old, new in zip(before, after)]


def rounding_of(parts: Parts) -> float:
    """Return the precision of the coarsest part, which limits that of all."""
    return max(float(np.finfo(part.dtype).eps) for part in parts)


def _worst(errors: Parts, scales: Parts) -> Tensor:
    """Return the largest root mean square of a part's errors in its scales, or NaN on overflow."""
    means = [
        ((abs(error) / (scale + np.finfo(scale.dtype).tiny) + 0 * scale) ** 2).mean()
        for error, scale in zip(errors, scales)
        if error.size
    ]
    return cast(reduce(maximum, means), np.dtype(np.float64)) ** 0.5


def state_ratio(errors: Parts, sizes: Parts, rtol: Any, atol: Any) -> Tensor:
    """Return a state's error as a multiple of what the user allows."""
    return _worst(errors, [in_dtype(atol, size) + in_dtype(rtol, size) * size for size in sizes])


def derivative_ratios(errors: Parts, sizes: Parts, tolerance: Any) -> Parts:
    """Return a derivative's error as a multiple of the strict bound, and of the lenient one."""
    peaks = [size.max(initial=0) for size in sizes]
    highest, strict, lenient = reduce(maximum, peaks), [], []
    eps = rounding_of(sizes)
    for size, peak in zip(sizes, peaks):
        share = in_dtype(tolerance, size) + eps
        strict.append(share * (size if size.size <= _MOST_MIXED else peak))
        lenient.append(share * peak + eps * in_dtype(highest, size))
    return [_worst(errors, strict), _worst(errors, lenient)]


def first_size(span: float, largest: float, fastest: float) -> float:
    """Return a first step, in which the state changes by about a hundredth of its largest entry."""
    return 0.01 * min(span, largest / fastest) if largest > 0 and fastest > 0 else 1e-6 * span


class Pace:
    """Chooses the steps of one integration, and raises where it cannot go on.

    Attributes
    ----------
    t : float
        The time reached.
    """

    def __init__(
        self, subject: str, t: float, end: float, size: float, settings: Settings, extra: int = 0
    ) -> None:
        self.t, self._size, self._subject = t, size, subject
        self._max_steps, self._left = settings.max_steps, settings.max_steps + extra
        self._patience = _PATIENCE
        negligible = 0.01 * settings.derivative_tolerance * abs(end - t)
        self._shortest = max(negligible, 100 * ulp(t), 100 * ulp(end))
        self._h, self._target, self._growth = 0.0, t, _MOST_GROWTH

    def propose(self, stop: float) -> float:
        """Return the next step to try, which goes no further than `stop`."""
        t = self.t
        if not self._left:
            raise RuntimeError(
                f"odeint: {self._subject} reached only t = {t:.9g} in max_steps="
                f"{self._max_steps:,} steps, which are now {self._size:.2g} long. The system may "
                "be stiff, or diverge. Raise max_steps or the tolerances, or rescale the problem."
            )
        self._left -= 1
        if 1.01 * self._size >= abs(stop - t):
            self._target = stop
        else:
            self._target = t + copysign(max(self._size, ulp(t)), stop - t)
        self._h = self._target - t
        return self._h

    def accepts(self, ratio: float, strict: float = 0.0, lenient: float = 0.0) -> bool:
        """Judge the proposed step by its errors, and move on if those are small enough."""
        length = abs(self._h)
        if not isfinite(lenient):
            ratio = nan
        elif length > self._shortest:
            self._patience -= ratio <= 1 and lenient <= 1 < strict
            ratio = max(ratio, strict if self._patience > 0 else lenient)
        factor = _SAFETY * ratio**-0.2 if ratio else _MOST_GROWTH
        if ratio <= 1:
            size = length * min(factor, self._growth)
            was_cut_short = length < self._size and factor >= 1
            self._size = max(size, self._size) if was_cut_short else size
            self.t, self._growth = self._target, _MOST_GROWTH
            return True
        self._size = length * (factor if factor > _MOST_SHRINKING else _MOST_SHRINKING)
        self._growth = 1.0
        if self._size < 4 * ulp(self.t):
            raise RuntimeError(
                f"odeint: {self._subject} reached only t = {self.t:.9g}, where no step is short "
                "enough. It diverges there, or f or its derivative is not finite."
            )
        return False
