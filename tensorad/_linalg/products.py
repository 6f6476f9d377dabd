"""NumPy's named products."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor
from tensorad._linalg.contraction import contract
from tensorad._linalg.matrices import as_column, as_row
from tensorad._linalg.operands import promoted
from tensorad._ops.matmul import matmul
from tensorad._ops.pointwise import broadcast_shapes, conj_of
from tensorad._ops.shape import moveaxis, one_axis, several_axes, stack
from tensorad._ops.views import reshaped


def _over(name: str, a: Tensor, b: Tensor, left: Sequence[int], right: Sequence[int]) -> Tensor:
    """Sum the products over the axes `left` of `a` and `right` of `b`."""
    if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        raise ValueError(
            f"{name}: shapes {a.shape} and {b.shape} do not align: the axes {tuple(left)} of the "
            f"first must have the sizes of the axes {tuple(right)} of the second."
        )
    shared = dict(zip(right, left))
    first = tuple(range(a.ndim))
    second = tuple([shared.get(axis, a.ndim + axis) for axis in range(b.ndim)])
    return contract((a, b), (first, second), tuple([n for n in first + second if n not in left]))


@numpy_function
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    """Return the sum of products over the last `axes` axes of `a` and the first of `b`.

    `axes` may also be a pair that lists the axes of each.

    Examples
    --------
    >>> ta.tensordot(ta.ones((2, 3)), ta.ones((2, 3)))
    tensor(6.)
    """
    a, b = promoted("tensordot", a, b)
    if not np.iterable(axes):
        axes = range(-operator.index(axes), 0), range(axes)
    if len(axes) != 2:
        raise ValueError(f"tensordot: got axes={axes!r}, expected an integer or a pair.")
    left, right = (several_axes("tensordot", part, x.ndim) for part, x in zip(axes, (a, b)))
    return _over("tensordot", a, b, left, right)


@numpy_function
def dot(a: Any, b: Any) -> Tensor:
    """Return the sum of products over the last axis of `a` and the last but one of `b`.

    Examples
    --------
    >>> ta.dot([1.0, 2.0], [3.0, 4.0])
    tensor(11.)
    """
    a, b = promoted("dot", a, b)
    if not a.shape or not b.shape:
        return a * b
    axis = max(b.ndim - 2, 0)
    if axis == 0 and a.shape[-1] == len(b):
        return matmul(a, b)
    return _over("dot", a, b, [a.ndim - 1], [axis])


@numpy_function
def inner(a: Any, b: Any, /) -> Tensor:
    """Return the sum of products over the last axes of `a` and `b`."""
    a, b = promoted("inner", a, b)
    return _over("inner", a, b, [a.ndim - 1], [b.ndim - 1]) if a.shape and b.shape else a * b


@numpy_function
def vdot(a: Any, b: Any, /) -> Tensor:
    """Return the dot product of the flattened arrays, conjugating the first."""
    a, b = promoted("vdot", a, b)
    return _over("vdot", reshaped(conj_of(a), (a.size,)), reshaped(b, (b.size,)), [0], [0])


@numpy_function
def outer(a: Any, b: Any) -> Tensor:
    """Return the matrix of the products of each element of `a` with each element of `b`."""
    a, b = promoted("outer", a, b)
    return reshaped(a, (a.size, 1)) * reshaped(b, (b.size,))


@numpy_function
def kron(a: Any, b: Any) -> Tensor:
    """Return the Kronecker product: a block `a[i, j] * b` for each element of `a`."""
    a, b = promoted("kron", a, b)
    pairs = list(zip((1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape))
    a = reshaped(a, tuple([size for m, _ in pairs for size in (m, 1)]))
    b = reshaped(b, tuple([size for _, n in pairs for size in (1, n)]))
    return reshaped(a * b, tuple([m * n for m, n in pairs]))


def _batch(name: str, a: Tensor, b: Tensor, left: int, right: int) -> tuple[int, ...]:
    """Check stacks whose items have `left` and `right` axes, and return their common shape."""
    if a.ndim < left or b.ndim < right or a.shape[-1] != b.shape[-right]:
        items = (
            "(..., m, n)" if left == 2 else "(..., n)",
            "(..., n, m)" if right == 2 else "(..., n)",
        )
        raise ValueError(
            f"{name}: got shapes {a.shape} and {b.shape}, expected {items[0]} and {items[1]}."
        )
    return broadcast_shapes(name, [a.shape[:-left], b.shape[:-right]])


@numpy_function
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """Return the dot products of the vectors along `axis`, conjugating the first."""
    a, b = promoted("vecdot", x1, x2)
    if axis != -1:
        a, b = (moveaxis(x, one_axis("vecdot", axis, x.ndim), -1) for x in (a, b))
    batch = _batch("vecdot", a, b, 1, 1)
    return reshaped(matmul(as_row(conj_of(a)), b if b.ndim == 1 else as_column(b)), batch)


@numpy_function
def matvec(x1: Any, x2: Any, /) -> Tensor:
    """Return each matrix of `x1` times its vector in `x2`."""
    a, b = promoted("matvec", x1, x2)
    batch = _batch("matvec", a, b, 2, 1)
    result = matmul(b, a.mT) if a.ndim == 2 else matmul(a, as_column(b))
    return reshaped(result, (*batch, a.shape[-2]))


@numpy_function
def vecmat(x1: Any, x2: Any, /) -> Tensor:
    """Return each vector of `x1`, conjugated, times its matrix in `x2`."""
    a, b = promoted("vecmat", x1, x2)
    batch = _batch("vecmat", a, b, 1, 2)
    return reshaped(matmul(as_row(conj_of(a)), b), (*batch, b.shape[-1]))


@numpy_function
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    """Return the cross products of vectors of length 3.

    Examples
    --------
    >>> ta.cross([1, 0, 0], [0, 1, 0])
    tensor([0, 0, 1])
    """
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = promoted("cross", a, b)
    u, v = (moveaxis(x, one_axis("cross", at, x.ndim), 0) for x, at in ((a, axisa), (b, axisb)))
    if len(u) != 3 or len(v) != 3:
        raise ValueError(
            f"cross: got vectors of lengths {len(u)} and {len(v)}, expected 3. Give vectors in "
            "the plane a third component of zero."
        )
    ndim = len(broadcast_shapes("cross", [u.shape[1:], v.shape[1:]])) + 1
    p, q = list(u), list(v)
    parts = [p[i] * q[j] - p[j] * q[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(parts, one_axis("cross", axisc, ndim))


def multi_dot(arrays: Sequence[Any]) -> Tensor:
    """Return the product of a chain of matrices, in a cheap order. Either end may be a vector."""
    if len(arrays) < 2:
        raise ValueError(f"multi_dot: got {len(arrays)} array(s), expected at least two.")
    if len(arrays) == 2:
        return dot(*arrays)
    first, *middle, last = chain = promoted("multi_dot", *arrays)
    shapes = ", ".join(str(x.shape) for x in chain)
    if not {first.ndim, last.ndim} <= {1, 2} or any(x.ndim != 2 for x in middle):
        raise LinAlgError(f"multi_dot: got shapes {shapes}, expected matrices, or end vectors.")
    if any(a.shape[-1] != len(b) for a, b in pairwise(chain)):
        raise ValueError(f"multi_dot: shapes {shapes} do not align.")
    labels: list[tuple[int, ...]] = [(n, n + 1) for n in range(len(chain))]
    labels[0], labels[-1] = labels[0][-first.ndim :], labels[-1][: last.ndim]
    return contract(chain, labels, labels[0][:-1] + labels[-1][1:])
