"""The functions whose form in `linalg` is the array API standard's, and not that of `ta`."""

from __future__ import annotations

from typing import Any

from tensorad._core.tensor import Tensor
from tensorad._linalg import diagonals, products
from tensorad._linalg.operands import tensors


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """Return the cross products of the vectors of length 3 along `axis`."""
    return products.cross(x1, x2, axis=axis)


def diagonal(x: Any, /, *, offset: int = 0) -> Tensor:
    """Return a read-only view of a diagonal of the last two axes."""
    return diagonals.diagonal(x, offset, -2, -1)


def outer(x1: Any, x2: Any, /) -> Tensor:
    """Return the outer product of two vectors."""
    a, b = tensors("outer", x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(
            f"outer: got shapes {a.shape} and {b.shape}, expected two vectors. ta.outer flattens."
        )
    return products.outer(a, b)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """Return the sum along a diagonal of the last two axes."""
    return diagonals.trace(x, offset, -2, -1, dtype)
