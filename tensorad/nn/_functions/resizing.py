"""Resizing of sequences, images and volumes, one axis after another."""

from __future__ import annotations

from collections.abc import Sequence
from math import floor, inf
from typing import Any

import numpy as np

from tensorad._backend.dtypes import INDEX
from tensorad._backend.layout import Shape, contiguous
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor, constant, copy_of
from tensorad._ops.families import total
from tensorad._ops.fused.avg_pool import avg_pool_adjoint
from tensorad._ops.fused.windows import Axis
from tensorad._ops.gather import gather
from tensorad._ops.pointwise import cast
from tensorad._ops.views import permuted, reshaped
from tensorad._routines.operands import one_of
from tensorad.nn._arguments import at_least_single, floating_operands, refuse_unsupported
from tensorad.nn._functions.images import Sizes, as_images, both_axes, is_sequence, per_axis
from tensorad.nn._functions.pooling import adaptive_avg_pool1d, adaptive_avg_pool2d

Factors = float | Sequence[float]

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_CUBIC = -0.75  # the slope of the cubic kernel at a distance of 1


def interpolate(
    input: Any,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the one to three axes after the batch and the channels, to `size` or by a factor.

    Parameters
    ----------
    mode
        "nearest", "nearest-exact" (which goes by the centres of elements), "area", or by the
        number of axes "linear", "bilinear", "bicubic" or "trilinear".
    align_corners
        Whether the centres of the corner elements stay in place, and not their outer edges.
    recompute_scale_factor
        Whether to sample by the ratio of the rounded sizes, and not by `scale_factor` itself.

    Examples
    --------
    >>> F.interpolate([[[0.0, 4.0]]], scale_factor=2, mode="linear")
    tensor([[[0., 1., 3., 4.]]])
    """
    name = "interpolate"
    refuse_unsupported(name, antialias=(antialias, False))
    check_mode(name, mode, align_corners)
    is_nearest = mode.startswith("nearest")
    x = as_tensor(name, input) if is_nearest else floating_operands(name, input)[0]
    old, rank = x.shape[2:], _RANKS.get(mode)
    if len(old) not in ((rank,) if rank else (1, 2, 3)) or 0 in old:
        raise ValueError(
            f"{name}: got an input of shape {x.shape}, but mode={mode!r} needs a batch axis, a "
            f"channel axis and {rank or '1 to 3'} more that are not empty."
        )
    new, steps = _sizes(name, old, size, scale_factor, recompute_scale_factor)
    if mode == "area":
        if len(old) == 3:
            raise NotImplementedError(f"{name}: mode='area' is not supported for volumes.")
        return (adaptive_avg_pool1d if len(old) == 1 else adaptive_avg_pool2d)(x, new)
    if is_nearest:
        places = [_nearest(*each, mode == "nearest-exact") for each in zip(old, new, steps)]
        return _repeated(x, places)
    result = at_least_single(x)
    for axis in reversed(range(len(old))):
        terms = _weights(old[axis], new[axis], steps[axis], bool(align_corners), mode == "bicubic")
        result = _blended(result, axis + 2, terms)
    return copy_of(cast(result, x.dtype))


def check_mode(name: str, mode: str, align_corners: bool | None) -> None:
    """Raise unless `mode` is known, and takes `align_corners` if that is given."""
    one_of(name, "mode", mode, "nearest", "nearest-exact", "area", *_RANKS)
    if align_corners is not None and mode not in _RANKS:
        raise ValueError(f"{name}: mode={mode!r} takes no align_corners. Leave it out.")


def _sizes(
    name: str, old: Shape, size: Sizes | None, scale_factor: Any, recomputes: bool | None
) -> tuple[Shape, list[float]]:
    """Return the new sizes, and how far apart the new elements lie among the old."""
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{name}: needs either size or scale_factor. Give exactly one.")
    if size is not None:
        if recomputes:
            raise ValueError(f"{name}: recompute_scale_factor needs scale_factor, but got size.")
        new = per_axis(name, "size", size, len(old))
        return new, [a / b for a, b in zip(old, new)]
    given = list(scale_factor) if is_sequence(scale_factor) else [scale_factor] * len(old)
    factors = list(map(float, given))
    if len(factors) != len(old) or not all(1 <= n * f < inf for n, f in zip(old, factors)):
        raise ValueError(
            f"{name}: scale_factor is {scale_factor}, expected one number or {len(old)} that "
            f"leave at least one element of each of the sizes {old}."
        )
    new = tuple([floor(n * factor) for n, factor in zip(old, factors)])
    return new, [a / b if recomputes else 1 / f for a, b, f in zip(old, new, factors)]


def _nearest(old: int, new: int, step: float, is_exact: bool) -> np.ndarray:
    """Return the source of each element. PyTorch finds it in float32, which decides near ties."""
    places = (np.arange(new, dtype=np.float32) + 0.5 * is_exact) * np.float32(step)
    return np.minimum(places.astype(INDEX), old - 1)


def _weights(
    old: int, new: int, step: float, aligns: bool, is_cubic: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the neighbours of each new element, as pairs of places and weights."""
    if old == new and not is_cubic:
        return []
    number = np.arange(new)
    places = number * ((old - 1) / max(new - 1, 1)) if aligns else (number + 0.5) * step - 0.5
    if not is_cubic:
        places = np.maximum(places, 0)
    below = np.floor(places)
    t = places - below
    weights = {0: 1 - t, 1: t}
    if is_cubic:
        weights = {
            at: ((_CUBIC + 2) * d - _CUBIC - 3) * d * d + 1 for at, d in enumerate((t, 1 - t))
        }
        weights |= {-1: _CUBIC * t * (1 - t) ** 2, 2: _CUBIC * (1 - t) * t**2}
    return [((below.astype(INDEX) + at).clip(0, old - 1), w) for at, w in weights.items()]


def _taken(x: Tensor, axis: int, places: np.ndarray) -> Tensor:
    """Return the elements at `places` along `axis`, which comes first in the result."""
    order = [axis, *range(axis), *range(axis + 1, x.ndim)]
    return gather(x, constant(places, x._backend), layout=contiguous(x.shape).permuted(order))


def _moved_back(x: Tensor, axis: int) -> Tensor:
    return permuted(x, [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)])


def _blended(x: Tensor, axis: int, terms: list[tuple[np.ndarray, np.ndarray]]) -> Tensor:
    shape = (-1,) + (1,) * (x.ndim - 1)
    parts = [
        _taken(x, axis, places) * constant(weights.astype(x.dtype).reshape(shape), x._backend)
        for places, weights in terms
    ]
    return _moved_back(total(*parts), axis) if parts else x


def _repeated(x: Tensor, places: list[np.ndarray]) -> Tensor:
    """Return the elements at `places`. To repeat each alike is the adjoint of summing windows."""
    axes, shape = [], (*x.shape[:2], *map(len, places))
    for axis, sources in enumerate(places, 2):
        size, count = len(sources), len(sources) // x.shape[axis]
        is_pooled = x.dtype.kind == "f" and x.ndim < 5
        if not is_pooled or not np.array_equal(sources, np.arange(x.shape[axis]).repeat(count)):
            x, count = _moved_back(_taken(x, axis, sources), axis), 1
        axes.append(Axis(size, size // count, count, count))
    if x.shape == shape:
        return copy_of(x)
    images, pair = as_images(x, len(axes)), both_axes(axes)
    return reshaped(avg_pool_adjoint(images, axes=pair, divisor=1, counts_padding=False), shape)
