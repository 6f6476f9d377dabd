"""Norms and condition numbers. A norm has gradient 0 where it is 0."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tensorad._backend.layout import Shape
from tensorad._core.tensor import Tensor
from tensorad._linalg.determinants import slogdet_op
from tensorad._linalg.matrices import as_factor, eye_for
from tensorad._linalg.operands import check_stack, factorable, inexact, stack_of
from tensorad._linalg.spectral import singular_values_op
from tensorad._linalg.systems import inverse_op
from tensorad._ops.creation import as_tensor, stop_gradient
from tensorad._ops.elementwise import isnan, sqrt, square, where
from tensorad._ops.pointwise import cast, imag_part, real_part
from tensorad._ops.reduction import reduced_shape
from tensorad._ops.shape import Axes, several_axes
from tensorad._ops.views import permuted, reshaped

Order = float | str | None


def squared_sizes(x: Tensor) -> Tensor:
    """Return `abs(x) ** 2` in a form that is smooth at zero."""
    return square(real_part(x)) + square(imag_part(x)) if x.dtype.kind == "c" else square(x)


def _of_vectors(name: str, x: Tensor, ord: Order, axes: Shape) -> Tensor:
    if ord is None or ord == 2:
        return sqrt(squared_sizes(x).sum(axes))
    if isinstance(ord, str):
        raise ValueError(f"{name}: got ord={ord!r}, but the order of a vector norm is a number.")
    if ord == 0:
        return cast(x != 0, np.finfo(x.dtype).dtype).sum(axes)
    if ord == 1 or (ord == np.inf and not x.size):
        return abs(x).sum(axes)
    if abs(ord) == np.inf:
        return abs(x).max(axes) if ord > 0 else abs(x).min(axes)
    return (abs(x) ** float(ord)).sum(axes) ** (1 / float(ord))


def _of_matrices(name: str, x: Tensor, ord: Order, axes: Shape) -> Tensor:
    if ord in (None, "fro", "f"):
        return _of_vectors(name, x, 2, axes)
    if ord not in ("nuc", 1, -1, 2, -2, np.inf, -np.inf):
        raise ValueError(
            f'{name}: got ord={ord!r}, but a matrix norm takes "fro", "nuc", 1, 2, inf or the '
            "negative of such a number."
        )
    if axes != (x.ndim - 2, x.ndim - 1):
        x = permuted(x, [*[axis for axis in range(x.ndim) if axis not in axes], *axes])
    if ord in ("nuc", 2, -2):
        sizes = singular_values_op(factorable(name, x))
    else:
        sizes = abs(x).sum(-2 if ord in (1, -1) else -1)
    return _of_vectors(name, sizes, 1 if isinstance(ord, str) else (ord or 0) * np.inf, (-1,))


def vector_norm(
    x: Any, /, *, axis: Axes | None = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """Return the `ord`-norm over `axis`, by default of all elements as one vector."""
    x = inexact(as_tensor("vector_norm", x))
    axes = several_axes("vector_norm", axis, x.ndim)
    result = _of_vectors("vector_norm", x, ord, axes)
    return reshaped(result, reduced_shape(x.shape, axes, bool(keepdims)))


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Order = "fro") -> Tensor:
    """Return the `ord`-norm of each matrix."""
    x = inexact(as_tensor("matrix_norm", x))
    result = _of_matrices("matrix_norm", x, ord, several_axes("matrix_norm", (-2, -1), x.ndim))
    return as_factor(result) if keepdims else result


def norm(x: Any, ord: Order = None, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """Return a vector norm over one axis, or a matrix norm over two. Its gradient is 0 at 0.

    Examples
    --------
    >>> ta.linalg.norm([3.0, 4.0])
    tensor(5.)
    >>> ta.grad(ta.linalg.norm)(np.zeros(2))
    tensor([0., 0.])
    """
    x = inexact(as_tensor("norm", x))
    axes = several_axes("norm", axis, x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        result = _of_vectors("norm", x, ord, axes)
    elif len(axes) == 2:
        result = _of_matrices("norm", x, ord, axes)
    else:
        raise ValueError(
            f"norm: got {len(axes)} axes of shape {x.shape}, expected one or two. Pass axis=, or "
            "use vector_norm."
        )
    return reshaped(result, reduced_shape(x.shape, axes, bool(keepdims)))


def cond(x: Any, p: Order = None) -> Tensor:
    """Return the condition number of each matrix in the `p`-norm, by default the 2-norm."""
    x = stack_of("cond", x)
    if 0 in x.shape[-2:]:
        raise LinAlgError(f"cond: got shape {x.shape}, but an empty matrix has no condition.")
    if p in (None, 2, -2):
        s = singular_values_op(x)
        with np.errstate(all="ignore"):
            ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
        return where(isnan(ratio) & ~isnan(x).any((-2, -1)), np.inf, ratio)
    check_stack("cond", x, square=True)
    is_singular, axes = slogdet_op(stop_gradient(x))[0] == 0, (x.ndim - 2, x.ndim - 1)
    inverse = inverse_op(where(as_factor(is_singular), eye_for(x), x))
    ratio = _of_matrices("cond", x, p, axes) * _of_matrices("cond", inverse, p, axes)
    return where(is_singular, np.inf, ratio)
