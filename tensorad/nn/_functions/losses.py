"""The losses that compare two arrays element by element, and those of `classification`.

A loss has the dtype of its input, to which the target and the weights are cast. Float16 is
computed in float32.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from tensorad._core.frames import users_frame
from tensorad._core.tensor import Tensor
from tensorad._ops import targets
from tensorad._ops.creation import as_tensor
from tensorad._ops.elementwise import exp, maximum, sqrt, square
from tensorad._ops.kinks import clamp
from tensorad._ops.pointwise import broadcast_shapes, cast
from tensorad._ops.shape import one_axis
from tensorad._ops.special import xlogy
from tensorad._ops.tails import softplus
from tensorad._ops.views import expanded
from tensorad.nn._arguments import at_least_single, floating_operands
from tensorad.nn._functions.classification import cross_entropy, nll_loss, one_hot
from tensorad.nn._functions.reductions import REDUCTIONS, check_reduction, reduced, weighed

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_similarity",
    "cross_entropy", "huber_loss", "kl_div", "l1_loss", "mse_loss", "nll_loss", "one_hot",
    "smooth_l1_loss",
]  # fmt: skip

KL_REDUCTIONS = (*REDUCTIONS, "batchmean")


def _operands(name: str, input: Any, *others: Any) -> list[Any]:
    """Return the dtype of `input`, and then all operands in the dtype to compute in."""
    x = as_tensor(name, input, *others)
    if x.dtype.kind == "f":
        return [x.dtype, *floating_operands(name, at_least_single(x), *others)]
    raise TypeError(f"{name}: got {x.dtype} input, expected floats. Convert with .astype().")


def _check_fit(name: str, argument: str, factor: Tensor | None, losses: Tensor) -> None:
    if factor is not None and broadcast_shapes(name, [factor.shape, losses.shape]) != losses.shape:
        raise ValueError(
            f"{name}: {argument} has shape {factor.shape}, which does not broadcast to that of the "
            f"losses, {losses.shape}."
        )


def _weighted(name: str, losses: Tensor, weights: Tensor | None) -> Tensor:
    _check_fit(name, "weight", weights, losses)
    return losses if weights is None else losses * weights


# Regression


def _regression(
    name: str, loss: Callable[[Any], Any], input: Any, target: Any, weight: Any, reduction: str
) -> Tensor:
    """Return `loss` of the errors, weighted and reduced."""
    dtype, x, y, weights = _operands(name, input, target, weight)
    if x.shape != y.shape:
        warnings.warn(
            f"{name}: input of shape {x.shape} and target of shape {y.shape} broadcast to "
            f"{broadcast_shapes(name, [x.shape, y.shape])}, which is likely a mistake. Give them "
            "the same shape.",
            stacklevel=users_frame()[1],
        )
    losses, divisor = _weighted(name, loss(x - y), weights), None
    if weights is not None and name != "huber_loss":  # whose mean counts elements, as PyTorch's
        divisor = expanded(weights, losses.shape).sum()
    return reduced(losses, reduction, dtype, divisor)


def mse_loss(
    input: Any,
    target: Any,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: Any = None,
) -> Tensor:
    """Return the squared error. With `weight`, the mean divides by the sum of the weights.

    Shapes that differ broadcast, with a warning.

    Examples
    --------
    >>> F.mse_loss([1.0, 2.0], [0.0, 5.0])
    tensor(5.)
    """
    check_reduction("mse_loss", reduction, size_average, reduce)
    return _regression("mse_loss", square, input, target, weight, reduction)


def l1_loss(
    input: Any,
    target: Any,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: Any = None,
) -> Tensor:
    """Return the absolute error, whose gradient at 0 is 0. See `mse_loss`."""
    check_reduction("l1_loss", reduction, size_average, reduce)
    return _regression("l1_loss", abs, input, target, weight, reduction)


def _huber(error: Tensor, delta: float) -> Any:
    limited = clamp(error, -delta, delta)
    return limited * (error - limited / 2)


def huber_loss(
    input: Any, target: Any, reduction: str = "mean", delta: float = 1.0, weight: Any = None
) -> Tensor:
    """Return half the squared error up to an error of `delta`, and its tangent line beyond.

    Examples
    --------
    >>> F.huber_loss([0.5, 3.0], [0.0, 0.0], reduction="none")
    tensor([0.125, 2.5  ])
    """
    check_reduction("huber_loss", reduction)
    if not delta > 0:
        raise ValueError(f"huber_loss: delta is {delta}, but must be positive.")
    return _regression("huber_loss", lambda e: _huber(e, delta), input, target, weight, reduction)


def smooth_l1_loss(
    input: Any,
    target: Any,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """Return `huber_loss` with `delta=beta`, divided by `beta`. For 0 that is `l1_loss`."""
    check_reduction("smooth_l1_loss", reduction, size_average, reduce)
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta is {beta}, but must not be negative.")

    def loss(error: Tensor) -> Any:
        return _huber(error, beta) / beta if beta else abs(error)

    return _regression("smooth_l1_loss", loss, input, target, None, reduction)


# Probabilities


def _check_same_shape(name: str, x: Tensor, y: Tensor) -> None:
    if x.shape != y.shape:
        raise ValueError(
            f"{name}: got input of shape {x.shape} and target of shape {y.shape}. Give them the "
            "same shape."
        )


def binary_cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return `-weight * (target * log(input) + (1 - target) * log(1 - input))`.

    Each logarithm is at least -100. An input or a target outside 0 to 1 is a ValueError.
    """
    name = "binary_cross_entropy"
    check_reduction(name, reduction, size_average, reduce)
    dtype, x, y, weights = _operands(name, input, target, weight)
    _check_same_shape(name, x, y)
    return reduced(_weighted(name, targets.binary_cross_entropy(x, y), weights), reduction, dtype)


