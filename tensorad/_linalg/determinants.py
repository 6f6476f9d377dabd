"""Determinants. The derivatives of `det` are polynomials, and are right at singular matrices."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT, Spec
from tensorad._core.tensor import Tensor
from tensorad._linalg import library
from tensorad._linalg.matrices import as_column, as_factor, eye_for
from tensorad._linalg.operands import stack_of
from tensorad._linalg.systems import factors_for, solve_op
from tensorad._ops.elementwise import select
from tensorad._ops.families import Stacked, total
from tensorad._ops.pointwise import cast, conj_of, real_of, scale, summed
from tensorad._ops.views import expanded, reshaped

_MATRIX_AXES = (-2, -1)


class SlogdetResult(NamedTuple):
    """The determinant is `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


def _determinant(backend: Backend, a: Array, factors: Sequence[Array] = ()) -> Array:
    sign, logarithm = library.slogdet(backend, a, factors)
    return sign * backend.xp.exp(logarithm)


def _cofactors_by_svd(backend: Backend, a: Array, direction: Array | None = None) -> Array:
    """Return the cofactors of `a`, or their derivative along `direction`, at any rank.

    In the singular vectors' bases `a` is diagonal, and its minors are products of singular values.
    """
    xp, n = backend.xp, a.shape[-1]
    is_finite = xp.isfinite(a).all(axis=_MATRIX_AXES, keepdims=True)
    failure = "det: the SVD behind its derivative did not converge. Rescale the matrix."
    u, s, vh = library.call(backend, "svd", failure, xp.where(is_finite, a, 0))
    phase = (library.slogdet(backend, u, ())[0] * library.slogdet(backend, vh, ())[0])[..., None]
    if a.dtype.kind == "c":
        u, vh = xp.conjugate(u), xp.conjugate(vh)
    zeros, logs = (s == 0) * 1, xp.log(xp.where(s == 0, 1, s))
    other_zeros = zeros.sum(axis=-1, keepdims=True) - zeros
    other_logs = logs.sum(axis=-1, keepdims=True) - logs
    if direction is None:
        left = u * xp.where(other_zeros == 0, xp.exp(other_logs), 0)[..., None, :]
    else:
        eye = xp.arange(n)[:, None] == xp.arange(n)
        is_zero = eye | (other_zeros[..., None] != zeros[..., None, :])
        minors = xp.where(is_zero, 0, xp.exp(other_logs[..., None] - logs[..., None, :]))
        turned = xp.matmul(xp.matmul(vh, direction.swapaxes(-1, -2)), u)
        diagonal = xp.where(eye, turned, 0).sum(axis=-2, keepdims=True)
        traces = (minors * diagonal).sum(axis=-1, keepdims=True)
        left = xp.matmul(u, xp.where(eye, traces, -minors * turned))
    return xp.where(is_finite, xp.matmul(left, vh) * phase[..., None], np.nan)


def _balanced_cofactors(backend: Backend, a: Array) -> Array:
    """Scale the rows and columns first, or the SVD would lose those that are small."""
    xp = backend.xp
    logs: Array = 0
    for axis in _MATRIX_AXES:
        sizes = abs(a).max(axis=axis, keepdims=True)
        sizes = xp.where(sizes == 0, 1, sizes)
        a, own = a / sizes, xp.log(sizes)
        logs = logs + (own.sum(axis=_MATRIX_AXES, keepdims=True) - own)
    cofactors = _cofactors_by_svd(backend, a)
    return xp.where(cofactors == 0, 0, cofactors * xp.exp(logs))


def _paired(tangent: Any, gradient: Any) -> Any:
    """Return the sum of the products of the elements of each two matrices."""
    return summed(scale(tangent, gradient), (tangent.ndim - 2, tangent.ndim - 1), keepdims=False)


class _OfMatrix(Stacked):
    """A function of a stack of square matrices, whose LU factors may follow it."""

    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return range(len(tracked))


class _Determinant(_OfMatrix):
    def infer(self, a: Array, *factors: Array) -> Spec:
        return a.shape[:-2], a.dtype

    def compute(self, backend: Backend, out: Array, a: Array, *factors: Array) -> None:
        backend.xp.copyto(out, _determinant(backend, a, factors))

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [scale(as_factor(g), cofactors_op(*saved.values()))]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return _paired(tangents[0], cofactors_op(*saved.values()))


class _Cofactors(_OfMatrix):
    """The gradient of the determinant."""

    def infer(self, a: Array, *factors: Array) -> Spec:
        return a.shape, a.dtype

    def compute(self, backend: Backend, out: Array, a: Array, *factors: Array) -> None:
        if not a.size:
            return
        xp, limits, n = backend.xp, np.finfo(a.dtype), a.shape[-1]
        eye = xp.broadcast_to((xp.arange(n)[:, None] == xp.arange(n)).astype(a.dtype), a.shape)
        with np.errstate(all="ignore"):
            with suppress(LinAlgError):  # det(a) * inv(a).mT is quicker, where it is accurate
                library.solve(backend, out, a, eye, factors, transposed=True, caller="det")
                value = _determinant(backend, a, factors)
                condition = abs(a).max(axis=_MATRIX_AXES) * abs(out).max(axis=_MATRIX_AXES)
                in_range = (abs(value) > float(limits.tiny)) & (abs(value) < float(limits.max))
                if (in_range & (condition < float(limits.eps) ** -0.5)).all():
                    xp.multiply(out, value[..., None, None], out=out)
                    return
            xp.copyto(out, _balanced_cofactors(backend, a))

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [curvature_op(saved[0], g)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return curvature_op(saved[0], tangents[0])


class _Curvature(Stacked):
    """The Hessian of the determinant at operand 0, times operand 1."""

    differentiable = True

    def infer(self, a: Array, direction: Array) -> Spec:
        return a.shape, a.dtype

    def compute(self, backend: Backend, out: Array, a: Array, direction: Array) -> None:
        if a.size:
            with np.errstate(all="ignore"):
                backend.xp.copyto(out, _cofactors_by_svd(backend, a, direction))

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (0, 1) if tracked[0] else (0,)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [inputs[0] and self._along(saved[0], saved[1], g), inputs[1] and self(saved[0], g)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        of_a, of_direction = tangents
        return total(
            None if of_a is None else self._along(saved[0], saved[1], of_a),
            None if of_direction is None else self(saved[0], of_direction),
        )

    def _along(self, a: Any, direction: Any, g: Any) -> Any:
        """The determinant is linear in each row, so its derivative along `g` is the sum of the
        determinants in which one row is taken from `g`."""
        row = as_column(eye_for(a))
        shape = (*a.shape[:-2], 1, *a.shape[-2:])
        a, direction, g = (reshaped(x, shape) for x in (a, direction, g))
        terms = self(select(row, g, a), select(row, 0, direction))
        return summed(select(row, 0, terms), (len(shape) - 3,), keepdims=False)


class _Slogdet(_OfMatrix):
    outputs = 2

    def infer(self, a: Array, *factors: Array) -> tuple[Spec, Spec]:
        return (a.shape[:-2], a.dtype), (a.shape[:-2], np.finfo(a.dtype).dtype)

    def compute(self, backend: Backend, out: Sequence[Array], a: Array, *factors: Array) -> None:
        library.store(backend, out, library.slogdet(backend, a, factors))

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return *range(len(tracked)), OUTPUT

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        a, *factors, sign = saved.values()
        weights = [cast(g[1], a.dtype)] if 1 in g else []
        if 0 in g and a.dtype.kind == "c":
            turn = g[0] * sign
            weights.append((turn - conj_of(turn)) * 0.5)
        if not weights:
            return [None]
        return [scale(as_factor(total(*weights)), self._gradient(a, factors))]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        a, *factors, sign = saved.values()
        rate = _paired(tangents[0], self._gradient(a, factors))
        return [(rate - conj_of(rate)) * 0.5 * sign if a.dtype.kind == "c" else None, real_of(rate)]

    @staticmethod
    def _gradient(a: Any, factors: Sequence[Any]) -> Any:
        eye = expanded(eye_for(a, a.dtype), a.shape)
        return solve_op(a, eye, *factors, transposed=True, caller="the gradient of slogdet")


det_op = _Determinant("det")
cofactors_op = _Cofactors("cofactors")
curvature_op = _Curvature("det_curvature")
slogdet_op = _Slogdet("slogdet")


def det(a: Any) -> Tensor:
    """Return the determinant of each matrix. Its derivatives are right at singular matrices too.

    Examples
    --------
    >>> ta.grad(ta.linalg.det)(np.diag([0.0, 1.0]))
    tensor([[1., 0.],
            [0., 0.]])
    """
    a = stack_of("det", a, square=True)
    return det_op(a, *factors_for(a))


def slogdet(a: Any) -> SlogdetResult:
    """Return the sign of each determinant and the logarithm of its size.

    A singular matrix gives 0 and -inf, and its gradient raises `LinAlgError`.

    Examples
    --------
    >>> ta.linalg.slogdet([[0.0, 1.0], [1.0, 0.0]])
    SlogdetResult(sign=tensor(-1.), logabsdet=tensor(0.))
    """
    a = stack_of("slogdet", a, square=True)
    return SlogdetResult(*slogdet_op(a, *factors_for(a)))
