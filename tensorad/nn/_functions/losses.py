"""Losses as functions."""

from __future__ import annotations

from typing import Any

from tensorad._backend.dtypes import INDEX
from tensorad._core.dispatch import apply, common_backend
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor
from tensorad._ops.fused.cross_entropy import cross_entropy as cross_entropy_op
from tensorad._ops.gather import checked_index
from tensorad._ops.pointwise import cast
from tensorad._ops.reduction import mean_op
from tensorad._ops.views import permuted, reshaped
from tensorad.nn._arguments import floating_operands, refuse_unsupported

__all__ = ["cross_entropy", "mse_loss"]


_BAD_LABEL = (
    "cross_entropy: label {index} is out of range for {size} classes, which are 0 to {last}."
)


def check_loss_options(
    name: str, weight: Any, ignore_index: int, reduction: str, label_smoothing: float
) -> None:
    """Raise unless cross-entropy supports these options."""
    if weight is not None or ignore_index != -100 or label_smoothing:
        refuse_unsupported(
            name,
            weight=(weight, None),
            ignore_index=(ignore_index, -100),
            label_smoothing=(label_smoothing, 0.0),
        )
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'{name}: reduction is {reduction!r}, expected "mean", "sum" or "none".')


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the cross-entropy between `softmax(input)` and integer labels, as one fused op.

    Parameters
    ----------
    input : array_like
        Logits of shape (C,), (N, C) or (N, C, d1, ...).
    target : array_like
        Labels from 0 to C - 1, in the shape of `input` without C. Any other is an IndexError.
    reduction : {"mean", "sum", "none"}
        How the losses of the examples are combined.
    weight, ignore_index, label_smoothing
        Not supported: a value other than the default raises NotImplementedError.

    Examples
    --------
    >>> print(f"{F.cross_entropy(ta.zeros((2, 4)), [0, 3]):.4f}")
    1.3863
    """
    check_loss_options("cross_entropy", weight, ignore_index, reduction, label_smoothing)
    logits = as_tensor("cross_entropy", input, target)
    labels = as_tensor("cross_entropy", target, logits)
    common_backend("cross_entropy", (logits, labels))
    shape = logits.shape
    if labels.dtype.kind == "f" and labels.shape == shape:
        raise NotImplementedError("cross_entropy: class probabilities are not supported as target.")
    if logits.dtype.kind != "f" or labels.dtype.kind not in "iu":
        raise TypeError(
            f"cross_entropy: got {logits.dtype} logits and {labels.dtype} labels, expected "
            "floating logits and integer labels. Convert them with .astype()."
        )
    expected = (*shape[:1], *shape[2:]) if len(shape) > 1 else ()
    if not shape or labels.shape != expected or not (classes := shape[len(shape) > 1]):
        raise ValueError(
            f"cross_entropy: logits of shape {shape} need at least one class and labels of shape "
            f"{expected}, but the labels have shape {labels.shape}."
        )
    if len(shape) > 2:
        logits = permuted(logits, [0, *range(2, len(shape)), 1])
    count = labels.size
    labels = reshaped(cast(labels, INDEX), (count,))
    labels = apply(checked_index, labels, 0, classes, complaint=_BAD_LABEL)
    losses = apply(cross_entropy_op, reshaped(logits, (count, classes)), labels)
    if reduction == "none":
        return reshaped(losses, expected)
    if reduction == "sum":
        return losses.sum()
    if losses.dtype.itemsize == 2:  # float16, which `mean` adds up in float32
        return losses.mean()
    return apply(mean_op, losses, axes=(0,), keepdims=False, count=count)


def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """Return the squared difference between `input` and `target`."""
    check_loss_options("mse_loss", None, -100, reduction, 0.0)
    x, y = floating_operands("mse_loss", input, target)
    losses = (x - y) ** 2
    return losses if reduction == "none" else getattr(losses, reduction)()
