"""Softmax as functions."""

from __future__ import annotations

import warnings
from typing import Any

from tensorad._backend.dtypes import checked_dtype
from tensorad._core.frames import users_frame
from tensorad._core.op import Op
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor
from tensorad._ops.fused import softmax as fused
from tensorad._ops.pointwise import cast
from tensorad._ops.shape import one_axis
from tensorad._ops.views import reshaped
from tensorad.nn._arguments import at_least_single, floating_operands

__all__ = ["log_softmax", "softmax", "softmin"]


def _normalized(
    name: str, op: Op, input: Any, dim: int | None, dtype: Any, negated: bool = False
) -> Tensor:
    if dtype is not None:
        input = cast(as_tensor(name, input), checked_dtype(name, dtype))
    (x,) = floating_operands(name, input)
    if dim is None:
        dim = 0 if x.ndim in (0, 1, 3) else 1
        message = f"{name}: got no dim, so it takes dim={dim} as PyTorch does. Pass dim=."
        warnings.warn(message, stacklevel=users_frame()[1])
    axes = (one_axis(name, dim, x.ndim or 1),)
    wide = at_least_single(reshaped(x, x.shape or (1,)))
    return cast(reshaped(op(-wide if negated else wide, axes=axes), x.shape), x.dtype)


def softmax(input: Any, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    """Return `exp(input) / sum(exp(input))` along the axis `dim`, without overflow.

    A row of minus infinities gives NaN, which reaches no derivative unless that row is used.
    With `dtype`, the input is converted first.

    Examples
    --------
    >>> F.softmax([[0.0, 0.0], [1000.0, -np.inf]], dim=-1)
    tensor([[0.5, 0.5],
            [1. , 0. ]])
    """
    return _normalized("softmax", fused.softmax, input, dim, dtype)


def softmin(input: Any, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    """Return `softmax(-input, dim)`."""
    return _normalized("softmin", fused.softmax, input, dim, dtype, negated=True)


def log_softmax(
    input: Any, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Tensor:
    """Return `log(softmax(input, dim))`, which stays finite where the softmax underflows.

    Examples
    --------
    >>> F.log_softmax([1000.0, 0.0], dim=0)
    tensor([    0., -1000.])
    """
    return _normalized("log_softmax", fused.log_softmax, input, dim, dtype)
