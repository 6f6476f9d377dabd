"""Activations as functions.

At an infinite input, each has its limit in every derivative. Float16 is computed in float32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorad._core.dispatch import apply
from tensorad._core.tensor import Tensor
from tensorad._ops import elementwise, tails
from tensorad._ops.creation import as_tensor
from tensorad._ops.elementwise import expm1, select
from tensorad._ops.fused.dense import activated
from tensorad._ops.fused.gates import gating
from tensorad._ops.kinks import clamp, negative_part
from tensorad._ops.pointwise import cast, scale
from tensorad._ops.shape import one_axis
from tensorad._ops.special import expit
from tensorad._ops.views import reshaped
from tensorad.nn._arguments import at_least_single, floating_operands

__all__ = [
    "celu", "elu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu",
    "logsigmoid", "mish", "prelu", "relu", "relu6", "selu", "sigmoid", "silu", "softplus",
    "softsign", "tanh",
]  # fmt: skip

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _delivered(result: Tensor, input: Any, inplace: bool) -> Tensor:
    """Return `result`, having written it into an `input` that can be written, if asked to."""
    if inplace and isinstance(input, Tensor | np.ndarray):
        input[...] = result
    return input if inplace and isinstance(input, Tensor) else result


def _mapped(name: str, formula: Callable[[Any], Any], input: Any, inplace: bool = False) -> Tensor:
    """Return `formula` of a floating `input`, in its dtype."""
    (x,) = floating_operands(name, input)
    with np.errstate(over="ignore"):  # a scaled input that overflows has the same limit
        result = cast(formula(at_least_single(x)), x.dtype)
    return _delivered(result, input, inplace)


def _real(name: str, input: Any) -> Tensor:
    x = as_tensor(name, input)
    if x.dtype.kind not in "fiu":
        raise TypeError(f"{name}: got {x.dtype}, expected real numbers. Convert with .astype().")
    return x


def _nonzero(name: str, argument: str, value: float) -> None:
    if value == 0:
        raise ValueError(f"{name}: {argument} is 0, but it is a divisor. Pass another number.")


# Piecewise linear


def relu(input: Any, inplace: bool = False) -> Tensor:
    """Return `max(input, 0)`, whose gradient at 0 is 0.

    Examples
    --------
    >>> F.relu(ta.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    return _delivered(elementwise.relu(input), input, inplace)


def relu6(input: Any, inplace: bool = False) -> Tensor:
    """Return `input` limited to the range from 0 to 6. The gradient at either end is 0."""
    return _delivered(clamp(_real("relu6", input), 0, 6), input, inplace)


def check_range(name: str, min_val: float, max_val: float) -> None:
    """Raise unless the bounds of `hardtanh` are in order."""
    if not min_val <= max_val:
        raise ValueError(f"{name}: min_val is {min_val}, above max_val, which is {max_val}.")


def hardtanh(
    input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """Return `input` limited to a range. The gradient at either end is 0."""
    check_range("hardtanh", min_val, max_val)
    x = _real("hardtanh", input)
    return _delivered(cast(clamp(x, min_val, max_val), x.dtype), input, inplace)


def _leaky(x: Tensor, slope: Any) -> Any:
    with np.errstate(invalid="ignore"):  # a slope of 0 takes -inf to 0
        return elementwise.relu(x) + scale(negative_part(x), slope)


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `negative_slope * input` elsewhere.

    Examples
    --------
    >>> F.leaky_relu(ta.tensor([-1.0, 2.0]), 0.25)
    tensor([-0.25,  2.  ])
    """
    return _mapped("leaky_relu", lambda x: _leaky(x, negative_slope), input, inplace)


def prelu(input: Any, weight: Any) -> Tensor:
    """Return `leaky_relu` with one slope, or one for each channel (axis 1), in `weight`'s dtype."""
    x, slopes = floating_operands("prelu", input, weight, like=1)
    channels = x.shape[1] if x.ndim > 1 else 1
    if slopes.ndim > 1 or slopes.size not in (1, channels):
        raise ValueError(
            f"prelu: got a weight of shape {slopes.shape} for an input of shape {x.shape}, "
            f"expected one slope, or one for each of the {channels} channel(s)."
        )
    return _leaky(x, reshaped(slopes, (slopes.size, *[1] * (x.ndim - 2)) if x.ndim > 1 else ()))


def hardsigmoid(input: Any, inplace: bool = False) -> Tensor:
    """Return `relu6(input + 3) / 6`."""
    return _mapped("hardsigmoid", lambda x: (clamp(x, -3, 3) + 3) / 6, input, inplace)


def hardswish(input: Any, inplace: bool = False) -> Tensor:
    """Return `input * hardsigmoid(input)`. The gradient is 0 at -3, and 1 at 3."""
    return _mapped("hardswish", lambda x: gating(x, lambda y: (y + 3) / 6, 3), input, inplace)


# Exponential below zero. The gradient at 0 is that from the left.


def _elu(x: Tensor, alpha: float) -> Any:
    return elementwise.relu(x) + tails.expm1_below_zero(negative_part(x)) * alpha


def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    return _mapped("elu", lambda x: _elu(x, alpha), input, inplace)


def selu(input: Any, inplace: bool = False) -> Tensor:
    """Return `1.0507 * elu(input, 1.6733)`, which keeps a standard normal's mean and variance."""
    return _mapped("selu", lambda x: _elu(x, _SELU_ALPHA) * _SELU_SCALE, input, inplace)


def celu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `alpha * (exp(input / alpha) - 1)` elsewhere."""
    _nonzero("celu", "alpha", alpha)

    def formula(x: Tensor) -> Any:
        tail = tails.expm1_below_zero if alpha > 0 else expm1
        return elementwise.relu(x) + tail(negative_part(x) / alpha) * alpha

    return _mapped("celu", formula, input, inplace)


# Smooth


def tanh(input: Any) -> Tensor:
    """Return the hyperbolic tangent."""
    return elementwise.tanh(input)


def sigmoid(input: Any) -> Tensor:
    """Return `1 / (1 + exp(-input))`."""
    x = _real("sigmoid", input)
    if x.dtype.kind != "f":
        x = x * 1.0
    return apply(expit, x) if x.itemsize > 2 else _mapped("sigmoid", expit, x)


def logsigmoid(input: Any) -> Tensor:
    """Return `log(sigmoid(input))`, accurate in both tails."""
    return _mapped("logsigmoid", lambda x: -tails.softplus(-x), input)


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Return `log(1 + exp(beta * input)) / beta`, or `input` where `beta * input > threshold`."""
    _nonzero("softplus", "beta", beta)

    def formula(x: Tensor) -> Any:
        scaled = x * beta
        return select(scaled > threshold, x, tails.softplus(scaled) / beta)

    return _mapped("softplus", formula, input)


def _softsign(x: Tensor) -> Any:
    finite = clamp(x, -1e30, 1e30)
    return finite / (1 + abs(finite))


def softsign(input: Any) -> Tensor:
    """Return `input / (1 + abs(input))`."""
    return _mapped("softsign", _softsign, input)


def gelu_form(name: str, approximate: str) -> str:
    """Return the fused ops' name for that form of GELU."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'{name}: approximate is {approximate!r}, expected "none" or "tanh".')
    return "gelu" if approximate == "none" else "gelu_tanh"


def gelu(input: Any, approximate: str = "none") -> Tensor:
    """Return `input` times the standard normal distribution function, or its "tanh" form.

    In float32 on the CPU that function is within 2e-7 of the exact one.

    Examples
    --------
    >>> F.gelu(ta.tensor([-1.0, 0.0, 2.0]))
    tensor([-0.15865525,  0.        ,  1.95449974])
    """
    form = gelu_form("gelu", approximate)
    return _mapped("gelu", lambda x: activated(x, form), input)


def silu(input: Any, inplace: bool = False) -> Tensor:
    """Return `input * sigmoid(input)`."""
    return _mapped("silu", lambda x: activated(x, "silu"), input, inplace)


def _mish(x: Tensor) -> Any:
    return gating(x, lambda inner: elementwise.tanh(tails.softplus(inner)))


def mish(input: Any, inplace: bool = False) -> Tensor:
    """Return `input * tanh(softplus(input))`."""
    return _mapped("mish", _mish, input, inplace)


def glu(input: Any, dim: int = -1) -> Tensor:
    """Return the first half of `input` along `dim`, times the sigmoid of the second half.

    Examples
    --------
    >>> F.glu(ta.tensor([3.0, 4.0, 0.0, 0.0]))
    tensor([1.5, 2. ])
    """

    def formula(x: Tensor) -> Any:
        axis = one_axis("glu", dim, x.ndim)
        half, odd = divmod(x.shape[axis], 2)
        if odd:
            raise ValueError(f"glu: axis {dim} of shape {x.shape} is odd, and cannot be halved.")
        before = (slice(None),) * axis
        return scale(x[(*before, slice(half))], expit(x[(*before, slice(half, None))]))

    return _mapped("glu", formula, input)
