"""Eigenvalues of Hermitian matrices, and singular values. `bases` explains the rules at ties."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT, Spec
from tensorad._core.tensor import Tensor
from tensorad._linalg import library
from tensorad._linalg.bases import (
    in_use,
    largest,
    leading_columns,
    over_gaps,
    quotient,
    rotation,
    rounding,
    skew,
    with_extra_columns,
)
from tensorad._linalg.matrices import (
    adjoint,
    as_column,
    as_row,
    diagonal_of,
    eye_for,
    from_lower,
    onto_triangle,
    product,
)
from tensorad._linalg.operands import stack_of
from tensorad._ops.elementwise import select
from tensorad._ops.families import Stacked
from tensorad._ops.pointwise import conj_of, real_of


class EighResult(NamedTuple):
    """Rising eigenvalues, and the eigenvectors as columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    """The factors of `U @ diag(S) @ Vh`, with falling singular values."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def _diverged(name: str) -> str:
    return f"{name}: the factorisation did not converge. Check the matrix for NaN and infinities."


def _values_spec(a: Array) -> Spec:
    return (*a.shape[:-2], min(a.shape[-2:])), np.finfo(a.dtype).dtype


class _Eigh(Stacked):
    outputs = 2
    differentiable = is_guard = True

    def infer(self, a: Array, side: str) -> tuple[Spec, Spec]:
        return _values_spec(a), (a.shape, a.dtype)

    def compute(self, backend: Backend, out: Sequence[Array], a: Array, side: str) -> None:
        library.store(backend, out, library.call(backend, "eigh", _diverged("eigh"), a, side))

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return OUTPUT, OUTPUT - 1

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        if 0 in inputs[0].shape:
            return [None]
        w, v = saved[OUTPUT], saved[OUTPUT - 1]
        if 1 in g:
            of_v = conj_of(g[1])
            used = in_use(g[0], [of_v]) if 0 in g else None
            turn, gaps = skew(product(adjoint(v), of_v)), as_row(w) - as_column(w)
            inner = rotation(turn, gaps, rounding(as_row(w), -1, w.shape[-1]), [of_v], used) * 0.5
            left = product(v, inner + select(eye_for(v), as_row(g[0]), 0) if 0 in g else inner)
        else:
            left = v * as_row(g[0])
        return [conj_of(onto_triangle(product(left, adjoint(v)), node.params["side"] == "L"))]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        (tangent,), w, v = tangents, saved[OUTPUT], saved[OUTPUT - 1]
        if 0 in v.shape:
            return [None, None]
        hermitian = from_lower(tangent if node.params["side"] == "L" else adjoint(tangent))
        inner, noise = product(adjoint(v), hermitian, v), rounding(as_row(w), -1, w.shape[-1])
        turn = over_gaps(select(eye_for(v), 0, inner), as_row(w) - as_column(w), noise)
        return [real_of(diagonal_of(inner)), product(v, turn)]


class _Eigenvalues(Stacked):
    """The eigenvalues alone, which cost less. A derivative needs the vectors."""

    is_guard = True

    def infer(self, a: Array, side: str) -> Spec:
        return _values_spec(a)

    def compute(self, backend: Backend, out: Array, a: Array, side: str) -> None:
        backend.xp.copyto(out, library.call(backend, "eigvalsh", _diverged("eigvalsh"), a, side))

    def composite(self, a: Tensor, side: str) -> Tensor:
        return eigh_op(a, side=side)[0]


class _SVD(Stacked):
    outputs = 3
    differentiable = is_guard = True

    def infer(self, a: Array, full: bool) -> tuple[Spec, Spec, Spec]:
        *batch, m, n = a.shape
        left, right = (m, n) if full else (min(m, n),) * 2
        return ((*batch, m, left), a.dtype), _values_spec(a), ((*batch, right, n), a.dtype)

    def compute(self, backend: Backend, out: Sequence[Array], a: Array, full: bool) -> None:
        library.store(backend, out, library.call(backend, "svd", _diverged("svd"), a, full))

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return OUTPUT, OUTPUT - 1, OUTPUT - 2

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        if 0 in inputs[0].shape:
            return [None]
        s = saved[OUTPUT - 1]
        k = s.shape[-1]
        u, of_u = leading_columns(saved[OUTPUT], conj_of(g[0]) if 0 in g else None, k)
        v, of_v = leading_columns(adjoint(saved[OUTPUT - 2]), g[2].mT if 2 in g else None, k)
        cotangents = [cotangent for cotangent in (of_u, of_v) if cotangent is not None]
        if not cotangents:
            return [conj_of(product(u * as_row(g[1]), adjoint(v)))]

        noise = rounding(as_row(s), -1, max(inputs[0].shape[-2:]))
        used = in_use(g[1], cotangents) if 1 in g else None
        in_u = None if of_u is None else product(adjoint(u), of_u)
        in_v = None if of_v is None else product(adjoint(v), of_v)
        turn_u, turn_v = (0 if within is None else skew(within) for within in (in_u, in_v))
        # Turning both bases together is resisted by the gaps, and against each other by the sums.
        together = rotation(turn_u + turn_v, as_row(s) - as_column(s), noise, cotangents, used)
        against = rotation(turn_u - turn_v, as_row(s) + as_column(s), noise, cotangents, used)
        inner = (together + against) * 0.5
        left = product(u, inner + select(eye_for(inner), as_row(g[1]), 0) if 1 in g else inner)

        def outside(basis: Any, cotangent: Any, within: Any) -> Any:
            is_used = largest(cotangent, -2) != 0 if used is None else used
            return quotient(cotangent - product(basis, within), as_row(s), noise, is_used)

        if of_u is not None and u.shape[-2] > k:
            left = left + outside(u, of_u, in_u)
        part = product(left, adjoint(v))
        if of_v is not None and v.shape[-2] > k:
            part = part + product(u, adjoint(outside(v, of_v, in_v)))
        return [conj_of(part)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        (tangent,), s = tangents, saved[OUTPUT - 1]
        if 0 in tangent.shape:
            return [None, None, None]
        bases = saved[OUTPUT], adjoint(saved[OUTPUT - 2])
        u, v = (basis[..., : s.shape[-1]] for basis in bases)
        inner, row, column = product(adjoint(u), tangent, v), as_row(s), as_column(s)
        noise = rounding(row, -1, max(tangent.shape[-2:]))
        together = over_gaps(select(eye_for(inner), 0, inner + adjoint(inner)), row - column, noise)
        against = over_gaps(skew(inner), row + column, noise)
        of_u, of_v = product(u, (together + against) * 0.5), product(v, (together - against) * 0.5)
        if u.shape[-2] > u.shape[-1]:
            of_u = of_u + over_gaps(product(tangent, v) - product(u, inner), row, noise)
        if v.shape[-2] > v.shape[-1]:
            outside = product(adjoint(tangent), u) - product(v, adjoint(inner))
            of_v = of_v + over_gaps(outside, row, noise)
        of_u, of_v = map(with_extra_columns, bases, (of_u, of_v))
        return [of_u, real_of(diagonal_of(inner)), adjoint(of_v)]


class _SingularValues(Stacked):
    """The singular values alone, which cost less. A derivative needs the vectors."""

    is_guard = True

    def infer(self, a: Array) -> Spec:
        return _values_spec(a)

    def compute(self, backend: Backend, out: Array, a: Array) -> None:
        backend.xp.copyto(out, library.call(backend, "svd", _diverged("svdvals"), a, False, False))

    def composite(self, a: Tensor) -> Tensor:
        return svd_op(a, full=False)[1]


eigh_op = _Eigh("eigh")
eigenvalues_op = _Eigenvalues("eigvalsh")
svd_op = _SVD("svd")
singular_values_op = _SingularValues("svdvals")


def _side(name: str, UPLO: str) -> str:
    if UPLO not in ("L", "U", "l", "u"):
        raise ValueError(f'{name}: got UPLO={UPLO!r}, expected "L" or "U".')
    return UPLO.upper()


def general_form(name: str, data: Any, hermitian: bool) -> Tensor:
    """Return a stack of matrices. If `hermitian`, only their lower triangles count."""
    a = stack_of(name, data, square=hermitian)
    return from_lower(a) if hermitian else a


def eigh(a: Any, UPLO: str = "L") -> EighResult:
    """Return the rising eigenvalues and the eigenvectors of each Hermitian matrix.

    Only the triangle `UPLO` is read, so the whole gradient lies in it, as finite differences
    find. For a symmetric gradient, pass `(a + a.mT) / 2`.

    Repeated eigenvalues do no harm if the function leaves them and their vectors alone, or uses
    no eigenvalue and only the space that their vectors span. Otherwise the gradient is NaN, as it
    is for a function of a complex vector's phase. Use is judged by nonzero cotangents, and where
    those of both results are all zero, everything counts as used. So `v * f(w) @ v.T` can
    miss the term of a tie at which f is exactly 0, if that tie's own cotangents are exactly 0.

    Examples
    --------
    >>> ta.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues
    tensor([1., 3.])
    """
    return EighResult(*eigh_op(stack_of("eigh", a, square=True), side=_side("eigh", UPLO)))


def eigvalsh(a: Any, UPLO: str = "L") -> Tensor:
    """Return the rising eigenvalues of each Hermitian matrix; see `eigh`."""
    return eigenvalues_op(stack_of("eigvalsh", a, square=True), side=_side("eigvalsh", UPLO))


def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """Return the singular value decomposition `U, S, Vh` of each matrix.

    Repeated and zero singular values are treated as `eigh` treats repeated eigenvalues. The
    gradient is NaN if the function depends on which extra vectors `full_matrices` chose, and not
    just on the space that they span.

    Examples
    --------
    >>> ta.linalg.svd([[0.0, 2.0], [3.0, 0.0]]).S
    tensor([3., 2.])
    """
    a = general_form("svd", a, hermitian)
    return SVDResult(*svd_op(a, full=bool(full_matrices))) if compute_uv else singular_values_op(a)


def svdvals(x: Any, /) -> Tensor:
    """Return the falling singular values of each matrix."""
    return singular_values_op(stack_of("svdvals", x))
