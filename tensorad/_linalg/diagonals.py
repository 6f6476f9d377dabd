"""Diagonals and triangles."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tensorad._backend.device import DeviceLike
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor
from tensorad._linalg.contraction import relabelled
from tensorad._linalg.matrices import diagonal_layout, triangle
from tensorad._linalg.operands import check_stack
from tensorad._ops.creation import as_tensor, convert, eye, tensor, zeros
from tensorad._ops.reduction import sum as total
from tensorad._ops.shape import several_axes
from tensorad._ops.views import layout_of, reshaped, take_view


def _diagonal(name: str, data: Any, offset: int, axes: tuple[int, int]) -> Tensor:
    a = as_tensor(name, data)
    check_stack(name, a, square=False, error=ValueError)
    first, second = several_axes(name, axes, a.ndim)
    layout = diagonal_layout(layout_of(a), operator.index(offset), first, second)
    return take_view(a, layout, read_only=True)


@numpy_function
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return a read-only view of a diagonal of two axes, as the last axis.

    Examples
    --------
    >>> ta.diagonal([[1, 2], [3, 4]])
    tensor([1, 4])
    """
    return _diagonal("diagonal", a, offset, (axis1, axis2))


@numpy_function
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    """Return the sum along a diagonal of two axes."""
    return total(_diagonal("trace", a, offset, (axis1, axis2)), -1, dtype)


@numpy_function
def diagflat(v: Any, k: int = 0) -> Tensor:
    """Return the matrix that has the elements of `v` on diagonal `k`, and zeros elsewhere."""
    v, k = as_tensor("diagflat", v), operator.index(k)
    result = zeros((v.size + abs(k),) * 2, v.dtype, device=v.device)
    take_view(result, diagonal_layout(layout_of(result), k, 0, 1))[...] = reshaped(v, (v.size,))
    return result


@numpy_function
def diag(v: Any, k: int = 0) -> Tensor:
    """Return diagonal `k` of a matrix, or the matrix that has a vector there.

    Examples
    --------
    >>> ta.diag([1, 2])
    tensor([[1, 0],
            [0, 2]])
    """
    v = as_tensor("diag", v)
    if v.ndim not in (1, 2):
        raise ValueError(
            f"diag: got shape {v.shape}, expected a vector or a matrix. Use diagonal or diagflat."
        )
    return diagflat(v, k) if v.ndim == 1 else diagonal(v, k)


@numpy_function
def fill_diagonal(a: Tensor, val: Any, wrap: bool = False) -> None:
    """Write `val` to the main diagonal of `a` in place, repeating or cutting it to fit."""
    if not isinstance(a, Tensor):
        raise TypeError(
            f"fill_diagonal: got a {type(a).__name__} to write to, expected a tensor. Convert it "
            "with ta.asarray first."
        )
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(
            f"fill_diagonal: got shape {a.shape}, expected a matrix or axes of one length."
        )
    values, width = convert("fill_diagonal", val, a.dtype, a._backend), a.shape[1]
    key: Any = ...
    if a.ndim > 2:
        target, length = take_view(a, relabelled(layout_of(a), (0,) * a.ndim, (0,))), width
    elif wrap and len(a) > width > 0:
        key = np.divmod(np.arange(0, a.size, width + 1), width)
        target, length = a, len(key[0])
    else:
        target, length = take_view(a, diagonal_layout(layout_of(a), 0, 0, 1)), min(a.shape)
    if values.size:
        values = reshaped(values, (values.size,))
        fits = values.size in (1, length)
        target[key] = values if fits else values[np.arange(length) % values.size]


def _triangle(name: str, data: Any, lower: bool, k: int) -> Tensor:
    m = as_tensor(name, data)
    if not m.shape:
        raise TypeError(f"{name}: got a 0-d array, expected matrices of shape (..., m, n).")
    return triangle(m, lower, operator.index(k))


@numpy_function
def tril(m: Any, k: int = 0) -> Tensor:
    """Return each matrix with zeros above diagonal `k`."""
    return _triangle("tril", m, True, k)


@numpy_function
def triu(m: Any, k: int = 0) -> Tensor:
    """Return each matrix with zeros below diagonal `k`."""
    return _triangle("triu", m, False, k)


def identity(n: int, dtype: Any = None, *, device: DeviceLike | None = None) -> Tensor:
    """Return the identity matrix of size `n`."""
    return eye(n, dtype=dtype, device=device)


def tri(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = float,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """Return a matrix with ones on and below diagonal `k`, and zeros above it."""
    return tensor(np.tri(N, M, k, dtype), device=device)
