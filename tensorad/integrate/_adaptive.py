"""Gives an adaptive solve its compiled steps, or has it run op by op."""

from __future__ import annotations

from functools import lru_cache

from tensorad._compiler.stats import CompileStats
from tensorad._core.handle import WEAK
from tensorad._core.mode import current_mode
from tensorad._core.tensor import snapshot
from tensorad.integrate._control import Settings
from tensorad.integrate._equation import Equation, Parts
from tensorad.integrate._rules import solved
from tensorad.integrate._stepwise import refuse_batches, solve_stepwise
from tensorad.integrate._system import System
from tensorad.integrate._trace import Program, Untraceable, trace

_MOST_SYSTEMS = 32
_MOST_REASONS = 32


@lru_cache(_MOST_SYSTEMS)
def _system_of(program: Program) -> System:
    count = len(program.results)
    return System(program.rates, count, count, program.backend)


def solve_adaptive(equation: Equation, settings: Settings, stats: CompileStats) -> Parts:
    """Return each part at all the times, and count how the solve was served."""
    refuse_batches([*equation.start, equation.times])
    try:
        if any(reader.inspects for reader in current_mode().readers):
            raise Untraceable("detect_anomaly() must see every op")
        program, inputs = trace(equation)
    except Untraceable as obstacle:
        reason = str(obstacle)
    else:
        system = _system_of(program)
        stats.recordings += system.step.is_new
        stats.replays += not system.step.is_new
        name = equation.backend.name
        inputs = [snapshot(x).to(name) if x._kind == WEAK else x for x in inputs]
        return solved(system, settings, [*equation.start, *inputs, equation.times])
    stats.eager_calls += 1
    if reason not in stats.reasons:
        stats.reasons[:] = [*stats.reasons, reason][-_MOST_REASONS:]
    return solve_stepwise(equation, settings)
