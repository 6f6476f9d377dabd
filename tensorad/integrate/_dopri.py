"""The Dormand-Prince 5(4) pair: one step, its interpolant, and the choice of the next step.

The coefficients are those of Dormand and Prince (1980), and Shampine's (1986) for the interpolant.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import copysign, ulp
from typing import Any, NamedTuple

import numpy as np

from tensorad._core.tensor import Tensor
from tensorad._ops.elementwise import maximum
from tensorad._ops.families import total
from tensorad._ops.pointwise import cast
from tensorad.integrate._equation import Parts

_STAGES = [
    (1 / 5, [1 / 5]),
    (3 / 10, [3 / 40, 9 / 40]),
    (4 / 5, [44 / 45, -56 / 15, 32 / 9]),
    (8 / 9, [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729]),
    (1, [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656]),
    (1, [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84]),
]
_ERROR = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]
_BULGE = [
    -12715105075 / 11282082432, 0, 87487479700 / 32700410799, -10690763975 / 1880347072,
    701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423,
]  # fmt: skip

_SAFETY, _MOST_SHRINKING, _MOST_GROWTH = 0.9, 0.2, 10.0


class Settings(NamedTuple):
    """The user's bounds on the error and on the work."""

    rtol: float
    atol: float
    max_steps: int

    @property
    def derivative_tolerance(self) -> float:
        """The relative tolerance of a derivative, in which `atol` has no units to go by."""
        return max(self.rtol, min(self.atol, 1e-3))


def in_dtype(number: Any, like: Any) -> Any:
    """Return a time or a length of time such that it does not widen the dtype of `like`."""
    if type(number) is float:
        return number
    dtype = np.finfo(like.dtype).dtype
    return cast(number, dtype) if isinstance(number, Tensor) else number.astype(dtype)


class Step:
    """One step of length `h` from `y` at time `t`, where the rates are `first`.

    Attributes
    ----------
    end, last
        The new state, and the rates there.
    """

    def __init__(
        self, rates: Callable[[Parts, Any], Parts], y: Parts, first: Parts, t: Any, h: Any
    ) -> None:
        self._start, self._slopes = y, [first]
        self._lengths = [in_dtype(h, part) for part in y]
        for fraction, weights in _STAGES:
            self.end = [part + change for part, change in zip(y, self._combined(weights))]
            self._slopes.append(rates(self.end, t + fraction * h))
        self.last = self._slopes[-1]

    def _combined(self, weights: Sequence[float]) -> Parts:
        return [
            h * total(*[weight * k for weight, k in zip(weights, slopes) if weight])
            for h, slopes in zip(self._lengths, zip(*self._slopes))
        ]

    def errors(self) -> Parts:
        """Return the estimate of the step's error."""
        return self._combined(_ERROR)

    def bulges(self) -> Parts:
        """Return what `interpolate` needs beside the two ends."""
        return self._combined(_BULGE)

    def ratio(self, errors: Parts, rtol: Any, atol: Any) -> Tensor:
        """Return the error as a multiple of what the user allows."""
        scales = [
            in_dtype(atol, new) + in_dtype(rtol, new) * maximum(abs(old), abs(new))
            for old, new in zip(self._start, self.end)
        ]
        return worst_ratio(errors, scales)


def worst_ratio(errors: Parts, scales: Parts) -> Tensor:
    """Return the largest root mean square of a part's errors in its scales.

    It is NaN if a scale has overflowed.
    """
    means = [
        ((abs(error) / (scale + np.finfo(scale.dtype).tiny) + 0 * scale) ** 2).mean()
        for error, scale in zip(errors, scales)
        if error.size
    ]
    return cast(reduce(maximum, means), np.dtype(np.float64)) ** 0.5


def interpolate(fraction: Any, h: Any, y0: Any, k0: Any, y1: Any, k1: Any, bulge: Any) -> Any:
    """Return a part at `fraction` of a step, to fourth order. It is exact at both ends."""
    s, h = in_dtype(fraction, y0), in_dtype(h, y0)
    r = 1 - s
    inner = (r - s) * (y0 - y1) + h * (r * k0 - s * k1) + s * r * bulge
    return r * y0 + s * y1 + s * r * inner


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

    def __init__(self, subject: str, t: float, size: float, max_steps: int, extra: int = 0) -> None:
        self.t, self._size, self._subject = t, size, subject
        self._max_steps, self._left = max_steps, max_steps + extra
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

    def accepts(self, ratio: float) -> bool:
        """Judge the proposed step by its error, and move on if that is small enough."""
        length = abs(self._h)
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
