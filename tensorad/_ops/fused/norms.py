"""Standardising, with a weight and a bias: layer, RMS and batch norm.

`x` is never empty. For a layer norm it is (rows, columns), with statistics for each row and a
weight for each column. For a batch norm it is (samples, channels, positions), with both for each
channel. So the statistics always lie along the last axis but one. The `affine` operands are
nothing, a weight, or a weight and a bias. A norm that is not `centred` takes the mean to be zero.

A norm gives its mean and biased variance too. They carry no derivative, and only spare the fast
adjoints a pass: the composite adjoint finds them again from `x`, which makes its own derivative
right, and the compiler merges that work with the forward pass's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._backend.dtypes import FLOAT64
from tensorad._backend.layout import Layout, Shape
from tensorad._backend.protocol import Array
from tensorad._core.mode import RAW
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT, Spec
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import stop_gradient
from tensorad._ops.elementwise import sqrt
from tensorad._ops.families import filled, total
from tensorad._ops.fused import norms_cuda
from tensorad._ops.fused.base import Fused, empty_like
from tensorad._ops.pointwise import cast, scale, spread_over
from tensorad._ops.reduction import sum_op
from tensorad._ops.views import reshaped, view

_LONGEST_NARROW_SUM = 4096  # added in order, more terms than this cost float32 digits

# The definitions


def _upright(values: Any) -> Any:
    return reshaped(values, (values.size, 1))


def _fitted(weight: Any, x: Any) -> Any:
    """Return a weight or a bias in the shape that broadcasts against `x`."""
    return weight if x.ndim == 2 else _upright(weight)


def _average(x: Any) -> Any:
    """Return the mean of each row or channel."""
    sums = sum_op(x, axes=(1,), keepdims=False) if x.ndim == 2 else _by_weight(x)
    return sums / (x.size // x.shape[-2])


def _by_weight(x: Any) -> Any:
    """Return the sum of the elements that share each weight."""
    wide = cast(x, FLOAT64) if x.shape[0] > _LONGEST_NARROW_SUM else x
    return cast(sum_op(wide, axes=(0,) if x.ndim == 2 else (0, 2), keepdims=False), x.dtype)


def _moments(x: Tensor, centred: bool) -> tuple[Any, Any]:
    """Return the mean and the biased variance.

    Distances from the first element are summed, so that a large mean costs the sum no digits.
    """
    if not centred:
        return filled(0, x.shape[-2:-1], x), _average(x * x)
    first = view(stop_gradient(x), layout=Layout(x.shape[-2:-1], x.shape[-1:]))
    mean = first + _average(x - _upright(first))
    deviations = x - _upright(mean)
    return mean, _average(deviations * deviations)


def _standard(x: Any, mean: Any, variance: Any, eps: float, centred: bool) -> tuple[Any, Any]:
    """Return `x` standardised, and the factor that did it."""
    factor = _upright(1 / sqrt(variance + eps))
    return (x - _upright(mean) if centred else x) * factor, factor


def _frozen_norm(
    x: Tensor, mean: Tensor, variance: Tensor, *affine: Tensor, eps: float, centred: bool = True
) -> Any:
    out, _ = _standard(x, mean, variance, eps, centred)
    if affine:
        out = out * _fitted(affine[0], x)
    return out + _fitted(affine[1], x) if len(affine) == 2 else out


def _norm(x: Tensor, *affine: Tensor, eps: float, centred: bool = True) -> Any:
    moments = _moments(x, centred)
    return _frozen_norm(x, *moments, *affine, eps=eps, centred=centred), *stop_gradient(moments)


def _projected(change: Any, standard: Any, centred: bool) -> Any:
    """Return `change` less what only moves the statistics. The map is its own transpose."""
    rest = change - _upright(_average(change)) if centred else change
    return rest - scale(standard, _upright(_average(scale(change, standard))))


def _cotangents(
    g: Any, x: Any, mean: Any, variance: Any, *weight: Any, eps: float, centred: bool, frozen: bool
) -> list[Any]:
    standard, factor = _standard(x, mean, variance, eps, centred)
    part = scale(g, _fitted(weight[0], x)) if weight else g
    d_x = scale(part if frozen else _projected(part, standard, centred), factor)
    if x.ndim == 2 and not weight:
        return [d_x, *[view(d_x, layout=Layout((0,), (1,)))] * 2]
    return [d_x, _by_weight(scale(g, standard)), _by_weight(g)]


def _norm_adjoint(
    g: Tensor, x: Tensor, *rest: Tensor, eps: float, centred: bool = True, frozen: bool = False
) -> Any:
    moments = rest[:2] if frozen else _moments(x, centred)
    return _cotangents(g, x, *moments, *rest[2:], eps=eps, centred=centred, frozen=frozen)


# The NumPy forms. `einsum` sums products with no temporary, and short rows faster than `sum`.


def _sums(*factors: Array, by_weight: bool = False) -> Array:
    """Return the sum of the product over each row or channel, or over what shares a weight."""
    x = factors[0]
    axes, kept = ("rc", "c" if by_weight else "r") if x.ndim == 2 else ("ncp", "c")
    formula = f"{','.join([axes] * len(factors))}->{kept}"
    if max([size for axis, size in zip(axes, x.shape) if axis != kept]) <= _LONGEST_NARROW_SUM:
        return np.einsum(formula, *factors)
    return np.einsum(formula, *factors, dtype=np.float64).astype(x.dtype)


def _finished(deviations: Array, out: Array, factor: Array, affine: Sequence[Array]) -> Array:
    """Write the deviations into `out`, scaled and shifted."""
    by_channel = out.ndim == 3
    if affine and by_channel:
        factor = factor * affine[0]
    np.multiply(deviations, factor[:, None], out)
    if affine and not by_channel:
        out *= affine[0]
    if len(affine) == 2:
        out += affine[1][:, None] if by_channel else affine[1]
    return out


def _norm_numpy(x: Array, *affine: Array, eps: float, centred: bool = True) -> list[Array]:
    out, count = empty_like(x), x.size // x.shape[-2]
    if centred:
        first = x[:, 0] if x.ndim == 2 else x[0, :, 0]
        mean = first + _sums(np.subtract(x, first[:, None], out)) / count
        deviations = np.subtract(x, mean[:, None], out)
    else:
        mean, deviations = np.zeros(x.shape[-2], x.dtype), x
    variance = _sums(deviations, deviations) / count
    return [_finished(deviations, out, 1 / np.sqrt(variance + eps), affine), mean, variance]


def _frozen_norm_numpy(x: Array, mean: Array, variance: Array, *affine: Array, eps: float) -> Array:
    out = np.subtract(x, mean[:, None], empty_like(x))
    return _finished(out, out, 1 / np.sqrt(variance + eps), affine)


def _norm_adjoint_numpy(
    g: Array, x: Array, *rest: Array, eps: float, centred: bool = True, frozen: bool = False
) -> list[Array]:
    """Return the cotangents of `x`, the weight and the bias. A row with no weight has none."""
    mean, variance, *weight = rest
    count, factor = x.size // len(mean), 1 / np.sqrt(variance + eps)
    work = empty_like(x)
    np.multiply(np.subtract(x, mean[:, None], work) if centred else x, factor[:, None], work)
    if x.ndim == 3 or weight:
        d_weight, d_bias = _sums(g, work, by_weight=True), _sums(g, by_weight=True)
    else:
        d_weight, d_bias = np.empty(0, x.dtype), np.empty(0, x.dtype)
    if x.ndim == 3:
        part, along, level = g, d_weight, d_bias
        factor = factor * weight[0] if weight else factor
    else:
        part = np.multiply(g, weight[0], empty_like(x)) if weight else g
        along, level = _sums(part, work), _sums(part) if centred else None
    if not np.isfinite(along * factor).all():  # zero times anything must be zero
        with RAW:
            return _cotangents(g, x, *rest, eps=eps, centred=centred, frozen=frozen)
    if not frozen:
        work *= (along / count)[:, None]
        part = np.subtract(part, work, work)
        if level is not None:
            part -= (level / count)[:, None]
    return [np.multiply(part, factor[:, None], work), d_weight, d_bias]


# The ops


def _specs(x: Array, *affine: Array, **params: Any) -> tuple[Spec, ...]:
    return (x.shape, x.dtype), *[(x.shape[-2:-1], x.dtype)] * 2


def _adjoint_specs(g: Array, x: Array, *rest: Array, **params: Any) -> tuple[Spec, ...]:
    weights: Shape = x.shape[1:2] if len(x.shape) == 3 or len(rest) == 3 else (0,)
    return (x.shape, x.dtype), *[(weights, x.dtype)] * 2


def _through_affine(
    node: Node, tangent: Any, standard: Any, tangents: Sequence[Any], weight: Any
) -> Any:
    """Return a norm's tangent, given that of the standardised `x` and those of the affine."""
    of_weight, of_bias = [*tangents, None, None][:2]
    if tangent is not None and weight is not None:
        tangent = scale(tangent, _fitted(weight, standard))
    if of_weight is not None:
        tangent = total(tangent, scale(_fitted(of_weight, standard), standard))
    if of_bias is not None:
        tangent = total(tangent, _fitted(of_bias, standard))
    return spread_over(tangent, node)


