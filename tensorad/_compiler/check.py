"""`check=True`: every replay beside an eager call from the same state."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np

from tensorad._compiler import journal
from tensorad._compiler.arguments import Arguments
from tensorad._compiler.plan import MISS, Plan
from tensorad._core.tensor import Tensor
from tensorad._core.tree import flatten, paths
from tensorad._ops.views import root_of

Outcome = dict[str, np.ndarray]


def _host(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else np.array(value)


def _agree(replayed: np.ndarray, eager: np.ndarray) -> bool:
    """Whether two values differ by no more than the order of their sums explains."""
    if (replayed.shape, replayed.dtype) != (eager.shape, eager.dtype):
        return False
    if eager.dtype.kind not in "fc":
        return np.array_equal(replayed, eager)
    tolerance = np.sqrt(np.finfo(eager.dtype).eps)
    largest = np.abs(eager[np.isfinite(eager)]).max(initial=0)
    return np.allclose(replayed, eager, rtol=tolerance, atol=tolerance * largest, equal_nan=True)


def _difference(replayed: np.ndarray, eager: np.ndarray) -> str:
    if (replayed.shape, replayed.dtype) != (
        eager.shape,
        eager.dtype,
    ) or eager.dtype.kind not in "biufc":
        forms = [f"{array.dtype}{list(array.shape)}" for array in (replayed, eager)]
        return f": {forms[0]} against {forms[1]}"
    with np.errstate(all="ignore"):
        gaps = np.abs(replayed.astype(complex) - eager)[replayed != eager]
    largest = np.abs(eager[np.isfinite(eager)].astype(complex)).max(initial=0)
    return f", by up to {np.fmax.reduce(gaps):.3g} among values of up to {largest:.3g}"


class _State:
    """The tensors, arrays and variables that a call may change, each with a name."""

    def __init__(self, plan: Plan, arguments: Arguments) -> None:
        environment = plan.environment
        named = {f"input {at}": value for at, value in enumerate(arguments.inputs)}
        for key, tensor in environment.tensors.items():
            named[f"{environment.labels[key]} (tensor {len(named)})"] = tensor
        self._tensors = {n: root_of(v) for n, v in named.items() if isinstance(v, Tensor)}
        self._arrays = {n: v for n, v in named.items() if isinstance(v, np.ndarray)}
        self._variables = [variable for variable, _, _ in plan.effects.assigned]

    def saved(self) -> Callable[[], None]:
        """Return a function that puts everything back as it is now."""
        tensors = list(self._tensors.values())
        tensors += [root_of(tensor._grad) for tensor in tensors if tensor._grad is not None]
        # Holding a tensor's array makes a replay write to a copy of it.
        before = [(tensor, tensor._array, tensor._grad) for tensor in tensors]
        contents = [(a, a.copy()) for a in self._arrays.values() if a.flags.writeable]
        values = [variable.get() for variable in self._variables]

        def restore() -> None:
            for tensor, array, grad in before:
                tensor._replace(array)
                tensor._grad = grad
            for array, content in contents:
                array[...] = content
            for variable, value in zip(self._variables, values):
                variable.set(value)

        return restore

    def outcome(self, result: Any) -> Outcome:
        """Return copies of all that a call has left."""
        trees = {"its result": result, **self._tensors, **self._arrays}
        trees |= {f"the grad of {name}": tensor._grad for name, tensor in self._tensors.items()}
        trees |= {f"variable {n} ({v.key})": v.get() for n, v in enumerate(self._variables)}
        left: Outcome = {}
        for name, tree in trees.items():
            leaves, structure = flatten(tree)
            left.update(zip(paths(structure, name), map(_host, leaves)))
        return left


def _disagreement(replayed: Outcome, eager: Outcome) -> str | None:
    for name in {**replayed, **eager}:
        if name not in replayed or name not in eager:
            return f"{name}, which only one of them has"
        if not _agree(replayed[name], eager[name]):
            return name + _difference(replayed[name], eager[name])
    return None


def checked_replay(plan: Plan, arguments: Arguments, function: Callable[..., Any]) -> Any:
    """Replay, undo that, call `function`, and return its result unless the two differ.

    No tolerance suits a value that is all rounding error, such as a sum that cancels. So where the
    two differ, the recorded ops are run one by one, which rounds as eager code does, and decide.
    """
    state = _State(plan, arguments)
    to_start = state.saved()
    if (result := plan(arguments)) is MISS:
        return MISS
    replayed = state.outcome(result)
    to_start()
    journal.rewind()
    result = function(*arguments.args, **arguments.kwargs)
    eager = state.outcome(result)
    if (where := _disagreement(replayed, eager)) is None:
        return result

    to_end, literal = state.saved(), copy(plan)
    literal.executor = plan.literal
    try:
        to_start()
        with (
            suppress(Exception),
            journal.repeated(),
        ):  # a guard or an op that fails is a difference too
            if (again := literal(arguments)) is not MISS:
                where = _disagreement(state.outcome(again), eager)
    finally:
        to_end()
    if where is not None:
        raise AssertionError(
            f"compile: the replay and the eager call differ in {where}. The function may read "
            "something that guards cannot see, such as a clock or a file. Pass that value as "
            "an argument."
        )
    return result
