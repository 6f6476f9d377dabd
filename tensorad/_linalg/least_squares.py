"""Rank, the pseudo-inverse and least squares: what follows from cutting off singular values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tensorad._backend.dtypes import FLOAT64, INDEX
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT, Spec
from tensorad._core.protocols import whole_batch
from tensorad._core.tensor import Tensor
from tensorad._linalg.bases import nan_where
from tensorad._linalg.matrices import adjoint, as_column, as_factor, as_row, product
from tensorad._linalg.norms import squared_sizes
from tensorad._linalg.operands import factorable, tensors
from tensorad._linalg.spectral import general_form, singular_values_op, svd_op
from tensorad._ops.creation import as_tensor, stop_gradient, zeros
from tensorad._ops.elementwise import where
from tensorad._ops.families import Stacked
from tensorad._ops.pointwise import cast, conj_of, fit
from tensorad._ops.views import reshaped

_NOT_GIVEN: Any = object()


class _PseudoInverse(Stacked):
    """Operand 1, which is the pseudo-inverse of operand 0, with its derivative at constant rank.

    Unlike the SVD's rule, this one is untroubled by ties. Operand 2 multiplies the derivative.
    """

    differentiable = True

    def infer(self, a: Array, inverse: Array, validity: Array) -> Spec:
        return inverse.shape, inverse.dtype

    def compute(self, backend: Backend, out: Array, a: Array, inverse: Array, _: Array) -> None:
        backend.xp.copyto(out, inverse)

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return 0, 2, OUTPUT

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        a, y, g = saved[0], saved[OUTPUT], conj_of(g)
        if is_wide := a.shape[-2] < a.shape[-1]:  # so that the square products are the small ones
            a, y, g = a.mT, y.mT, g.mT
        p = product(y, adjoint(g))
        part = product(adjoint(y), p - adjoint(p) - product(p, product(y, a)))
        part = part + product(adjoint(g) - product(a, p), product(y, adjoint(y)))
        return [fit(conj_of(part.mT if is_wide else part) * saved[2], inputs[0])]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        a, y, t = saved[0], saved[OUTPUT], tangents[0]
        if is_wide := a.shape[-2] < a.shape[-1]:
            a, y, t = a.mT, y.mT, t.mT
        p = product(y, t)
        part = product(adjoint(p) - p - product(y, a, adjoint(p)), y)
        part = part + product(y, adjoint(y), adjoint(t) - product(adjoint(t), a, y))
        return (part.mT if is_wide else part) * saved[2]


pinv_op = _PseudoInverse("pinv")


def _above(name: str, s: Tensor, relative: Any) -> Tensor:
    """Return which singular values exceed `relative` times the largest."""
    return s > as_column(as_tensor(name, relative, s)) * s[..., :1]


def _inverted(name: str, a: Tensor, relative: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pseudo-inverse, the singular values, and which of them were kept."""
    factors = svd_op(a, full=False)
    u, s, vh = map(stop_gradient, factors)
    kept = _above(name, s, relative)
    reciprocals = 1 / where(kept, s, np.inf)
    inverse = product(adjoint(vh) * as_row(reciprocals), adjoint(u))
    # The rule takes the dropped values for zeros, and errs by their ratio to the kept ones.
    error = where(kept, 0, s).sum(-1) * reciprocals.sum(-1)
    validity = nan_where(error > float(np.finfo(s.dtype).eps) ** 0.5, 1.0, s.dtype)
    return pinv_op(a, inverse, as_factor(validity)), factors[1], kept


def _default_tolerance(a: Tensor) -> float:
    return max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)


def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _NOT_GIVEN) -> Tensor:
    """Return the pseudo-inverse of each matrix.

    Singular values up to `rcond` (or `rtol`) times the largest count as zero. As in NumPy the
    default is 1e-15, and `rtol=None` means max(m, n) times the machine epsilon. The derivative is
    that at constant rank. It is NaN if the dropped values are not negligible beside the others.

    Examples
    --------
    >>> ta.linalg.pinv([[2.0, 0.0]])
    tensor([[0.5],
            [0. ]])
    """
    a = general_form("pinv", a, hermitian)
    if rcond is None:
        rcond = 1e-15 if rtol is _NOT_GIVEN else _default_tolerance(a) if rtol is None else rtol
    elif rtol is not _NOT_GIVEN:
        raise ValueError("pinv: rcond and rtol mean the same. Give only one.")
    return _inverted("pinv", a, rcond)[0]


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the least-squares solution of `a @ x = b`, the residuals, rank and singular values.

    The residuals are empty unless `a` is tall and has full rank. Derivatives are those of `pinv`.

    Examples
    --------
    >>> ta.linalg.lstsq([[1.0], [1.0]], [1.0, 3.0])[0]
    tensor([2.])
    """
    a, b = tensors("lstsq", a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise LinAlgError(
            f"lstsq: a has shape {a.shape} and b has shape {b.shape}, expected (m, n) with (m,) "
            "or (m, k). For a stack of matrices, use pinv(a) @ b."
        )
    dtype = np.promote_types(factorable("lstsq", a).dtype, factorable("lstsq", b).dtype)
    # NumPy works in double precision, which also sets the default cutoff.
    a, b = (cast(x, np.promote_types(dtype, FLOAT64)) for x in (a, b))
    if rcond is None:
        rcond = _default_tolerance(a)
    elif not 0 < rcond < 1:  # LAPACK then takes the unit roundoff
        rcond = float(np.finfo(a.dtype).eps) / 2
    inverse, s, kept = _inverted("lstsq", a, rcond)
    columns, rank = as_column(b) if b.ndim == 1 else b, cast(kept.sum(), np.dtype(np.int32))
    x, (m, n) = product(inverse, columns), a.shape
    if m > n and whole_batch(rank == n).all():
        residuals = squared_sizes(columns - product(a, x)).sum(0)
    else:
        residuals = zeros(0, s.dtype, device=a.device)
    real = np.finfo(dtype).dtype
    return reshaped(cast(x, dtype), (n, *b.shape[1:])), cast(residuals, real), rank, cast(s, real)


def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    """Return how many singular values of each matrix exceed `tol`, or `rtol` times the largest."""
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank: got both tol and rtol. Give only one.")
    a = stop_gradient(as_tensor("matrix_rank", A))
    if a.ndim < 2:
        return cast((a != 0).any(), INDEX)
    s = singular_values_op(a := general_form("matrix_rank", a, hermitian))
    if tol is not None:
        return (s > as_column(as_tensor("matrix_rank", tol, s))).sum(-1)
    return _above("matrix_rank", s, _default_tolerance(a) if rtol is None else rtol).sum(-1)
