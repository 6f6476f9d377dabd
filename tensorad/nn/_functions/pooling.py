"""Pooling as functions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tensorad._core.tensor import Tensor
from tensorad._ops.fused.avg_pool import avg_pool
from tensorad._ops.fused.max_pool import max_pool
from tensorad._ops.fused.windows import UNIT, Axis, windows_of
from tensorad._ops.pointwise import cast
from tensorad._ops.views import reshaped
from tensorad.nn._arguments import at_least_single, floating_operands
from tensorad.nn._functions.images import (
    Sizes,
    as_images,
    both_axes,
    check_rank,
    is_sequence,
    per_axis,
    too_small,
)

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "avg_pool1d", "avg_pool2d", "max_pool1d", "max_pool2d",
]  # fmt: skip

OutputSize = int | Sequence[int | None] | None


def max_pool1d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Return the largest element of each window of (batch, channels, length); see `max_pool2d`.

    Examples
    --------
    >>> F.max_pool1d([[1.0, 3.0, 2.0, 2.0]], 2, return_indices=True)
    (tensor([[3., 2.]]), tensor([[1, 2]]))
    """
    x, axes = _sliding("max_pool1d", 1, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _largest(x, axes, return_indices)


def max_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Return the largest element of each window of (batch, channels, height, width).

    The first of equal elements takes the whole gradient. A NaN beats any number.

    Parameters
    ----------
    stride
        By default `kernel_size`.
    ceil_mode
        Whether a last window may hang over the end.
    return_indices
        Whether to return each winner's index in its flattened plane too.

    Examples
    --------
    >>> F.max_pool2d([[[1.0, 2.0], [4.0, 3.0]]], 2)
    tensor([[[4.]]])
    """
    x, axes = _sliding("max_pool2d", 2, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _largest(x, axes, return_indices)


def avg_pool1d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Return the mean of each window of (batch, channels, length); see `avg_pool2d`.

    Examples
    --------
    >>> F.avg_pool1d([[1.0, 3.0, 2.0, 8.0]], 2)
    tensor([[2., 5.]])
    """
    x, axes = _sliding("avg_pool1d", 1, input, kernel_size, stride, padding, 1, ceil_mode)
    return _average(x, axes, 0, count_include_pad)


def avg_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Return the mean of each window of (batch, channels, height, width).

    Parameters
    ----------
    stride
        By default `kernel_size`.
    ceil_mode
        Whether a last window may hang over the end. What hangs over the padding never counts.
    count_include_pad
        Whether the zeros of the padding count as elements.
    divisor_override
        What to divide each sum by, in place of the number of its elements.

    Examples
    --------
    >>> F.avg_pool2d([[[1.0, 2.0], [4.0, 3.0]]], 2)
    tensor([[[2.5]]])
    """
    x, axes = _sliding("avg_pool2d", 2, input, kernel_size, stride, padding, 1, ceil_mode)
    return _average(x, axes, checked_divisor("avg_pool2d", divisor_override), count_include_pad)


def adaptive_avg_pool1d(input: Any, output_size: OutputSize) -> Tensor:
    """Return the means of `output_size` windows that share out the last axis.

    Examples
    --------
    >>> F.adaptive_avg_pool1d([[1.0, 3.0, 7.0]], 2)
    tensor([[2., 5.]])
    """
    return _average(*_adaptive("adaptive_avg_pool1d", 1, input, output_size))


def adaptive_avg_pool2d(input: Any, output_size: OutputSize) -> Tensor:
    """Return the means of windows that share out the last two axes. None keeps an axis's size.

    Examples
    --------
    >>> F.adaptive_avg_pool2d(ta.ones((8, 3, 9, 7)), (1, None)).shape
    (8, 3, 1, 7)
    """
    return _average(*_adaptive("adaptive_avg_pool2d", 2, input, output_size))


def adaptive_max_pool1d(input: Any, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Return the maxima of the windows of `adaptive_avg_pool1d`, by the rules of `max_pool1d`."""
    return _largest(*_adaptive("adaptive_max_pool1d", 1, input, output_size), return_indices)


def adaptive_max_pool2d(input: Any, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Return the maxima of the windows of `adaptive_avg_pool2d`, by the rules of `max_pool2d`."""
    return _largest(*_adaptive("adaptive_max_pool2d", 2, input, output_size), return_indices)


def checked_divisor(name: str, divisor: Any) -> int:
    """Return `divisor_override` as an integer, which is 0 for None."""
    if divisor is None:
        return 0
    if not hasattr(divisor, "__index__"):
        raise TypeError(f"{name}: divisor_override is {divisor!r}, expected an integer or None.")
    if divisor == 0:
        raise ValueError(f"{name}: divisor_override is 0, but must not be. Use None for the mean.")
    return operator.index(divisor)


def checked_window(
    name: str, rank: int, kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> list[tuple[int, ...]]:
    """Return the kernel size, the stride, the padding and the dilation of each axis."""
    kernel = per_axis(name, "kernel_size", kernel, rank)
    is_default = stride is None or (isinstance(stride, tuple | list) and not stride)
    stride = kernel if is_default else per_axis(name, "stride", stride, rank)
    padding = per_axis(name, "padding", padding, rank, 0)
    if any(2 * width > taps for width, taps in zip(padding, kernel)):
        raise ValueError(
            f"{name}: padding is {padding}, but must be at most half of kernel_size {kernel}."
        )
    return list(zip(kernel, stride, padding, per_axis(name, "dilation", dilation, rank)))


def checked_output_size(name: str, rank: int, output_size: OutputSize) -> list[int | None]:
    """Return the size of each axis of the result, or None where it is that of the input."""
    given: Any = output_size if is_sequence(output_size) else [output_size]
    sizes = per_axis(name, "output_size", [1 if n is None else n for n in given], rank)
    return [None if given[at % len(given)] is None else size for at, size in enumerate(sizes)]


def _input(name: str, rank: int, input: Any) -> Tensor:
    (x,) = floating_operands(name, input)
    check_rank(name, x, rank)
    return x


@lru_cache(maxsize=256)
def _misses(axis: Axis) -> bool:
    """Whether dilation makes some window step over the whole axis."""
    return not axis.spans()[1].all()


def _sliding(
    name: str, rank: int, input: Any, kernel_size: Sizes, stride: Sizes | None, padding: Sizes,
    dilation: Sizes, ceil_mode: bool,
) -> tuple[Tensor, list[Axis]]:  # fmt: skip
    x, axes, padded, reach = _input(name, rank, input), [], [], []
    window = checked_window(name, rank, kernel_size, stride, padding, dilation)
    for size, (taps, step, width, gap) in zip(x.shape[-rank:], window):
        padded.append(size + 2 * width)
        reach.append((taps - 1) * gap + 1)
        windows = (padded[-1] - reach[-1] + (step - 1 if ceil_mode else 0)) // step + 1
        if ceil_mode and (windows - 1) * step >= size + width:  # none may start past the input
            windows -= 1
        axes.append(Axis(size, windows, taps, step, width, gap))
    if min(windows_of(axes)) < 1:
        raise too_small(name, x, padded, reach)
    if any(map(_misses, axes)):
        raise ValueError(
            f"{name}: with dilation {dilation}, a window holds only padding and nothing of the "
            f"input of shape {x.shape}. Use less dilation or no padding."
        )
    return x, axes


def _adaptive(name: str, rank: int, input: Any, output_size: Any) -> tuple[Tensor, list[Axis]]:
    x, axes = _input(name, rank, input), []
    for size, asked in zip(x.shape[-rank:], checked_output_size(name, rank, output_size)):
        windows = asked or size
        share, rest = divmod(size, windows)
        axes.append(Axis(size, windows, 0) if rest else Axis(size, windows, share, share))
    return x, axes


def _largest(x: Tensor, axes: list[Axis], return_indices: bool) -> Any:
    shape = x.shape[: -len(axes)] + windows_of(axes)
    out, indices = max_pool(as_images(x, len(axes)), axes=both_axes(axes))
    if return_indices:
        return reshaped(out, shape), reshaped(indices, shape)
    return reshaped(out, shape)


def _average(x: Tensor, axes: list[Axis], divisor: int = 0, counts_padding: bool = False) -> Tensor:
    wide = at_least_single(x)  # a sum would overflow float16
    images, pair = as_images(wide, len(axes)), both_axes(axes)
    if all(axis.windows == 1 and axis.kernel == axis.size and not axis.padding for axis in pair):
        area = pair[0].size * pair[1].size  # a whole plane is one run
        images, pair = reshaped(images, (*images.shape[:2], 1, area)), (UNIT, Axis(area, 1, area))
    out = avg_pool(images, axes=pair, divisor=divisor, counts_padding=bool(counts_padding))
    return cast(reshaped(out, x.shape[: -len(axes)] + windows_of(axes)), x.dtype)
