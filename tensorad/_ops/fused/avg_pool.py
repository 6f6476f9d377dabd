"""The sum of each window over a divisor, and its adjoint.

The windows that hold an element are adjacent, as the elements of a window are. So both ops sum
spans, one axis after the other. The divisor is `divisor` unless that is 0. Then it is the number of
the window's elements, with those of the padding if `counts_padding`.
"""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import INDEX, DType
from tensorad._backend.layout import contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import constant
from tensorad._ops.elementwise import select
from tensorad._ops.fused.base import empty_like
from tensorad._ops.fused.grids import by_elements, require
from tensorad._ops.fused.windows import (
    Axes,
    Axis,
    LinearMap,
    by_windows,
    launch_windows,
    sizes_of,
    tap_table,
    windows_of,
)
from tensorad._ops.gather import gather
from tensorad._ops.reduction import sum_op
from tensorad._ops.views import reshaped


class _Spans(NamedTuple):
    """What to sum along an axis of length `size`, by term and by sum."""

    size: int
    places: np.ndarray
    is_term: np.ndarray
    """False for the places that only fill up a short span."""

    @property
    def is_in_order(self) -> bool:
        """Whether the places are just the elements of the axis, as for a sum of them all."""
        return np.array_equal(self.places.ravel(), np.arange(self.size))


@lru_cache(maxsize=64)
def _spans(axis: Axis, is_adjoint: bool) -> _Spans:
    size, (first, lengths) = axis.size, axis.spans()
    if is_adjoint:
        elements = np.arange(size)
        ended = np.searchsorted(first + lengths, elements, "right")
        lengths = np.searchsorted(first, elements, "right") - ended
        size, first = axis.windows, np.minimum(ended, axis.windows - 1)
    places = tap_table(first, lengths)
    return _Spans(size, places, (np.arange(len(places))[:, None] < lengths)[..., None])


@lru_cache(maxsize=64)
def _divisors(dtype: DType, axes: Axes, divisor: int, counts_padding: bool) -> np.ndarray:
    if divisor:
        return np.array(divisor, dtype)
    if counts_padding:
        down, across = [a._replace(size=a.size + 2 * a.padding, padding=0) for a in axes]
        axes = down, across
    counts = np.outer(*[axis.spans()[1] for axis in axes])
    return np.array(counts if np.ptp(counts) else counts[0, 0], dtype)


def _sums(x: Any, axes: Axes, is_adjoint: bool) -> Any:
    """Sum the spans of a tensor or a NumPy array. Rows move whole, so they go while it is large."""
    shape, along = list(x.shape), _along if isinstance(x, Tensor) else _along_numpy
    for at in (3, 2) if is_adjoint else (2, 3):
        spans = _spans(axes[at - 2], is_adjoint)
        x = along(x, prod(shape[:at]), spans, prod(shape[at + 1 :]))
        shape[at] = spans.places.shape[1]
    return reshaped(x, tuple(shape)) if isinstance(x, Tensor) else x.reshape(shape)


def _along(x: Tensor, before: int, spans: _Spans, after: int) -> Any:
    if spans.is_in_order:
        terms = reshaped(x, (before, *spans.places.shape, after))
    else:
        indices = np.arange(before, dtype=INDEX)[:, None, None], spans.places
        layout = contiguous((before, spans.size, after))
        terms = gather(x, *[constant(index, x._backend) for index in indices], layout=layout)
    if not spans.is_term.all():
        terms = select(constant(spans.is_term, x._backend), terms, 0)
    return terms if len(spans.places) == 1 else sum_op(terms, axes=(1,), keepdims=False)


def _along_numpy(x: Array, before: int, spans: _Spans, after: int) -> Array:
    x, shape = CPU.contiguous(x), (before, *spans.places.shape, after)
    if spans.is_in_order and spans.is_term.all():
        terms = x.reshape(shape)
    else:
        terms = CPU.empty(shape, x.dtype)
        x.reshape(before, spans.size, after).take(spans.places, 1, terms, "wrap")
        terms[:, ~spans.is_term[..., 0]] = 0
    if len(spans.places) == 1:
        return terms
    return sum_op.evaluate(CPU, terms, axes=(1,), keepdims=False)


def _avg_pool(x: Tensor, axes: Axes, **how: Any) -> Any:
    return _sums(x, axes, False) / constant(_divisors(x.dtype, axes, **how), x._backend)


def _avg_pool_adjoint(g: Tensor, axes: Axes, **how: Any) -> Any:
    return _sums(g / constant(_divisors(g.dtype, axes, **how), g._backend), axes, True)


def _avg_pool_numpy(x: Array, axes: Axes, **how: Any) -> Array:
    sums = _sums(x, axes, False)
    return np.divide(sums, _divisors(x.dtype, axes, **how), empty_like(sums))


def _avg_pool_adjoint_numpy(g: Array, axes: Axes, **how: Any) -> Array:
    return _sums(np.divide(g, _divisors(g.dtype, axes, **how), empty_like(g)), axes, True)


def _avg_pool_cuda(
    backend: Backend, out: Array, x: Array, axes: Axes, divisor: int, counts_padding: bool
) -> None:
    name, size = "avg_pool", out.size
    require(name, (*x.shape[:2], *sizes_of(axes)), x)
    require(name, (*x.shape[:2], *windows_of(axes)), out)
    division = by_windows(size, axes)
    launch_windows(backend, name, division, axes, out, x, size, divisor, counts_padding)


def _avg_pool_adjoint_cuda(
    backend: Backend, out: Array, g: Array, axes: Axes, divisor: int, counts_padding: bool
) -> None:
    name, size = "avg_pool_adjoint", out.size
    require(name, (*g.shape[:2], *sizes_of(axes)), out)
    require(name, (*g.shape[:2], *windows_of(axes)), g)
    launch_windows(backend, name, by_elements(size), axes, out, g, size, divisor, counts_padding)


avg_pool = LinearMap(
    "avg_pool",
    _avg_pool,
    lambda x, axes, **how: ((*x.shape[:2], *windows_of(axes)), x.dtype),
    _avg_pool_numpy,
    _avg_pool_cuda,
)
avg_pool_adjoint = LinearMap(
    "avg_pool_adjoint",
    _avg_pool_adjoint,
    lambda g, axes, **how: ((*g.shape[:2], *sizes_of(axes)), g.dtype),
    _avg_pool_adjoint_numpy,
    _avg_pool_adjoint_cuda,
)
avg_pool.adjoint, avg_pool_adjoint.adjoint = avg_pool_adjoint, avg_pool
