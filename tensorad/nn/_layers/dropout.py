"""Dropout as modules."""

from __future__ import annotations

from typing import Any

from tensorad._core.tensor import Tensor
from tensorad.nn._arguments import checked_probability
from tensorad.nn._functions.dropout import dropout, dropout1d, dropout2d
from tensorad.nn._module import Module

__all__ = ["Dropout", "Dropout1d", "Dropout2d"]


class _Dropout(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p, self.inplace = checked_probability(type(self).__name__, "p", p), inplace

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}"


class Dropout(_Dropout):
    """`functional.dropout` while training, and nothing after `eval()`.

    Examples
    --------
    >>> nn.Dropout(0.5).eval()(ta.ones(3))
    tensor([1., 1., 1.])
    """

    def forward(self, input: Any) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)


class Dropout1d(_Dropout):
    """`functional.dropout1d` while training."""

    def forward(self, input: Any) -> Tensor:
        return dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropout):
    """`functional.dropout2d` while training."""

    def forward(self, input: Any) -> Tensor:
        return dropout2d(input, self.p, self.training, self.inplace)
