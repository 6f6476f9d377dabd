"""A bias added to each row of a matrix and then an activation, alone or after a product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT, Op, Spec
from tensorad._core.tensor import Tensor
from tensorad._ops.elementwise import relu, tanh
from tensorad._ops.families import total
from tensorad._ops.fused.base import Fused, empty_like, scaled
from tensorad._ops.fused.grids import (
    BATCH,
    by_columns,
    launch,
    require,
)
from tensorad._ops.matmul import matmul_op
from tensorad._ops.pointwise import scale, spread_over, summed
from tensorad._ops.reduction import sum_op

_ACTIVATIONS = {"relu": 0, "tanh": 1}  # `Activation` in bias_activation.cu


def _bias_activation(x: Tensor, bias: Tensor, activation: str) -> Any:
    return relu(x + bias) if activation == "relu" else tanh(x + bias)


def _slope(out: Tensor, activation: str) -> Any:
    return out > 0 if activation == "relu" else 1 - out * out


def _bias_activation_adjoint(g: Tensor, out: Tensor, activation: str) -> Any:
    part = scale(g, _slope(out, activation))
    return part, summed(part, (0,), keepdims=False)


def _bias_activation_numpy(
    x: Array, bias: Array, activation: str | None, out: Array = None
) -> Array:
    """Return the activation, if any, of `x + bias`."""
    out = np.add(x, bias, empty_like(x) if out is None else out)
    if activation == "relu":
        return np.maximum(out, 0, out=out)
    return np.tanh(out, out) if activation else out


def _bias_activation_adjoint_numpy(g: Array, out: Array, activation: str) -> list[Array]:
    """Return the cotangents of `x` and of the bias."""
    slope = empty_like(out)
    if activation == "relu":
        np.greater(out, 0, slope)
    else:
        np.subtract(1, np.multiply(out, out, slope), slope)
    part = scaled(g, slope)
    return [part, np.add.reduce(part, 0)]


def _bias_activation_cuda(
    backend: Backend, out: Array, x: Array, bias: Array, activation: str
) -> None:
    """Write the activation of `x + bias`."""
    name, (rows, columns) = "bias_activation", x.shape
    require(name, x.shape, out)
    require(name, (columns,), bias)
    if rows:
        grid, block = by_columns(rows, columns, 1)
        launch(
            backend,
            "bias_activation.cu",
            name,
            x.dtype,
            grid,
            block,
            out,
            x,
            bias,
            rows,
            columns,
            _ACTIVATIONS[activation],
        )


def _bias_activation_adjoint_cuda(
    backend: Backend, out: Sequence[Array], g: Array, result: Array, activation: str
) -> None:
    """Write the cotangents of `x` and of the bias. With no rows, the latter is zero."""
    name, (rows, columns), (d_x, d_bias) = "bias_activation_adjoint", g.shape, out
    require(name, g.shape, d_x, result)
    require(name, (columns,), d_bias)
    grid, block = by_columns(rows, columns, BATCH)
    across, down = grid
    sums = d_bias if down == 1 else backend.empty((down, columns), g.dtype)
    launch(
        backend,
        "bias_activation.cu",
        name,
        g.dtype,
        grid,
        block,
        d_x,
        sums,
        g,
        result,
        rows,
        columns,
        _ACTIVATIONS[activation],
    )
    if down > 1:
        launch(
            backend,
            "bias_activation.cu",
            "column_sums",
            g.dtype,
            (across,),
            block,
            d_bias,
            sums,
            down,
            columns,
        )


class _BiasActivation(Fused):
    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (OUTPUT,)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return list(bias_activation_adjoint(g, saved[OUTPUT], **node.params))

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return scale(total(*tangents), _slope(saved[OUTPUT], **node.params))


bias_activation = _BiasActivation(
    "bias_activation",
    _bias_activation,
    lambda x, bias, activation: (x.shape, x.dtype),
    _bias_activation_numpy,
    _bias_activation_cuda,
)
bias_activation_adjoint = Fused(
    "bias_activation_adjoint",
    _bias_activation_adjoint,
    lambda g, out, activation: ((g.shape, g.dtype), (g.shape[1:], g.dtype)),
    _bias_activation_adjoint_numpy,
    _bias_activation_adjoint_cuda,
    outputs=2,
)


class _Dense(Op):
    """`x @ weight.T + bias` for a matrix `x`, and then "relu", "tanh" or no activation.

    It only spares eager mode on the CPU a node for each layer. Elsewhere its composite runs.
    """

    differentiable = fused = True

    def infer(self, x: Array, weight: Array, bias: Array, activation: str | None) -> Spec:
        return matmul_op.infer(x, weight, transposed=True)

    def composite(self, x: Tensor, weight: Tensor, bias: Tensor, activation: str | None) -> Tensor:
        product = matmul_op(x, weight, transposed=True)
        return (
            bias_activation(product, bias, activation=activation) if activation else product + bias
        )

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        x, weight, bias = operands
        out = matmul_op.evaluate(CPU, x, weight, transposed=True)
        return _bias_activation_numpy(out, bias, params["activation"], out)

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (*matmul_op.saves(tracked), OUTPUT)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        if node.params["activation"]:
            g, d_bias = bias_activation_adjoint(g, saved[OUTPUT], **node.params)
        else:
            d_bias = inputs[2] and sum_op(g, axes=(0,), keepdims=False)
        d_x = inputs[0] and matmul_op(g, saved[1], transposed=False)
        return [d_x, inputs[1] and matmul_op(g.mT, saved[0], transposed=False), d_bias]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        of_x, of_weight, tangent = tangents
        if of_x is not None:
            tangent = total(matmul_op(of_x, saved[1], transposed=True), tangent)
        if of_weight is not None:
            tangent = total(matmul_op(saved[0], of_weight, transposed=True), tangent)
        if node.params["activation"]:
            return scale(tangent, _slope(saved[OUTPUT], **node.params))
        return spread_over(tangent, node)


dense = _Dense("dense")
