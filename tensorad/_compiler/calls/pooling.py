"""The calls of kernels/cpu/max_pool.c."""

from __future__ import annotations

from math import prod

from tensorad._backend.layout import Layout
from tensorad._compiler.calls.call import LINE_BYTES, SMALLEST_SHARED, Call
from tensorad._ops.fused.grids import pieces
from tensorad._ops.fused.windows import Axes, Axis, sizes_of

_MOST_LINES, _MOST_WINDOWS, _MOST_PARTS = 4096, 256, 32
_CACHED_LINES = 320  # of the input, which stay in the first cache beside the results


def _sizes(x: Layout, axes: Axes, patch: tuple[int, int], planes_at_once: int) -> list[int]:
    (images, channels, *_), (image, channel, *steps) = x.shape, x.strides
    if channels == 1:
        images, channels, channel = 1, images, image
    elif image == channels * channel:
        images, channels = 1, images * channels
    parts = min(images * pieces(channels, planes_at_once), _MOST_PARTS)
    if images * channels * prod(sizes_of(axes)) < SMALLEST_SHARED:
        parts = 1
    return [images, channels, image, channel, *steps, *axes[0], *axes[1], *patch, parts]


def _fitting(axis: Axis, room: int) -> int:
    """Return how many windows cover at most `room` elements, and at least 1."""
    return max((room - axis._replace(windows=1).extent) // axis.stride + 1, 1)


def forward(x: Layout, *, itemsize: int, axes: Axes) -> Call | None:
    """Return the call for `max_pool`, unless its windows are adaptive or very large."""
    down, across = axes
    height, width = [axis._replace(windows=1).extent for axis in axes]
    if not (down.kernel and across.kernel) or height * width > _MOST_LINES:
        return None
    if prod(x.shape[:2]) < 4 and prod(x.shape) > SMALLEST_SHARED // 4:  # most lanes would idle
        return None
    if down.size * across.size >= 2**30:  # an index takes a lane, which may have 32 bits
        return None
    chunk = min(across.windows, _fitting(across, _MOST_LINES // height), _MOST_WINDOWS)
    band = min(_fitting(down, _CACHED_LINES // across.extent), _MOST_WINDOWS // chunk)
    patch = (band if chunk == across.windows else 1), chunk
    return Call("ta_max_pool", [_sizes(x, axes, patch, LINE_BYTES // itemsize)])


def adjoint(g: Layout, indices: Layout, *, itemsize: int, axes: Axes) -> Call | None:
    """Return the call for `max_pool_adjoint`."""
    return (
        Call("ta_max_pool_adjoint", [_sizes(g, axes, (0, 0), 1)]) if indices.is_contiguous else None
    )
