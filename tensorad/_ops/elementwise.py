"""The elementwise ops. Each reads like its line in a table of derivatives."""

from math import log as _ln
from typing import Any

import numpy as np

from tensorad._backend.dtypes import BOOL, DType
from tensorad._backend.layout import contiguous
from tensorad._core.dispatch import apply
from tensorad._core.handle import ARRAY
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor, is_scalar
from tensorad._ops.creation import as_tensor, copy_of, zeros_like
from tensorad._ops.pointwise import (
    Elementwise,
    Function,
    conjugated,
    elementwise,
    imag_part,
    real_part,
    scale,
)
from tensorad._ops.views import take_view

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan",
    "arctan2", "arctanh", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "ceil", "clip", "cos", "cosh", "divide", "equal", "exp", "expm1", "floor", "floor_divide",
    "greater", "greater_equal", "hypot", "invert", "isfinite", "isinf", "isnan", "left_shift",
    "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logical_and",
    "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "mod", "multiply",
    "negative", "not_equal", "positive", "pow", "power", "reciprocal", "remainder", "right_shift",
    "rint", "sign", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc", "where",
    "angle", "conj", "conjugate", "imag", "real",
]  # fmt: skip

# Arithmetic

add = elementwise("add", {"fiub": "{x} + {y}"}, [1, 1])
subtract = elementwise("subtract", {"fiu": "{x} - {y}"}, [1, -1])
multiply = elementwise("multiply", {"fiub": "{x} * {y}"}, ["y", "x"])
divide = elementwise("divide", "{x} / {y}", [lambda y: 1 / y, lambda y, out: -out / y])
negative = elementwise("negative", {"fiu": "-{x}"}, [-1])
positive = elementwise("positive", {"fiu": "{x}"}, [1])
reciprocal = elementwise("reciprocal", "1 / {x}", [lambda out: -out * out])
square = elementwise("square", {"fiu": "{x} * {x}"}, [lambda x: 2 * x])
sqrt = elementwise("sqrt", "sqrt{f}({x})", [lambda out: 0.5 / out])
power: Function = elementwise(
    "power",
    "pow{f}({x}, {y})",
    [lambda x, y: scale(y, power(x, y - 1)), lambda x, out: scale(out, log(x))],
)
hypot = elementwise(
    "hypot",
    "hypot{f}({x}, {y})",
    [lambda x, out: scale(x, 1 / out), lambda y, out: scale(y, 1 / out)],
)
floor_divide = elementwise(
    "floor_divide",
    {
        "f": "ta_floor_divide{f}({x}, {y})",
        "i": "ta_floor_dividei({x}, {y})",
        "u": "{y} ? {x} / {y} : 0",
    },
    [0, 0],
)
remainder = elementwise(
    "remainder",
    {"f": "ta_remainder{f}({x}, {y})", "i": "ta_remainderi({x}, {y})", "u": "{y} ? {x} % {y} : 0"},
    [1, lambda x, y: -floor_divide(x, y)],
)

# Exponentials and logarithms

exp = elementwise("exp", "ta_exp{f}({x})", ["out"])
expm1 = elementwise("expm1", "expm1{f}({x})", [lambda x: exp(x)])
log: Function = elementwise("log", "ta_log{f}({x})", [lambda x: 1 / x])
log1p = elementwise("log1p", "log1p{f}({x})", [lambda x: 1 / (1 + x)])
log2 = elementwise("log2", "log2{f}({x})", [lambda x: 1 / (x * _ln(2))])
log10 = elementwise("log10", "log10{f}({x})", [lambda x: 1 / (x * _ln(10))])
logaddexp = elementwise(
    "logaddexp",
    "ta_logaddexp{f}({x}, {y})",
    [lambda x, y: 1 / (1 + exp(y - x)), lambda x, y: 1 / (1 + exp(x - y))],
)

# Circular and hyperbolic functions. A complex inverse takes its derivative from its result, which
# tells the side of a branch cut that the operand is on.

