"""The calls of kernels/cpu/max_pool.c."""

from __future__ import annotations

from math import prod

from tensorad._backend.layout import Layout
from tensorad._compiler.calls.call import LINE_BYTES, SMALLEST_SHARED, Call
from tensorad._ops.fused.grids import pieces
from tensorad._ops.fused.windows import Axes, sizes_of

_MOST_COLUMNS, _MOST_WINDOWS, _MOST_PARTS = 1024, 256, 32


def _sizes(x: Layout, axes: Axes, chunk: int, planes_at_once: int) -> list[int]:
    (images, channels, *_), (image, channel, *steps) = x.shape, x.strides
    if channels == 1:
        images, channels, channel = 1, images, image
    elif image == channels * channel:
        images, channels = 1, images * channels
    parts = min(images * pieces(channels, planes_at_once), _MOST_PARTS)
    if images * channels * prod(sizes_of(axes)) < SMALLEST_SHARED:
        parts = 1
    return [images, channels, image, channel, *steps, *axes[0], *axes[1], chunk, parts]


def forward(x: Layout, *, itemsize: int, axes: Axes) -> Call | None:
    """Return the call for `max_pool`, unless its windows are adaptive or very wide."""
    down, across = axes
    room = _MOST_COLUMNS - across._replace(windows=1).extent
    if not (down.kernel and across.kernel) or room < 0 or prod(sizes_of(axes)) >= 2**30:
        return None
    chunk = min(across.windows, room // across.stride + 1, _MOST_WINDOWS)
    return Call("ta_max_pool", [_sizes(x, axes, chunk, LINE_BYTES // itemsize)])


def adjoint(g: Layout, indices: Layout, *, itemsize: int, axes: Axes) -> Call | None:
    """Return the call for `max_pool_adjoint`."""
    return Call("ta_max_pool_adjoint", [_sizes(g, axes, 0, 1)]) if indices.is_contiguous else None
