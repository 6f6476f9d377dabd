"""Modules that only reshape, pad or resize."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor
from tensorad._ops.shape import one_axis, reshape
from tensorad.nn._arguments import checked_size
from tensorad.nn._functions.images import Sizes, is_sequence
from tensorad.nn._functions.padding import checked_widths, pad
from tensorad.nn._functions.resizing import Factors, check_mode, interpolate
from tensorad.nn._module import Module

__all__ = ["Flatten", "Identity", "Unflatten", "Upsample", "ZeroPad2d"]


class Identity(Module):
    """Returns its input. It takes and ignores any arguments, so it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`, by default all but the batch.

    Examples
    --------
    >>> nn.Flatten()(np.ones((4, 16, 7, 7))).shape
    (4, 784)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Any) -> Tensor:
        x = as_tensor("Flatten", input)
        shape = x.shape or (1,)
        first, last = [one_axis("Flatten", at, len(shape)) for at in (self.start_dim, self.end_dim)]
        if first > last:
            raise ValueError(
                f"Flatten: start_dim={self.start_dim} comes after end_dim={self.end_dim} in an "
                f"input of shape {x.shape}."
            )
        return reshape(x, (*shape[:first], prod(shape[first : last + 1]), *shape[last + 1 :]))

    def extra_repr(self) -> str:
        return f"start_dim={self.start_dim}, end_dim={self.end_dim}"


class Unflatten(Module):
    """Splits the axis `dim` into axes of `unflattened_size`, one of which may be -1.

    Examples
    --------
    >>> nn.Unflatten(1, (-1, 7, 7))(np.ones((4, 784))).shape
    (4, 16, 7, 7)
    """

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        if isinstance(dim, str):
            raise NotImplementedError("Unflatten: axes have no names. Give dim as an integer.")
        if not is_sequence(unflattened_size) or not len(unflattened_size):
            raise TypeError(
                f"Unflatten: unflattened_size is {unflattened_size!r}, expected a tuple of sizes."
            )
        for size in unflattened_size:
            checked_size("Unflatten", "a size", size, -1)
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Any) -> Tensor:
        x, asked = as_tensor("Unflatten", input), list(self.unflattened_size)
        axis = one_axis("Unflatten", self.dim, x.ndim)
        known = prod([size for size in asked if size != -1])
        sizes = [x.shape[axis] // known if size == -1 and known else size for size in asked]
        if prod(sizes) != x.shape[axis] or asked.count(-1) > 1 or -1 in sizes:
            raise ValueError(
                f"Unflatten: axis {axis} of shape {x.shape} does not split into {tuple(asked)}."
            )
        return reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))

    def extra_repr(self) -> str:
        return f"dim={self.dim}, unflattened_size={self.unflattened_size}"


class ZeroPad2d(Module):
    """Frames the last two axes with zeros: one width, or (left, right, top, bottom).

    Examples
    --------
    >>> nn.ZeroPad2d((1, 0, 0, 1))([[5.0]])
    tensor([[0., 5.],
            [0., 0.]])
    """

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        widths = padding if is_sequence(padding) else [padding] * 4
        self.padding = checked_widths("ZeroPad2d", widths)
        if len(self.padding) not in (2, 4):
            raise ValueError(f"ZeroPad2d: padding is {padding}, expected one integer or four.")

    def forward(self, input: Any) -> Tensor:
        return pad(input, self.padding)

    def extra_repr(self) -> str:
        return str(self.padding)


class Upsample(Module):
    """`F.interpolate`: resizes the axes after the batch and the channels.

    Examples
    --------
    >>> nn.Upsample(scale_factor=2)(np.ones((4, 16, 7, 7))).shape
    (4, 16, 14, 14)
    """

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        check_mode("Upsample", mode, align_corners)
        factor: Any = scale_factor
        if factor is not None:
            factor = tuple(map(float, factor)) if is_sequence(factor) else float(factor)
        self.size, self.scale_factor, self.mode = size, factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Any) -> Tensor:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return interpolate(input, self.size, self.scale_factor, *options)

    def extra_repr(self) -> str:
        if self.scale_factor is None:
            return f"size={self.size!r}, mode={self.mode!r}"
        return f"scale_factor={self.scale_factor!r}, mode={self.mode!r}"
