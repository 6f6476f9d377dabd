"""A pure right-hand side, and the compiled steps that are made of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorad._autodiff.arguments import Inputs, zeros_like
from tensorad._autodiff.forward import Carried, Tangents, carry
from tensorad._autodiff.graph import Graph
from tensorad._backend.protocol import Array, Backend
from tensorad._compiler.building import build
from tensorad._compiler.placement import Destination
from tensorad._compiler.profiling import compiling
from tensorad._compiler.recorder import Recorder
from tensorad._compiler.replay import Runner
from tensorad._compiler.tape import Tape
from tensorad._core.handle import ARRAY
from tensorad._core.mode import switch
from tensorad._core.tensor import Tensor, wrap
from tensorad._ops.creation import convert, stop_gradient
from tensorad._ops.elementwise import where
from tensorad._ops.families import filled, stacked
from tensorad._ops.pointwise import real_of
from tensorad.integrate._control import derivative_ratios, sizes_of, state_ratio
from tensorad.integrate._dopri import Step, interpolate
from tensorad.integrate._equation import Parts

Rates = Callable[[Parts, Tensor, Parts], Parts]
"""`rates(y, t, inputs)`, where `t` is in float64."""

_ALONE = switch(grad=False, readers=(), in_transform=False, raw=False, oldest=0, batches=())


def replaced(values: Sequence[Tensor], places: Sequence[int], new: Sequence[Tensor]) -> Parts:
    """Return `values` with `new` in the given places."""
    changes = dict(zip(places, new))
    return [changes.get(at, value) for at, value in enumerate(values)]


def or_zeros(parts: Sequence[Tensor | None], like: Sequence[Tensor]) -> Parts:
    """Return `parts` with zeros in place of None."""
    return [zeros_like(model) if part is None else part for part, model in zip(parts, like)]


def probe_like(part: Tensor) -> Tensor:
    """Return fixed weights near 1 that all differ, so that nothing cancels in a sum with them."""
    weights = np.random.default_rng(0).uniform(0.5, 1.5, part.shape)
    return convert("odeint", weights, part.dtype, part._backend)


class Kernel:
    """A pure function of tensors that runs on raw C-ordered arrays. Its first call compiles it."""

    def __init__(self, function: Callable[..., Parts], backend: Backend) -> None:
        self._function, self._backend = function, backend
        self._executor: Runner | None = None
        self._specs: list[Any] = []

    @property
    def is_new(self) -> bool:
        """Whether it has yet to be compiled."""
        return self._executor is None

    def _op_by_op(self, arrays: list[Array]) -> Parts:
        with _ALONE, np.errstate(all="ignore"):
            return self._function(*[wrap(array, self._backend, ARRAY) for array in arrays])

    @compiling
    def _compile(self, arrays: list[Array]) -> Runner:
        given = [wrap(array, self._backend, ARRAY) for array in arrays]
        recorder = Recorder(given)
        with _ALONE, np.errstate(all="ignore"):
            with switch(readers=(recorder,)):
                inputs: list[Any] = list(map(recorder.node_of, given))
                outputs: list[Any] = list(map(recorder.node_of, self._function(*given)))
            if recorder.refusal is not None:
                raise RuntimeError(f"odeint: cannot compile a step, because {recorder.refusal}.")
            self._specs = [(node.shape, node.dtype) for node in outputs]
            places = [Destination(len(inputs) + at, False) for at in range(len(outputs))]
            return build("auto", Tape(recorder.builder.nodes, inputs, outputs), places)

    def __call__(self, arrays: list[Array]) -> list[Array]:
        if self._executor is None:
            self._executor = self._compile(arrays)
        empty = self._backend.empty
        results = [empty(shape, dtype) for shape, dtype in self._specs]
        if self._executor.run(arrays + results):
            return results
        # A guard has failed, as for an index out of range. The ops raise the user's error.
        return [self._backend.copy(result._value()) for result in self._op_by_op(arrays)]


class System:
    """The rates of a state with `count` parts, of which those after `primals` are tangents.

    A *block* is a part at the end of a step, its rate there and its bulge in that step, stacked.
    """

    def __init__(self, rates: Rates, count: int, primals: int, backend: Backend) -> None:
        self.rates, self.count, self.primals, self.backend = rates, count, primals, backend
        self.step = Kernel(partial(_step, rates, count, primals), backend)
        """From `[t, h, rtol, atol, tolerance]`, the blocks and the inputs, to errors and blocks."""
        self._adjoints: dict[tuple[int, ...], Kernel] = {}
        self._tangents: dict[tuple[int, ...], System] = {}

    def adjoint_step(self, wanted: tuple[int, ...]) -> Kernel:
        """Return a step of the adjoint equation, inside one step of the solution.

        Its state is the cotangents of the parts and of the `wanted` inputs. It goes from `[t, h,
        tolerance, start, length]`, that state, the blocks at both ends and the inputs, to the
        error and the new state.
        """
        step = partial(_adjoint_step, self.rates, self.count, wanted)
        return self._adjoints.setdefault(wanted, Kernel(step, self.backend))

    def with_tangents(self, moving: tuple[int, ...]) -> System:
        """Return the system with the tangents of its parts, and of the `moving` inputs, added.

        Its last part is a sensor, which sums the rates' slope in a direction that has all of those
        inputs. A tangent in one entry of a schedule is a pulse, which long steps would miss. The
        sensor feels each such pulse, and keeps the steps short enough.
        """
        rates = partial(_with_tangents, self.rates, self.count, moving)
        system = System(rates, 2 * self.count + 1, self.primals, self.backend)
        return self._tangents.setdefault(moving, system)


def _step(rates: Rates, count: int, primals: int, clock: Tensor, *rest: Tensor) -> Parts:
    (t, h, rtol, atol, tolerance), blocks, inputs = clock, rest[:count], list(rest[count:])
    y, first = ([block[row] for block in blocks] for row in range(2))
    step = Step(lambda y, t: rates(y, t, inputs), y, first, t, h)
    errors, sizes = step.errors(), sizes_of(y, step.end)
    ratios = [state_ratio(errors[:primals], sizes[:primals], rtol, atol)]
    if count > primals:
        ratios += derivative_ratios(errors[primals:], sizes[primals:], tolerance)
    return [stacked(ratios), *map(stacked, zip(step.end, step.last, step.bulges()))]


def _varied(
    rates: Rates, y: Parts, t: Tensor, inputs: Parts, places: Sequence[int]
) -> tuple[Callable[[Parts], Parts], Inputs]:
    """Return the rates as a function of the parts and some inputs, and its argument."""

    def call(varied: Parts) -> Parts:
        return rates(varied[: len(y)], t, replaced(inputs, places, varied[len(y) :]))

    return call, Inputs("odeint", {"y": [*y, *[inputs[at] for at in places]]}, "fc")


def _with_tangents(
    rates: Rates, count: int, moving: tuple[int, ...], y: Parts, t: Tensor, inputs: Parts
) -> Parts:
    own, y, tangents = inputs[: len(inputs) - len(moving)], y[:count], y[count:-1]

    def pushed(directions: Sequence[Tensor | None]) -> Carried:
        call = _varied(rates, y, t, own, moving)
        return carry("odeint", Tangents(), *call, directions, kinds="fc")

    carried, sensed = pushed(tangents + inputs[len(own) :]), filled(0, (), t)
    if sum(own[at].size for at in moving) > 1:
        generic = [probe_like(own[at]) * where(own[at] == 0, 1, own[at]) for at in moving]
        for slope in pushed([*[None] * count, *generic]).marks:
            if slope is not None:
                sensed = sensed + real_of(probe_like(slope) * slope).sum()
    return [*carried.values, *or_zeros(carried.marks, carried.values), stop_gradient(sensed)]


def _adjoint_step(
    rates: Rates, count: int, wanted: tuple[int, ...], clock: Tensor, *rest: Tensor
) -> Parts:
    (t, h, tolerance, start, length), size = clock, count + len(wanted)
    state, inputs = list(rest[:size]), list(rest[size + 2 * count :])
    pairs = zip(rest[size : size + count], rest[size + count :])
    ends = [(before[0], before[1], *after) for before, after in pairs]

    def pulled(cotangents: Parts, t: Tensor) -> Parts:
        y = [interpolate((t - start) / length, length, *end) for end in ends]
        graph = Graph("odeint", *_varied(rates, y, t, inputs, wanted), kinds="fc")
        return [-part for part in or_zeros(graph.pull(cotangents[:count], True), cotangents)]

    step = Step(pulled, state, pulled(state, t), t, h)
    ratios = derivative_ratios(step.errors(), sizes_of(state, step.end), tolerance)
    return [stacked(ratios), *step.end]
