"""The update rules."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorad._backend.dtypes import FLOAT64
from tensorad._core.tensor import Tensor
from tensorad._ops.elementwise import sqrt
from tensorad._ops.fused.updates import adam, rows_of, sgd, slope
from tensorad._ops.pointwise import cast
from tensorad.nn._arguments import refuse_unsupported
from tensorad.optim._elementwise import ElementwiseOptimizer
from tensorad.optim._optimizer import State, mapped


def _has_momentum(options: Mapping[str, Any]) -> bool:
    """Whether the momentum is not zero, which only then is held in a tensor."""
    return isinstance(options["momentum"], Tensor) or bool(options["momentum"])


def check_not_negative(name: str, group: Mapping[str, Any], *options: str) -> None:
    """Raise if one of those options is negative or NaN."""
    for option in options:
        if not group[option] >= 0:
            raise ValueError(f"{name}: {option} is {group[option]}, but must not be negative.")


class SGD(ElementwiseOptimizer):
    """Stochastic gradient descent, optionally with momentum.

    `foreach` and `fused` choose among PyTorch's implementations, and change nothing here.

    Examples
    --------
    >>> w = ta.tensor([1.0], requires_grad=True)
    >>> opt = optim.SGD([w], lr=0.25)
    >>> (w * w).sum().backward()
    >>> opt.step()
    >>> w
    tensor([0.5], requires_grad=True)
    """

    __module__ = "tensorad.optim"
    _STATE = ("momentum_buffer", "step")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        refuse_unsupported("SGD", differentiable=(differentiable, False))
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _check(self, options: Mapping[str, Any]) -> None:
        check_not_negative("SGD", options, "weight_decay")
        if options["nesterov"] and (not _has_momentum(options) or options["dampening"]):
            raise ValueError("SGD: nesterov=True needs a momentum, and no dampening.")

    def _needs(self, options: Mapping[str, Any]) -> tuple[str, ...]:
        # The count only tells the first step, which is not damped. PyTorch tells it by the
        # absence of the buffer, so the count is not saved.
        return self._STATE[: 2 if options["dampening"] else 1] if _has_momentum(options) else ()

    def _complete(self, param: Tensor, state: State, needs: tuple[str, ...]) -> None:
        if "step" not in needs:
            state.pop("step", None)
        elif "step" not in state and "momentum_buffer" in state:
            state["step"] = state["momentum_buffer"].any().astype(FLOAT64)
        super()._complete(param, state, needs)

    def _saved(self, param: Tensor, group: Any) -> State:
        return {key: value for key, value in super()._saved(param, group).items() if key != "step"}

    def _loaded(
        self, param: Tensor, options: Mapping[str, Any], saved: State, faults: list[str]
    ) -> State:
        if any(value is not None for value in saved.values()):
            saved = {"step": 1, **saved}
        return super()._loaded(param, options, saved, faults)

    def _update(
        self, rows: Sequence[Any], grads: Sequence[Any], numbers: Sequence[Any], options: Any
    ) -> Any:
        return sgd(len(grads), len(rows) // len(grads))(
            *rows,
            *grads,
            *numbers,
            dampening=float(options["dampening"]),
            weight_decay=float(options["weight_decay"]),
            nesterov=bool(options["nesterov"]),
            maximize=bool(options["maximize"]),
        )


class Adam(ElementwiseOptimizer):
    """Adam, with `weight_decay` added to the gradient unless it is decoupled, as in `AdamW`.

    `foreach`, `capturable` and `fused` choose among PyTorch's implementations, and change
    nothing here.

    Examples
    --------
    >>> w = ta.tensor([1.0], requires_grad=True)
    >>> opt = optim.Adam([w], lr=0.25, eps=0)
    >>> (w * w).sum().backward()
    >>> opt.step()
    >>> w
    tensor([0.75], requires_grad=True)
    """

    __module__ = "tensorad.optim"
    _NUMBERS = ("lr", "betas")
    _STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        refuse_unsupported(type(self).__name__, differentiable=(differentiable, False))
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    def _check(self, options: Mapping[str, Any]) -> None:
        name, betas = type(self).__name__, options["betas"]
        check_not_negative(name, options, "eps", "weight_decay")
        if type(betas) is not tuple or len(betas) != 2 or not 0 <= betas[1] < 1:
            got = mapped(lambda value: value.tolist(), betas)
            raise ValueError(f"{name}: betas is {got}, expected two numbers from 0 up to 1.")

    def _needs(self, options: Mapping[str, Any]) -> tuple[str, ...]:
        return self._STATE if options["amsgrad"] else ("exp_avg", "exp_avg_sq", "step")

    def _update(
        self, rows: Sequence[Any], grads: Sequence[Any], numbers: Sequence[Any], options: Any
    ) -> Any:
        return adam(len(grads), len(rows) // len(grads))(
            *rows,
            *grads,
            *numbers,
            beta2=float(options["betas"][1]),
            eps=float(options["eps"]),
            weight_decay=float(options["weight_decay"]),
            decoupled=bool(options["decoupled_weight_decay"]),
            maximize=bool(options["maximize"]),
        )


class AdamW(Adam):
    """Adam whose `weight_decay` shrinks the parameters, and stays out of the moments.

    Examples
    --------
    >>> w = ta.tensor([1.0], requires_grad=True)
    >>> opt = optim.AdamW([w], lr=0.25, eps=0, weight_decay=1)
    >>> (w * w).sum().backward()
    >>> opt.step()
    >>> w
    tensor([0.5], requires_grad=True)
    """

    __module__ = "tensorad.optim"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            *(params, lr, betas, eps, weight_decay, amsgrad),
            maximize=maximize,
            differentiable=differentiable,
            decoupled_weight_decay=True,
        )

    def _adopt(self, states: dict[Tensor, State]) -> None:
        super()._adopt(states)
        for group in self.param_groups:  # the state may be a plain Adam's
            group["decoupled_weight_decay"] = True


class RMSprop(ElementwiseOptimizer):
    """Divides the gradient by the root of its running mean square, or variance if `centered`.

    `capturable` and `foreach` choose among PyTorch's implementations, and change nothing here.

    Examples
    --------
    >>> w = ta.tensor([1.0], requires_grad=True)
    >>> opt = optim.RMSprop([w], lr=0.25, alpha=0.75, eps=0)
    >>> (w * w).sum().backward()
    >>> opt.step()
    >>> w
    tensor([0.5], requires_grad=True)
    """

    __module__ = "tensorad.optim"
    _STATE = ("square_avg", "grad_avg", "momentum_buffer", "step")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        refuse_unsupported("RMSprop", differentiable=(differentiable, False))
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "alpha": alpha,
            "eps": eps,
            "centered": centered,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _check(self, options: Mapping[str, Any]) -> None:
        check_not_negative("RMSprop", options, "alpha", "eps", "weight_decay")

    def _needs(self, options: Mapping[str, Any]) -> tuple[str, ...]:
        wanted = (True, options["centered"], _has_momentum(options), True)
        return tuple([key for key, is_wanted in zip(self._STATE, wanted) if is_wanted])

    def _update(
        self, rows: Sequence[Any], grads: Sequence[Any], numbers: Sequence[Any], options: Any
    ) -> Any:
        alpha, eps, decay = (float(options[key]) for key in ("alpha", "eps", "weight_decay"))
        rate, *momentum = [cast(number, grads[0].dtype) for number in numbers]
        results = []
        for row, grad in zip(rows_of(rows, len(grads), len(rows) // len(grads)), grads):
            param, square, *others, step = row
            grad = slope(param, grad, options["maximize"], decay)
            spread = square = alpha * square + (1 - alpha) * grad * grad
            if options["centered"]:
                others[0] = alpha * others[0] + (1 - alpha) * grad
                spread = square - others[0] * others[0]
            move = grad / (sqrt(spread) + eps)
            if momentum:
                move = others[-1] = momentum[0] * others[-1] + move
            results += [param - rate * move, square, *others, step + 1]
        return results
