"""Softmax cross-entropy of each row of `logits`, or its mean, against labels from `checked_label`.

A row whose label is -1 is ignored. Its loss and its derivatives are zero whatever its logits are,
and the mean does not count it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._backend.cuda_launch import MAX_THREADS, WARP
from tensorad._backend.dtypes import INDEX
from tensorad._backend.layout import contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import Spec
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import constant, stop_gradient
from tensorad._ops.elementwise import exp, log, maximum, select
from tensorad._ops.families import filled
from tensorad._ops.fused.base import Fused, empty_like, scaled
from tensorad._ops.fused.grids import by_rows, launch, pack_width, power_of_two, require
from tensorad._ops.gather import gather
from tensorad._ops.pointwise import cast, scale, summed
from tensorad._ops.reduction import max_op, sum_op
from tensorad._ops.views import reshaped

_FILE = "cross_entropy.cu"

MOST_AVERAGED = 65536
"""The rows up to which `mean=True` pays. On CUDA, a single block adds up their losses."""

# Composite forms


def _is_label(logits: Tensor, labels: Tensor) -> Any:
    rows, count = logits.shape
    return reshaped(labels, (rows, 1)) == np.arange(count, dtype=INDEX)


def at_labels(x: Tensor, labels: Tensor) -> Any:
    """Return a vector's element at each label, or that of each row of a matrix. 0 if ignored."""
    rows = [constant(np.arange(len(x), dtype=INDEX), x._backend)] if x.ndim == 2 else []
    chosen = gather(x, *rows, maximum(labels, 0), layout=contiguous(x.shape))
    return select(labels >= 0, chosen, 0)


def _exponentials(logits: Tensor) -> Any:
    """Return each row's largest logit, the exp of the logits less that, and their sum."""
    largest = stop_gradient(max_op(logits, axes=(1,), keepdims=True))
    weights = exp(logits - largest)
    return largest, weights, sum_op(weights, axes=(1,), keepdims=True)


def _per_counted_row(value: Any, labels: Tensor) -> Any:
    count = sum_op(cast(labels >= 0, value.dtype), axes=(0,), keepdims=False)
    with np.errstate(divide="ignore", invalid="ignore"):
        return value / count


def _cross_entropy(logits: Tensor, labels: Tensor, mean: bool = False) -> Any:
    largest, _, total = _exponentials(logits)
    shifted = at_labels(logits, labels) - reshaped(largest, labels.shape)
    losses = select(labels >= 0, log(reshaped(total, labels.shape)) - shifted, 0)
    return _per_counted_row(sum_op(losses, axes=(0,), keepdims=False), labels) if mean else losses


def _cross_entropy_adjoint(logits: Tensor, labels: Tensor, g: Tensor, mean: bool = False) -> Any:
    _, weights, total = _exponentials(logits)
    g = select(labels >= 0, _per_counted_row(g, labels) if mean else g, 0)
    return scale(reshaped(g, (len(g), 1)), weights / total - _is_label(logits, labels))


# NumPy forms. Ignored rows take a second call, so that the usual case pays only for one check.


def _shifted_numpy(logits: Array) -> Array:
    return np.subtract(logits, np.maximum.reduce(logits, 1, keepdims=True), empty_like(logits))


def _places(logits: Array, labels: Array) -> Array:
    """Return where each row's label lies in the flattened logits."""
    return np.arange(0, logits.size, logits.shape[1]) + labels


def _cross_entropy_numpy(logits: Array, labels: Array, mean: bool = False) -> Array:
    """Return the loss of each row of `logits`, or their mean."""
    if not labels.size:
        return np.full(() if mean else 0, np.nan, logits.dtype)
    if labels[labels.argmin()] < 0:
        counted = labels >= 0
        with np.errstate(all="ignore"):
            losses = np.where(counted, _cross_entropy_numpy(logits, labels * counted), 0)
            return np.asarray(losses.sum() / int(counted.sum())) if mean else losses
    shifted = _shifted_numpy(logits)
    chosen = shifted.take(_places(shifted, labels))
    losses = np.log(np.add.reduce(np.exp(shifted, shifted), 1)) - chosen
    return np.asarray(np.add.reduce(losses) / labels.size) if mean else losses