def binary_cross_entropy_with_logits(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    pos_weight: Any = None,
) -> Tensor:
    """Return `binary_cross_entropy` of `sigmoid(input)`, accurate for any logit.

    `pos_weight` multiplies the term of the positive class. Like `weight`, it broadcasts.

    Examples
    --------
    >>> F.binary_cross_entropy_with_logits([-500.0, 500.0], [1.0, 1.0])
    tensor(250.)
    """
    name = "binary_cross_entropy_with_logits"
    check_reduction(name, reduction, size_average, reduce)
    dtype, x, y, weights, boost = _operands(name, input, target, weight, pos_weight)
    _check_same_shape(name, x, y)
    _check_fit(name, "pos_weight", boost, x)
    losses = weighed(1 - y, softplus(x)) + weighed(y if boost is None else y * boost, softplus(-x))
    return reduced(_weighted(name, losses, weights), reduction, dtype)


def kl_div(
    input: Any,
    target: Any,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """Return `target * (log(target) - input)`, for log-probabilities in `input`.

    A target of probability 0 adds nothing. With `log_target` it is given as a logarithm too. The
    reduction "batchmean" divides the sum by `len(input)`, which gives the mean divergence of the
    rows; "mean" divides by the number of elements.

    Examples
    --------
    >>> print(f"{F.kl_div(ta.log([[0.5, 0.5]]), [[1.0, 0.0]], reduction='batchmean'):.4f}")
    0.6931
    """
    check_reduction("kl_div", reduction, size_average, reduce, KL_REDUCTIONS)
    dtype, x, y = _operands("kl_div", input, target)
    broadcast_shapes("kl_div", [x.shape, y.shape])
    if log_target:
        shares = exp(y)
        losses = weighed(shares, y) - weighed(shares, x)
    else:
        losses = xlogy(y, y) - weighed(y, x)
    batch = (len(x) if x.ndim else 1) if reduction == "batchmean" else None
    return reduced(losses, reduction, dtype, batch)


def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Return the cosine of the angle between vectors along `dim`. Each length is at least `eps`.

    Examples
    --------
    >>> F.cosine_similarity([[3.0, 4.0]], [[2.0, 0.0]])
    tensor([0.6])
    """
    name = "cosine_similarity"
    if not eps >= 0:
        raise ValueError(f"{name}: eps is {eps}, but must not be negative.")
    dtype, *pair = _operands(name, x1, x2)
    shape = broadcast_shapes(name, [x.shape for x in pair])
    axis = one_axis(name, dim, len(shape))
    u, v = [expanded(x, shape) for x in pair]
    u, v = [x / maximum(sqrt(square(x).sum(axis=axis, keepdims=True)), eps) for x in (u, v)]
    return cast((u * v).sum(axis=axis), dtype)