sin = elementwise("sin", "sin{f}({x})", [lambda x: cos(x)])
cos: Function = elementwise("cos", "cos{f}({x})", [lambda x: -sin(x)])
tan = elementwise("tan", "tan{f}({x})", [lambda out: 1 + out * out])
arcsin = elementwise(
    "arcsin",
    "asin{f}({x})",
    [lambda x: 1 / sqrt((1 - x) * (1 + x))],
    on_complex=lambda g, x, out: scale(g, 1 / cos(out)),
)
arccos = elementwise(
    "arccos",
    "acos{f}({x})",
    [lambda x: -1 / sqrt((1 - x) * (1 + x))],
    on_complex=lambda g, x, out: scale(g, -1 / sin(out)),
)
arctan = elementwise("arctan", "atan{f}({x})", [lambda x: 1 / (1 + x * x)])
arctan2 = elementwise(
    "arctan2",
    "atan2{f}({x}, {y})",
    [lambda x, y: y / (r := hypot(x, y)) / r, lambda x, y: -x / (r := hypot(x, y)) / r],
)
sinh = elementwise("sinh", "sinh{f}({x})", [lambda x: cosh(x)])
cosh: Function = elementwise("cosh", "cosh{f}({x})", [lambda x: sinh(x)])
tanh = elementwise("tanh", "ta_tanh{f}({x})", [lambda out: 1 - out * out])
arcsinh = elementwise(
    "arcsinh",
    "asinh{f}({x})",
    [lambda x: 1 / hypot(x, 1)],
    on_complex=lambda g, x, out: scale(g, 1 / cosh(out)),
)
arccosh = elementwise(
    "arccosh",
    "acosh{f}({x})",
    [lambda x: 1 / (sqrt(x - 1) * sqrt(x + 1))],
    on_complex=lambda g, x, out: scale(g, 1 / sinh(out)),
)
arctanh = elementwise("arctanh", "atanh{f}({x})", [lambda x: 1 / ((1 - x) * (1 + x))])

# Steps and kinks. The derivative is 0 at the kink of `absolute` and `relu`; ties share equally.

floor = elementwise("floor", {"f": "floor{f}({x})", "iub": "{x}"}, [0])
ceil = elementwise("ceil", {"f": "ceil{f}({x})", "iub": "{x}"}, [0])
trunc = elementwise("trunc", {"f": "trunc{f}({x})", "iub": "{x}"}, [0])
rint = elementwise("rint", "rint{f}({x})", [0])
sign = elementwise(
    "sign",
    {"fiu": "{x} > 0 ? 1 : {x} < 0 ? -1 : {x} == 0 ? 0 : {x}"},
    [0],
    on_complex=lambda g, x, out: scale(imag_part(scale(g, out)), 1j / x),
)
absolute = elementwise(
    "absolute",
    {"f": "fabs{f}({x})", "iub": "{x} < 0 ? -{x} : {x}"},
    [lambda x: sign(x)],
    on_complex=lambda g, x, out: scale(g, conjugated(sign(x))),
)
maximum = elementwise(
    "maximum",
    {"fiub": "({x} > {y}) | ({x} != {x}) ? {x} : {y}"},
    [lambda x, y: _share(x, y), lambda x, y: _share(y, x)],
)
minimum = elementwise(
    "minimum",
    {"fiub": "({x} < {y}) | ({x} != {x}) ? {x} : {y}"},
    [lambda x, y: _share(y, x), lambda x, y: _share(x, y)],
)
relu = elementwise(
    "relu",
    {"fiu": "{x} <= 0 ? 0 : {x}"},
    [lambda out: out > 0],
    function=lambda xp, x, out: xp.maximum(x, 0, out=out),
    like=np.positive,
)
_share: Elementwise = Elementwise(
    "share",  # how much of maximum(x, y) is x's
    "{x} > {y} ? 1 : {x} == {y} ? 0.5{f} : 0",
    function=lambda xp, x, y, out: xp.add(x > y, 0.5 * (x == y), out=out),
    like=np.multiply,
)

# Comparisons, logic and bits

equal = elementwise("equal", {"fiub": "{x} == {y}"})
not_equal = elementwise("not_equal", {"fiub": "{x} != {y}"})
less = elementwise("less", {"fiub": "{x} < {y}"})
less_equal = elementwise("less_equal", {"fiub": "{x} <= {y}"})
greater = elementwise("greater", {"fiub": "{x} > {y}"})
greater_equal = elementwise("greater_equal", {"fiub": "{x} >= {y}"})
isnan = elementwise("isnan", {"fiub": "{x} != {x}"})
isinf = elementwise("isinf", {"fiub": "({x} == {x}) & ({x} - {x} != 0)"})
isfinite = elementwise("isfinite", {"fiub": "{x} - {x} == 0"})
logical_not = elementwise("logical_not", {"fiub": "{x} == 0"})
logical_and = elementwise("logical_and", {"fiub": "({x} != 0) & ({y} != 0)"})
logical_or = elementwise("logical_or", {"fiub": "({x} != 0) | ({y} != 0)"})
logical_xor = elementwise("logical_xor", {"fiub": "({x} != 0) ^ ({y} != 0)"})
invert = elementwise("invert", {"iu": "~{x}", "b": "!{x}"})
bitwise_and = elementwise("bitwise_and", {"iub": "{x} & {y}"})
bitwise_or = elementwise("bitwise_or", {"iub": "{x} | {y}"})
bitwise_xor = elementwise("bitwise_xor", {"iub": "{x} ^ {y}"})
left_shift = elementwise("left_shift", {"iu": "(u64){y} < 64 ? (u64){x} << {y} : 0"})
right_shift = elementwise(
    "right_shift",
    {"i": "(i64){x} >> ((u64){y} < 64 ? {y} : 63)", "u": "{y} < 64 ? (u64){x} >> {y} : 0"},
)

