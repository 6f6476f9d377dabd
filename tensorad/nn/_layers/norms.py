"""Normalisation as modules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._backend.device import DeviceLike
from tensorad._backend.layout import Shape
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor, ones_like, zeros, zeros_like
from tensorad._ops.pointwise import cast
from tensorad.nn import init
from tensorad.nn._arguments import checked_size
from tensorad.nn._functions import norms
from tensorad.nn._module import Module, new_parameter

__all__ = ["BatchNorm1d", "BatchNorm2d", "GroupNorm", "LayerNorm", "RMSNorm"]


class _Norm(Module):
    """A layer whose weight starts as ones and whose bias starts as zeros, if it has them."""

    def __init__(
        self, shape: Shape, weight: bool, bias: bool, device: DeviceLike | None, dtype: Any
    ) -> None:
        super().__init__()
        name = type(self).__name__
        made = new_parameter(name, shape, device, dtype)  # which checks both arguments
        self.weight = made if weight else None
        self.bias = new_parameter(name, shape, device, dtype) if weight and bias else None
        _Norm.reset_parameters(self)

    def reset_parameters(self) -> None:
        """Set the weight to ones and the bias to zeros."""
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class LayerNorm(_Norm):
    """Standardises the last axes, which have `normalized_shape`, then scales and shifts them.

    Examples
    --------
    >>> nn.LayerNorm(2, eps=0.0)([[1.0, 3.0]]).detach()
    tensor([[-1.,  1.]], dtype=float32)
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        shape = norms.checked_shape("LayerNorm", normalized_shape)
        super().__init__(shape, elementwise_affine, bias, device, dtype)
        self.normalized_shape, self.elementwise_affine = shape, elementwise_affine
        self.eps = norms.checked_eps("LayerNorm", eps)

    def forward(self, input: Any) -> Tensor:
        return norms.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        settings = f"eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        return f"{self.normalized_shape}, {settings}, bias={self.bias is not None}"


class RMSNorm(_Norm):
    """Divides the last axes, which have `normalized_shape`, by their root mean square.

    Examples
    --------
    >>> nn.RMSNorm(2, eps=0.0)([2.0, -2.0]).detach()
    tensor([ 1., -1.], dtype=float32)
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        shape = norms.checked_shape("RMSNorm", normalized_shape)
        super().__init__(shape, elementwise_affine, False, device, dtype)
        self.normalized_shape, self.elementwise_affine = shape, elementwise_affine
        self.eps = None if eps is None else norms.checked_eps("RMSNorm", eps)

    def forward(self, x: Any) -> Tensor:
        return norms.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        settings = f"eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        return f"{self.normalized_shape}, {settings}"


class GroupNorm(_Norm):
    """Standardises each group of channels in each sample, then scales and shifts each channel.

    Examples
    --------
    >>> nn.GroupNorm(2, 6)(np.ones((5, 6, 3))).shape
    (5, 6, 3)
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        channels = checked_size("GroupNorm", "num_channels", num_channels)
        norms.check_groups("GroupNorm", num_groups, channels)
        super().__init__((channels,), affine, bias, device, dtype)
        self.num_groups, self.num_channels, self.affine = num_groups, channels, affine
        self.eps = norms.checked_eps("GroupNorm", eps)

    def forward(self, input: Any) -> Tensor:
        return norms.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        settings = f"eps={self.eps}, affine={self.affine}, bias={self.bias is not None}"
        return f"{self.num_groups}, {self.num_channels}, {settings}"


class _BatchNorm(_Norm):
    _layouts: dict[int, str]  # by the number of axes
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        name = type(self).__name__
        channels = checked_size(name, "num_features", num_features)
        super().__init__((channels,), affine, bias, device, dtype)
        self.num_features, self.eps = channels, norms.checked_eps(name, eps)
        if momentum is not None:
            norms.check_number(name, "momentum", momentum)
        self.momentum, self.affine = momentum, affine
        self.track_running_stats = track_running_stats
        mean = zeros(channels, np.float32 if dtype is None else dtype, device=device)
        buffers = {
            "running_mean": mean,
            "running_var": ones_like(mean),
            "num_batches_tracked": zeros((), np.int64, device=device),
        }
        for key, buffer in buffers.items():
            self.register_buffer(key, buffer if track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        for buffer in (self.running_mean, self.running_var, self.num_batches_tracked):
            if buffer is not None:
                buffer.data = (ones_like if buffer is self.running_var else zeros_like)(buffer)

    def reset_parameters(self) -> None:
        """Set the weight to ones and the bias to zeros, and forget the batches seen so far."""
        self.reset_running_stats()
        super().reset_parameters()

    def forward(self, input: Any) -> Tensor:
        name, mean, variance = type(self).__name__, self.running_mean, self.running_var
        x = as_tensor(name, input, self.weight, mean)
        if x.ndim not in self._layouts:
            expected = " or ".join(self._layouts.values())
            raise ValueError(f"{name}: got an input of shape {x.shape}, expected {expected}.")
        training = self.training or (mean is None and variance is None)
        if self.training and not self.track_running_stats:
            mean = variance = None
        counter = self.num_batches_tracked if training and mean is not None else None
        momentum: Any = self.momentum
        if momentum is None:  # the plain average of all batches, which a replay must find itself
            momentum = 0.0 if counter is None else 1 / cast(counter + 1, np.dtype(np.float64))
        out = norms.batch_norm(
            x, mean, variance, self.weight, self.bias, training, momentum, self.eps
        )
        if counter is not None:
            counter.data = counter + 1
        return out

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class BatchNorm1d(_BatchNorm):
    """Standardises each channel of (batch, channels) or (batch, channels, length) over the rest.

    Training uses the batch's statistics, and moves the running ones towards them by the share
    `momentum`; with None they are the average of all batches. `eval()` uses the running ones.

    Examples
    --------
    >>> layer = nn.BatchNorm1d(1, momentum=None)
    >>> _ = layer([[1.0], [3.0]])
    >>> layer.running_mean, layer.running_var
    (tensor([2.], dtype=float32), tensor([2.], dtype=float32))
    """

    _layouts = {2: "(batch, channels)", 3: "(batch, channels, length)"}  # noqa: RUF012


class BatchNorm2d(_BatchNorm):
    """`BatchNorm1d` for images: (batch, channels, height, width).

    Examples
    --------
    >>> nn.BatchNorm2d(3)(np.ones((2, 3, 4, 4))).shape
    (2, 3, 4, 4)
    """

    _layouts = {4: "(batch, channels, height, width)"}  # noqa: RUF012
