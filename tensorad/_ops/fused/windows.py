"""Windows that slide over the last two axes of (images, channels, height, width) arrays."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.cuda_launch import WARP, Dimensions
from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Shape
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._ops.fused.base import Fused
from tensorad._ops.fused.grids import BATCH, by_rows, launch, pieces

Division = tuple[Dimensions, Dimensions]

_LONGEST = 2**31 - 1 - WARP  # windows.cu counts along an axis in 32 bits


class Axis(NamedTuple):
    """Tap `t` of window `w` lies at `w * stride + t * dilation - padding`, maybe beyond the ends.

    With a `kernel` of 0 the windows are adaptive: each covers its equal share of the axis, rounded
    outwards. The fields are those of `Axis` in windows.cu, in order.
    """

    size: int
    windows: int
    kernel: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def extent(self) -> int:
        """The distance that regular windows cover, from the first tap to the last."""
        return (self.windows - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        """Whether some tap of regular windows lies beyond an end."""
        return self.padding > 0 or self.extent > self.size

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Return where each window's first tap within the axis lies, and how many such it has."""
        window = np.arange(self.windows, dtype=np.int64)
        if not self.kernel:
            first = window * self.size // self.windows
            return first, -(-(window + 1) * self.size // self.windows) - first
        start = window * self.stride - self.padding
        first = np.where(start < 0, start % self.dilation, start)
        last = np.minimum(start + (self.kernel - 1) * self.dilation, self.size - 1)
        return first, np.maximum((last - first) // self.dilation + 1, 0)


Axes = tuple[Axis, Axis]

UNIT = Axis(1, 1, 1)
"""The height of a sequence, which is taken as an image of one row."""


def sizes_of(axes: Sequence[Axis]) -> tuple[int, ...]:
    """Return the length of each axis."""
    return tuple([axis.size for axis in axes])


def windows_of(axes: Sequence[Axis]) -> tuple[int, ...]:
    """Return the number of windows along each axis."""
    return tuple([axis.windows for axis in axes])


def tap_table(first: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the places of spans, by tap and by span. A short span repeats its last place."""
    taps = np.arange(max(lengths.max(), 1))[:, None]
    return first + np.minimum(taps, np.maximum(lengths - 1, 0))


def pooled_zeros(shape: Shape, dtype: DType) -> Array:
    """Return a NumPy array of zeros, from the pool unless it is tiny."""
    array = CPU.empty(shape, dtype)
    array.fill(0)
    return array


class LinearMap(Fused):
    """A fused op that is linear in its one operand. Its `adjoint` takes the same parameters."""

    differentiable = True
    adjoint: LinearMap

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [self.adjoint(g, **node.params)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return self(tangents[0], **node.params)


def by_windows(windows: int, axes: Axes) -> Division:
    """Return the grid and the block in which up to a warp of threads along x share a window."""
    taps = prod([axis.kernel or pieces(axis.size, axis.windows) for axis in axes])
    return by_rows("pooling", windows, min(max(taps // BATCH, 1), WARP))


def launch_windows(
    backend: Backend, name: str, division: Division, axes: Axes, out: Array, *arguments: Any
) -> None:
    """Queue a kernel of windows.cu. Each takes its result first, and the axes last."""
    for axis in axes:
        reach = max(axis.size + 2 * axis.padding, axis.extent) + max(axis.stride, axis.dilation)
        if reach > _LONGEST:
            raise ValueError(
                f"{name}: got an axis of {axis.size} elements whose windows reach {reach}, but on "
                f"CUDA they may reach at most {_LONGEST}. Split the input along that axis."
            )
    fields = [*axes[0], *axes[1]]
    launch(backend, "windows.cu", name, out.dtype, *division, out, *arguments, fields)
