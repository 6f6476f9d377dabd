"""The limited-memory BFGS method."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._core.mode import GRAD, current_mode
from tensorad._core.protocols import check_like
from tensorad._core.tensor import Tensor, wrap
from tensorad._ops.creation import convert, zeros_like
from tensorad._ops.pointwise import cast
from tensorad._ops.shape import concatenate
from tensorad.nn._arguments import checked_size
from tensorad.optim._line_search import Point, strong_wolfe
from tensorad.optim._numbers import operand, refuse_recording
from tensorad.optim._optimizer import Optimizer, State, mapped
from tensorad.optim._rules import check_not_negative

# A closure reaches the optimizer through `zero_grad`, and a compiled one would guard all of its
# attributes. The history changes in every iteration, so it is kept here, out of the guards' sight.
# In return, no recording may use it.
_STATES: WeakKeyDictionary[LBFGS, dict[Tensor, State]] = WeakKeyDictionary()

_COUNTS = ("func_evals", "n_iter")
_VECTORS = ("d", "prev_flat_grad")
_NUMBERS = ("t", "H_diag", "prev_loss")
_HISTORY = ("old_dirs", "old_stps", "ro")  # changes of gradient, steps, and 1 / their products
_LEAST_CURVATURE = 1e-10


def _largest(vector: Tensor) -> float:
    return abs(vector).max().item() if vector.size else 0.0


def _descent(
    grad: Any, changes: Sequence[Any], steps: Sequence[Any], weights: Sequence[float], scale: float
) -> Any:
    """Return minus the inverse Hessian's estimate times `grad`, by the two-loop recursion."""
    direction, shares = -grad, []
    for change, step, weight in reversed(list(zip(changes, steps, weights))):
        shares.append((step @ direction) * weight)
        direction -= shares[-1] * change
    direction *= scale
    for change, step, weight in zip(changes, steps, weights):
        direction += (shares.pop() - (change @ direction) * weight) * step
    return direction


class _Objective:
    """The closure, as a function of the parameters laid end to end."""

    def __init__(self, params: list[Tensor], closure: Callable[[], Any]) -> None:
        self._params, self._closure = params, closure
        self._line: list[tuple[Tensor, Tensor, Tensor]] = []
        self.calls = 0

    def call(self) -> tuple[Any, float, Tensor]:
        """Return the closure's result, the loss as a float, and the gradient."""
        with GRAD[True]:
            result = self._closure()
        self.calls += 1
        if result is None:
            raise TypeError("LBFGS: the closure returned None, expected the loss.")
        grads = [zeros_like(param) if param.grad is None else param.grad for param in self._params]
        for grad, param in zip(grads, self._params):
            check_like("step: gradient", grad, param)
        loss = operand("LBFGS: the closure's loss", result)
        flat = concatenate([grad.reshape(-1) for grad in grads])
        return result, loss.item() if isinstance(loss, Tensor) else loss, flat

    def aim(self, direction: Tensor) -> None:
        """Lay a line through the parameters as they are."""
        self._direction, self._line, end = direction, [], 0
        for param in self._params:
            part = direction[end : (end := end + param.size)].reshape(param.shape)
            self._line.append((param, param.detach(), cast(part, param.dtype)))

    def move(self, length: float) -> None:
        """Put the parameters that far along the line."""
        with np.errstate(all="ignore"):
            for param, start, part in self._line:
                param._rebind(start + length * part if length else start)

    def point(self, length: float) -> Point:
        """Move, and evaluate there."""
        self.move(length)
        _, loss, grad = self.call()
        with np.errstate(all="ignore"):
            return Point(length, loss, (grad @ self._direction).item(), grad)


