"""Linear systems and inverses."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import FLOAT64, DType
from tensorad._backend.protocol import Array, Backend
from tensorad._core.mode import current_mode
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT, Spec
from tensorad._core.protocols import whole_batch
from tensorad._core.tensor import Tensor
from tensorad._linalg import library
from tensorad._linalg.matrices import adjoint, as_column, eye_for, product, triangle
from tensorad._linalg.operands import check_stack, factorable, promoted, stack_of, tensors
from tensorad._ops.creation import as_tensor, copy_of
from tensorad._ops.families import Stacked, total
from tensorad._ops.pointwise import broadcast_shapes, cast
from tensorad._ops.views import expanded, permuted, reshaped

# A stack of smaller matrices is factorised again by one batched call in less time than a Python
# loop takes to reuse its factors.
_WORTH_A_LOOP = 32


class _LU(Stacked):
    """Packed LU factors and pivots. An op that takes them takes the matrix too, and its
    derivative in the matrix accounts for them."""

    outputs = 2

    def infer(self, a: Array, dtype: DType) -> tuple[Spec, Spec]:
        return (a.shape, dtype), (a.shape[:-1], np.dtype(np.int32))

    def compute(self, backend: Backend, out: Sequence[Array], a: Array, dtype: DType) -> None:
        library.lu_factor(backend, out[0], out[1], a)


lu_op = _LU("lu")


def factors_for(a: Tensor, *others: Tensor) -> Sequence[Tensor]:
    """Return the LU factors of `a` if a backward pass would gain from them, else nothing."""
    if not a.size or (a.ndim > 2 and a.shape[-1] < _WORTH_A_LOOP):
        return ()
    if not current_mode().grad or not any(x._has_derivative() for x in (a, *others)):
        return ()
    # NumPy factorises in double precision, and a value should not depend on being differentiated.
    return lu_op(a, dtype=np.promote_types(a.dtype, FLOAT64) if a._backend is CPU else a.dtype)


class _Solver(Stacked):
    """x with `m @ x = b` for equal stacks, where m is a part or the transpose of operand 0."""

    differentiable = is_guard = True

    def infer(self, a: Array, b: Array, *factors: Array, **how: Any) -> Spec:
        return b.shape, b.dtype

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return 0, *range(2, len(tracked)), *([OUTPUT] if tracked[0] else [])

    def matrix(self, a: Any, **how: Any) -> Any:
        """Return the tangent of m, given that of operand 0."""
        raise NotImplementedError

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        of_a, side, *others = tangents
        if of_a is not None:
            side = total(side, product(-self.matrix(of_a, **node.params), saved[OUTPUT]))
        return self(saved[0], side, *[saved[2 + n] for n in range(len(others))], **node.params)

    def batch(self, size: int, operands: Sequence[Any], batched: Any, **params: Any) -> Any:
        """A matrix that all examples share is factorised once, with their sides as columns."""
        a, b, *factors = operands
        if batched[0]:
            return super().batch(size, operands, batched, **params)
        *rows, k = b.shape[1:]
        axes = range(len(rows))
        columns = permuted(b, [*[1 + axis for axis in axes], 0, b.ndim - 1])
        x = self(a, reshaped(columns, (*rows, size * k)), *factors, **params)
        return permuted(reshaped(x, columns.shape), [len(rows), *axes, b.ndim - 1])


class _Solve(_Solver):
    """Solves with `a`, or with `a.mT` if `transposed`. The factors of `a` may follow `b`."""

    def compute(
        self, backend: Backend, out: Array, a: Array, b: Array, *factors: Array, **how: Any
    ) -> None:
        library.solve(backend, out, a, b, factors, **how)

    def matrix(self, a: Any, **how: Any) -> Any:
        return a.mT if how["transposed"] else a

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        transposed, caller = node.params["transposed"], node.params["caller"]
        factors = [saved[position] for position in range(2, len(inputs))]
        part = self(saved[0], g, *factors, transposed=not transposed, caller=caller)
        if inputs[0] is None:
            return [None, part]
        left, right = (saved[OUTPUT], part) if transposed else (part, saved[OUTPUT])
        return [product(-left, right.mT), part]


class _SolveTriangular(_Solver):
    """Solves with one triangle of `a`."""

    def compute(self, backend: Backend, out: Array, a: Array, b: Array, **how: Any) -> None:
        library.solve_triangular(backend, out, a, b, **how)

    def matrix(self, a: Any, **how: Any) -> Any:
        return triangle(a, how["lower"], -int(how["unit"]) if how["lower"] else int(how["unit"]))

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        part = self(saved[0].mT, g, **{**node.params, "lower": not node.params["lower"]})
        return [inputs[0] and self.matrix(product(-part, saved[OUTPUT].mT), **node.params), part]


class _Inverse(Stacked):
    differentiable = is_guard = True

    def infer(self, a: Array) -> Spec:
        return a.shape, a.dtype

    def compute(self, backend: Backend, out: Array, a: Array) -> None:
        backend.xp.copyto(out, library.call(backend, "inv", library.singular("inv"), a))

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (OUTPUT,)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        transposed = saved[OUTPUT].mT
        return [-product(transposed, g, transposed)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return -product(saved[OUTPUT], tangents[0], saved[OUTPUT])


solve_op = _Solve("solve")
triangular_op = _SolveTriangular("solve_triangular")
inverse_op = _Inverse("inv")


def _solved(name: str, a: Tensor, b: Tensor, solver: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Apply a solver of equal stacks to a vector, or to stacks that broadcast."""
    n = a.shape[-1]
    if not b.shape or b.shape[-min(b.ndim, 2)] != n:
        raise ValueError(
            f"{name}: a has shape {a.shape} and b has shape {b.shape}, but b must have shape "
            f"({n},) or (..., {n}, k). For a stack of vectors, pass b[..., None]."
        )
    a, b = promoted(name, factorable(name, a), factorable(name, b))
    if b.ndim == 1:
        return reshaped(_solved(name, a, as_column(b), solver), a.shape[:-1])
    batch, k = broadcast_shapes(name, [a.shape[:-2], b.shape[:-2]]), b.shape[-1]
    if not batch or prod(a.shape[:-2]) != 1:
        return solver(expanded(a, (*batch, n, n)), expanded(b, (*batch, n, k)))
    # One matrix is factorised once, with every right-hand side as a column.
    columns = permuted(reshaped(b, (prod(batch), n, k)), (1, 0, 2))
    x = solver(reshaped(a, (n, n)), reshaped(columns, (n, prod(batch) * k)))
    return reshaped(permuted(reshaped(x, (n, prod(batch), k)), (1, 0, 2)), (*batch, n, k))


