"""Steps on stacks of matrices that run on tensors and raw arrays alike, so rules may use them."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from tensorad._backend.layout import Layout, contiguous
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import constant
from tensorad._ops.elementwise import select
from tensorad._ops.matmul import matmul_op
from tensorad._ops.pointwise import conj_of, scale
from tensorad._ops.views import reshaped, view


def beside(x: Any, array: np.ndarray) -> Any:
    """Return a NumPy array as a constant that can meet `x`."""
    return constant(array, x._backend) if isinstance(x, Tensor) else array


def eye_for(x: Any, dtype: Any = bool) -> Any:
    """Return the identity matrix that has as many columns as `x`."""
    return beside(x, np.eye(x.shape[-1], dtype=dtype))


def product(*matrices: Any) -> Any:
    """Return the product of stacks of one dtype, taken from the left."""
    return reduce(lambda a, b: matmul_op(a, b, transposed=False), matrices)


def adjoint(x: Any) -> Any:
    """Return the conjugate transpose."""
    return conj_of(x).mT


def as_row(x: Any) -> Any:
    """Return each vector as a matrix of one row."""
    return reshaped(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_column(x: Any) -> Any:
    """Return each vector as a matrix of one column."""
    return reshaped(x, (*x.shape, 1))


def as_factor(x: Any) -> Any:
    """Return one number for each matrix in the shape that multiplies the stack."""
    return reshaped(x, (*x.shape, 1, 1))


def diagonal_layout(layout: Layout, offset: int, first: int, second: int) -> Layout:
    """Return `layout` without two of its axes, and with their diagonal as its last axis."""
    shape, strides, start = layout
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(shape[first] - row, shape[second] - column), 0)
    rest = layout.permuted([axis for axis in range(len(shape)) if axis not in (first, second)])
    if length == 0 or 0 in rest.shape:
        return contiguous((*rest.shape, length))
    start += row * strides[first] + column * strides[second]
    return Layout((*rest.shape, length), (*rest.strides, strides[first] + strides[second]), start)


def diagonal_of(x: Any) -> Any:
    """Return the diagonal of each matrix. It is no view handle."""
    return view(x, layout=diagonal_layout(contiguous(x.shape), 0, x.ndim - 2, x.ndim - 1))


def triangle(x: Any, lower: bool, k: int = 0) -> Any:
    """Return diagonal `k` and what lies below it, or above it, with zeros elsewhere."""
    rows, columns = x.shape[-2:] if x.ndim > 1 else x.shape * 2
    kept = np.tri(rows, columns, k, bool) if lower else ~np.tri(rows, columns, k - 1, bool)
    return select(beside(x, kept), x, False)


def half(x: Any, lower: bool = True) -> Any:
    """Return one triangle with its diagonal halved: h such that h + h^H is a Hermitian `x`."""
    weights = np.tri(x.shape[-1], dtype=np.finfo(x.dtype).dtype)
    np.fill_diagonal(weights, 0.5)
    return scale(beside(x, weights if lower else weights.T), x)


def from_lower(x: Any) -> Any:
    """Return the Hermitian matrix that the lower triangle of `x` stands for."""
    part = half(x)
    return part + adjoint(part)


def onto_triangle(cotangent: Any, lower: bool) -> Any:
    """Turn the cotangent of a Hermitian matrix into that of the triangle it was read from."""
    return half(cotangent + adjoint(cotangent), lower)
