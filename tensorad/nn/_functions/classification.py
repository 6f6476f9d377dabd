"""The losses that take class labels, and `one_hot`."""

from __future__ import annotations

import operator
from math import prod
from typing import Any

import numpy as np

from tensorad._backend.dtypes import INDEX
from tensorad._backend.layout import Shape
from tensorad._core.dispatch import apply, common_backend
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor
from tensorad._ops.elementwise import select
from tensorad._ops.fused.cross_entropy import MOST_AVERAGED, at_labels
from tensorad._ops.fused.cross_entropy import cross_entropy as cross_entropy_op
from tensorad._ops.gather import checked_index
from tensorad._ops.pointwise import cast
from tensorad._ops.targets import checked_label
from tensorad._ops.views import permuted, reshaped
from tensorad.nn._arguments import (
    at_least_single,
    checked_probability,
    checked_size,
    floating_operands,
)
from tensorad.nn._functions.reductions import check_reduction, reduced, weighed
from tensorad.nn._functions.softmax import log_softmax

__all__ = ["cross_entropy", "nll_loss", "one_hot"]


def _as_rows(name: str, x: Tensor) -> tuple[Tensor, Shape]:
    """Return `x` with a row of classes for each example, and the shape of the examples."""
    shape = x.shape
    if x.dtype.kind != "f":
        raise TypeError(f"{name}: got {x.dtype} input, expected floats. Convert with .astype().")
    if not shape or not (classes := shape[len(shape) > 1]):
        raise ValueError(
            f"{name}: got input of shape {shape}, expected (C,), (N, C) or (N, C, d1, ...) with "
            "at least one class."
        )
    if len(shape) == 2:
        return x, shape[:1]
    examples = (shape[0], *shape[2:]) if len(shape) > 2 else ()
    if examples:
        x = permuted(x, [0, *range(2, len(shape)), 1])
    return reshaped(x, (prod(examples), classes)), examples


def _labels(name: str, target: Tensor, x: Tensor, examples: Shape, ignore_index: int) -> Tensor:
    """Return one checked label for each row of `_as_rows`, which is -1 for an ignored one."""
    if target.dtype.kind not in "iu":
        raise TypeError(
            f"{name}: got a {target.dtype} target of shape {target.shape} for input of shape "
            f"{x.shape}, expected integer labels. Convert them with .astype()."
        )
    if target.shape != examples:
        raise ValueError(
            f"{name}: input of shape {x.shape} needs labels of shape {examples}, but the labels "
            f"have shape {target.shape}."
        )
    try:
        ignored = operator.index(ignore_index)
    except TypeError:
        raise TypeError(f"{name}: ignore_index is {ignore_index!r}, expected an integer.") from None
    labels = reshaped(cast(target, INDEX), (prod(examples),))
    return apply(checked_label, labels, ignored, x.shape[1 if examples else 0], loss=name)


def _class_weights(name: str, weight: Any, rows: Tensor) -> Tensor | None:
    if weight is None:
        return None
    _, weights = floating_operands(name, rows, weight)
    if weights.shape != rows.shape[1:]:
        raise ValueError(
            f"{name}: weight has shape {weights.shape}, expected one for each of the "
            f"{rows.shape[1]} classes."
        )
    return weights


def _weighted(losses: Any, labels: Tensor, weights: Tensor | None, reduction: str) -> Any:
    """Return each loss times its label's weight, and what their mean divides by, if asked for."""
    if weights is None:
        return losses, cast(labels >= 0, losses.dtype).sum() if reduction == "mean" else None
    of_rows = at_labels(weights, labels)
    return losses * of_rows, of_rows.sum() if reduction == "mean" else None


def _against_probabilities(
    logits: Tensor, target: Tensor, weights: Tensor | None, smoothing: float
) -> Tensor:
    """Return the loss of each row. A class of probability 0 adds nothing, even if it is masked."""
    shares = cast(_as_rows("cross_entropy", target)[0], logits.dtype)
    if smoothing:
        shares = shares * (1 - smoothing) + smoothing / logits.shape[1]
    shares = shares if weights is None else shares * weights
    return -weighed(shares, log_softmax(logits, 1)).sum(axis=1)


