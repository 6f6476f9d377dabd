"""Losses as modules."""

from __future__ import annotations

from typing import Any

from tensorad._core.tensor import Tensor
from tensorad.nn._functions.losses import check_loss_options, cross_entropy
from tensorad.nn._module import Module

__all__ = ["CrossEntropyLoss"]


class CrossEntropyLoss(Module):
    """`functional.cross_entropy` as a module."""

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        check_loss_options("CrossEntropyLoss", weight, ignore_index, reduction, label_smoothing)
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> Tensor:
        return cross_entropy(input, target, reduction=self.reduction)
