"""Softmax as modules."""

from __future__ import annotations

from typing import Any

from tensorad._core.tensor import Tensor
from tensorad.nn._functions.softmax import log_softmax, softmax, softmin
from tensorad.nn._module import Module

__all__ = ["LogSoftmax", "Softmax", "Softmin"]


class _AlongAxis(Module):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class Softmax(_AlongAxis):
    """The map `exp(x) / sum(exp(x))` along the axis `dim`.

    Examples
    --------
    >>> nn.Softmax(dim=1)([[3.0, 3.0]])
    tensor([[0.5, 0.5]])
    """

    def forward(self, input: Any) -> Tensor:
        return softmax(input, self.dim)


class Softmin(_AlongAxis):
    """The softmax of `-x` along the axis `dim`."""

    def forward(self, input: Any) -> Tensor:
        return softmin(input, self.dim)


class LogSoftmax(_AlongAxis):
    """The logarithm of the softmax along the axis `dim`."""

    def forward(self, input: Any) -> Tensor:
        return log_softmax(input, self.dim)
