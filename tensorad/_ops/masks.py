"""Where a mask is true. The count decides a shape, so a compiled function guards it."""

from __future__ import annotations

from typing import Any

from tensorad._backend.dtypes import BOOL, INDEX
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import apply
from tensorad._core.op import Spec
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor, zeros
from tensorad._ops.families import OneByOne
from tensorad._ops.pointwise import cast
from tensorad._ops.shape import stack

__all__ = ["argwhere", "flatnonzero", "nonzero"]


class _TruePlaces(OneByOne):
    """The flat positions of the `count` true elements of a mask."""

    def infer(self, mask: Array, count: int) -> Spec:
        return (count,), INDEX

    def compute(self, backend: Backend, out: Array, mask: Array, count: int) -> None:
        backend.xp.copyto(out, mask.ravel().nonzero()[0])


_true_places = _TruePlaces("true_places")


@numpy_function
def flatnonzero(x: Any, /) -> Tensor:
    """Return the positions of the nonzero elements in the flattened array."""
    mask = cast(as_tensor("flatnonzero", x), BOOL)
    return apply(_true_places, mask, count=int(mask.sum()))


@numpy_function
def nonzero(x: Any, /) -> tuple[Tensor, ...]:
    """Return the indices of the nonzero elements, one tensor for each axis.

    Examples
    --------
    >>> ta.nonzero([[0, 3], [4, 0]])
    (tensor([0, 1]), tensor([1, 0]))
    """
    x = as_tensor("nonzero", x)
    if not x.ndim:
        raise ValueError("nonzero: a 0-d array has no axis to give indices for. Reshape it first.")
    places, indices = flatnonzero(x), []
    for size in x.shape[:0:-1]:
        indices.append(places % max(size, 1))
        places = places // max(size, 1)
    return places, *reversed(indices)


@numpy_function
def argwhere(x: Any, /) -> Tensor:
    """Return the indices of the nonzero elements, one row for each."""
    x = as_tensor("argwhere", x)
    if not x.ndim:
        return zeros((int(bool(x)), 0), INDEX, device=x.device)
    return stack(nonzero(x), axis=1)