def _smoothed(
    logits: Tensor, labels: Tensor, weights: Tensor | None, smoothing: float, reduction: str
) -> Any:
    """Return what `_weighted` does, with that share of each label spread over all classes."""
    counted = labels >= 0
    logs = log_softmax(select(reshaped(counted, (len(labels), 1)), logits, 0), 1)
    losses, divisor = _weighted(-at_labels(logs, labels), labels, weights, reduction)
    spread = -(logs if weights is None else weighed(weights, logs)).sum(axis=1)
    spread = select(counted, spread * (smoothing / logits.shape[1]), 0)
    return weighed(1 - smoothing, losses) + spread, divisor


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the cross-entropy between `softmax(input)` and labels or class probabilities.

    Parameters
    ----------
    input : array_like
        Logits of shape (C,), (N, C) or (N, C, d1, ...).
    target : array_like
        Integer labels in the shape of `input` without C, or floating probabilities in the shape of
        `input`. A label that is neither from 0 to C - 1 nor `ignore_index` is an IndexError.
    weight : array_like, optional
        A factor for each class.
    ignore_index : int
        The label of examples whose loss and gradient are zero, whatever their logits.
    reduction : {"mean", "sum", "none"}
        With labels, the mean divides by the number of examples that are not ignored, or by the sum
        of their weights. It is NaN if all are ignored.
    label_smoothing : float
        The share of each target that is spread evenly over all classes.

    Examples
    --------
    >>> print(f"{F.cross_entropy(ta.zeros((3, 4)), [0, 3, -100]):.4f}")
    1.3863
    """
    name = "cross_entropy"
    check_reduction(name, reduction, size_average, reduce)
    if label_smoothing:
        checked_probability(name, "label_smoothing", label_smoothing)
    x = as_tensor(name, input, target)
    target = as_tensor(name, target, x)
    if x._backend is not target._backend:
        common_backend(name, (x, target))
    logits, examples = _as_rows(name, x)
    dtype = logits.dtype
    if dtype.itemsize == 2:
        logits = at_least_single(logits)
    weights, divisor = _class_weights(name, weight, logits), None
    if target.dtype.kind == "f" and target.shape == x.shape:
        if ignore_index >= 0:
            raise ValueError(f"{name}: ignore_index needs labels, but got class probabilities.")
        losses = _against_probabilities(logits, target, weights, label_smoothing)
    else:
        labels = _labels(name, target, x, examples, ignore_index)
        if label_smoothing:
            losses, divisor = _smoothed(logits, labels, weights, label_smoothing, reduction)
        elif weights is None and reduction == "mean" and prod(examples) <= MOST_AVERAGED:
            return cast(apply(cross_entropy_op, logits, labels, mean=True), dtype)
        else:
            losses = apply(cross_entropy_op, logits, labels)
            losses, divisor = _weighted(losses, labels, weights, reduction)
    return reduced(reshaped(losses, examples), reduction, dtype, divisor)


def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return minus the log-probability in `input` of each label. See `cross_entropy`.

    Examples
    --------
    >>> F.nll_loss([[-0.5, -1.0], [-2.0, -0.25]], [0, 1], reduction="none")
    tensor([0.5 , 0.25])
    """
    name = "nll_loss"
    check_reduction(name, reduction, size_average, reduce)
    x = as_tensor(name, input, target)
    target = as_tensor(name, target, x)
    common_backend(name, (x, target))
    logs, examples = _as_rows(name, x)
    labels = _labels(name, target, x, examples, ignore_index)
    losses = 0 - at_least_single(at_labels(logs, labels))  # an ignored 0 keeps its sign
    weights = _class_weights(name, weight, at_least_single(logs))
    losses, divisor = _weighted(losses, labels, weights, reduction)
    return reduced(reshaped(losses, examples), reduction, x.dtype, divisor)


def one_hot(tensor: Any, num_classes: int = -1) -> Tensor:
    """Return int64 zeros with a new last axis, and a one at each label.

    With `num_classes=-1` the largest label decides the shape, so a compiled step records again
    whenever that changes.

    Examples
    --------
    >>> F.one_hot([2, 0]).tolist()
    [[0, 0, 1], [1, 0, 0]]
    """
    labels = as_tensor("one_hot", tensor)
    if labels.dtype.kind not in "iu":
        raise TypeError(f"one_hot: got {labels.dtype}, expected integer labels. Use .astype().")
    if num_classes == -1:
        if not labels.size:
            raise ValueError("one_hot: got no labels to count the classes by. Pass num_classes.")
        num_classes = max(int(labels.max()), 0) + 1
    classes = checked_size("one_hot", "num_classes", num_classes, 1)
    complaint = "one_hot: label {index} is out of range for {size} classes, which are 0 to {last}."
    labels = apply(checked_index, cast(labels, INDEX), 0, classes, complaint=complaint)
    return cast(reshaped(labels, (*labels.shape, 1)) == np.arange(classes, dtype=INDEX), INDEX)