class _Norm(Fused):
    """`(x, *affine)` gives the result, the mean and the variance."""

    differentiable = True

    def __init__(self, name: str, cuda: Any, adjoint: Fused) -> None:
        super().__init__(name, _norm, _specs, _norm_numpy, cuda, outputs=3)
        self._adjoint = adjoint

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return *range(min(len(tracked), 2)), OUTPUT - 1, OUTPUT - 2

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        if 0 not in g:
            return [None] * len(inputs)
        weight = [saved[1]] if len(inputs) > 1 else []
        moments = saved[OUTPUT - 1], saved[OUTPUT - 2]
        return list(self._adjoint(g[0], saved[0], *moments, *weight, **node.params))[: len(inputs)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        x, tangent, centred = saved[0], tangents[0], node.params.get("centred", True)
        standard, factor = _standard(x, *_moments(x, centred), node.params["eps"], centred)
        if tangent is not None:
            tangent = scale(_projected(tangent, standard, centred), factor)
        weight = saved[1] if len(tangents) > 1 else None
        return _through_affine(node, tangent, standard, tangents[1:], weight), None, None


class _FrozenNorm(Fused):
    """`(x, mean, variance, *affine)` gives a batch norm's result from the statistics given."""

    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return range(min(len(tracked), 4))

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        operands = [saved[position] for position in self.saves(tuple(inputs))]
        d_x, d_weight, d_bias = batch_norm_adjoint(g, *operands, frozen=True, **node.params)
        d_mean = d_variance = None
        if inputs[1] or inputs[2]:
            factor = 1 / sqrt(operands[2] + node.params["eps"])
            gain = factor * operands[3] if len(operands) == 4 else factor
            d_mean, d_variance = scale(d_bias, -gain), scale(d_weight, -0.5 * gain * factor)
        return [d_x, d_mean, d_variance, d_weight, d_bias][: len(inputs)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        standard, factor = _standard(saved[0], saved[1], saved[2], node.params["eps"], True)
        tangent, of_mean, of_variance = tangents[:3]
        if of_mean is not None:
            tangent = total(tangent, -_upright(of_mean))
        if of_variance is not None:
            tangent = total(tangent, scale(_upright(of_variance), -0.5 * factor * standard))
        tangent = None if tangent is None else scale(tangent, factor)
        weight = saved[3] if len(tangents) > 3 else None
        return _through_affine(node, tangent, standard, tangents[3:], weight)


def _adjoint_op(name: str, cuda: Any) -> Fused:
    """Return the op from `(g, x, mean, variance, *weight)` to the three cotangents."""
    return Fused(name, _norm_adjoint, _adjoint_specs, _norm_adjoint_numpy, cuda, outputs=3)


layer_norm_adjoint = _adjoint_op("layer_norm_adjoint", norms_cuda.layer_norm_adjoint)
batch_norm_adjoint = _adjoint_op("batch_norm_adjoint", norms_cuda.batch_norm_adjoint)
layer_norm = _Norm("layer_norm", norms_cuda.layer_norm, layer_norm_adjoint)
batch_norm = _Norm("batch_norm", norms_cuda.batch_norm, batch_norm_adjoint)
frozen_batch_norm = _FrozenNorm(
    "frozen_batch_norm",
    _frozen_norm,
    lambda x, *others, eps: (x.shape, x.dtype),
    _frozen_norm_numpy,
    norms_cuda.frozen_batch_norm,
)
