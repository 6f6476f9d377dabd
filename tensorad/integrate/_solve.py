"""A whole solve as one op, and its adjoint as another. Each is a loop around a compiled step.

So an enclosing `ta.compile` records one node, however many steps there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import apply
from tensorad._core.op import Op, Spec
from tensorad._core.tensor import Tensor
from tensorad._ops.families import examples, stacked
from tensorad.integrate._control import Pace, Settings, first_size
from tensorad.integrate._dopri import interpolate
from tensorad.integrate._equation import Parts, direction_of
from tensorad.integrate._system import System


class _Taken(NamedTuple):
    """An accepted step, with the blocks at its two ends."""

    start: float
    stop: float
    before: list[Array]
    after: list[Array]


class _Loop(Op):
    """An op that gives a list of results, and runs one example at a time under `vmap`."""

    is_guard = True  # it may raise

    def specs(self, operands: Sequence[Any]) -> list[Spec]:
        raise NotImplementedError

    def fill(self, backend: Backend, results: Sequence[Array], operands: list[Array]) -> None:
        raise NotImplementedError

    def results(self, operands: Sequence[Tensor]) -> Parts:
        """Apply the op."""
        made = apply(self, *operands)
        return made if self.outputs > 1 else [made]

    def infer(self, *operands: Any) -> Any:
        return self.specs(operands) if self.outputs > 1 else self.specs(operands)[0]

    def compute(self, backend: Backend, out: Any, *operands: Array) -> None:
        with np.errstate(all="ignore"):
            arrays = list(map(backend.contiguous, operands))
            self.fill(backend, out if self.outputs > 1 else [out], arrays)

    def batch(self, size: int, operands: Sequence[Any], batched: Sequence[bool]) -> Any:
        if not size:
            raise ValueError("odeint: got an empty batch of directions.")
        rows = [self.results(each) for each in examples(size, operands, batched)]
        batches = list(map(stacked, zip(*rows)))
        return batches if self.outputs > 1 else batches[0]


class Solve(_Loop):
    """From the first state, the inputs and the times, to each part at all the times.

    With `keeps`, it holds the steps of its last run for the adjoint.
    """

    def __init__(self, system: System, settings: Settings, keeps: bool) -> None:
        self.name, self.outputs = "odeint", system.count
        self.system, self.settings, self._keeps = system, settings, keeps
        self._last: tuple[list[Array], list[_Taken]] | None = None

    def specs(self, operands: Sequence[Any]) -> list[Spec]:
        return [((*operands[-1].shape, *y.shape), y.dtype) for y in operands[: self.outputs]]

    def fill(self, backend: Backend, results: Sequence[Array], operands: list[Array]) -> None:
        times = backend.to_host(operands[-1])
        steps = self._walk(operands, times)
        if self._keeps:  # copies, since a plan overwrites its buffers
            self._last = list(map(backend.copy, operands)), steps
        if steps:
            _read_off(backend, steps, times, results)
        else:
            for result, part in zip(results, operands):
                result[...] = part

    def steps_for(self, operands: list[Array], times: np.ndarray) -> list[_Taken]:
        """Return every step of the solve. They are taken again if another solve has run since."""
        last = self._last
        if last is not None and all((a == b).all() for a, b in zip(last[0], operands)):
            return last[1]
        return self._walk(operands, times)

    def blocks_at(self, y: Sequence[Array], t: float, inputs: list[Array]) -> list[Array]:
        """Return the blocks of a state. A step of no length finds its rates."""
        backend = self.system.backend
        blocks = [backend.empty((3, *part.shape), part.dtype) for part in y]
        for block, part in zip(blocks, y):
            block.fill(0)
            block[0] = part
        clock = backend.from_host(np.array([t, 0.0, 1.0, 1.0, 1.0]))
        return self.system.step([clock, *blocks, *inputs])[1:]

    def _walk(self, operands: list[Array], times: np.ndarray) -> list[_Taken]:
        """Return the accepted steps: all if they are kept, or else those that hold a time."""
        sign, due = direction_of(times), times.tolist()
        backend, step = self.system.backend, self.system.step
        tolerances = *self.settings[:2], self.settings.derivative_tolerance
        if (end := due[-1]) == due[0]:
            return []
        inputs = operands[self.outputs : -1]
        blocks = self.blocks_at(operands[: self.outputs], due[0], inputs)
        largest, fastest = (
            max([float(abs(b[row]).max()) for b in blocks[: self.system.primals] if b.size])
            for row in (0, 1)
        )
        size = first_size(abs(end - due[0]), largest, fastest)
        pace, steps, served = Pace("the solution", due[0], end, size, self.settings), [], 0
        while (t := pace.t) != end:
            clock = backend.from_host(np.array([t, pace.propose(end), *tolerances]))
            ratios, *after = step([clock, *blocks, *inputs])
            if pace.accepts(*_numbers(backend, ratios)):
                if self._keeps or sign * due[served] <= sign * pace.t:
                    steps.append(_Taken(t, pace.t, blocks, after))
                    while served < len(due) - 1 and sign * due[served] <= sign * pace.t:
                        served += 1
                blocks = after
        return steps


def _numbers(backend: Backend, vector: Array) -> list[float]:
    return (vector if backend is CPU else backend.to_host(vector)).tolist()


def _read_off(
    backend: Backend, steps: list[_Taken], times: np.ndarray, results: Sequence[Array]
) -> None:
    """Write the interpolant's value at each time."""
    starts, stops = np.array([step[:2] for step in steps]).T
    sign = np.sign(stops[0] - starts[0])
    holders = np.searchsorted(sign * stops, sign * times)
    used, which = np.unique(holders, return_inverse=True)
    lengths = (stops - starts)[holders]
    fractions = (times - starts[holders]) / lengths
    rows = [backend.from_host(3 * which + row) for row in range(3)]
    for at, result in enumerate(results):
        before = backend.xp.concatenate([steps[number].before[at] for number in used])
        after = backend.xp.concatenate([steps[number].after[at] for number in used])
        column = (-1, *[1] * (result.ndim - 1))
        result[...] = interpolate(
            *[backend.from_host(vector.reshape(column)) for vector in (fractions, lengths)],
            *[before[row] for row in rows[:2]],
            *[after[row] for row in rows],
        )


