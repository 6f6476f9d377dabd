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
from tensorad._ops.fused import gates
from tensorad._ops.fused.base import Fused, empty_like, scaled
from tensorad._ops.fused.grids import (
    BATCH,
    by_columns,
    by_elements,
    launch,
    pack_width,
    partial_sums,
    require,
)
from tensorad._ops.matmul import matmul_op
from tensorad._ops.pointwise import scale, spread_over, summed
from tensorad._ops.reduction import sum_op

_FILE = "bias_activation.cu"
_CODES = {"relu": 0, "tanh": 1, "gelu": 2, "gelu_tanh": 3, "silu": 4}  # its `Activation`

GATED = frozenset(gates.LOGITS)
"""The activations whose slope needs their input. That of the others follows from their output."""

# Composite forms. `kept` is what the slope needs, once the bias, if given, is added to it.


def _activation(x: Tensor, bias: Tensor | None = None, *, activation: str) -> Any:
    x = total(x, bias)
    if activation in GATED:
        return gates.gated(x, activation)
    return relu(x) if activation == "relu" else tanh(x)


def _slope(kept: Tensor, bias: Tensor | None = None, *, activation: str) -> Any:
    if activation in GATED:
        return gates.gated_slope(total(kept, bias), activation)
    return kept > 0 if activation == "relu" else 1 - kept * kept


def _gated_adjoint(g: Tensor, x: Tensor, activation: str) -> Any:
    return scale(g, _slope(x, activation=activation))


def _bias_activation_adjoint(g: Tensor, *kept: Tensor, activation: str) -> Any:
    part = scale(g, _slope(*kept, activation=activation))
    return part, summed(part, (0,), keepdims=False)


# NumPy forms


def _bias_activation_numpy(
    x: Array, bias: Array, activation: str | None, out: Array = None
) -> Array:
    """Return "relu", "tanh" or no activation of `x + bias`."""
    out = np.add(x, bias, empty_like(x) if out is None else out)
    if activation == "relu":
        return np.maximum(out, 0, out=out)
    return np.tanh(out, out) if activation else out


def _gated_numpy(x: Array, bias: Array = None, *, activation: str) -> Array:
    return gates.gated_numpy(x if bias is None else np.add(x, bias, empty_like(x)), activation)


def _gated_adjoint_numpy(g: Array, x: Array, activation: str) -> Array:
    return scaled(g, gates.gated_slope_numpy(x, activation))


def _bias_activation_adjoint_numpy(
    g: Array, kept: Array, bias: Array = None, *, activation: str
) -> list[Array]:
    """Return the cotangents of `x` and of the bias."""
    slope = empty_like(kept)
    if activation == "relu":
        np.greater(kept, 0, slope)
    elif activation == "tanh":
        np.subtract(1, np.multiply(kept, kept, slope), slope)
    else:
        slope = gates.gated_slope_numpy(np.add(kept, bias, slope), activation)
    part = scaled(g, slope)
    return [part, _column_sums(part)]


def _column_sums(x: Array) -> Array:
    if x.size < CPU.small:
        return np.add.reduce(x, 0)
    return sum_op.evaluate(CPU, x, axes=(0,), keepdims=False)


def _dense_adjoint_numpy(
    g: Array, inputs: Sequence[Any], saved: Any, activation: str | None
) -> list[Any]:
    """Return the cotangents of those of `x`, the weight and the bias that have a node."""
    if activation:
        g, d_bias = _bias_activation_adjoint_numpy(g, saved[OUTPUT], activation=activation)
    else:
        d_bias = inputs[2] and _column_sums(g)
    d_x = inputs[0] and matmul_op.of_matrices(g, saved[1])
    return [d_x, inputs[1] and matmul_op.of_matrices(g.T, saved[0]), d_bias]


# CUDA launches


