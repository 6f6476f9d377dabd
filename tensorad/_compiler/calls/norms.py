"""The calls of kernels/cpu/layer_norm.c."""

from __future__ import annotations

from math import prod

from tensorad._backend.layout import Layout
from tensorad._compiler.calls.call import LINE_BYTES, SMALLEST_SHARED, Call, bits
from tensorad._ops.fused.grids import pieces

_MOST_COLUMNS, _BLOCK = 8192, 64


def _suits(x: Layout, itemsize: int) -> bool:
    return LINE_BYTES // itemsize <= x.shape[1] <= _MOST_COLUMNS


def _sizes(
    x: Layout, g: Layout, affine: tuple[Layout, ...], eps: float, centred: bool
) -> list[int]:
    steps = [*[layout.strides[0] for layout in affine], 0, 0][:2]
    is_large = prod(x.shape) >= SMALLEST_SHARED // 2
    return [*x.shape, centred, is_large, bits(eps), *x.strides, *g.strides, *steps]


def forward(
    x: Layout, *affine: Layout, itemsize: int, eps: float, centred: bool = True
) -> Call | None:
    """Return the call for `layer_norm`."""
    if not _suits(x, itemsize):
        return None
    absent = range(1 + len(affine), 3)
    return Call("ta_layer_norm", [_sizes(x, x, affine, eps, centred)], absent=absent)


def adjoint(
    g: Layout, x: Layout, *rest: Layout, itemsize: int, eps: float, centred: bool = True
) -> Call | None:
    """Return the call for `layer_norm_adjoint`."""
    if not (_suits(x, itemsize) and all(moment.is_contiguous for moment in rest[:2])):
        return None
    scratch = pieces(x.shape[0], _BLOCK) * 2 * x.shape[1]
    sizes = _sizes(x, g, rest[2:], eps, centred)
    return Call("ta_layer_norm_adjoint", [sizes], scratch, absent=range(2 + len(rest), 5))
