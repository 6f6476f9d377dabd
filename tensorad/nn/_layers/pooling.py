"""Pooling as modules."""

from __future__ import annotations

from typing import Any, ClassVar

from tensorad._core.tensor import Tensor
from tensorad.nn._functions.images import Sizes
from tensorad.nn._functions.pooling import (
    OutputSize,
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    checked_divisor,
    checked_output_size,
    checked_window,
    max_pool1d,
    max_pool2d,
)
from tensorad.nn._module import Module

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d",
    "AvgPool1d", "AvgPool2d", "MaxPool1d", "MaxPool2d",
]  # fmt: skip


class _Sliding(Module):
    _rank: ClassVar[int]

    def __init__(
        self, kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
    ) -> None:
        super().__init__()
        checked_window(type(self).__name__, self._rank, kernel, stride, padding, dilation)
        self.kernel_size, self.stride = kernel, kernel if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"


class _MaxPool(_Sliding):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)
        self.dilation, self.return_indices = dilation, return_indices

    def forward(self, input: Any) -> Any:
        function = max_pool1d if self._rank == 1 else max_pool2d
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return function(input, *window, self.ceil_mode, self.return_indices)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dilation={self.dilation}, ceil_mode={self.ceil_mode}"


class MaxPool1d(_MaxPool):
    """`F.max_pool1d`: the largest element of each window of (batch, channels, length)."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """`F.max_pool2d`: the largest element of each window of (batch, channels, height, width).

    Examples
    --------
    >>> nn.MaxPool2d(2)(np.ones((4, 16, 28, 28))).shape
    (4, 16, 14, 14)
    """

    _rank = 2


class AvgPool1d(_Sliding):
    """`F.avg_pool1d`: the mean of each window of (batch, channels, length)."""

    _rank = 1

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        (window,) = checked_window("AvgPool1d", 1, kernel_size, stride, padding, 1)
        self.kernel_size, self.stride, self.padding = [(size,) for size in window[:3]]
        self.count_include_pad = count_include_pad

    def forward(self, input: Any) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return avg_pool1d(input, *window, self.ceil_mode, self.count_include_pad)


class AvgPool2d(_Sliding):
    """`F.avg_pool2d`: the mean of each window of (batch, channels, height, width).

    Examples
    --------
    >>> nn.AvgPool2d(3, stride=2, padding=1)(np.ones((4, 16, 28, 28))).shape
    (4, 16, 14, 14)
    """

    _rank = 2

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        checked_divisor("AvgPool2d", divisor_override)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Any) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return avg_pool2d(input, *window, self.count_include_pad, self.divisor_override)


class _Adaptive(Module):
    _rank: ClassVar[int]

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        checked_output_size(type(self).__name__, self._rank, output_size)
        self.output_size = output_size

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}"


class AdaptiveAvgPool1d(_Adaptive):
    """`F.adaptive_avg_pool1d`: `output_size` means along a length of any size."""

    _rank = 1

    def forward(self, input: Any) -> Tensor:
        return adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2d(_Adaptive):
    """`F.adaptive_avg_pool2d`: `output_size` means over an image of any size.

    Examples
    --------
    >>> nn.AdaptiveAvgPool2d(1)(np.ones((4, 16, 9, 7))).shape
    (4, 16, 1, 1)
    """

    _rank = 2

    def forward(self, input: Any) -> Tensor:
        return adaptive_avg_pool2d(input, self.output_size)


class _AdaptiveMaxPool(_Adaptive):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size)
        self.return_indices = return_indices

    def forward(self, input: Any) -> Any:
        function = adaptive_max_pool1d if self._rank == 1 else adaptive_max_pool2d
        return function(input, self.output_size, self.return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """`F.adaptive_max_pool1d`: `output_size` maxima along a length of any size."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """`F.adaptive_max_pool2d`: `output_size` maxima over an image of any size."""

    _rank = 2
