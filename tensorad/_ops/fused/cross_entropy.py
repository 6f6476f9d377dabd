"""Softmax cross-entropy of each row of `logits`, against labels that are known to be in range."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._backend.dtypes import INDEX
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import stop_gradient
from tensorad._ops.elementwise import exp, log
from tensorad._ops.families import filled
from tensorad._ops.fused.base import Fused, empty_like, scaled
from tensorad._ops.fused.grids import (
    by_rows,
    launch,
    require,
)
from tensorad._ops.pointwise import scale, summed
from tensorad._ops.reduction import max_op, sum_op
from tensorad._ops.views import reshaped


def _is_label(logits: Tensor, labels: Tensor) -> Any:
    rows, count = logits.shape
    return reshaped(labels, (rows, 1)) == np.arange(count, dtype=INDEX)


def _shifted(logits: Tensor) -> Any:
    """Return the logits less their row's largest, which changes no softmax and overflows no exp."""
    largest = max_op(logits, axes=(1,), keepdims=True)
    return logits - stop_gradient(largest)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Any:
    shifted = _shifted(logits)
    weight = sum_op(exp(shifted), axes=(1,), keepdims=True)
    chosen = sum_op(scale(_is_label(logits, labels), shifted), axes=(1,), keepdims=True)
    return reshaped(log(weight) - chosen, labels.shape)


def _cross_entropy_adjoint(logits: Tensor, labels: Tensor, g: Tensor) -> Any:
    weights = exp(_shifted(logits))
    softmax = weights / sum_op(weights, axes=(1,), keepdims=True)
    return scale(reshaped(g, (len(g), 1)), softmax - _is_label(logits, labels))


def _shifted_numpy(logits: Array) -> Array:
    return np.subtract(logits, np.maximum.reduce(logits, 1, keepdims=True), empty_like(logits))


def _places(logits: Array, labels: Array) -> Array:
    """Return where each row's label lies in the flattened logits."""
    return np.arange(0, logits.size, logits.shape[1]) + labels


def _cross_entropy_numpy(logits: Array, labels: Array) -> Array:
    """Return the loss of each row of `logits`."""
    shifted = _shifted_numpy(logits)
    chosen = shifted.take(_places(shifted, labels))
    return np.log(np.add.reduce(np.exp(shifted, shifted), 1)) - chosen


def _cross_entropy_adjoint_numpy(logits: Array, labels: Array, g: Array) -> Array:
    """Return the cotangent of `logits`, given that of each row's loss."""
    softmax = _shifted_numpy(logits)
    np.exp(softmax, softmax)
    softmax /= np.add.reduce(softmax, 1, keepdims=True)
    softmax.ravel()[_places(softmax, labels)] -= 1
    return scaled(g[:, None], softmax)


def _cross_entropy_cuda(backend: Backend, out: Array, logits: Array, labels: Array) -> None:
    """Write the loss of each row of `logits`."""
    name, (rows, columns) = "cross_entropy", logits.shape
    require(name, (rows,), out, labels)
    launch(
        backend,
        "cross_entropy.cu",
        name,
        logits.dtype,
        *by_rows(name, rows, columns),
        out,
        logits,
        labels,
        rows,
        columns,
    )


def _cross_entropy_adjoint_cuda(
    backend: Backend, out: Array, logits: Array, labels: Array, g: Array
) -> None:
    """Write the cotangent of `logits`, given that of each row's loss."""
    name, (rows, columns) = "cross_entropy_adjoint", logits.shape
    require(name, logits.shape, out)
    require(name, (rows,), labels, g)
    launch(
        backend,
        "cross_entropy.cu",
        name,
        logits.dtype,
        *by_rows(name, rows, columns),
        out,
        logits,
        labels,
        g,
        rows,
        columns,
    )


class _CrossEntropy(Fused):
    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return 0, 1

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [cross_entropy_adjoint(saved[0], saved[1], g)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        slopes = cross_entropy_adjoint(saved[0], saved[1], filled(1, node.shape, node))
        return summed(scale(tangents[0], slopes), (1,), keepdims=False)


cross_entropy = _CrossEntropy(
    "cross_entropy",
    _cross_entropy,
    lambda logits, labels: (labels.shape, logits.dtype),
    _cross_entropy_numpy,
    _cross_entropy_cuda,
)
cross_entropy_adjoint = Fused(
    "cross_entropy_adjoint",
    _cross_entropy_adjoint,
    lambda logits, labels, g: (logits.shape, logits.dtype),
    _cross_entropy_adjoint_numpy,
    _cross_entropy_adjoint_cuda,
)