class Adjoint(_Loop):
    """From the operands of a solve and its results' cotangents, to those of the `wanted` operands.

    It integrates the adjoint equation backwards along the solution's interpolant, with an error
    control of its own. The steps that suit a solution need not suit its derivative: at rest, a
    solution allows steps of any length.
    """

    def __init__(self, solve: Solve, wanted: Sequence[int]) -> None:
        self.name, self.outputs = "odeint adjoint", len(wanted)
        self._solve, self._wanted = solve, wanted

    def specs(self, operands: Sequence[Any]) -> list[Spec]:
        return [(operands[at].shape, operands[at].dtype) for at in self._wanted]

    def fill(self, backend: Backend, results: Sequence[Array], operands: list[Array]) -> None:
        count = self._solve.outputs
        operands, seeds = operands[:-count], operands[-count:]
        if not all(backend.xp.isfinite(seed).all() for seed in seeds):  # the loss's fault, not ours
            for result in results:
                result.fill(np.nan)
            return
        times, last = backend.to_host(operands[-1]), len(operands) - 1
        steps = self._solve.steps_for(operands, times)
        places = [*range(count), *[at for at in self._wanted if count <= at < last]]
        state = [backend.empty(operands[at].shape, operands[at].dtype) for at in places]
        for part in state:
            part.fill(0)
        inputs, wanted = operands[count:-1], tuple([at - count for at in places[count:]])
        state = self._walk_back(state, seeds, steps, times.tolist(), inputs, wanted)
        found = dict(zip(places, state))
        for at, result in zip(self._wanted, results):
            if at == last:
                result[...] = self._of_times(operands, seeds, steps, times, state)
            else:
                result[...] = found[at]

    def _walk_back(
        self,
        state: list[Array],
        seeds: list[Array],
        steps: list[_Taken],
        times: list[float],
        inputs: list[Array],
        wanted: tuple[int, ...],
    ) -> list[Array]:
        system, settings = self._solve.system, self._solve.settings
        step, tolerance = system.adjoint_step(wanted), settings.derivative_tolerance
        span, forced = abs(times[-1] - times[0]), len(steps) + len(times)
        pace = Pace("the gradient, going back,", times[-1], times[0], span, settings, forced)
        steps = list(steps)
        for at in reversed(range(len(times))):
            while (t := pace.t) != (due := times[at]):
                start, stop, before, after = steps[-1]
                h = pace.propose(max(due, start) if start < stop else min(due, start))
                clock = system.backend.from_host(np.array([t, h, tolerance, start, stop - start]))
                ratios, *moved = step([clock, *state, *before, *after, *inputs])
                if pace.accepts(0.0, *_numbers(system.backend, ratios)):
                    state = moved
                    if pace.t == start:
                        steps.pop()
            for part, seed in zip(state, seeds):
                part += seed[at]
        return state

    def _of_times(
        self,
        operands: list[Array],
        seeds: list[Array],
        steps: list[_Taken],
        times: np.ndarray,
        first: list[Array],
    ) -> Array:
        """A later time moves its state along the rates. A later start moves all of them back."""
        backend, count = self._solve.system.backend, len(seeds)
        states = [backend.empty(seed.shape, seed.dtype) for seed in seeds]
        if steps:
            _read_off(backend, steps, times, states)
        slopes = np.zeros(len(times))
        for at, t in enumerate(times.tolist()):
            y = [state[at] for state in states] if steps else operands[:count]
            blocks = self._solve.blocks_at(y, t, operands[count:-1])
            for block, seed, whole in zip(blocks, seeds, first):
                cotangent = seed[at] if at else seed[0] - whole
                slopes[at] += complex((cotangent * block[1]).sum()).real
        return backend.from_host(slopes)