# The array API standard's names for the same functions

abs, pow, mod = absolute, power, remainder
asin, acos, atan, atan2 = arcsin, arccos, arctan, arctan2
asinh, acosh, atanh = arcsinh, arccosh, arctanh
bitwise_invert, bitwise_left_shift, bitwise_right_shift = invert, left_shift, right_shift

# Complex numbers


def _part(value: Tensor, x: Tensor) -> Tensor:
    """Return a part of `x` that refuses writes, since they could not reach `x` as NumPy's do."""
    if not x.shape and x._kind != ARRAY:  # a scalar is immutable anyway
        return value
    return take_view(value, contiguous(x.shape), read_only=True)


@numpy_function
def real(x: Any, /) -> Tensor:
    """Return the real part, or `x` itself if it is real.

    The real part of a complex tensor is read-only, and does not follow later writes to `x`.

    Examples
    --------
    >>> ta.grad(lambda t: ta.real((t + 2j) ** 2))(3.0)
    tensor(6.)
    """
    x = as_tensor("real", x)
    return _part(apply(real_part, x), x) if x.dtype.kind == "c" else x


@numpy_function
def imag(x: Any, /) -> Tensor:
    """Return the imaginary part, which is read-only and does not follow later writes to `x`."""
    x = as_tensor("imag", x)
    return _part(apply(imag_part, x) if x.dtype.kind == "c" else zeros_like(x), x)


@numpy_function
def conjugate(x: Any, /) -> Tensor:
    """Return the complex conjugate of each element."""
    return conjugated(x)


conj = conjugate


@numpy_function
def angle(z: Any, deg: bool = False) -> Tensor:
    """Return the argument of each complex number, in radians or with `deg` in degrees."""
    z = as_tensor("angle", z)
    result = arctan2(imag_part(z), real_part(z)) if z.dtype.kind == "c" else arctan2(0, z)
    return result * (180 / np.pi) if deg else result


# Selection


def _select_loop(condition: Any, *choices: Any) -> list[DType]:
    dtype = np.result_type(*[kind() if isinstance(kind, type) else kind for kind in choices])
    return [BOOL, dtype, dtype, dtype]


def _select(xp: Any, condition: Any, chosen: Any, other: Any, out: Any) -> None:
    xp.copyto(out, other, casting="unsafe")
    xp.copyto(out, chosen, casting="unsafe", where=condition)


select = Elementwise(
    "where", {"fiub": "{x} ? {y} : {z}"}, [0, "x", lambda x: 1 - x], _select, _select_loop
)


@numpy_function
def where(condition: Any, x: Any, y: Any, /) -> Tensor:
    """Return `x` where `condition` holds and `y` elsewhere.

    The choice that is not taken adds nothing to the gradient, even where it is NaN.

    Examples
    --------
    >>> f = lambda x: ta.where(x > 0, x * x, 3 * x).sum()
    >>> ta.grad(f)(np.array([-2.0, 4.0]))
    tensor([3., 8.])
    """
    condition = as_tensor("where", condition, x, y)
    return apply(select, condition.astype(bool, copy=False), x, y)


@numpy_function
def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """Return `x` limited to the range from `min` to `max`. Either may be None.

    Examples
    --------
    >>> ta.clip([-1.0, 0.5, 2.0], 0, 1)
    tensor([0. , 0.5, 1. ])
    """
    if not is_scalar(x):
        x = as_tensor("clip", x, min, max)
        if x.dtype.kind in "iu":  # a bound beyond the dtype's range limits nothing
            min = None if type(min) is int and min <= np.iinfo(x.dtype).min else min
            max = None if type(max) is int and max >= np.iinfo(x.dtype).max else max
    if min is None and max is None:
        return copy_of(x)
    if min is not None:
        x = maximum(x, min)
    return x if max is None else minimum(x, max)
