"""Derivatives through vectors that a factorisation is free to choose.

The vectors of tied eigenvalues or singular values, the extra columns of a complete basis and the
phase of any complex vector can be rotated without changing the matrix. A function that is
indifferent to such a rotation has a derivative, to which the rotation adds nothing. Any other
function has none, and gets NaN. Cotangents here are conjugated: g pairs with t as Re(conj(g) t).

A tangent cannot know what function will use it. Tied vectors that the perturbation couples get NaN,
and phases and extra columns turn as little as they can.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._backend.dtypes import DType
from tensorad._linalg.matrices import adjoint, as_row, beside, eye_for, product
from tensorad._ops.elementwise import select
from tensorad._ops.pointwise import scale
from tensorad._ops.reduction import max_op
from tensorad._ops.shape import joined


def largest(x: Any, *axes: int) -> Any:
    """Return the largest size over `axes`, which count from the end and are kept."""
    return max_op(abs(x), axes=tuple([x.ndim + axis for axis in axes]), keepdims=True)


def rounding(x: Any, axis: int, size: int) -> Any:
    """Return the error to expect along `axis` of `x`, a factor of a matrix with `size` rows.

    The worst case grows like `size`, but so wide a margin would take real gaps for ties.
    """
    return largest(x, axis) * ((8 + 2 * size**0.5) * float(np.finfo(x.dtype).eps))


def nan_where(condition: Any, otherwise: float, dtype: DType) -> Any:
    """Return NaN or `otherwise`. As a factor, the NaN reaches higher derivatives too."""
    return select(condition, beside(condition, np.array(np.nan, dtype)), otherwise)


def skew(x: Any) -> Any:
    """Return `x - x^H`."""
    return x - adjoint(x)


def is_felt(turn: Any, cotangents: Sequence[Any]) -> Any:
    """Return where `turn`, a derivative along rotations, exceeds the rounding in `cotangents`."""
    size = sum(largest(cotangent, -2, -1) for cotangent in cotangents)
    return abs(turn) > size * float(np.finfo(turn.dtype).eps) ** 0.5


def in_use(of_values: Any, of_vectors: Sequence[Any]) -> Any:
    """Return, as a row, which values a function of both values and vectors may depend on.

    Such a function, like `v @ diag(f(w)) @ v.T`, needs f' at a tie, which no cotangent holds. So
    a tie is harmless only if it is not in use. Cotangents that are all zero show nothing.
    """
    used = as_row(of_values) != 0
    for cotangent in of_vectors:
        used = used | (largest(cotangent, -2) != 0)
    return used | ~largest(used, -1)


def quotient(numerator: Any, divisor: Any, noise: Any, is_undefined: Any) -> Any:
    """Divide. Where the divisor is mere `noise`, give NaN if `is_undefined` and else zero."""
    vanishes = abs(divisor) <= noise
    limit = nan_where(is_undefined, 0.0, divisor.dtype)
    return numerator * select(vanishes, limit, 1 / select(vanishes, 1, divisor))


def over_gaps(coupling: Any, gaps: Any, noise: Any) -> Any:
    """Divide a tangent. Where a gap is mere `noise`, give NaN unless the tangent is zero."""
    is_tied = abs(gaps) <= noise
    return scale(coupling, nan_where(is_tied, 1.0, gaps.dtype) / select(is_tied, 1, gaps))


def with_extra_columns(basis: Any, tangent: Any) -> Any:
    """Return the tangent of a unitary matrix, given that of its first columns."""
    count = tangent.shape[-1]
    if basis.shape[-1] == count:
        return tangent
    of_rest = -product(basis[..., :count], product(adjoint(tangent), basis[..., count:]))
    return joined([tangent, of_rest], basis.ndim - 1)


def rotation(turn: Any, gaps: Any, noise: Any, cotangents: Sequence[Any], used: Any) -> Any:
    """Return `turn / gaps`, the cotangent that comes from rotating each pair of vectors."""
    is_undefined = is_felt(turn, cotangents)
    if used is not None:
        is_undefined = is_undefined | ((used | used.mT) & ~eye_for(turn))
    return quotient(turn, gaps, noise, is_undefined)


def leading_columns(basis: Any, cotangent: Any, count: int) -> tuple[Any, Any]:
    """Return the first `count` columns of a unitary matrix, and a cotangent that stands for all.

    The other columns follow the first ones by staying orthogonal to them.
    """
    if basis.shape[-1] == count:
        return basis, cotangent
    first, rest = basis[..., :count], basis[..., count:]
    if cotangent is None:
        return first, None
    of_rest = cotangent[..., count:]
    is_undefined = largest(is_felt(skew(product(adjoint(rest), of_rest)), [cotangent]), -2, -1)
    total = cotangent[..., :count] - product(rest, product(adjoint(of_rest), first))
    return first, total * nan_where(is_undefined, 1.0, basis.dtype)
