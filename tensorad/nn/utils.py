"""Clipping gradients, and parameters as one vector."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import reduce
from math import inf
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import FLOAT64
from tensorad._core.mode import RAW, current_mode, no_grad
from tensorad._core.tensor import Tensor, wrap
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


def _norm(grads: list[Any], order: float) -> Any:
    """Return the norm of tensors, or of raw arrays, taken together.

    Powers are summed in float64, where they fit.
    """
    if order == inf:
        return reduce(elementwise.maximum, [abs(grad).max() for grad in grads])
    wide = [cast(grad, FLOAT64) for grad in grads]
    powers = [(elementwise.multiply(x, x) if order == 2 else abs(x) ** order).sum() for x in wide]
    return reduce(operator.add, powers) ** (1 / order)


def _clipped(grads: list[Any], norm: Any, max_norm: Any) -> list[Any]:
    factor = elementwise.minimum(max_norm / (norm + 1e-6), 1)
    factors = {dtype: cast(factor, dtype) for dtype in {grad.dtype for grad in grads}}
    return [elementwise.multiply(grad, factors[grad.dtype]) for grad in grads]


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
    grads = [grad for grad in _gradients(name, parameters, "max_norm", max_norm) if grad.size]
    if not grads:
        return zeros((), np.float32)
    home, dtype = grads[0].device, np.result_type(*{grad.dtype for grad in grads})
    is_raw = not (current_mode().readers or isinstance(max_norm, Tensor)) and all(
        grad._backend is CPU and not (grad._view or grad._marks or grad._node) for grad in grads
    )
    with RAW if is_raw else no_grad(), np.errstate(all="ignore"):
        values = [grad._value() if is_raw else grad.to(home) for grad in grads]
        norm = _norm(values, order)
        if error_if_nonfinite and not elementwise.isfinite(norm):
            raise RuntimeError(
                f"{name}: the gradients' norm is not finite, so they cannot be clipped. Find the "
                "cause with ta.detect_anomaly(), or pass error_if_nonfinite=False."
            )
        for grad, value in zip(grads, _clipped(values, norm, max_norm)):
            if is_raw:
                grad._replace(np.asarray(value))
            else:
                grad[...] = value.to(grad.device)
        return wrap(np.asarray(norm, dtype), CPU) if is_raw else cast(norm, dtype)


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
