"""Linear maps as functions."""

from __future__ import annotations

from math import prod
from typing import Any

from tensorad._backend.cpu import CPU
from tensorad._core.dispatch import apply, common_backend
from tensorad._core.tensor import Tensor
from tensorad._ops import elementwise
from tensorad._ops.creation import as_tensor
from tensorad._ops.fused.dense import GATED, activated, affine, dense
from tensorad._ops.matmul import times_matrix
from tensorad._ops.pointwise import cast
from tensorad._ops.views import reshaped

__all__ = ["linear"]


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """Return `input @ weight.T + bias`, computed in the dtype of `weight`.

    Examples
    --------
    >>> F.linear([[1.0, 2.0]], ta.tensor([[3.0, 4.0]]), ta.tensor([0.5]))
    tensor([[11.5]])
    """
    return activated_linear(input, weight, bias, None)


def activated_linear(input: Any, weight: Any, bias: Any, activation: str | None) -> Tensor:
    """Return `linear` and then an activation, in as few ops as can be.

    That is "relu", "tanh", "gelu", "gelu_tanh", "silu" or None.
    """
    weight = as_tensor("linear", weight, input)
    x = as_tensor("linear", input, weight)
    rows, matrix = x._value(), weight._value()
    if x._backend is not weight._backend:
        common_backend("linear", (x, weight))
    if matrix.ndim != 2 or rows.shape[-1:] != matrix.shape[1:]:
        raise ValueError(
            f"linear: an input of shape {x.shape} does not fit a weight of shape {weight.shape}. "
            "The weight is (out_features, in_features), and the input ends in in_features."
        )
    dtype = matrix.dtype
    if dtype.kind != "f" or rows.dtype.kind == "c":
        raise TypeError(f"linear: got {x.dtype} input and {dtype} weight, expected floats.")
    if rows.dtype != dtype:
        x = cast(x, dtype)
    if bias is not None:
        bias = cast(as_tensor("linear", bias, weight), dtype)
    if bias is None or bias.shape != matrix.shape[:1] or dtype.itemsize == 2:
        result = times_matrix(x, weight, transposed=True)
        result = result if bias is None else result + bias
        if activation in GATED:
            return activated(result, activation)
        return getattr(elementwise, activation)(result) if activation else result
    if rows.ndim != 2:
        flat = reshaped(x, (prod(rows.shape[:-1]), rows.shape[-1]))
        result = activated_linear(flat, weight, bias, activation)
        return reshaped(result, (*rows.shape[:-1], len(matrix)))
    if x._backend is not CPU:
        return dense.composite(x, weight, bias, activation)
    if activation in GATED:
        return activated(apply(affine, x, weight, bias, activation=None), activation)
    return apply(dense if activation else affine, x, weight, bias, activation=activation)