class LBFGS(Optimizer):
    """A quasi-Newton method for a loss without noise, with PyTorch's iterates.

    One `step` runs up to `max_iter` iterations, and calls the closure about `max_eval` times at
    most. Compile the closure, not the step. There is one parameter group, on one device.

    Parameters
    ----------
    tolerance_grad, tolerance_change : float
        A step ends once the gradient's largest element is that small, or once the loss or the
        parameters change that little.
    history_size : int
        How many iterations the estimate of the Hessian rests on. Each keeps two vectors.
    line_search_fn : {None, "strong_wolfe"}
        With None, each iteration goes `lr` times the quasi-Newton step. The line search begins
        there, and backs away from where the loss or the gradient is not finite.

    Examples
    --------
    >>> w = ta.tensor([-1.0, 1.0], requires_grad=True)
    >>> opt = optim.LBFGS([w], max_iter=100, line_search_fn="strong_wolfe")
    >>> def closure():
    ...     opt.zero_grad()
    ...     loss = 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2
    ...     loss.backward()
    ...     return loss
    >>> first_loss = opt.step(closure)
    >>> w.numpy().round(3)
    array([1., 1.])
    """

    __module__ = "tensorad.optim"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if max_eval is None:
            max_eval = checked_size("LBFGS", "max_iter", max_iter) * 5 // 4
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, defaults)

    @property
    def state(self) -> dict[Tensor, State]:
        """The counts and the history, all under the first parameter."""
        refuse_recording("it uses LBFGS, of which only the closure can be compiled,")
        return _STATES[self]

    @state.setter
    def state(self, state: dict[Tensor, State]) -> None:
        _STATES[self] = state

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "state": self.state}

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Take the only group."""
        if self.param_groups:
            raise ValueError("LBFGS: got a second parameter group, but works on one.")
        super().add_param_group(param_group)

    def _check(self, options: Mapping[str, Any]) -> None:
        if not options["params"]:
            raise ValueError("LBFGS: got no parameters to optimize.")
        for key, lowest in (("max_iter", 0), ("max_eval", 0), ("history_size", 1)):
            checked_size("LBFGS", key, options[key], lowest)
        check_not_negative("LBFGS", options, "tolerance_grad", "tolerance_change")
        if (search := options["line_search_fn"]) not in (None, "strong_wolfe"):
            raise ValueError(
                f'LBFGS: line_search_fn is {search!r}, expected None or "strong_wolfe".'
            )

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Minimise for a while, and return what the closure returned first.

        `closure` clears the gradients, computes the loss, calls `backward` and returns the loss.
        If it raises, the parameters and the state are put back as they were before this step.
        """
        params = self._params()
        state = dict(self.state.get(params[0], ()))
        options = dict(self.param_groups[0])
        self._check(options)
        options["lr"] = float(options["lr"])
        with GRAD[False]:
            before = [param.detach() for param in params]
            try:
                objective = _Objective(params, closure)
                result, loss, grad = objective.call()
                _minimise(objective, loss, grad, state, options)
                state["func_evals"] = state.get("func_evals", 0) + objective.calls
            except BaseException:
                for param, value in zip(params, before):
                    param._rebind(value)
                raise
        self.state[params[0]] = state
        return result

    def _loaded(
        self, param: Tensor, options: Mapping[str, Any], saved: State, faults: list[str]
    ) -> State:
        known = (*_COUNTS, *_VECTORS, *_NUMBERS, *_HISTORY) if param is self._params()[0] else ()
        # "al" is PyTorch's scratch space.
        saved = {key: value for key, value in saved.items() if key != "al" and value is not None}
        needs = known if saved.get("n_iter") else known[:2] if saved else ()
        faults += [f"{key} is missing" for key in needs if key not in saved]
        faults += [f"{key} is unexpected" for key in saved if key not in known]
        state, size = {}, sum(each.size for each in self._params())
        for key in [key for key in needs if key in saved]:
            try:
                values = list(saved[key]) if key in _HISTORY else [saved[key]]
                if key in (*_VECTORS, *_HISTORY[:2]):
                    values = [convert(key, v, None, param._backend).detach() for v in values]
                    if shapes := {value.shape for value in values} - {(size,)}:
                        faults.append(f"{key} has shape {shapes.pop()}, expected {(size,)}")
                else:
                    values = [(int if key in _COUNTS else float)(operand(key, v)) for v in values]
                state[key] = values if key in _HISTORY else values[0]
            except (TypeError, ValueError) as error:
                faults.append(f"{key}: {error}")
        if len({len(state[key]) for key in _HISTORY if key in state}) > 1:
            faults.append(f"{', '.join(_HISTORY)} differ in length")
        return state


def _next_direction(grad: Tensor, state: State, history_size: int) -> Tensor:
    """Add the last iteration to the history, and return the direction of the next."""
    if not state["n_iter"]:
        state.update({key: [] for key in _HISTORY}, H_diag=1.0)
        return -grad
    change, step = grad - state["prev_flat_grad"], state["d"] * state["t"]
    if (curvature := (change @ step).item()) > _LEAST_CURVATURE:
        for key, newest in zip(_HISTORY, (change, step, 1 / curvature)):
            state[key] = [*state[key], newest][-history_size:]
        state["H_diag"] = (curvature / (change @ change)).item()
    changes, steps, weights = (state[key] for key in _HISTORY)
    if grad._backend is not CPU or current_mode().readers:
        return _descent(grad, changes, steps, weights, state["H_diag"])
    arrays = [list(map(Tensor._value, vectors)) for vectors in (changes, steps)]
    return wrap(_descent(grad._value(), arrays[0], arrays[1], weights, state["H_diag"]), CPU)


def _minimise(
    objective: _Objective, loss: float, grad: Tensor, state: State, options: Mapping[str, Any]
) -> None:
    """Run the iterations of one step. Only the entries of `state` change, not what they hold."""
    state.setdefault("n_iter", 0)
    # `Module.to`, or a loaded state, may have another dtype or device.
    if "d" in state and (state["d"].dtype, state["d"].device) != (grad.dtype, grad.device):
        state.update(mapped(lambda vector: vector.astype(grad.dtype).to(grad.device), state))
    tolerance, last = options["tolerance_change"], options["max_iter"] - 1
    for iteration in range(options["max_iter"]):
        if _largest(grad) <= options["tolerance_grad"]:
            return
        direction, length = _next_direction(grad, state, options["history_size"]), options["lr"]
        if not state["n_iter"]:
            length *= min(1.0, 1 / abs(grad).sum().item())
        state.update(d=direction, t=length, prev_flat_grad=grad, prev_loss=loss)
        state["n_iter"] += 1
        start, reach = Point(0.0, loss, (grad @ direction).item(), grad), _largest(direction)
        if start.slope > -tolerance or not reach:
            return

        objective.aim(direction)
        if options["line_search_fn"]:
            budget = options["max_eval"] - objective.calls
            length, loss, _, grad = strong_wolfe(
                objective.point, start, length, tolerance / reach, budget
            )
            objective.move(length)
            state["t"] = length
        else:
            objective.move(length)
            if iteration < last:
                _, loss, grad = objective.call()
        is_stalled = not length * reach > tolerance or abs(loss - start.loss) < tolerance
        if is_stalled or objective.calls >= options["max_eval"]:
            return