def _cross_entropy_adjoint_numpy(
    logits: Array, labels: Array, g: Array, mean: bool = False
) -> Array:
    """Return the cotangent of `logits`, given that of each row's loss or of their mean."""
    if not labels.size:
        return empty_like(logits)
    if labels[labels.argmin()] < 0:
        counted = labels >= 0
        with np.errstate(all="ignore"):
            g = np.where(counted, g / int(counted.sum()) if mean else g, 0)
            return _cross_entropy_adjoint_numpy(logits, labels * counted, g)
    softmax = _shifted_numpy(logits)
    np.exp(softmax, softmax)
    softmax /= np.add.reduce(softmax, 1, keepdims=True)
    softmax.ravel()[_places(softmax, labels)] -= 1
    return scaled(g / labels.size if mean else g[:, None], softmax)


# CUDA launches


def _per_counted_row_cuda(backend: Backend, out: Array, values: Array, labels: Array) -> None:
    block = (power_of_two(labels.size, WARP, MAX_THREADS),)
    arguments = out, values, values.size, labels, labels.size
    launch(backend, _FILE, "per_counted_row", out.dtype, (1,), block, *arguments)


def _cross_entropy_cuda(
    backend: Backend, out: Array, logits: Array, labels: Array, mean: bool = False
) -> None:
    """Write the loss of each row of `logits`, or their mean."""
    name, (rows, columns) = "cross_entropy", logits.shape
    require(name, (rows,), labels)
    require(name, () if mean else (rows,), out)
    losses = backend.empty((rows,), out.dtype) if mean else out
    width = pack_width(columns, logits)
    arguments = losses, logits, labels, rows, columns, width
    launch(backend, _FILE, name, out.dtype, *by_rows(name, rows, columns // width), *arguments)
    if mean:
        _per_counted_row_cuda(backend, out, losses, labels)


def _cross_entropy_adjoint_cuda(
    backend: Backend, out: Array, logits: Array, labels: Array, g: Array, mean: bool = False
) -> None:
    """Write the cotangent of `logits`, given that of each row's loss or of their mean."""
    name, (rows, columns) = "cross_entropy_adjoint", logits.shape
    require(name, logits.shape, out)
    require(name, (rows,), labels)
    require(name, () if mean else (rows,), g)
    d_losses = backend.empty((), g.dtype) if mean else g
    if mean:
        _per_counted_row_cuda(backend, d_losses, g, labels)
    width = pack_width(columns, logits, out)
    arguments = out, logits, labels, d_losses, mean, rows, columns, width
    launch(backend, _FILE, name, out.dtype, *by_rows(name, rows, columns // width), *arguments)


# The ops


class _CrossEntropy(Fused):
    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return 0, 1

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [cross_entropy_adjoint(saved[0], saved[1], g, **node.params)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        (slopes,) = self.pullback(node, filled(1, node.shape, node), (), saved)
        return summed(scale(tangents[0], slopes), (1,) if node.shape else (0, 1), keepdims=False)


def _infer(logits: Array, labels: Array, mean: bool = False) -> Spec:
    return () if mean else labels.shape, logits.dtype


cross_entropy = _CrossEntropy(
    "cross_entropy", _cross_entropy, _infer, _cross_entropy_numpy, _cross_entropy_cuda
)
cross_entropy_adjoint = Fused(
    "cross_entropy_adjoint",
    _cross_entropy_adjoint,
    lambda logits, labels, g, mean=False: (logits.shape, logits.dtype),
    _cross_entropy_adjoint_numpy,
    _cross_entropy_adjoint_cuda,
)
