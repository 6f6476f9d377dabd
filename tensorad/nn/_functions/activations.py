"""Activations as functions."""

from __future__ import annotations

from typing import Any

from tensorad._core.tensor import Tensor
from tensorad._ops import elementwise

__all__ = ["relu", "tanh"]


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
