"""Activations as modules."""

from __future__ import annotations

from typing import Any

from tensorad._core.tensor import Tensor
from tensorad.nn._functions.activations import relu, tanh
from tensorad.nn._module import Module

__all__ = ["ReLU", "Tanh"]


class ReLU(Module):
    """The activation `max(x, 0)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Any) -> Tensor:
        return relu(input, self.inplace)


class Tanh(Module):
    """The activation `tanh(x)`."""

    def forward(self, input: Any) -> Tensor:
        return tanh(input)
