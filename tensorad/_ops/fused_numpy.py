"""Each fused op as a few NumPy calls, for eager mode on the CPU.

They do the arithmetic of the composite forms in the same order, with few temporaries.
"""

import math
from functools import lru_cache

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Array
from tensorad._ops.pointwise import mend_zero_products


def _like(x: Array) -> Array:
    return np.empty(x.shape, x.dtype) if x.size < CPU.small else CPU.empty(x.shape, x.dtype)


def _shifted(logits: Array) -> Array:
    return np.subtract(logits, np.maximum.reduce(logits, 1, keepdims=True), _like(logits))


def _places(logits: Array, labels: Array) -> Array:
    """Return where each row's label lies in the flattened logits."""
    return np.arange(0, logits.size, logits.shape[1]) + labels


def _scaled(x: Array, like: Array) -> Array:
    """Return `scale(x, like)`, which has the shape and dtype of `like`."""
    out = np.multiply(x, like, None if like.size < CPU.small else _like(like))
    mend_zero_products(np, x, like, out)
    return out


def cross_entropy(logits: Array, labels: Array) -> Array:
    """Return the loss of each row of `logits`."""
    shifted = _shifted(logits)
    chosen = shifted.take(_places(shifted, labels))
    return np.log(np.add.reduce(np.exp(shifted, shifted), 1)) - chosen


def cross_entropy_adjoint(logits: Array, labels: Array, g: Array) -> Array:
    """Return the cotangent of `logits`, given that of each row's loss."""
    softmax = _shifted(logits)
    np.exp(softmax, softmax)
    softmax /= np.add.reduce(softmax, 1, keepdims=True)
    softmax.ravel()[_places(softmax, labels)] -= 1
    return _scaled(g[:, None], softmax)


def bias_activation(x: Array, bias: Array, activation: str | None, out: Array = None) -> Array:
    """Return the activation, if any, of `x + bias`."""
    out = np.add(x, bias, _like(x) if out is None else out)
    if activation == "relu":
        return np.maximum(out, 0, out=out)
    return np.tanh(out, out) if activation else out


def bias_activation_adjoint(g: Array, out: Array, activation: str) -> list[Array]:
    """Return the cotangents of `x` and of the bias."""
    slope = _like(out)
    if activation == "relu":
        np.greater(out, 0, slope)
    else:
        np.subtract(1, np.multiply(out, out, slope), slope)
    part = _scaled(g, slope)
    return [part, np.add.reduce(part, 0)]


@lru_cache(maxsize=64)
def _factors(dtype: np.dtype, *numbers: float) -> list[np.ndarray]:
    """Return numbers as 0-d arrays, which a ufunc takes in two thirds of the time."""
    return [np.array(number, dtype) for number in numbers]


def adam(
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
        work, new_mean, new_square = _like(param), _like(param), _like(param)
    if weight_decay:
        grad = np.add(grad, np.multiply(param, weight_decay, work), _like(param))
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
