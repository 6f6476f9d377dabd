"""Convolutions as functions: matrix products with the unfolded windows of the input."""

from __future__ import annotations

from typing import Any

from tensorad._backend.layout import Shape
from tensorad._core.tensor import Tensor
from tensorad._ops.fused.convolution import convolve, convolve_transposed
from tensorad._ops.fused.windows import Axis, sizes_of
from tensorad._ops.views import reshaped
from tensorad.nn._arguments import checked_size, floating_operands
from tensorad.nn._functions.images import (
    Sizes,
    as_images,
    both_axes,
    check_rank,
    per_axis,
    too_small,
)
from tensorad.nn._functions.padding import pad
from tensorad.nn._functions.resizing import interpolate

__all__ = ["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "interpolate", "pad"]


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide `weight`, unflipped, along an input of (batch, channels, length); see `conv2d`.

    Examples
    --------
    >>> F.conv1d([[1.0, 2.0, 4.0]], ta.tensor([[[-1.0, 1.0]]]))
    tensor([[1., 2.]])
    """
    return _convolution("conv1d", 1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide `weight`, unflipped, over the input. It is computed in the dtype of `weight`.

    Parameters
    ----------
    input
        (batch, channels, height, width), or one image without the first axis.
    weight
        (out_channels, channels / groups, kernel height, kernel width).
    padding
        The zeros on both sides of each axis. "valid" is none. "same" keeps the size, with an odd
        zero at the far side, and needs a stride of 1.
    groups
        The number of blocks of channels, each of which is convolved apart from the others.

    Examples
    --------
    >>> F.conv2d(ta.ones((8, 3, 28, 28)), ta.ones((16, 3, 5, 5)), stride=2, padding=2).shape
    (8, 16, 14, 14)
    """
    return _convolution("conv2d", 2, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply the adjoint of `conv1d`; see `conv_transpose2d`.

    Examples
    --------
    >>> F.conv_transpose1d([[1.0, 2.0]], ta.tensor([[[1.0, 10.0]]]), stride=2)
    tensor([[ 1., 10.,  2., 20.]])
    """
    options = stride, padding, output_padding, groups, dilation
    return _transposed("conv_transpose1d", 1, input, weight, bias, *options)


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply the adjoint of `conv2d`: each element of the input adds a multiple of the kernel.

    `weight` is (channels, out_channels / groups, kernel height, kernel width). `padding` is cut
    from both sides of the result, and `output_padding` is given back at the far side.

    Examples
    --------
    >>> F.conv_transpose2d(ta.ones((8, 4, 7, 7)), ta.ones((4, 2, 4, 4)), None, 2, 1).shape
    (8, 2, 14, 14)
    """
    options = stride, padding, output_padding, groups, dilation
    return _transposed("conv_transpose2d", 2, input, weight, bias, *options)


def reaches(kernel: Shape, dilation: Shape) -> list[int]:
    """Return the distance that a kernel covers along each axis."""
    return [(taps - 1) * step + 1 for taps, step in zip(kernel, dilation)]


def margins(
    name: str, padding: Sizes | str, kernel: Shape, stride: Shape, dilation: Shape
) -> list[tuple[int, int]]:
    """Return the padding before and after each axis."""
    if not isinstance(padding, str):
        return [(width, width) for width in per_axis(name, "padding", padding, len(kernel), 0)]
    if padding == "valid":
        return [(0, 0)] * len(kernel)
    if padding != "same":
        raise ValueError(f"{name}: padding is {padding!r}, expected 'same', 'valid' or integers.")
    if max(stride) > 1:
        raise ValueError(
            f"{name}: padding='same' needs a stride of 1, but got {stride}. Give it as integers."
        )
    return [((reach - 1) // 2, reach // 2) for reach in reaches(kernel, dilation)]


def _operands(name: str, rank: int, operands: Any, groups: int, is_transposed: bool) -> list[Any]:
    """Return the input, the weight and the bias, in the weight's dtype, if they fit together."""
    x, weight, bias = floating_operands(name, *operands, like=1)
    check_rank(name, x, rank)
    lead = "channels, out_channels" if is_transposed else "out_channels, channels"
    if weight.ndim != rank + 2 or 0 in weight.shape[2:] or weight.shape[0] % groups:
        raise ValueError(
            f"{name}: got a weight of shape {weight.shape} and groups={groups}, expected ({lead} "
            f"/ groups, *kernel) with {rank + 2} axes, the first a multiple of groups."
        )
    made, taken = weight.shape[0], weight.shape[1] * groups
    if is_transposed:
        made, taken = taken, made
    if x.shape[-rank - 1] != taken:
        raise ValueError(
            f"{name}: the input of shape {x.shape} has {x.shape[-rank - 1]} channels, but the "
            f"weight of shape {weight.shape} with groups={groups} takes {taken}. Channels come "
            f"just before the {'length' if rank == 1 else 'height and width'}."
        )
    if bias is not None and bias.shape != (made,):
        raise ValueError(f"{name}: got a bias of shape {bias.shape}, expected ({made},).")
    return [x, weight, bias]


def _with_bias(result: Tensor, bias: Tensor | None, rank: int) -> Tensor:
    return result if bias is None else result + reshaped(bias, bias.shape + (1,) * rank)


def _convolution(
    name: str, rank: int, x: Any, weight: Any, bias: Any, stride: Sizes, padding: Sizes | str,
    dilation: Sizes, groups: int,
) -> Tensor:  # fmt: skip
    groups = checked_size(name, "groups", groups, 1)
    x, weight, bias = _operands(name, rank, (x, weight, bias), groups, is_transposed=False)
    sizes, kernel = x.shape[-rank:], weight.shape[2:]
    stride = per_axis(name, "stride", stride, rank)
    dilation = per_axis(name, "dilation", dilation, rank)
    sides, reach = margins(name, padding, kernel, stride, dilation), reaches(kernel, dilation)
    padded = [size + sum(pair) for size, pair in zip(sizes, sides)]
    windows = [(size - span) // step + 1 for size, span, step in zip(padded, reach, stride)]
    if min(windows) < 1:
        raise too_small(name, x, padded, reach)
    axes = list(map(Axis, sizes, windows, kernel, stride, [pair[0] for pair in sides], dilation))
    shape = (*x.shape[: -rank - 1], len(weight), *windows)
    result = convolve(as_images(x, rank), weight, both_axes(axes), groups, shape)
    return _with_bias(result, bias, rank)


def _transposed(
    name: str, rank: int, x: Any, weight: Any, bias: Any, stride: Sizes, padding: Sizes,
    output_padding: Sizes, groups: int, dilation: Sizes,
) -> Tensor:  # fmt: skip
    groups = checked_size(name, "groups", groups, 1)
    x, weight, bias = _operands(name, rank, (x, weight, bias), groups, is_transposed=True)
    windows, kernel = x.shape[-rank:], weight.shape[2:]
    stride = per_axis(name, "stride", stride, rank)
    dilation = per_axis(name, "dilation", dilation, rank)
    padding = per_axis(name, "padding", padding, rank, 0)
    extras = per_axis(name, "output_padding", output_padding, rank, 0)
    if any(extra >= max(steps) for extra, *steps in zip(extras, stride, dilation)):
        raise ValueError(
            f"{name}: output_padding is {extras}, but must be less than the stride {stride} or "
            f"the dilation {dilation}."
        )
    axes = [
        axis._replace(size=axis.extent - 2 * axis.padding + extra)
        for axis, extra in zip(
            map(Axis, windows, windows, kernel, stride, padding, dilation), extras
        )
    ]
    if min(sizes_of(axes)) < 1:
        raise ValueError(
            f"{name}: padding {padding} leaves nothing of the result for an input of shape "
            f"{x.shape}. Use less padding."
        )
    shape = (*x.shape[: -rank - 1], weight.shape[1] * groups, *sizes_of(axes))
    result = convolve_transposed(as_images(x, rank), weight, both_axes(axes), groups, shape)
    return _with_bias(result, bias, rank)
