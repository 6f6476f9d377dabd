"""The special functions as ops. SciPy evaluates them on the CPU, and `cupyx.scipy` on CUDA."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from math import pi, sqrt
from typing import Any, NoReturn

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import FLOAT64, DType
from tensorad._backend.protocol import Array, Backend
from tensorad._ops.cupy_forms import converted
from tensorad._ops.elementwise import exp, log, log1p, select
from tensorad._ops.pointwise import Elementwise, Partial, scale

_COMPLEX_ON_CUDA = {"gamma", "digamma", "xlogy", "xlog1py"}


def _library(xp: Any) -> Any:
    """Return the special functions for `xp`. SciPy is slow to import, so that waits until now."""
    return import_module("scipy.special" if xp is np else "cupyx.scipy.special")


def _scipy_loop(name: str, *dtypes: Any) -> Sequence[DType]:
    try:
        return getattr(_library(np), name).resolve_dtypes((*dtypes, None))
    except TypeError:
        raise TypeError(f"{name}: got complex numbers, expected real ones. Take ta.real.") from None


def _evaluate(name: str, xp: Any, *operands: Any, out: Array) -> None:
    if xp is not np:
        if out.dtype.kind == "c" and name not in _COMPLEX_ON_CUDA:
            raise TypeError(f'{name}: CUDA takes no {out.dtype}. Move the data with .to("cpu").')
        operands = tuple(  # CuPy would pick other loops than SciPy for integers
            x if getattr(x, "dtype", None) == out.dtype else converted(xp, x, out) for x in operands
        )
    getattr(_library(xp), name)(*operands, out=out)
    if name == "xlog1py" and xp is not np:  # CuPy lets a zero factor hide a NaN
        xp.copyto(out, operands[1], where=xp.isnan(operands[1]))


def _special(name: str, c: str | None, partials: Sequence[Partial]) -> Elementwise:
    """Define the op that has the values and dtypes of SciPy's ufunc `name`."""
    return Elementwise(name, c, partials, partial(_evaluate, name), partial(_scipy_loop, name))


# The error function and the normal distribution

erf = _special("erf", "ta_erf{f}({x})", [lambda x: 2 / sqrt(pi) * exp(-x * x)])
erfc = _special("erfc", "erfc{f}({x})", [lambda x: -2 / sqrt(pi) * exp(-x * x)])
erfinv = _special("erfinv", None, [lambda out: sqrt(pi) / 2 * exp(out * out)])
ndtr = _special(
    "ndtr", "0.5 * erfc(-0.7071067811865476 * {x})", [lambda x: exp(-0.5 * x * x) / sqrt(2 * pi)]
)
log_ndtr = _special("log_ndtr", None, [lambda x: _inverse_mills(x)])


def _density_over_ndtr(xp: Any, x: Array, out: Array) -> None:
    """The scaled `erfc` cancels the Gaussian in both, which would underflow in the left tail."""
    xp.multiply(x, -sqrt(0.5), out=out)
    _evaluate("erfcx", xp, out, out=out)
    xp.divide(sqrt(2 / pi), out, out=out)


def _inverse_mills_slope(x: Any, out: Any) -> Any:
    """In the left tail `x + out` cancels, and Laplace's continued fraction gives the sum."""
    is_far = x < -8
    distance = denominator = select(is_far, -x, 8)
    for k in range(20, 1, -1):
        denominator = distance + k / denominator
    return -scale(out, select(is_far, 1 / denominator, x + out))


_inverse_mills: Elementwise = Elementwise(
    "inverse_mills", None, [_inverse_mills_slope], _density_over_ndtr, lambda x: (x, x)
)

# The gamma function and its kin

gamma = _special("gamma", "tgamma{f}({x})", [lambda x, out: out * digamma(x)])
gammaln = _special("gammaln", "ta_gammaln{f}({x})", [lambda x: digamma(x)])
digamma: Elementwise = _special("digamma", None, [lambda x: polygamma(1, x)])
betaln = _special("betaln", None, [lambda x, y: -_rise(x, y), lambda x, y: -_rise(y, x)])


