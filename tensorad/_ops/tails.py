"""The exponential tails of activations, written in `exp`, `log` and `tanh`.

Those three vectorise, in NumPy and in generated code. `log1p` and `expm1` take ten times as long.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorad._backend.protocol import Array
from tensorad._ops.elementwise import exp
from tensorad._ops.pointwise import Elementwise
from tensorad._ops.special import expit


def _softplus(xp: Any, x: Array, out: Array) -> None:
    if xp is not np:  # one launch
        xp.logaddexp(x, 0, out=out)
        return
    small = np.exp(-np.abs(x))
    rounded = 1 + small
    small -= rounded - 1
    small /= rounded
    small += np.log(rounded)
    np.add(np.maximum(x, 0, out=out), small, out=out)


_SMALL = "ta_exp{f}(-fabs{f}({x}))"
_ROUNDED = f"(1 + {_SMALL})"
_LOST = f"({_SMALL} - ({_ROUNDED} - 1))"

softplus = Elementwise(
    "softplus",
    f"({{x}} < 0 ? 0 : {{x}}) + (ta_log{{f}}{_ROUNDED} + {_LOST} / {_ROUNDED})",
    [lambda x: expit(x)],
    _softplus,
    np.positive,
)
"""`log(1 + exp(x))` of floats. The quotient restores what rounding `1 + exp(-|x|)` lost."""


def _expm1_below_zero(xp: Any, x: Array, out: Array) -> None:
    if xp is not np:
        xp.expm1(x, out=out)
        return
    np.tanh(np.multiply(x, 0.5, out=out), out=out)
    np.divide(out, 0.5 - 0.5 * out, out=out)


expm1_below_zero = Elementwise(
    "expm1_below_zero",
    "2 * ta_tanh{f}({x} / 2) / (1 - ta_tanh{f}({x} / 2))",
    [lambda x: exp(x)],
    _expm1_below_zero,
    np.positive,
)
"""`exp(x) - 1` of floats up to 0, where `1 - tanh(x / 2)` does not cancel."""
