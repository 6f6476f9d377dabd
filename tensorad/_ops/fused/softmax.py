"""Softmax and its logarithm over a run of adjacent axes, and the masked softmax of attention."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from tensorad._backend.cuda_launch import Dimensions
from tensorad._backend.layout import Shape
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT, Spec
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import stop_gradient
from tensorad._ops.elementwise import exp, log, select
from tensorad._ops.families import total
from tensorad._ops.fused import grids
from tensorad._ops.fused.base import Fused, empty_like, scaled
from tensorad._ops.fused.grids import launch, pack_width, pieces, require
from tensorad._ops.pointwise import fit, real_of, scale, spread_over, summed
from tensorad._ops.reduction import max_op

_ENOUGH_THREADS = 1 << 16  # to keep a large GPU's memory busy

_quietly = np.errstate(all="ignore")  # infinities are ordinary input here


def _total(x: Any, axes: Shape) -> Any:
    return summed(x, axes, keepdims=True)


def _is_earlier(scores: Any) -> Array:
    """Return where a key comes no later than the query."""
    return np.tri(scores.shape[-2], scores.shape[-1], dtype=np.bool_)


def peak_of(x: Tensor, axes: Shape) -> Tensor:
    """Return the shift that keeps `exp(x)` in range. No result depends on it, so it is constant."""
    x = real_of(stop_gradient(x))
    return max_op(x, axes=axes, keepdims=True) if x.size else _total(x, axes)


@_quietly
def _softmax(x: Tensor, axes: Shape) -> Any:
    weights = exp(x - peak_of(x, axes))
    return weights / _total(weights, axes)


@_quietly
def _log_softmax(x: Tensor, axes: Shape) -> Any:
    shifted = x - peak_of(x, axes)
    return shifted - log(_total(exp(shifted), axes))


@_quietly
def _masked_softmax(scores: Tensor, *mask: Tensor, causal: bool) -> Any:
    """Return the softmax along the last axis of `scores + mask`, and zeros for a hidden row.

    With `causal`, row i of each matrix sees columns 0 to i only.
    """
    x, axes = total(scores, *mask), (scores.ndim - 1,)
    if causal:
        x = select(_is_earlier(x), x, -np.inf)
    peak = peak_of(x, axes)
    weights = exp(x - select(peak == -np.inf, 0, peak))
    sums = _total(weights, axes)
    return weights / select(sums == 0, 1, sums)


def _softmax_adjoint(g: Tensor, out: Tensor, axes: Shape) -> Any:
    return scale(g - _total(scale(g, out), axes), out)


def _log_softmax_adjoint(g: Tensor, out: Tensor, axes: Shape) -> Any:
    return g - scale(_total(g, axes), exp(out))


def _peak_numpy(x: Array, axes: Shape) -> Array:
    return np.maximum.reduce(x, axes, keepdims=True, initial=-np.inf)


def _row_sums(x: Array) -> Array:
    if x.shape[-1] > 256:  # only a long row repays pairwise summation, which is slow to start
        return np.add.reduce(x, -1, keepdims=True)
    return np.einsum("...i->...", x)[..., None]


@_quietly
def _softmax_numpy(x: Array, axes: Shape) -> Array:
    out = np.subtract(x, _peak_numpy(x, axes), empty_like(x))
    np.exp(out, out)
    return np.divide(out, np.add.reduce(out, axes, keepdims=True), out)


@_quietly
def _log_softmax_numpy(x: Array, axes: Shape) -> Array:
    out = np.subtract(x, _peak_numpy(x, axes), empty_like(x))
    sums = np.add.reduce(np.exp(out, empty_like(x)), axes, keepdims=True)
    return np.subtract(out, np.log(sums), out)


@_quietly
def _masked_softmax_numpy(scores: Array, *mask: Array, causal: bool) -> Array:
    x, out = scores, empty_like(scores)
    if mask:
        x = np.add(x, mask[0], out)
    if causal:  # fmin passes over a NaN, so it selects, and much faster than a masked copy
        nan, lowest = np.array([np.nan, -np.inf], x.dtype)
        x = np.fmin(x, np.where(_is_earlier(x), nan, lowest), out)
    peak = np.maximum.reduce(x, -1, keepdims=True, initial=np.finfo(x.dtype).min)
    np.exp(np.subtract(x, peak, out), out)
    sums = _row_sums(out)  # 0 for a hidden row, and else at least 1
    return np.divide(out, np.maximum(sums, 1), out)


@_quietly
def _softmax_adjoint_numpy(g: Array, out: Array, axes: Shape) -> Array:
    if axes == (out.ndim - 1,):
        means = np.vecdot(g, out)[..., None]
        if np.isfinite(means).all():  # then so are all factors, and `scale` is a plain product
            part = np.subtract(g, means, empty_like(out))
            return np.multiply(part, out, part)
    means = np.add.reduce(scaled(g, out), axes, keepdims=True)
    return scaled(np.subtract(g, means, empty_like(out)), out)


@_quietly
def _log_softmax_adjoint_numpy(g: Array, out: Array, axes: Shape) -> Array:
    part = scaled(np.add.reduce(g, axes, keepdims=True), np.exp(out, empty_like(out)))
    return np.subtract(g, part, part)


def _division(axes: Shape, *arrays: Array) -> tuple[tuple[Dimensions, Dimensions], Shape]:
    """Return the grid and the block for arrays of one shape, and the `Rows` of softmax.cu."""
    x = arrays[0]
    columns, step = prod(x.shape[axes[0] : axes[-1] + 1]), prod(x.shape[axes[-1] + 1 :])
    rows = x.size // max(columns, 1)
    pack = pack_width(columns, *arrays) if step == 1 else 1
    threads = pieces(columns, grids.HELD)
    if step == 1:
        threads = grids.threads_to_hold(columns // pack, pack * x.itemsize)
    elif step * x.itemsize >= grids.SECTOR_BYTES:  # rows lie side by side: a warp should take many
        threads = min(threads, pieces(_ENOUGH_THREADS, max(rows, 1)))
    return grids.by_held_rows(rows, threads), (rows, columns, step, pack)


def _rows_cuda(name: str, backend: Backend, out: Array, *operands: Array, axes: Shape) -> None:
    require(name, out.shape, *operands)
    threads, rows = _division(axes, out, *operands)
    launch(backend, "softmax.cu", name, out.dtype, *threads, out, *operands, *rows)


def mask_arguments(name: str, backend: Backend, shape: Shape, *mask: Array) -> tuple[Any, ...]:
    """Return how a kernel finds the mask of each score in a stack of matrices of that shape.

    That is the mask or None; how many matrices in a row share a matrix of the mask; how many of
    those there are; and its steps from one matrix, row and column to the next.
    """
    if not mask or 0 in shape:
        return None, 1, 1, 0, 0, 0
    (values,) = mask
    if values.ndim != len(shape) or any(m not in (1, n) for m, n in zip(values.shape, shape)):
        require(name, shape, values)
    *stack, rows, columns = values.shape
    varied = [axis for axis, size in enumerate(stack) if size > 1] or [0, -1]
    first, end = varied[0], varied[-1] + 1
    if values.shape[first:end] != shape[first:end]:
        stack[first:end] = shape[first:end]
        values = backend.contiguous(backend.xp.broadcast_to(values, (*stack, rows, columns)))
    steps = rows * columns, columns if rows > 1 else 0, int(columns > 1)
    return values, prod(shape[end:-2]), prod(stack), *steps


def _masked_softmax_cuda(
    backend: Backend, out: Array, scores: Array, *mask: Array, causal: bool
) -> None:
    name = "masked_softmax"
    require(name, scores.shape, out)
    threads, rows = _division((out.ndim - 1,), out, scores)
    masking = out.shape[-2], causal, *mask_arguments(name, backend, out.shape, *mask)
    launch(backend, "softmax.cu", name, out.dtype, *threads, out, scores, *rows, *masking)


def _like_first(x: Array, *others: Array, **params: Any) -> Spec:
    return x.shape, x.dtype


class _Softmax(Fused):
    """Its Jacobian is symmetric, so the adjoint gives tangents too."""

    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (OUTPUT,)

    def _times_jacobian(self, node: Node, x: Any, saved: Any) -> Any:
        axes = node.params.get("axes", (len(node.shape) - 1,))
        return softmax_adjoint(x, saved[OUTPUT], axes=axes)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        part = self._times_jacobian(node, g, saved)
        return [source and fit(part, source) for source in inputs]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return self._times_jacobian(node, spread_over(total(*tangents), node), saved)


class _LogSoftmax(_Softmax):
    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [log_softmax_adjoint(g, saved[OUTPUT], **node.params)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return tangents[0] - _total(scale(tangents[0], exp(saved[OUTPUT])), **node.params)


def _along_rows(kind: type[Fused], name: str, composite: Any, numpy: Any) -> Fused:
    return kind(name, composite, _like_first, numpy, partial(_rows_cuda, name))


softmax = _along_rows(_Softmax, "softmax", _softmax, _softmax_numpy)
softmax_adjoint = _along_rows(Fused, "softmax_adjoint", _softmax_adjoint, _softmax_adjoint_numpy)
log_softmax = _along_rows(_LogSoftmax, "log_softmax", _log_softmax, _log_softmax_numpy)
log_softmax_adjoint = _along_rows(
    Fused, "log_softmax_adjoint", _log_softmax_adjoint, _log_softmax_adjoint_numpy
)
masked_softmax = _Softmax(
    "masked_softmax", _masked_softmax, _like_first, _masked_softmax_numpy, _masked_softmax_cuda
)
