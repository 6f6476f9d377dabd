"""Clipping gradients, and parameters as one vector."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf
from typing import Any

import numpy as np

from tensorad._core.mode import no_grad
from tensorad._core.tensor import Tensor
from tensorad._ops import elementwise
from tensorad._ops.creation import as_tensor, zeros
from tensorad._ops.pointwise import cast
from tensorad._ops.shape import concatenate

__all__ = ["clip_grad_norm_", "clip_grad_value_", "parameters_to_vector", "vector_to_parameters"]


def _tensors(name: str, parameters: Any) -> list[Tensor]:
    is_one = isinstance(parameters, Tensor) or not isinstance(parameters, Iterable)
    tensors = [parameters] if is_one else list(parameters)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{name}: got a {type(tensor).__name__}, expected tensors, such as "
                "model.parameters()."
            )
    return tensors


def _gradients(name: str, parameters: Any, bound: str, value: Any) -> list[Tensor]:
    """Return each gradient once, after checking the bound on them."""
    if not value >= 0:
        raise ValueError(f"{name}: {bound} is {value}, but must not be negative.")
    grads = [tensor.grad for tensor in _tensors(name, parameters)]
    return list({id(grad): grad for grad in grads if grad is not None}.values())


def _norm(grads: list[Tensor], order: float) -> Tensor:
    """Return the norm of all elements together. Powers are summed in float64, where they fit."""
    device, total = grads[0].device, None
    for grad in grads:
        if order == inf:
            part = abs(grad).max() if grad.size else zeros((), grad.dtype, device=device)
        else:
            wide = cast(grad, np.dtype(np.float64))
            part = (wide * wide if order == 2 else abs(wide) ** order).sum()
        fold = elementwise.maximum if order == inf else elementwise.add
        total = part.to(device) if total is None else fold(total, part.to(device))
    assert total is not None
    return total if order == inf else total ** (1 / order)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients in place, so that their joint norm is at most `max_norm`.

    Returns the norm that they had. It does not branch on it, so a compiled step needs no guard,
    unless `error_if_nonfinite` is set. `foreach` changes nothing.

    Examples
    --------
    >>> w = ta.tensor([3.0, 4.0], requires_grad=True)
    >>> (w * w / 2).sum().backward()
    >>> print(nn.utils.clip_grad_norm_(w, 1.0).item(), w.grad.numpy().round(3))
    5.0 [0.6 0.8]
    """
    name, order = "clip_grad_norm_", float(norm_type)
    if not order > 0:
        raise ValueError(f"{name}: norm_type is {norm_type}, expected a positive number or inf.")
    if not (grads := _gradients(name, parameters, "max_norm", max_norm)):
        return zeros((), np.float32)
    with no_grad(), np.errstate(all="ignore"):
        norm = _norm(grads, order)
        if error_if_nonfinite and not elementwise.isfinite(norm):
            raise RuntimeError(
                f"{name}: the gradients' norm is not finite, so they cannot be clipped. Find the "
                "cause with ta.detect_anomaly(), or pass error_if_nonfinite=False."
            )
        factor = elementwise.minimum(max_norm / (norm + 1e-6), 1)
        for grad in grads:
            grad *= cast(factor, grad.dtype).to(grad.device)
        return cast(norm, np.result_type(*{grad.dtype for grad in grads}))


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Bring each element of the gradients to within `clip_value` of zero, in place."""
    with no_grad():
        for grad in _gradients("clip_grad_value_", parameters, "clip_value", clip_value):
            grad[...] = elementwise.clip(grad, -clip_value, clip_value)


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """Return the parameters flattened and joined. The result is differentiable in them."""
    return concatenate([tensor.ravel() for tensor in _tensors("parameters_to_vector", parameters)])


def vector_to_parameters(vec: Any, parameters: Iterable[Tensor]) -> None:
    """Copy the parts of a vector into the parameters, undoing `parameters_to_vector`."""
    name = "vector_to_parameters"
    tensors = _tensors(name, parameters)
    vector, start = as_tensor(name, vec, *tensors).detach(), 0
    if vector.shape != (size := sum(tensor.size for tensor in tensors),):
        raise ValueError(f"{name}: got a vector of shape {vector.shape}, expected ({size},).")
    with no_grad():
        for tensor in tensors:
            part = vector[start : start + tensor.size].reshape(tensor.shape)
            tensor[...], start = part.to(tensor.device), start + tensor.size
