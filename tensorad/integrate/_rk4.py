"""Classical Runge-Kutta, in plain ops. Its derivatives are exactly those of the steps taken."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from tensorad._core.protocols import whole_batch
from tensorad._ops.elementwise import isfinite
from tensorad._ops.families import stacked
from tensorad.integrate._dopri import in_dtype
from tensorad.integrate._equation import BAD_TIMES, Equation, Parts, direction_of

_SLACK = 1e-3  # of a step, so that rounding in the times adds none, even in float32


def _times(equation: Equation) -> list[Any]:
    """Return the times as floats, or as 0-d tensors if the caller gave tensors."""
    if equation.host_times is not None:
        direction_of(equation.host_times)
        return equation.host_times.tolist()
    t = equation.times
    gaps = t[1:] - t[:-1]
    if not whole_batch(isfinite(t).all() & ((gaps >= 0).all() | (gaps <= 0).all())).all():
        raise ValueError(BAD_TIMES)
    return list(t)


def _step(equation: Equation, y: Parts, t: Any, h: Any) -> Parts:
    def moved(length: Any, rates: Parts) -> Parts:
        return [part + in_dtype(length, part) * rate for part, rate in zip(y, rates)]

    half = h / 2
    k1 = equation.rates(y, t)
    k2 = equation.rates(moved(half, k1), t + half)
    k3 = equation.rates(moved(half, k2), t + half)
    k4 = equation.rates(moved(h, k3), t + h)
    return moved(h / 6, [a + 2 * (b + c) + d for a, b, c, d in zip(k1, k2, k3, k4)])


def solve_fixed(equation: Equation, step_size: float, max_steps: int) -> Parts:
    """Return each part at all the times."""
    intervals = list(pairwise(_times(equation)))
    lengths = [min(abs(b - a) / step_size, max_steps + 1) for a, b in intervals]
    counts = [max(1, -int((_SLACK - length) // 1)) for length in lengths]
    if sum(counts) > max_steps:
        raise RuntimeError(
            f"odeint: step_size={step_size:g} takes more than max_steps={max_steps:,} steps. Raise "
            "one of them."
        )
    states = [y := equation.start]
    for (start, stop), count in zip(intervals, counts):
        h = (stop - start) / count
        for number in range(count):
            y = _step(equation, y, start + number * h, h)
        if not all(isfinite(whole_batch(part)).all() for part in y):
            reached, lost = (x if type(x) is float else whole_batch(x).max() for x in (start, stop))
            raise RuntimeError(
                f"odeint: reached t = {reached:.9g}, but the state at {lost:.9g} is not finite. "
                "The solution diverges, or the system is too stiff for this step_size."
            )
        states.append(y)
    return [stacked(series) for series in zip(*states)]
