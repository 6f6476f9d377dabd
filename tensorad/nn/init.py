"""Fills parameters in place, with PyTorch's distributions. Each function returns its tensor.

`generator` is a `ta.random.Generator`. By default the draws come from `ta.random`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorad import random
from tensorad._backend.device import Device
from tensorad._core.mode import no_grad
from tensorad._core.tensor import Tensor

__all__ = [
    "calculate_gain", "constant_", "dirac_", "eye_", "kaiming_normal_", "kaiming_uniform_",
    "normal_", "ones_", "orthogonal_", "trunc_normal_", "uniform_", "xavier_normal_",
    "xavier_uniform_", "zeros_",
]  # fmt: skip

_Source = random.Generator | None

_GAINS = {"sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75, "linear": 1.0} | {
    f"conv{kind}{rank}d": 1.0 for kind in ("", "_transpose") for rank in (1, 2, 3)
}


def _shape(name: str, tensor: Any, least: int = 0, most: int = 64) -> tuple[int, ...]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: got a {type(tensor).__name__}, expected a tensor to fill.")
    if not least <= tensor.ndim <= most:
        bound = f"at least {least}" if tensor.ndim < least else f"at most {most}"
        raise ValueError(f"{name}: got shape {tensor.shape}, expected {bound} axes.")
    return tensor.shape


def _filled(tensor: Tensor, values: Any) -> Tensor:
    with no_grad():
        tensor[...] = values.to(tensor.device) if isinstance(values, Tensor) else values
    return tensor


def _draw(name: str, tensor: Tensor, generator: _Source, method: str, *parameters: float) -> Tensor:
    """Return float64 draws on the CPU, in the shape of `tensor`."""
    shape = _shape(name, tensor)
    if tensor.dtype.kind != "f":
        raise TypeError(f"{name}: got a tensor of {tensor.dtype}, expected a floating one.")
    with Device("cpu"):
        return getattr(generator or random, method)(*parameters, shape)


def _fans(name: str, tensor: Tensor) -> dict[str, int]:
    outputs, inputs, *window = _shape(name, tensor, least=2)
    return {"fan_in": inputs * math.prod(window), "fan_out": outputs * math.prod(window)}


def _xavier_std(name: str, tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_fans(name, tensor).values()), 1))


def _kaiming_std(name: str, tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if (fan := _fans(name, tensor).get(mode.lower())) is None:
        raise ValueError(f'{name}: mode is {mode!r}, expected "fan_in" or "fan_out".')
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fan, 1))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the recommended gain for an activation. `param` is the slope of "leaky_relu"."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(
            f"calculate_gain: got {nonlinearity!r}, expected leaky_relu, {', '.join(_GAINS)}."
        )
    return _GAINS[nonlinearity]


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with `val`.

    Examples
    --------
    >>> nn.init.constant_(nn.Linear(3, 2).bias, 0.5)
    tensor([0.5, 0.5], dtype=float32, requires_grad=True)
    """
    _shape("constant_", tensor)
    return _filled(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with 0."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with 1."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """Fill a matrix with the identity."""
    rows, columns = _shape("eye_", tensor, 2, 2)
    return _filled(tensor, np.eye(rows, columns))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Fill a convolution's weight so that each group passes its input channels through."""
    outputs, inputs, *window = shape = _shape("dirac_", tensor, 3, 5)
    if groups < 1 or outputs % groups:
        raise ValueError(f"dirac_: {groups} groups do not divide the {outputs} output channels.")
    values = np.zeros((groups, outputs // groups, inputs, *window))
    passed = np.arange(min(outputs // groups, inputs))
    centres: Any = (slice(None), passed, passed, *[size // 2 for size in window])
    values[centres] = 1
    return _filled(tensor, values.reshape(shape))


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: _Source = None) -> Tensor:
    """Fill with uniform draws from `a` up to `b`."""
    return _filled(tensor, _draw("uniform_", tensor, generator, "uniform", a, b))


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: _Source = None
) -> Tensor:
    """Fill with normal draws."""
    return _filled(tensor, _draw("normal_", tensor, generator, "normal", mean, std))


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: _Source = None,
) -> Tensor:
    """Fill with draws from the normal distribution cut off below `a` and above `b`."""
    from scipy.stats import truncnorm

    if not (std > 0 and a < b):
        raise ValueError(f"trunc_normal_: got std={std}, a={a} and b={b}, expected std > 0, a < b.")
    shares = _draw("trunc_normal_", tensor, generator, "uniform", 0.0, 1.0).numpy()
    values = truncnorm.ppf(shares, (a - mean) / std, (b - mean) / std, mean, std)
    return _filled(tensor, np.clip(values, a, b))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: _Source = None) -> Tensor:
    """Fill with uniform draws of variance `2 * gain**2 / (fan_in + fan_out)`."""
    bound = math.sqrt(3) * _xavier_std("xavier_uniform_", tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: _Source = None) -> Tensor:
    """Fill with normal draws of variance `2 * gain**2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0.0, _xavier_std("xavier_normal_", tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: _Source = None,
) -> Tensor:
    """Fill with uniform draws of variance `calculate_gain(nonlinearity, a)**2 / fan`."""
    bound = math.sqrt(3) * _kaiming_std("kaiming_uniform_", tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: _Source = None,
) -> Tensor:
    """Fill with normal draws of variance `calculate_gain(nonlinearity, a)**2 / fan`."""
    std = _kaiming_std("kaiming_normal_", tensor, a, mode, nonlinearity)
    return normal_(tensor, 0.0, std, generator)


def orthogonal_(tensor: Tensor, gain: float = 1.0, generator: _Source = None) -> Tensor:
    """Fill with `gain` times a random matrix of orthonormal rows or columns.

    Axes after the first count as one.
    """
    rows, *rest = _shape("orthogonal_", tensor, least=2)
    draws = _draw("orthogonal_", tensor, generator, "normal", 0.0, 1.0).numpy()
    matrix, is_wide = draws.reshape(rows, math.prod(rest)), rows < math.prod(rest)
    q, r = np.linalg.qr(matrix.T if is_wide else matrix)
    q = q * np.copysign(1, np.diagonal(r)) * gain  # without the signs it is not uniform
    return _filled(tensor, (q.T if is_wide else q).reshape(tensor.shape))
