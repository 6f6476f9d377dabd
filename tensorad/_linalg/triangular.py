"""The factorisations with a triangular factor: Cholesky and QR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import OPS, OUTPUT, Spec
from tensorad._core.tensor import Tensor
from tensorad._linalg import library
from tensorad._linalg.bases import (
    largest,
    leading_columns,
    nan_where,
    rounding,
    skew,
    with_extra_columns,
)
from tensorad._linalg.matrices import (
    adjoint,
    as_row,
    beside,
    diagonal_of,
    eye_for,
    from_lower,
    half,
    onto_triangle,
    product,
    triangle,
)
from tensorad._linalg.operands import stack_of
from tensorad._linalg.systems import triangular_op
from tensorad._ops.elementwise import select
from tensorad._ops.families import Stacked
from tensorad._ops.pointwise import conj_of
from tensorad._ops.views import expanded, permuted


class QRResult(NamedTuple):
    """Orthonormal columns and an upper triangle, whose product is the matrix."""

    Q: Tensor
    R: Tensor


def _divided(upper: Any, x: Any, caller: str) -> Any:
    """Return `x @ inv(upper)^H`."""
    return adjoint(triangular_op(upper, adjoint(x), lower=False, unit=False, caller=caller))


class _Cholesky(Stacked):
    """The lower factor, from the lower triangle."""

    differentiable = is_guard = True

    def infer(self, a: Array) -> Spec:
        return a.shape, a.dtype

    def compute(self, backend: Backend, out: Array, a: Array) -> None:
        failure = (
            "cholesky: Matrix is not positive definite. If rounding is the cause, add a small "
            "multiple of the identity."
        )
        backend.xp.copyto(out, library.call(backend, "cholesky", failure, a))

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (OUTPUT,)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        upper = saved[OUTPUT].mT
        part = _divided(upper, half(product(upper, g)), self.name)
        return [onto_triangle(_divided(upper, adjoint(part), self.name), lower=True)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        factor, how = saved[OUTPUT], {"lower": True, "unit": False, "caller": self.name}
        once = triangular_op(factor, from_lower(tangents[0]), **how)
        return triangle(product(factor, half(triangular_op(factor, adjoint(once), **how))), True)


class _QR(Stacked):
    outputs = 2
    differentiable = True

    def infer(self, a: Array, complete: bool) -> tuple[Spec, Spec]:
        *batch, m, n = a.shape
        k = m if complete else min(m, n)
        return ((*batch, m, k), a.dtype), ((*batch, k, n), a.dtype)

    def compute(self, backend: Backend, out: Sequence[Array], a: Array, complete: bool) -> None:
        library.store(backend, out, backend.xp.linalg.qr(a, "complete" if complete else "reduced"))

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return OUTPUT, OUTPUT - 1

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        if 0 in inputs[0].shape:
            return [None]
        m, n = inputs[0].shape[-2:]
        k = min(m, n)
        q, of_q = leading_columns(saved[OUTPUT], conj_of(g[0]) if 0 in g else None, k)
        r, zero = saved[OUTPUT - 1][..., :k, :], beside(q, np.zeros((), q.dtype))
        of_q = expanded(zero, q.shape) if of_q is None else of_q
        of_r = conj_of(g[1])[..., :k, :] if 1 in g else expanded(zero, r.shape)
        if m >= n:
            return [conj_of(self._of_tall(q, r, of_q, of_r))]
        # The first m columns fix Q, and the others are only turned by it.
        of_q = of_q + product(q, product(r[..., k:], adjoint(of_r[..., k:])))
        parts = self._of_tall(q, r[..., :k], of_q, of_r[..., :k]), product(q, of_r[..., k:])
        return [conj_of(OPS["concatenate"](*parts, axis=q.ndim - 1, sizes=(k, n - k)))]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        (tangent,), whole_q = tangents, saved[OUTPUT]
        if 0 in tangent.shape:
            return [None, None]
        k = min(tangent.shape[-2:])
        q, r = whole_q[..., :k], saved[OUTPUT - 1][..., :k, :]
        square, how = r[..., :k], {"lower": True, "unit": False, "caller": self.name}
        is_deficient = self._is_deficient(q, square)
        square = select(is_deficient, eye_for(square), square)
        ratio = triangular_op(square.mT, tangent[..., :k].mT, **how).mT
        ratio = ratio * nan_where(is_deficient, 1.0, r.dtype)
        within = product(adjoint(q), ratio)
        of_q = ratio + product(q, skew(half(within)) - within)
        of_r = product(adjoint(whole_q), tangent - product(of_q, r))
        return [with_extra_columns(whole_q, of_q), triangle(of_r, lower=False)]

    @staticmethod
    def _is_deficient(q: Any, r: Any) -> Any:
        return largest(abs(as_row(diagonal_of(r))) <= rounding(r, -2, q.shape[-2]), -1)

    def _of_tall(self, q: Any, r: Any, of_q: Any, of_r: Any) -> Any:
        is_deficient = self._is_deficient(q, r)
        inner = from_lower(product(r, adjoint(of_r)) - product(adjoint(of_q), q))
        part = _divided(select(is_deficient, eye_for(r), r), of_q + product(q, inner), self.name)
        return part * nan_where(is_deficient, 1.0, r.dtype)


cholesky_op = _Cholesky("cholesky")
qr_op = _QR("qr")


def cholesky(a: Any, /, *, upper: bool = False) -> Tensor:
    """Return the lower (or upper) Cholesky factor of each Hermitian positive definite matrix.

    Only that triangle of `a` is read, so the whole gradient lies in it, as finite differences
    find. For a symmetric gradient, factorise `(a + a.mT) / 2`. A matrix that is not positive
    definite raises `LinAlgError`.

    Examples
    --------
    >>> ta.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]])
    tensor([[2., 0.],
            [1., 3.]])
    """
    a = stack_of("cholesky", a, square=True)
    if not upper:
        return cholesky_op(a)
    return permuted(cholesky_op(a.mT), [*range(a.ndim - 2), a.ndim - 1, a.ndim - 2])


def qr(a: Any, mode: str = "reduced") -> Any:
    """Return the QR factors of each matrix: "reduced", "complete", or only R for "r".

    The gradient is NaN if the first min(m, n) columns are linearly dependent, or if the function
    depends on which extra columns "complete" chose, and not just on the space that they span.

    Examples
    --------
    >>> q, r = ta.linalg.qr([[3.0], [4.0]])
    >>> abs(r)
    tensor([[5.]])
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f'qr: mode={mode!r} is not supported. Use "reduced", "complete" or "r".')
    result = QRResult(*qr_op(stack_of("qr", a), complete=mode == "complete"))
    return result.R if mode == "r" else result
