"""GELU and SiLU, which are `x * gate(x)` for a gate that rises from 0 to 1, and their slopes.

Each has a composite form and a NumPy form. `dense.py` makes the ops of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import pi, sqrt
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import DType
from tensorad._backend.protocol import Array, Backend
from tensorad._ops.elementwise import exp, select
from tensorad._ops.fused.base import empty_like
from tensorad._ops.kinks import clamp
from tensorad._ops.pointwise import Elementwise, cast, mend_zero_products
from tensorad._ops.special import expit, ndtr

SATURATED = 1000.0
"""From this distance on, every gate is exactly 0 or 1 in float64, and its slope is 0."""

# The logit of each gate, as the coefficients of x, x^3, x^5 and so on. That of "gelu" serves
# float32 only: it is a minimax fit, which gives the normal distribution to 1.5e-7 at a fifth of
# the cost of erf, and vectorises. It rises everywhere, so the tails need no case of their own.
LOGITS: dict[str, tuple[float, ...]] = {
    "silu": (1.0,),
    "gelu_tanh": (sqrt(8 / pi), 0.044715 * sqrt(8 / pi)),
    "gelu": (
        1.59576899, 7.26678227e-2, -6.59095081e-5, -1.10555887e-4, 7.94622686e-6, -2.67293764e-7,
        3.61872719e-9,
    ),
}  # fmt: skip
_PEAK = 1 / sqrt(2 * pi)  # of the normal density
_BLOCK = 32768  # elements; the many passes over so few stay in the cache
_FLOAT32 = np.dtype(np.float32)


def _derivative(terms: Sequence[float]) -> list[float]:
    """Return the coefficients of 1, x^2 and so on, given those of x, x^3 and so on."""
    return [(2 * power + 1) * term for power, term in enumerate(terms)]


# NumPy forms


def _polynomial_numpy(terms: Sequence[float], x: Array, out: Array) -> Array:
    """Write `x` times the polynomial in `x * x` that has these coefficients."""
    if len(terms) == 1:
        return np.multiply(x, terms[0], out)
    squared = x * x
    np.multiply(squared, terms[-1], out)
    for term in terms[-2:0:-1]:
        out += term
        out *= squared
    out += terms[0]
    return np.multiply(out, x, out)


def _odds_against(activation: str, x: Array, out: Array) -> Array:
    return np.exp(_polynomial_numpy([-term for term in LOGITS[activation]], x, out), out)


def _gate_numpy(activation: str, x: Array, out: Array) -> Array:
    if activation == "gelu" and x.dtype != _FLOAT32:
        ndtr.compute(CPU, out, x)
        return out
    return np.divide(1, np.add(_odds_against(activation, x, out), 1, out), out)


def _blocks(*arrays: Array) -> Iterator[list[Array]]:
    """Go over arrays of one shape. One that is written to must be C-ordered."""
    rows = [CPU.contiguous(array).reshape(-1) for array in arrays]
    for start in range(0, rows[0].size, _BLOCK):
        yield [row[start : start + _BLOCK] for row in rows]


def _density_times(x: Array, squared: Array) -> Array:
    """Turn `squared`, which holds `x * x`, into `x` times the normal density."""
    squared *= -0.5
    np.exp(squared, squared)
    squared *= x
    squared *= _PEAK
    return squared


def gated_numpy(x: Array, activation: str) -> Array:
    """Return the activation of `x`."""
    result = empty_like(x)
    with np.errstate(all="ignore"):  # odds that overflow or vanish give the right limits
        for block, out in _blocks(x, result):
            finite = block.clip(-SATURATED, np.inf)
            np.multiply(_gate_numpy(activation, finite, out), finite, out)
    return result


def gated_slope_numpy(x: Array, activation: str) -> Array:
    """Return the slope of the activation at `x`."""
    result = empty_like(x)
    with np.errstate(all="ignore"):
        for block, out in _blocks(x, result):
            inner = block.clip(-SATURATED, SATURATED)
            if activation == "gelu":
                rise = _density_times(inner, inner * inner)
                _gate_numpy(activation, inner, out)
            else:
                rise = _polynomial_numpy(
                    _derivative(LOGITS[activation]), inner, np.empty_like(inner)
                )
                odds = _odds_against(activation, inner, out)
                rise /= np.add(np.divide(1, odds, inner), 1, inner)  # 1 - gate would cancel
                rise *= np.divide(1, np.add(odds, 1, out), out)
            out += rise
    return result


def gelu_adjoint_numpy(g: Array, x: Array, value: Array) -> Array:
    """Return the cotangent of `x`, given its GELU, from which one division recovers the gate."""
    result = empty_like(x)
    for part, block, known, out in _blocks(g, x, value, result):
        squared = block * block
        is_usual = squared.min() > 0 and squared.max() < np.inf
        unusual = None if is_usual else ~((squared > 0) & (squared < np.inf))
        slope = _density_times(block, squared)
        slope += np.divide(known, block, out)
        if unusual is not None:
            slope[unusual] = gated_slope_numpy(block[unusual], "gelu")
        mend_zero_products(np, part, slope, np.multiply(part, slope, out))
    return result


# Composite forms


class _NormalDistribution(Elementwise):
    """`ndtr`, but from the fitted logit in float32. Its derivative is the true density."""

    def c_expression(self, operands: Sequence[DType], result: DType) -> str | None:
        if result != _FLOAT32:
            return ndtr.c_expression(operands, result)
        *terms, text = [f"{term!r}f" for term in LOGITS["gelu"]]
        for term in reversed(terms):
            text = f"{term} + {{x}} * {{x}} * ({text})"
        return f"1 / (1 + ta_exp{{f}}(-{{x}} * ({text})))"

    def compute(self, backend: Backend, out: Array, *operands: Any, **params: Any) -> None:
        if backend is not CPU:
            ndtr.compute(backend, out, *operands)
            return
        with np.errstate(all="ignore"):
            for block, part in _blocks(operands[0], out):
                _gate_numpy("gelu", block.copy(), part)  # `out` may be the operand


def _density(x: Any) -> Any:
    return _PEAK * exp(-0.5 * (x * x))


_normal_distribution = _NormalDistribution(
    "normal_distribution", None, [_density], ndtr.compute, np.positive
)


def _polynomial(terms: Sequence[float], x: Any) -> Any:
    """Return `x` times the polynomial in `x * x` that has one or two coefficients."""
    return x if len(terms) == 1 else x * (terms[0] + terms[1] * (x * x))


def gating(x: Any, gate: Callable[[Any], Any], saturated: float = SATURATED) -> Any:
    """Return `x * gate(x)`, for a gate that is constant beyond `saturated` on either side.

    No infinity meets a product, so every derivative has its limit there.
    """
    inner = clamp(x, -saturated, saturated)
    return select(x >= saturated, x, inner * gate(inner))


def gated(x: Any, activation: str) -> Any:
    """Return the activation of `x`."""
    if x.dtype.itemsize == 2:
        return cast(gated(cast(x, _FLOAT32), activation), x.dtype)
    if activation == "gelu":
        return gating(x, _normal_distribution)
    return gating(x, lambda inner: expit(_polynomial(LOGITS[activation], inner)))


def gated_slope(x: Any, activation: str) -> Any:
    """Return the slope of the activation at `x`."""
    if x.dtype.itemsize == 2:
        return cast(gated_slope(cast(x, _FLOAT32), activation), x.dtype)
    inner, terms = clamp(x, -SATURATED, SATURATED), LOGITS[activation]
    if activation == "gelu":
        return _normal_distribution(inner) + inner * _density(inner)
    logit = _polynomial(terms, inner)
    return expit(logit) * (1 + _polynomial(_derivative(terms), inner) * expit(-logit))
