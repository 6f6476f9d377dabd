"""`check=True`: every replay beside an eager call from the same state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorad._compiler.arguments import Arguments
from tensorad._compiler.plan import MISS, Plan
from tensorad._core.tensor import Tensor
from tensorad._core.tree import flatten
from tensorad._ops.views import root_of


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


def checked_replay(plan: Plan, arguments: Arguments, function: Callable[..., Any]) -> Any:
    """Replay, undo that, call `function`, and return its result unless the two differ."""
    reached = [*arguments.inputs, *plan.environment.tensors.values()]
    tensors = [root_of(value) for value in reached if isinstance(value, Tensor)]
    grads = [tensor._grad for tensor in tensors if tensor._grad is not None]
    arrays = [value for value in arguments.inputs if isinstance(value, np.ndarray)]
    # Holding a tensor's array makes the replay write to a copy of it.
    before = [(t, t._array, t._grad) for t in tensors + [root_of(grad) for grad in grads]]
    contents = [(array, array.copy()) for array in arrays if array.flags.writeable]
    variables = [variable for variable, _, _ in plan.effects.assigned]
    values_before = [variable.get() for variable in variables]

    def outcome(result: Any) -> dict[str, list[Any]]:
        return {
            "its result": list(map(_host, flatten(result)[0])),
            "a tensor or array that it writes": list(map(_host, tensors + arrays)),
            "a gradient": [_host(tensor._grad) for tensor in tensors],
            "a variable": list(map(_host, flatten([v.get() for v in variables])[0])),
        }

    result = plan(arguments)
    if result is MISS:
        return MISS
    replayed = outcome(result)
    for tensor, array, grad in before:
        tensor._replace(array)
        tensor._grad = grad
    for array, content in contents:
        array[...] = content
    for variable, value in zip(variables, values_before):
        variable.set(value)
    result = function(*arguments.args, **arguments.kwargs)
    for what, values in outcome(result).items():
        if len(values) != len(replayed[what]) or not all(map(_agree, replayed[what], values)):
            raise AssertionError(
                f"compile: the replay and the eager call differ in {what}. The function may read "
                "something that guards cannot see, such as a clock or a file. Pass that value as "
                "an argument."
            )
    return result
