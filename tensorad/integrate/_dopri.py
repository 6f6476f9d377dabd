"""The Dormand-Prince 5(4) pair: one step, and its interpolant.

The coefficients are those of Dormand and Prince (1980), and Shampine's (1986) for the interpolant.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorad._core.tensor import Tensor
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
        self._slopes = [first]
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


def interpolate(fraction: Any, h: Any, y0: Any, k0: Any, y1: Any, k1: Any, bulge: Any) -> Any:
    """Return a part at `fraction` of a step, to fourth order. It is exact at both ends."""
    s, h = in_dtype(fraction, y0), in_dtype(h, y0)
    r = 1 - s
    inner = (r - s) * (y0 - y1) + h * (r * k0 - s * k1) + s * r * bulge
    return r * y0 + s * y1 + s * r * inner
