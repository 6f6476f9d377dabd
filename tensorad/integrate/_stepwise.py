"""Dormand-Prince op by op, for a function that has no program. Derivatives go through its steps.

A step that suits the solution need not suit its derivative: at rest, a solution allows steps of any
length. So each step is also judged by the derivative of its error estimate.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tensorad._autodiff.holder import has_derivative
from tensorad._autodiff.reverse import by_serial, sweep
from tensorad._backend.cpu import CPU
from tensorad._core.mode import no_grad
from tensorad._core.node import Node, ancestors, next_serial
from tensorad._core.protocols import whole_batch
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import constant
from tensorad._ops.families import padded
from tensorad._ops.shape import concatenate
from tensorad.integrate._control import (
    Pace,
    Settings,
    derivative_ratios,
    first_size,
    rounding_of,
    sizes_of,
    state_ratio,
)
from tensorad.integrate._dopri import Step, in_dtype, interpolate
from tensorad.integrate._equation import Equation, Parts, direction_of, handles
from tensorad.integrate._system import probe_like


def refuse_batches(tensors: Parts) -> None:
    """Raise if any of these differs by example."""
    if any(tensor._batch() for tensor in tensors):
        raise TypeError(
            "odeint: the adaptive solver cannot run under vmap, since each example would take "
            'other steps. Solve the whole batch as one state, or use method="rk4".'
        )


def _magnitudes(tensor: Tensor) -> np.ndarray:
    whole = whole_batch(tensor)
    return np.abs(whole._backend.to_host(whole._value()).reshape(-1))


def _tangents(mark: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, Tensor]]:
    """Yield the tensors in a level's mark, and the tangents of those, each after where it is."""
    if isinstance(mark, tuple | list):
        for at, item in enumerate(mark):
            yield from _tangents(item, (*path, at))
    elif isinstance(mark, Tensor):
        yield path, mark
        for key, inner in (mark._marks or {}).items():
            if key.is_level and key.running and not key.batches:
                yield from _tangents(inner, (*path, key))


class _Sensitivity:
    """Follows how large the solution's derivatives are, and how wrong a step would make them."""

    def __init__(self, tolerance: float, parts: Parts) -> None:
        self._tolerance = max(tolerance, rounding_of(parts))
        self._probes = list(map(probe_like, parts))
        self._slopes: dict[Node, np.ndarray] = {}  # the largest that an accepted step has had
        self._tried = self._slopes

    def _of(self, parts: Parts, since: int) -> dict[Any, np.ndarray]:
        """Return the magnitudes of the parts' tangents, and of their slope in each earlier node."""
        found = {path: x for path, x in _tangents(parts, ()) if len(path) > 1}
        seeds = {x._node: probe for x, probe in zip(parts, self._probes) if x._node is not None}
        inner: list[Node] = [node for node in ancestors(seeds, since) if node.serial > since]
        inner.sort(key=by_serial, reverse=True)
        with suppress(TypeError):  # a primitive needs no rule, if no gradient is ever asked for
            slopes = sweep(seeds, inner, create_graph=False, retire=None, frozen=True)
            found |= {node: slope for node, slope in slopes.items() if node.serial < since}
        return {key: _magnitudes(x) for key, x in found.items()}

    def ratios(self, ends: Parts, errors: Parts, since: int) -> list[float]:
        """Return the strict and the lenient ratio of a step whose nodes come after `since`."""
        sizes, wrong = self._of(ends, since), self._of(errors, since)
        for node in sizes.keys() & self._slopes.keys():  # a tangent has all the steps in it already
            sizes[node] = np.maximum(sizes[node], self._slopes[node])
        self._tried = {key: size for key, size in sizes.items() if isinstance(key, Node)}
        # A derivative that is not finite stays so, and is for its user to see.
        pairs = [(wrong[key], sizes[key]) for key in wrong if key in sizes]
        pairs = [pair for pair in pairs if pair[0].size and np.isfinite(sum(pair)).all()]
        if not pairs:
            return []
        of_errors, of_sizes = ([constant(x, CPU) for x in arrays] for arrays in zip(*pairs))
        return [ratio.item() for ratio in derivative_ratios(of_errors, of_sizes, self._tolerance)]

    def accept(self) -> None:
        """Note that the step last judged has been taken."""
        self._slopes = self._tried


def solve_stepwise(equation: Equation, settings: Settings) -> Parts:
    """Return each part at all the times."""
    times, y = equation.times.numpy(), equation.start
    sign, origin, end = direction_of(times), float(times[0]), float(times[-1])
    # The steps move with the first time, and the others move along the interpolant.
    shift = equation.times[0] - origin if has_derivative(equation.times) else 0.0
    offsets = equation.times - shift
    rates = equation.rates(y, origin + shift)
    refuse_batches(rates)
    if origin == end:
        return [
            part + padded(in_dtype(offsets - origin, part), part.ndim) * rate
            for part, rate in zip(y, rates)
        ]

    largest, fastest = (max(_magnitudes(x).max(initial=0).item() for x in xs) for xs in (y, rates))
    size = first_size(abs(end - origin), largest, fastest)
    pace = Pace("the solution", origin, end, size, settings)
    sensitivity = _Sensitivity(settings.derivative_tolerance, y)
    rows, served = [], 0
    while (t := pace.t) != end:
        h, since = pace.propose(end), next_serial()
        with np.errstate(over="ignore", invalid="ignore"):  # such a step is rejected
            if any(rate._node is not None for rate in rates):  # so that the step's nodes are whole
                rates = equation.rates(y, t + shift)
            step = Step(equation.rates, y, rates, t + shift, h)
            refuse_batches(errors := step.errors())
            with no_grad():
                ratios = [state_ratio(errors, sizes_of(y, step.end), *settings[:2]).item()]
            if ratios[0] <= 1 and has_derivative(errors):
                ratios += sensitivity.ratios(step.end, errors, since)
        if not pace.accepts(*ratios):
            continue
        sensitivity.accept()
        if (reached := int(np.searchsorted(sign * times, sign * pace.t, "right"))) > served:
            fractions = (offsets[served:reached] - t) / h
            ends = zip(y, rates, step.end, step.last, step.bulges())
            rows.append([interpolate(padded(fractions, e[0].ndim), h, *e) for e in ends])
            served = reached
        y, rates = handles(step.end), step.last
    return [concatenate(pieces) for pieces in zip(*rows)]