def solve(a: Any, b: Any) -> Tensor:
    """Return the solution x of `a @ x = b`.

    `b` is one vector if it has one axis, and else a stack of matrices. The backward pass reuses
    the LU factors. A singular matrix raises `LinAlgError`.

    Examples
    --------
    >>> ta.linalg.solve([[2.0, 0.0], [1.0, 4.0]], [2.0, 9.0])
    tensor([1., 2.])
    """

    def solver(a: Tensor, b: Tensor) -> Tensor:
        return solve_op(a, b, *factors_for(a, b), transposed=False, caller="solve")

    a, b = tensors("solve", a, b)
    check_stack("solve", a, square=True)
    return _solved("solve", a, b, solver)


def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = False,
) -> Tensor:
    """Return the solution x of `a @ x = b` for a triangular `a`, with SciPy's arguments.

    What is not read (the other triangle, and a unit diagonal) has gradient zero. `b` is never
    overwritten. `check_finite` is off by default, since it makes the host wait for the device.

    Examples
    --------
    >>> ta.linalg.solve_triangular([[2.0, 0.0], [1.0, 4.0]], [2.0, 9.0], lower=True)
    tensor([1., 2.])
    """
    name = "solve_triangular"
    a, b = tensors(name, a, b)
    check_stack(name, a, square=True, error=ValueError)
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f'{name}: got trans={trans!r}, expected 0, 1, 2, "N", "T" or "C".')
    if check_finite and not all(whole_batch(abs(x) < np.inf).all() for x in (a, b)):
        raise ValueError(f"{name}: check_finite found an infinity or a NaN in a or b.")
    if trans not in (0, "N"):
        a, lower = a.mT if trans in (1, "T") else adjoint(a), not lower
    how = {"lower": bool(lower), "unit": bool(unit_diagonal), "caller": name}
    dtype = np.result_type(a.dtype, b.dtype, np.float32)
    return _solved(name, cast(a, dtype), cast(b, dtype), lambda a, b: triangular_op(a, b, **how))


def inv(a: Any) -> Tensor:
    """Return the inverse of each matrix, or raise `LinAlgError` if one is singular.

    Examples
    --------
    >>> ta.linalg.inv([[2.0, 0.0], [0.0, 4.0]])
    tensor([[0.5 , 0.  ],
            [0.  , 0.25]])
    """
    return inverse_op(stack_of("inv", a, square=True))


def matrix_power(a: Any, n: int) -> Tensor:
    """Return each matrix raised to the integer power `n`, which may be negative."""
    a = as_tensor("matrix_power", a)
    check_stack("matrix_power", a, square=True)
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"matrix_power: got the exponent {n!r}, expected an integer.") from None
    if n == 0:
        return copy_of(expanded(eye_for(a, a.dtype), a.shape))
    result = base = inv(a) if n < 0 else a
    for bit in f"{abs(n):b}"[1:]:
        result = product(result, result, base) if bit == "1" else product(result, result)
    return result
