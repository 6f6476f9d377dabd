"""The update rules."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tensorad._core.tensor import Tensor
from tensorad._ops.creation import zeros, zeros_like
from tensorad._ops.elementwise import select
from tensorad._ops.fused.updates import adam
from tensorad._ops.pointwise import cast
from tensorad.nn._arguments import refuse_unsupported
from tensorad.optim._optimizer import Optimizer, State


def _check_not_negative(name: str, group: Mapping[str, Any], *options: str) -> None:
    for option in options:
        if not group[option] >= 0:
            raise ValueError(f"{name}: {option} is {group[option]}, but must not be negative.")


class SGD(Optimizer):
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

    def _check(self, group: Mapping[str, Any]) -> None:
        _check_not_negative("SGD", group, "momentum", "weight_decay")
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("SGD: nesterov=True needs a momentum, and no dampening.")

    def _initial_state(self, param: Tensor, group: Mapping[str, Any]) -> State:
        if not group["momentum"]:
            return {}
        return {"step": zeros((), device=param.device), "momentum_buffer": zeros_like(param)}

    def _update(
        self, param: Any, grad: Any, state: dict[str, Any], rate: Any, group: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        if group["weight_decay"]:
            grad = grad + float(group["weight_decay"]) * param
        new = {}
        if momentum := float(group["momentum"]):
            fresh = grad
            if dampening := float(group["dampening"]):  # PyTorch does not damp the first step
                fresh = select(state["step"] == 0, grad, (1 - dampening) * grad)
            velocity = momentum * state["momentum_buffer"] + fresh
            new = {"step": state["step"] + 1, "momentum_buffer": velocity}
            grad = grad + momentum * velocity if group["nesterov"] else velocity
        return param - cast(rate, param.dtype) * grad, new


class Adam(Optimizer):
    """Adam, with `weight_decay` added to the gradient. Each parameter's update is one fused op.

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
        refuse_unsupported("Adam", differentiable=(differentiable, False))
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

    def _check(self, group: Mapping[str, Any]) -> None:
        for option in ("amsgrad", "decoupled_weight_decay"):
            if group[option]:
                refuse_unsupported("Adam", **{option: (True, False)})
        _check_not_negative("Adam", group, "eps", "weight_decay")
        betas = group["betas"]
        if len(betas) != 2 or not (0 <= betas[0] < 1 and 0 <= betas[1] < 1):
            raise ValueError(f"Adam: betas is {betas}, expected two numbers from 0 up to 1.")

    def _initial_state(self, param: Tensor, group: Mapping[str, Any]) -> State:
        step = zeros((), device=param.device)
        return {"step": step, "exp_avg": zeros_like(param), "exp_avg_sq": zeros_like(param)}

    def _update(
        self, param: Any, grad: Any, state: dict[str, Any], rate: Any, group: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        step = state["step"] + 1
        value, mean, square = adam(
            *(param, grad, state["exp_avg"], state["exp_avg_sq"], step, rate),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
        )
        return value, {"step": step, "exp_avg": mean, "exp_avg_sq": square}
