"""Normalisation as functions."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod
from numbers import Real
from typing import Any

import numpy as np

from tensorad._backend.layout import Shape
from tensorad._core.mode import GRAD
from tensorad._core.tensor import Tensor
from tensorad._linalg.norms import vector_norm
from tensorad._ops.creation import ones_like
from tensorad._ops.elementwise import where
from tensorad._ops.fused import norms
from tensorad._ops.pointwise import cast, shape_of
from tensorad._ops.shape import several_axes
from tensorad._ops.views import reshaped
from tensorad.nn._arguments import (
    at_least_single,
    checked_size,
    floating_operands,
    refuse_unsupported,
)

__all__ = ["batch_norm", "group_norm", "layer_norm", "normalize", "rms_norm"]


def checked_shape(name: str, normalized_shape: Any) -> Shape:
    """Return one size, or several, as a shape of at least one axis."""
    sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    if not sizes:
        raise ValueError(f"{name}: normalized_shape is empty, expected the sizes of the last axes.")
    return tuple([checked_size(name, "normalized_shape", size) for size in sizes])


def check_number(name: str, argument: str, value: Any) -> None:
    """Raise unless `value` is one real number, which under `ta.compile` may be a tensor."""
    if not isinstance(value, float | Real | Tensor) or shape_of(value):
        raise TypeError(f"{name}: {argument} is {value!r}, expected a number.")


def checked_eps(name: str, eps: Any) -> float:
    """Return `eps` as a finite float that is not negative."""
    check_number(name, "eps", eps)
    if not 0 <= (value := float(eps)) < inf:
        raise ValueError(f"{name}: eps is {value}, but must be finite and not negative.")
    return value


def check_groups(name: str, num_groups: Any, channels: int) -> None:
    """Raise unless the channels fall into that many equal groups."""
    if channels % checked_size(name, "num_groups", num_groups, 1):
        raise ValueError(
            f"{name}: {channels} channels do not fall into {num_groups} equal groups. Choose a "
            "num_groups that divides them."
        )


def _check_shapes(name: str, shape: Shape, source: str, **tensors: Tensor | None) -> None:
    for argument, tensor in tensors.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"{name}: {argument} has shape {tensor.shape}, expected {shape} to match {source}."
            )


def _check_channels(name: str, x: Tensor, **tensors: Tensor | None) -> None:
    if x.ndim < 2:
        raise ValueError(
            f"{name}: got an input of shape {x.shape}, expected (batch, channels, ...)."
        )
    _check_shapes(name, x.shape[1:2], f"axis 1 of an input of shape {x.shape}", **tensors)


def _widened(x: Tensor, shape: Shape) -> Tensor:
    """Return `x` in that shape, and in float32 at least: squares soon overflow float16."""
    return reshaped(at_least_single(x), shape)


def _affine(weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    """Return the `affine` operands of a fused norm."""
    if weight is None and bias is not None:
        weight = ones_like(bias)
    return [_widened(part, (part.size,)) for part in (weight, bias) if part is not None]


def _by_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    x = x if weight is None else x * reshaped(weight, shape)
    return x if bias is None else x + reshaped(bias, shape)


def _row_norm(name: str, operands: Sequence[Any], shape: Any, eps: Any, centred: bool) -> Tensor:
    x, weight, bias = floating_operands(name, *operands, like=1)
    shape = checked_shape(name, shape)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{name}: got an input of shape {x.shape}, expected one that ends in the "
            f"normalized_shape, {shape}."
        )
    _check_shapes(name, shape, "normalized_shape", weight=weight, bias=bias)
    if eps is None and not centred:
        eps = np.finfo(np.promote_types(x.dtype, np.float32)).eps
    eps = checked_eps(name, eps)
    if not x.size:
        x = x * (1 if weight is None else weight)
        return x if bias is None else x + bias
    rows = _widened(x, (x.size // prod(shape), prod(shape)))
    out, _, _ = norms.layer_norm(rows, *_affine(weight, bias), eps=eps, centred=centred)
    return reshaped(cast(out, x.dtype), x.shape)


def layer_norm(
    input: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    """Return `(input - mean) / sqrt(variance + eps) * weight + bias`.

    The mean and the biased variance are those of the last axes, whose sizes `normalized_shape`
    gives. The result has the dtype of `weight`, if there is one.

    Examples
    --------
    >>> F.layer_norm(ta.tensor([[1.0, 3.0], [0.0, 8.0]]), (2,), eps=0.0)
    tensor([[-1.,  1.],
            [-1.,  1.]])
    """
    return _row_norm("layer_norm", (input, weight, bias), normalized_shape, eps, centred=True)


def rms_norm(
    input: Any, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None
) -> Tensor:
    """Return `input / sqrt(mean(input**2) + eps) * weight`, with the mean over the last axes.

    `eps` defaults to the machine epsilon of float64 for that dtype, and else of float32.

    Examples
    --------
    >>> F.rms_norm(ta.tensor([1.0, 7.0]), (2,))
    tensor([0.2, 1.4])
    """
    return _row_norm("rms_norm", (input, weight, None), normalized_shape, eps, centred=False)


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Standardise each group of channels in each sample, then scale and shift each channel.

    Examples
    --------
    >>> F.group_norm(ta.tensor([[1.0, 3.0, 8.0, 0.0]]), 2, eps=0.0)
    tensor([[-1.,  1.,  1., -1.]])
    """
    name = "group_norm"
    x, weight, bias = floating_operands(name, input, weight, bias, like=1)
    _check_channels(name, x, weight=weight, bias=bias)
    check_groups(name, num_groups, x.shape[1])
    size = prod(x.shape[1:]) // num_groups
    groups = reshaped(x, (len(x) * num_groups, size))
    standard = _row_norm(name, (groups, None, None), size, eps, centred=True)
    return _by_channel(reshaped(standard, x.shape), weight, bias)


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel (axis 1) over all other axes, then scale and shift it.

    In training the batch's own statistics are used. The running ones, unless None, then move in
    place, by the share `momentum`, towards the batch's mean and unbiased variance; no derivative
    flows into them. Otherwise the running statistics are used.

    Examples
    --------
    >>> mean, variance = ta.zeros(1), ta.ones(1)
    >>> F.batch_norm(ta.tensor([[1.0], [3.0]]), mean, variance, training=True).round(3)
    tensor([[-1.],
            [ 1.]])
    >>> mean, variance
    (tensor([0.2]), tensor([1.1]))
    """
    name, running = "batch_norm", (running_mean, running_var)
    x, weight, bias, mean, variance = floating_operands(
        name, input, weight, bias, *running, like=3 if weight is None else 1
    )
    _check_channels(name, x, weight=weight, bias=bias, running_mean=mean, running_var=variance)
    eps, shape = checked_eps(name, eps), (*x.shape[:2], prod(x.shape[2:]))
    if (mean is None) != (variance is None) or (mean is None and not training):
        raise ValueError(
            f"{name}: running_mean or running_var is None. Give both, or in training neither."
        )
    count = shape[0] * shape[2]
    if training and count == 1:
        raise ValueError(
            f"{name}: an input of shape {x.shape} has one value a channel, and training needs more "
            "for a variance. Use a larger batch (drop_last=True in a loader), or call .eval()."
        )
    if not x.size:
        return _by_channel(x * 1, weight, bias)
    batch, affine = _widened(x, shape), _affine(weight, bias)
    if not training:
        moments = map(at_least_single, (mean, variance))
        out = norms.frozen_batch_norm(batch, *moments, *affine, eps=eps)
    else:
        out, mean, variance = norms.batch_norm(batch, *affine, eps=eps)
        if running_mean is not None:
            with GRAD[False]:
                _advance(name, running, (mean, variance * (count / (count - 1))), momentum)
    return reshaped(cast(out, x.dtype), x.shape)


def _advance(name: str, running: Sequence[Any], latest: Sequence[Tensor], momentum: Any) -> None:
    """Move both running statistics towards the batch's, or neither."""
    check_number(name, "momentum", momentum)
    values = []
    for old, new in zip(running, latest):
        if not isinstance(old, Tensor) or old._stands_for_host_data() or old.dtype.kind != "f":
            raise TypeError(
                f"{name}: training updates running_mean and running_var in place, so they must be "
                "floating tensors. Make them once, with ta.tensor."
            )
        if old._view is not None and old._view.refuses_writes:
            raise ValueError(f"{name}: a running statistic is a read-only view. Pass a .copy().")
        value = cast((1 - momentum) * old + momentum * new, old.dtype)
        if value._batch() is not old._batch():
            raise RuntimeError(
                f"{name}: under vmap each example would move the same running statistics. Call "
                ".eval(), use track_running_stats=False, or map over the statistics too."
            )
        values.append(value)
    for old, value in zip(running, values):
        old.data = value


def normalize(
    input: Any, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12, out: None = None
) -> Tensor:
    """Return `input` divided by its `p`-norm along `dim`, or by `eps` where that is larger.

    Examples
    --------
    >>> F.normalize(ta.tensor([[3.0, 4.0]]))
    tensor([[0.6, 0.8]])
    """
    name = "normalize"
    refuse_unsupported(name, out=(out, None))
    (x,), eps = floating_operands(name, input), checked_eps(name, eps)
    wide = at_least_single(x)
    axes = several_axes(name, tuple(dim) if isinstance(dim, Sequence) else dim, x.ndim)
    length = vector_norm(wide, axis=axes, keepdims=True, ord=p)
    return cast(wide / where(length < eps, eps, length), x.dtype)
