"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import apply
from tensorad._core.node import Node
from tensorad._core.op import Spec
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor
from tensorad._ops.families import Bilinear, aligned
from tensorad._ops.pointwise import broadcast_shapes, cast, fit
from tensorad._ops.views import permuted, reshaped

__all__ = ["matmul"]


class _Matmul(Bilinear):
    """Stacks of matrices of one dtype: `a @ b`, or `a @ b.mT` if `transposed`.

    With `transposed`, a weight that is stored by output row gets its gradient in that order too.
    """

    def infer(self, a: Array, b: Array, transposed: bool) -> Spec:
        batch = broadcast_shapes("matmul", [a.shape[:-2], b.shape[:-2]])
        return (*batch, a.shape[-2], b.shape[-2 if transposed else -1]), a.dtype

    def compute(self, backend: Backend, out: Array, a: Array, b: Array, transposed: bool) -> None:
        b = b.swapaxes(-1, -2) if transposed else b
        if backend.xp is np and a.shape[-1] == 1:  # NumPy's matmul has only a slow loop for it
            np.multiply(a, b, out=out)
        else:
            backend.matmul(out, a, b)

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        a, b = operands
        if backend is CPU and a.ndim == b.ndim == 2:
            return self.of_matrices(a, b.T if params["transposed"] else b)
        return super().evaluate(backend, *operands, **params)

    def of_matrices(self, a: Array, b: Array) -> Array:
        """Return the product of two NumPy matrices."""
        if len(a) * b.shape[1] < CPU.small:
            # `dot` is quicker, but skips a zero scalar factor even where that gives NaN.
            return a.dot(b) if a.size > 1 < b.size else a @ b
        out = CPU.empty((len(a), b.shape[1]), a.dtype)
        self.compute(CPU, out, a, b, False)
        return out

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        transposed = node.params["transposed"]
        parts: list[Any] = [None, None]
        if inputs[0] is not None:
            parts[0] = self(g, saved[1], transposed=not transposed)
        if inputs[1] is not None:
            left, right = (g, saved[0]) if transposed else (saved[0], g)
            parts[1] = self(left.mT, right, transposed=False)
        if len(node.shape) == 2:
            return parts
        return [source and fit(part, source) for source, part in zip(inputs, parts)]

    def batch(self, size: int, operands: Sequence[Any], batched: Any, transposed: bool) -> Any:
        """A matrix that all examples share multiplies them in one product."""
        a, b = operands
        if not batched[1] and b.ndim == 2:
            return times_matrix(a, b, transposed)
        if not batched[0] and a.ndim == 2 and b.ndim == 3 and (transposed or b.shape[2] == 1):
            rows = b if transposed else reshaped(b, (size, 1, b.shape[1]))
            return permuted(times_matrix(rows, a, True), (0, 2, 1))
        return self(*aligned(operands, batched), transposed=transposed)


matmul_op = _Matmul("matmul")


def times_matrix(a: Tensor, matrix: Tensor, transposed: bool) -> Tensor:
    """Multiply the last axis of `a` by one matrix, as a single product whatever `a`'s rank."""
    if a.ndim == 2:
        return apply(matmul_op, a, matrix, transposed=transposed)
    rows = reshaped(a, (prod(a.shape[:-1]), a.shape[-1]))
    product = apply(matmul_op, rows, matrix, transposed=transposed)
    return reshaped(product, (*a.shape[:-1], product.shape[-1]))


@numpy_function
def matmul(a: Any, b: Any, /) -> Tensor:
    """Return the matrix product, with NumPy's rules for vectors and stacks.

    Examples
    --------
    >>> ta.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0])
    tensor([3., 7.])
    """
    a = as_tensor("matmul", a, b)
    b = as_tensor("matmul", b, a)
    left, right = a.shape, b.shape
    if not left or not right:
        raise ValueError(f"matmul: got shapes {left} and {right}. Use * to multiply by a scalar.")
    inner = right[-2] if len(right) > 1 else right[0]
    if left[-1] != inner:
        raise ValueError(f"matmul: shapes {left} and {right} do not align: {left[-1]} != {inner}.")
    if a.dtype != b.dtype:
        dtype = np.promote_types(a.dtype, b.dtype)
        a, b = cast(a, dtype), cast(b, dtype)
    if len(right) == 1:
        return reshaped(times_matrix(a, reshaped(b, (1, inner)), True), left[:-1])
    if len(right) == 2:
        return times_matrix(a, b, False)
    if len(left) > 1:
        return apply(matmul_op, a, b, transposed=False)
    product = apply(matmul_op, reshaped(a, (1, inner)), b, transposed=False)
    return reshaped(product, (*right[:-2], right[-1]))