def _rise(x: Any, step: Any) -> Any:
    """Return `digamma(x + step) - digamma(x)`, by Stirling's series where the two would cancel."""
    is_far = (x > 100) & (x + step > 100)
    start, stride = select(is_far, x, 100), select(is_far, step, 0)
    u, v = 1 / start, 1 / (start + stride)
    squares, product = u * u + v * v, u * v
    tail = 1 / 12 - squares / 120 + (squares * squares - product * product) / 252
    series = log1p(stride * u) + stride * u * v * (0.5 + (u + v) * tail)
    return select(is_far, series, digamma(x + step) - digamma(x))


def _polygamma(xp: Any, n: Any, x: Any, out: Array) -> None:
    xp.copyto(out, _library(xp).polygamma(converted(xp, n, out), converted(xp, x, out)))


def _polygamma_loop(*dtypes: Any) -> list[DType]:
    if any(np.dtype(dtype).kind == "c" for dtype in dtypes):
        raise TypeError(
            "polygamma: got complex numbers, expected real ones. For the same reason, gamma has "
            "one complex derivative only, and digamma has none."
        )
    return [FLOAT64] * 3


def _refuse_order(x: Any) -> NoReturn:
    raise TypeError("polygamma: there is no derivative in the order n. Pass n as an integer.")


polygamma: Elementwise = Elementwise(
    "polygamma",
    None,
    [_refuse_order, lambda x, y: polygamma(x + 1, y)],
    _polygamma,
    _polygamma_loop,
)

# The logistic function, and entropy


class _Expit(Elementwise):
    """On the CPU, floats go through NumPy's vector `exp` and need not wait for SciPy's import."""

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        (x,) = operands
        if backend is CPU and getattr(x, "dtype", None) in _LOGISTIC:
            return _logistic(x, None if 1 < x.size < CPU.small else CPU.empty(x.shape, x.dtype))
        return super().evaluate(backend, x)


# 1, and a logit whose odds swallow it. A ufunc takes an array more quickly than a number.
_LOGISTIC = {np.dtype(code): (np.array(1, code), np.array(40, code)) for code in "fd"}


def _logistic(x: Array, out: Array | None) -> Array:
    one, certain = _LOGISTIC[x.dtype]
    odds = np.minimum(x, certain, out=out)
    np.exp(odds, odds)
    odds /= odds + one if out is None else np.add(odds, one, CPU.empty(x.shape, x.dtype))
    return odds


def _expit(xp: Any, x: Any, out: Array) -> None:
    if xp is np and getattr(x, "dtype", None) in _LOGISTIC:
        _logistic(x, out)
    else:
        _evaluate("expit", xp, x, out=out)


def _expit_slope(x: Any, out: Any) -> Any:
    """`1 - out` would cancel. Raw arrays are not differentiated, so `exp` may overflow for them."""
    return out / (np.exp(x) + 1) if type(x) is np.ndarray else out * expit(-x)


expit: Elementwise = _Expit(
    "expit",
    "1 / (1 + ta_exp{f}(-{x}))",
    [_expit_slope],
    _expit,
    lambda x: (x, x) if x in _LOGISTIC else _scipy_loop("expit", x),
)
log_expit = _special(
    "log_expit",
    "({x} < 0 ? {x} : 0) - log1p{f}(ta_exp{f}(-fabs{f}({x})))",
    [lambda x: expit(-x)],
)
logit = _special("logit", "ta_logit{f}({x})", [lambda x: 1 / (x * (1 - x))])
xlogy = _special(
    "xlogy",
    "({x} == 0) & ({y} == {y}) ? 0 : {x} * ta_log{f}({y})",
    [lambda y: log(y), lambda x, y: scale(x, 1 / y)],
)
xlog1py = _special(
    "xlog1py",
    "({x} == 0) & ({y} == {y}) ? 0 : {x} * log1p{f}({y})",
    [lambda y: log1p(y), lambda x, y: scale(x, 1 / (1 + y))],
)
entr = _special(
    "entr",
    "{x} < 0 ? -__builtin_inf{f}() : {x} == 0 ? 0 : -{x} * ta_log{f}({x})",
    [lambda x: -1 - log(x)],
)
