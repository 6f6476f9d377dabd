"""The derivatives of a solve, each of which is a solve or an adjoint again.

A tangent solves the system extended by its tangents. The adjoint is a Jacobian's transpose, so its
own derivatives are gradients of that tangent. This closes the family, to any order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tensorad._autodiff.arguments import Inputs
from tensorad._autodiff.attach import Rules, attach
from tensorad._autodiff.batching import together
from tensorad._autodiff.graph import Graph
from tensorad._autodiff.holder import has_derivative
from tensorad._core.tensor import Tensor
from tensorad._ops.families import filled, padded, total
from tensorad.integrate._control import Settings
from tensorad.integrate._dopri import in_dtype
from tensorad.integrate._equation import Parts
from tensorad.integrate._solve import Adjoint, Solve
from tensorad.integrate._system import System, or_zeros, replaced

Pull = Callable[[Parts, list[int], Parts], Parts]
"""`pull(operands, places, cotangents)` gives the cotangents of the operands in those places."""

Push = Callable[[Parts, dict[int, Tensor]], Parts]
"""`push(operands, tangents)` gives the tangents of the results, from some operands' by place."""


def _moving(operands: Parts) -> list[int]:
    return [at for at, operand in enumerate(operands) if has_derivative(operand)]


def _with_rules(values: Parts, operands: Parts, pull: Pull, push: Push) -> Parts:
    if not (places := _moving(operands)):
        return values
    fixed = [at for at in range(len(operands)) if at not in places]

    def whole(arguments: Parts, residuals: Parts) -> Parts:
        found = dict(zip(places + fixed, arguments + residuals))
        return [found[at] for at in range(len(found))]

    rules = Rules(
        lambda arguments, residuals, seeds: pull(whole(arguments, residuals), places, seeds),
        lambda arguments, rest, seeds: push(whole(arguments, rest), dict(zip(places, seeds))),
    )
    return attach("odeint", rules, values, *[[operands[at] for at in p] for p in (places, fixed)])


def solved(system: System, settings: Settings, operands: Parts) -> Parts:
    """Return each part at all the times, from the first state, the inputs and the times."""
    solve = Solve(system, settings, keeps=bool(_moving(operands)))
    pull, push = partial(_pulled, solve), partial(_pushed, solve)
    return _with_rules(solve.results(operands), operands, pull, push)


def _pushed(solve: Solve, operands: Parts, tangents: dict[int, Tensor]) -> Parts:
    system, count = solve.system, solve.system.count
    y0, inputs, times = operands[:count], operands[count:-1], operands[-1]
    first = or_zeros([tangents.get(at) for at in range(count)], y0)
    if (shifts := tangents.get(len(operands) - 1)) is not None:
        rates = system.rates(y0, times[0], inputs)
        first = [part - in_dtype(shifts[0], rate) * rate for part, rate in zip(first, rates)]
    moving = tuple([at for at in range(len(inputs)) if count + at in tangents])
    sensor = filled(0, (), times)
    extended = [*y0, *first, sensor, *inputs, *[tangents[count + at] for at in moving], times]
    both = solved(system.with_tangents(moving), solve.settings, extended)[:-1]
    if shifts is None:
        return both[count:]
    rates = together(
        times.size,
        lambda at: system.rates(list(at[:-1]), at[-1], inputs),
        [*both[:count], times],
        [True] * (count + 1),
    )
    return [
        part + padded(in_dtype(shifts, rate), rate.ndim - 1) * rate
        for part, rate in zip(both[count:], rates)
    ]


def _bent(
    solve: Solve, operands: Parts, seeds: Parts, along: dict[int, Tensor], places: Sequence[int]
) -> tuple[Parts, Parts]:
    """Return the gradient of the solve's tangent `along`, weighted by `seeds`, and that tangent."""
    chosen = [operands[at] for at in places]
    graph = Graph(
        "odeint",
        lambda varied: _pushed(solve, replaced(operands, places, varied), along),
        Inputs("odeint", {"operands": chosen}, "fc"),
        kinds="fc",
    )
    return or_zeros(graph.pull(seeds, is_last=True), chosen), graph.outputs


def _pulled(solve: Solve, operands: Parts, wanted: list[int], seeds: Parts) -> Parts:
    cut = len(operands)

    def pull(both: Parts, places: list[int], cotangents: Parts) -> Parts:
        own, along = [at for at in places if at < cut], dict(zip(wanted, cotangents))
        of_operands, of_seeds = _bent(solve, both[:cut], both[cut:], along, own)
        return of_operands + [of_seeds[at - cut] for at in places if at >= cut]

    def push(both: Parts, tangents: dict[int, Tensor]) -> Parts:
        operands, seeds, terms = both[:cut], both[cut:], []
        if along := {at: tangent for at, tangent in tangents.items() if at < cut}:
            terms.append(_bent(solve, operands, seeds, along, wanted)[0])
        if len(along) < len(tangents):
            changes = or_zeros([tangents.get(at) for at in range(cut, len(both))], seeds)
            terms.append(_pulled(solve, operands, wanted, changes))
        return [total(*parts) for parts in zip(*terms)]

    both = operands + seeds
    return _with_rules(Adjoint(solve, wanted).results(both), both, pull, push)