def _activation_cuda(
    backend: Backend, out: Array, x: Array, bias: Array = None, *, activation: str
) -> None:
    """Write the activation of `x`, or of the matrix `x` plus a bias."""
    name, columns = "bias_activation", x.size if bias is None else x.shape[1]
    require(name, x.shape, out)
    if bias is not None:
        require(name, (columns,), bias)
    width = pack_width(columns, x, out, bias)
    arguments = out, x, bias, x.size, columns, _CODES[activation], width
    launch(backend, _FILE, name, x.dtype, *by_elements(x.size // width), *arguments)


def _gated_adjoint_cuda(backend: Backend, out: Array, g: Array, x: Array, activation: str) -> None:
    """Write the cotangent of `x`."""
    name = "gated_adjoint"
    require(name, g.shape, out, x)
    width = pack_width(g.size, g, out, x)
    arguments = out, g, x, g.size, _CODES[activation], width
    launch(backend, _FILE, name, g.dtype, *by_elements(g.size // width), *arguments)


def _bias_activation_adjoint_cuda(
    backend: Backend,
    out: Sequence[Array],
    g: Array,
    kept: Array,
    bias: Array = None,
    *,
    activation: str,
) -> None:
    """Write the cotangents of `x` and of the bias. With no rows, the latter is zero."""
    name, (rows, columns), (d_x, d_bias) = "bias_activation_adjoint", g.shape, out
    require(name, g.shape, d_x, kept)
    require(name, (columns,), d_bias, d_bias if bias is None else bias)
    width = pack_width(columns, g, d_x, kept, bias)
    grid, block = by_columns(rows, columns // width, BATCH // width)
    down = grid[1] if rows > BATCH * block[1] else 1  # few rows are not worth a second launch
    with partial_sums(backend, down, d_bias) as (sums,):
        arguments = d_x, sums, g, kept, bias, rows, columns, _CODES[activation], width
        launch(backend, _FILE, name, g.dtype, (grid[0], down), block, *arguments)


# The ops


class _BiasActivation(Fused):
    """ReLU or tanh of a matrix plus a bias."""

    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (OUTPUT,)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        if len(inputs) == 1:
            return [gated_adjoint(g, saved[0], **node.params)]
        kept = [saved[position] for position in self.saves(node.inputs)]
        return list(bias_activation_adjoint(g, *kept, **node.params))

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        kept = [saved[position] for position in self.saves(node.inputs)]
        return scale(total(*tangents), _slope(*kept, **node.params))


class _Gated(_BiasActivation):
    """One of the `GATED` activations, of any array or of a matrix plus a bias."""

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return range(len(tracked))


class _Gelu(_Gated):
    """GELU on the CPU, which keeps its result too: that spares the raw pullback the gate."""

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return 0, OUTPUT

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        if type(g) is np.ndarray:
            return [gates.gelu_adjoint_numpy(g, saved[0], saved[OUTPUT])]
        return super().pullback(node, g, inputs, saved)

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return scale(tangents[0], _slope(saved[0], **node.params))


def _like_first(x: Array, *others: Array, activation: str) -> Spec:
    return x.shape, x.dtype


bias_activation = _BiasActivation(
    "bias_activation", _activation, _like_first, _bias_activation_numpy, _activation_cuda
)
bias_activation_adjoint = Fused(
    "bias_activation_adjoint",
    _bias_activation_adjoint,
    lambda g, *kept, activation: ((g.shape, g.dtype), (g.shape[1:], g.dtype)),
    _bias_activation_adjoint_numpy,
    _bias_activation_adjoint_cuda,
    outputs=2,
)
gated = _Gated("gated", _activation, _like_first, _gated_numpy, _activation_cuda)
gated_adjoint = Fused(
    "gated_adjoint", _gated_adjoint, _like_first, _gated_adjoint_numpy, _gated_adjoint_cuda
)
_gelu = _Gelu("gelu", _activation, _like_first, _gated_numpy, _activation_cuda)


def activated(x: Tensor, activation: str) -> Tensor:
    """Return one of the `GATED` activations of a floating `x`."""
    keeps_result = activation == "gelu" and x.itemsize > 2 and x._backend is CPU
    return (_gelu if keeps_result else gated)(x, activation=activation)


class _Dense(Op):
    """`x @ weight.T + bias` for a matrix `x`, and then "relu", "tanh" or no activation.

    It only spares eager mode on the CPU a node for each layer. Elsewhere its composite runs,
    which takes the `GATED` activations too.
    """

    differentiable = fused = True

    def __init__(self, name: str, kept: tuple[int, ...]) -> None:
        super().__init__(name)
        self._kept = kept

    def infer(self, x: Array, weight: Array, bias: Array, activation: str | None) -> Spec:
        return matmul_op.infer(x, weight, transposed=True)

    def composite(self, x: Tensor, weight: Tensor, bias: Tensor, activation: str | None) -> Tensor:
        product = matmul_op(x, weight, transposed=True)
        if not activation:
            return product + bias
        op = gated if activation in GATED else bias_activation
        return op(product, bias, activation=activation)

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        x, weight, bias = operands
        out = matmul_op.of_matrices(x, weight.T)
        return _bias_activation_numpy(out, bias, params["activation"], out)

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (*matmul_op.saves(tracked), *self._kept)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        if type(g) is np.ndarray:
            return _dense_adjoint_numpy(g, inputs, saved, node.params["activation"])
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


dense = _Dense("dense", (OUTPUT,))
affine = _Dense("affine", ())  # for no activation, where nothing needs the output
