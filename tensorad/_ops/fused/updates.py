"""The optimizers' steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Array, Backend
from tensorad._core.tensor import Tensor
from tensorad._ops.elementwise import sqrt
from tensorad._ops.fused.base import Fused, empty_like
from tensorad._ops.fused.grids import (
    by_elements,
    launch,
    require,
)
from tensorad._ops.pointwise import cast

# One Adam step. `step` (counting this one) and `rate` are 0-d float64 arrays, so that they live
# on the device and a replay reads them anew. It gives the new parameter and both new moments.


def _adam(
    param: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    step: Tensor,
    rate: Tensor,
    *,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> Any:
    if weight_decay:
        grad = grad + weight_decay * param
    mean = beta1 * mean + (1 - beta1) * grad
    square = beta2 * square + (1 - beta2) * grad * grad
    stride = cast(rate / (1 - beta1**step), param.dtype)
    unbias = cast(1 / sqrt(1 - beta2**step), param.dtype)
    return param - stride * (mean / (sqrt(square) * unbias + eps)), mean, square


@lru_cache(maxsize=64)
def _factors(dtype: np.dtype, *numbers: float) -> list[np.ndarray]:
    """Return numbers as 0-d arrays, which a ufunc takes in two thirds of the time."""
    return [np.array(number, dtype) for number in numbers]


def _adam_numpy(
    param: Array,
    grad: Array,
    mean: Array,
    square: Array,
    step: Array,
    rate: Array,
    *,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> list[Array]:
    """Return the new parameter and both new moments."""
    count = float(step)
    keep1, take1, keep2, take2, floor, unbias, stride = _factors(
        param.dtype,
        beta1,
        1 - beta1,
        beta2,
        1 - beta2,
        eps,
        1 / math.sqrt(1 - beta2**count),
        float(rate) / (1 - beta1**count),
    )
    work = new_mean = new_square = None  # NumPy makes small ones, but gives a scalar for 0-d
    if param.size >= CPU.small or not param.ndim:
        work, new_mean, new_square = empty_like(param), empty_like(param), empty_like(param)
    if weight_decay:
        grad = np.add(grad, np.multiply(param, weight_decay, work), empty_like(param))
    work = np.multiply(grad, take1, work)
    new_mean = np.multiply(mean, keep1, new_mean)
    new_mean += work
    np.multiply(grad, take2, work)
    work *= grad
    new_square = np.multiply(square, keep2, new_square)
    new_square += work
    np.sqrt(new_square, work)
    work *= unbias
    work += floor
    np.divide(new_mean, work, work)
    work *= stride
    return [np.subtract(param, work, work), new_mean, new_square]


def _adam_cuda(
    backend: Backend,
    out: Sequence[Array],
    param: Array,
    grad: Array,
    mean: Array,
    square: Array,
    step: Array,
    rate: Array,
    *,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    """Write the new parameter and both new moments."""
    arrays = (*out, param, grad, mean, square)
    require("adam", param.shape, *arrays)
    require("adam", (), step, rate)
    launch(
        backend,
        "adam.cu",
        "adam",
        param.dtype,
        *by_elements(param.size),
        *arrays,
        step,
        rate,
        param.size,
        beta1,
        beta2,
        eps,
        weight_decay,
    )


adam = Fused(
    "adam",
    _adam,
    lambda param, *rest, **options: ((param.shape, param.dtype),) * 3,
    _adam_numpy,
    _adam_cuda,
    outputs=3,
    shares=(0, 2, 3),
)
