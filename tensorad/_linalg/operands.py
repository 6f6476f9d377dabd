"""The checks and conversions that the public functions share."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tensorad._backend.dtypes import FLOAT64
from tensorad._core.dispatch import common_backend
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor, convert
from tensorad._ops.pointwise import cast


def tensors(name: str, *operands: Any) -> list[Tensor]:
    """Return the operands as tensors on one device."""
    backend = common_backend(name, operands)
    return [convert(name, operand, None, backend) for operand in operands]


def promoted(name: str, *operands: Any) -> list[Tensor]:
    """Return the operands as tensors of one dtype on one device."""
    values = tensors(name, *operands)
    dtype = np.result_type(*[value.dtype for value in values])
    return [cast(value, dtype) for value in values]


def inexact(x: Tensor) -> Tensor:
    """Return `x` itself if it is floating or complex, else in float64."""
    return x if x.dtype.kind in "fc" else cast(x, FLOAT64)


def factorable(name: str, x: Tensor) -> Tensor:
    """Return `x` in a dtype that LAPACK has."""
    if x.dtype == np.float16:
        raise TypeError(f"{name}: float16 is not supported. Use .astype(ta.float32) first.")
    return inexact(x)


def check_stack(name: str, x: Tensor, square: bool, error: type[Exception] = LinAlgError) -> None:
    """Raise unless `x` is a matrix or a stack of them."""
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        expected = "(..., n, n)" if square else "(..., m, n)"
        raise error(f"{name}: got shape {x.shape}, expected matrices of shape {expected}.")


def stack_of(name: str, data: Any, square: bool = False) -> Tensor:
    """Return `data` as a stack of matrices that can be factorised."""
    x = as_tensor(name, data)
    check_stack(name, x, square)
    return factorable(name, x)
