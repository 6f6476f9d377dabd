"""Losses as modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorad._core.tensor import Tensor
from tensorad.nn._arguments import checked_probability
from tensorad.nn._functions import losses as functions
from tensorad.nn._functions.reductions import REDUCTIONS, check_reduction
from tensorad.nn._module import Module

__all__ = [
    "BCELoss", "BCEWithLogitsLoss", "CosineSimilarity", "CrossEntropyLoss", "HuberLoss",
    "KLDivLoss", "L1Loss", "MSELoss", "NLLLoss", "SmoothL1Loss",
]  # fmt: skip


class _Loss(Module):
    """Calls `_function` with `reduction` and the attributes that `_settings` names, by keyword."""

    _function: Callable[..., Tensor]
    _settings: tuple[str, ...] = ()
    _reductions: tuple[str, ...] = REDUCTIONS

    def __init__(
        self, size_average: None = None, reduce: None = None, reduction: str = "mean"
    ) -> None:
        super().__init__()
        check_reduction(type(self).__name__, reduction, size_average, reduce, self._reductions)
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> Tensor:
        settings = {name: getattr(self, name) for name in self._settings}
        return type(self)._function(input, target, reduction=self.reduction, **settings)


class CrossEntropyLoss(_Loss):
    """`functional.cross_entropy` as a module. `weight` is a buffer.

    Examples
    --------
    >>> loss = nn.CrossEntropyLoss(weight=[1.0, 3.0], reduction="sum")
    >>> print(f"{loss(ta.zeros((2, 2)), [0, 1]):.4f}", list(loss.state_dict()))
    2.7726 ['weight']
    """

    _function, _settings = functions.cross_entropy, ("weight", "ignore_index", "label_smoothing")

    def __init__(
        self,
        weight: Any = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        checked_probability("CrossEntropyLoss", "label_smoothing", label_smoothing)
        self.register_buffer("weight", weight)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing


class NLLLoss(_Loss):
    """`functional.nll_loss` as a module. `weight` is a buffer."""

    _function, _settings = functions.nll_loss, ("weight", "ignore_index")

    def __init__(
        self,
        weight: Any = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index


class MSELoss(_Loss):
    """`functional.mse_loss` as a module."""

    _function = functions.mse_loss


class L1Loss(_Loss):
    """`functional.l1_loss` as a module."""

    _function = functions.l1_loss


class HuberLoss(_Loss):
    """`functional.huber_loss` as a module."""

    _function, _settings = functions.huber_loss, ("delta",)

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta


class SmoothL1Loss(_Loss):
    """`functional.smooth_l1_loss` as a module."""

    _function, _settings = functions.smooth_l1_loss, ("beta",)

    def __init__(
        self,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
        beta: float = 1.0,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.beta = beta


class BCELoss(_Loss):
    """`functional.binary_cross_entropy` as a module. `weight` is a buffer."""

    _function, _settings = functions.binary_cross_entropy, ("weight",)

    def __init__(
        self,
        weight: Any = None,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.register_buffer("weight", weight)


class BCEWithLogitsLoss(_Loss):
    """`functional.binary_cross_entropy_with_logits` as a module. Both weights are buffers."""

    _function, _settings = functions.binary_cross_entropy_with_logits, ("weight", "pos_weight")

    def __init__(
        self,
        weight: Any = None,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
        pos_weight: Any = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.register_buffer("weight", weight)
        self.register_buffer("pos_weight", pos_weight)


class KLDivLoss(_Loss):
    """`functional.kl_div` as a module."""

    _function, _settings, _reductions = functions.kl_div, ("log_target",), functions.KL_REDUCTIONS

    def __init__(
        self,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.log_target = log_target


class CosineSimilarity(Module):
    """`functional.cosine_similarity` as a module."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__()
        self.dim, self.eps = dim, eps

    def forward(self, x1: Any, x2: Any) -> Tensor:
        return functions.cosine_similarity(x1, x2, self.dim, self.eps)
