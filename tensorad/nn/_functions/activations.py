"""Activations as functions."""

from __future__ import annotations

from typing import Any

from tensorad._core.tensor import Tensor
from tensorad._ops import elementwise, special
from tensorad.nn._arguments import floating_operands

__all__ = ["gelu", "relu", "sigmoid", "tanh"]


def relu(input: Any, inplace: bool = False) -> Tensor:
    """Return `max(input, 0)`, whose gradient at 0 is 0.

    Examples
    --------
    >>> F.relu(ta.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    result = elementwise.relu(input)
    if not inplace:
        return result
    input[...] = result
    return input


def tanh(input: Any) -> Tensor:
    """Return the hyperbolic tangent."""
    return elementwise.tanh(input)


def sigmoid(input: Any) -> Tensor:
    """Return `1 / (1 + exp(-input))`."""
    return special.expit(*floating_operands("sigmoid", input))


def gelu(input: Any, approximate: str = "none") -> Tensor:
    """Return `input` times the normal distribution function, or its "tanh" approximation."""
    (x,) = floating_operands("gelu", input)
    if approximate == "tanh":
        return x * special.expit(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    if approximate != "none":
        raise ValueError(f'gelu: approximate is {approximate!r}, expected "none" or "tanh".')
    return x * special.ndtr(x)
