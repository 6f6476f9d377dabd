"""Fused ops: fast paths over composite forms.

The composite is the definition. The native executor compiles it, it gives the higher derivatives,
and it is the oracle for the two fast paths: a few NumPy calls, and a hand-written CUDA kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import INDEX
from tensorad._backend.protocol import Array, Backend
from tensorad._core.mode import switch
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT, Op, Spec
from tensorad._core.tensor import Tensor, wrap
from tensorad._ops import fused_cuda, fused_numpy
from tensorad._ops.creation import stop_gradient
from tensorad._ops.elementwise import exp, log, relu, sqrt, tanh
from tensorad._ops.families import filled, total
from tensorad._ops.matmul import matmul_op
from tensorad._ops.pointwise import cast, scale, spread_over, summed
from tensorad._ops.reduction import max_op, sum_op
from tensorad._ops.views import reshaped

_UNRECORDED = switch(raw=False, grad=False, readers=())


class Fused(Op):
    """An op defined by `composite`, with fast paths for float32 and float64.

    Parameters
    ----------
    composite
        The definition, in ops and operators on tensors.
    infer
        The shape and dtype rule.
    numpy
        `numpy(*operands, **params)` returns the result for NumPy arrays.
    cuda
        `cuda(backend, out, *operands, **params)` launches the kernel on C-ordered operands.
    """

    fused = True

    def __init__(
        self,
        name: str,
        composite: Callable[..., Any],
        infer: Callable[..., Any],
        numpy: Callable[..., Any],
        cuda: Callable[..., None],
        outputs: int = 1,
    ) -> None:
        super().__init__(name)
        self.composite = self._definition = composite
        self.infer, self._numpy, self._cuda, self.outputs = infer, numpy, cuda, outputs

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        if operands[0].dtype.itemsize > 2:
            if backend is CPU:
                return self._numpy(*operands, **params)
            return super().evaluate(backend, *operands, **params)
        with _UNRECORDED:
            result = self._definition(*[wrap(array, backend) for array in operands], **params)
        return result._value() if self.outputs == 1 else [r._value() for r in result]

    def compute(self, backend: Backend, out: Any, *operands: Array, **params: Any) -> None:
        if backend is not CPU and operands[0].dtype.itemsize > 2:
            self._cuda(backend, out, *map(backend.contiguous, operands), **params)
            return
        result = self.evaluate(backend, *operands, **params)
        for target, value in zip(out, result) if self.outputs > 1 else [(out, result)]:
            backend.xp.copyto(target, value)


# Softmax cross-entropy of each row of `logits`, against labels that are known to be in range.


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
    fused_numpy.cross_entropy,
    fused_cuda.cross_entropy,
)
cross_entropy_adjoint = Fused(
    "cross_entropy_adjoint",
    _cross_entropy_adjoint,
    lambda logits, labels, g: (logits.shape, logits.dtype),
    fused_numpy.cross_entropy_adjoint,
    fused_cuda.cross_entropy_adjoint,
)


# A bias added to each row of a matrix, and then an activation, "relu" or "tanh".


def _bias_activation(x: Tensor, bias: Tensor, activation: str) -> Any:
    return relu(x + bias) if activation == "relu" else tanh(x + bias)


def _slope(out: Tensor, activation: str) -> Any:
    return out > 0 if activation == "relu" else 1 - out * out


def _bias_activation_adjoint(g: Tensor, out: Tensor, activation: str) -> Any:
    part = scale(g, _slope(out, activation))
    return part, summed(part, (0,), keepdims=False)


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
    fused_numpy.bias_activation,
    fused_cuda.bias_activation,
)
bias_activation_adjoint = Fused(
    "bias_activation_adjoint",
    _bias_activation_adjoint,
    lambda g, out, activation: ((g.shape, g.dtype), (g.shape[1:], g.dtype)),
    fused_numpy.bias_activation_adjoint,
    fused_cuda.bias_activation_adjoint,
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
        return fused_numpy.bias_activation(out, bias, params["activation"], out)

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


# One Adam step. `step` (counting this one) and `rate` are 0-d float64 arrays, so that they live
# on the device and a replay reads them anew. It gives the new parameter and both new moments.


def _adam(
    param: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    step: Tensor,
    rate: Tensor,
    *,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> Any:
    if weight_decay:
        grad = grad + weight_decay * param
    mean = beta1 * mean + (1 - beta1) * grad
    square = beta2 * square + (1 - beta2) * grad * grad
    stride = cast(rate / (1 - beta1**step), param.dtype)
    unbias = cast(1 / sqrt(1 - beta2**step), param.dtype)
    return param - stride * (mean / (sqrt(square) * unbias + eps)), mean, square


adam = Fused(
    "adam",
    _adam,
    lambda param, *rest, **options: ((param.shape, param.dtype),) * 3,
    fused_numpy.adam,
    fused_cuda.adam,
    outputs=3,
)
