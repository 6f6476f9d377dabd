"""Convolutions as modules."""

from __future__ import annotations

from math import prod
from typing import Any, ClassVar

from tensorad._backend.device import DeviceLike
from tensorad._backend.layout import Shape
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor
from tensorad._routines.operands import one_of
from tensorad.nn import init
from tensorad.nn._arguments import checked_size
from tensorad.nn._functions.convolution import (
    conv1d,
    conv2d,
    conv_transpose1d,
    conv_transpose2d,
    margins,
    reaches,
)
from tensorad.nn._functions.images import Sizes, check_rank, per_axis
from tensorad.nn._functions.padding import pad
from tensorad.nn._module import Module, new_parameter

__all__ = ["Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d"]


class _Convolution(Module):
    """The options and the parameters that all convolutions have."""

    _rank: ClassVar[int]
    transposed: ClassVar[bool]

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes,
        padding: Sizes | str, output_padding: Sizes, dilation: Sizes, groups: int, bias: bool,
        padding_mode: str, device: DeviceLike | None, dtype: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        name, rank = type(self).__name__, self._rank
        self.in_channels = checked_size(name, "in_channels", in_channels)
        self.out_channels = checked_size(name, "out_channels", out_channels)
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, rank)
        self.stride = per_axis(name, "stride", stride, rank)
        self.dilation = per_axis(name, "dilation", dilation, rank)
        self.padding: Any = padding
        if self.transposed or not isinstance(padding, str):
            self.padding = per_axis(name, "padding", padding, rank, 0)
        self._margins()
        self.output_padding = per_axis(name, "output_padding", output_padding, rank, 0)
        self.groups = checked_size(name, "groups", groups, 1)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"{name}: in_channels={in_channels} and out_channels={out_channels} must both be "
                f"multiples of groups={groups}."
            )
        others = () if self.transposed else ("reflect", "replicate", "circular")
        one_of(name, "padding_mode", padding_mode, "zeros", *others)
        self.padding_mode = padding_mode
        first, second = self.out_channels, self.in_channels
        if self.transposed:
            first, second = second, first
        shape = (first, second // self.groups, *self.kernel_size)
        self.weight = new_parameter(name, shape, device, dtype)
        self.bias = new_parameter(name, (self.out_channels,), device, dtype) if bias else None
        self.reset_parameters()

    def _margins(self) -> list[tuple[int, int]]:
        name = type(self).__name__
        return margins(name, self.padding, self.kernel_size, self.stride, self.dilation)

    def reset_parameters(self) -> None:
        """Draw the weight and the bias afresh."""
        fan_in = prod(self.weight.shape[1:])
        bound = fan_in**-0.5 if fan_in else 0.0
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        defaults = {"padding": zeros, "dilation": ones, "output_padding": zeros, "groups": 1}
        parts = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"]
        parts.append(f"stride={self.stride}")
        parts += [f"{k}={getattr(self, k)}" for k, v in defaults.items() if getattr(self, k) != v]
        if self.bias is None:
            parts.append("bias=False")
        if self.padding_mode != "zeros":
            parts.append(f"padding_mode={self.padding_mode}")
        return ", ".join(parts)


class _Forward(_Convolution):
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, 0, dilation, groups
        super().__init__(*sizes, bias, padding_mode, device, dtype)

    def forward(self, input: Any) -> Tensor:
        function, padding = conv1d if self._rank == 1 else conv2d, self.padding
        if self.padding_mode != "zeros":
            input = as_tensor(function.__name__, input, self.weight)
            check_rank(function.__name__, input, self._rank)
            widths = [width for pair in reversed(self._margins()) for width in pair]
            input, padding = pad(input, widths, self.padding_mode), 0
        options = self.stride, padding, self.dilation, self.groups
        return function(input, self.weight, self.bias, *options)


class Conv1d(_Forward):
    """`F.conv1d` over (batch, channels, length), with the options of `Conv2d`.

    Examples
    --------
    >>> nn.Conv1d(3, 8, 5, padding="same")(np.ones((4, 3, 50))).shape
    (4, 8, 50)
    """

    _rank = 1


class Conv2d(_Forward):
    """`F.conv2d` over (batch, channels, height, width), with a weight and a bias to learn.

    Both start uniform within `1 / sqrt(n)` of zero, where a filter has `n` elements. The layer
    holds float32 unless given `dtype`, and casts its input to that. `padding_mode` is "zeros", or
    "reflect", "replicate" or "circular" as in `F.pad`.

    Examples
    --------
    >>> nn.Conv2d(1, 16, 3, stride=2, padding=1)(np.ones((4, 1, 28, 28))).shape
    (4, 16, 14, 14)
    """

    _rank = 2


class _Transposed(_Convolution):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, output_padding, dilation
        super().__init__(*sizes, groups, bias, padding_mode, device, dtype)

    def forward(self, input: Any, output_size: Shape | list[int] | None = None) -> Tensor:
        function = conv_transpose1d if self._rank == 1 else conv_transpose2d
        extras = self.output_padding
        if output_size is not None:
            input = as_tensor(function.__name__, input, self.weight)
            extras = self._extras(function.__name__, input, tuple(output_size))
        options = self.stride, self.padding, extras, self.groups, self.dilation
        return function(input, self.weight, self.bias, *options)

    def _extras(self, name: str, x: Tensor, asked: Shape) -> Shape:
        """Return the `output_padding` that gives the result the size `asked`."""
        rank, reach = self._rank, reaches(self.kernel_size, self.dilation)
        check_rank(name, x, rank)
        sides = zip(x.shape[-rank:], self.stride, self.padding, reach)
        least = tuple([(size - 1) * step - 2 * width + span for size, step, width, span in sides])
        most = tuple([size + step - 1 for size, step in zip(least, self.stride)])
        sizes = asked[-rank:] if len(asked) in (rank, x.ndim) else ()
        if not sizes or not all(low <= n <= high for low, n, high in zip(least, sizes, most)):
            raise ValueError(
                f"{name}: output_size is {asked}, but an input of shape {x.shape} can only give "
                f"sizes from {least} to {most}."
            )
        return tuple([size - low for size, low in zip(sizes, least)])


class ConvTranspose1d(_Transposed):
    """`F.conv_transpose1d` over (batch, channels, length), with the options of `ConvTranspose2d`.

    Examples
    --------
    >>> nn.ConvTranspose1d(8, 3, 4, stride=2, padding=1)(np.ones((4, 8, 25))).shape
    (4, 3, 50)
    """

    _rank = 1


class ConvTranspose2d(_Transposed):
    """`F.conv_transpose2d` over (batch, channels, height, width), with a weight and a bias.

    A strided convolution maps several sizes to one. `output_padding`, or `output_size` in the call,
    says which of them to return to.

    Examples
    --------
    >>> layer = nn.ConvTranspose2d(16, 1, 3, stride=2, padding=1)
    >>> layer(np.ones((4, 16, 14, 14)), output_size=(28, 28)).shape
    (4, 1, 28, 28)
    """

    _rank = 2
