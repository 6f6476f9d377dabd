"""The elementwise ops. Each reads like its line in a table of derivatives."""

import operator
import weakref
from math import factorial
from math import log as _ln
from typing import Any

import numpy as np

from tensorad._backend.dtypes import BOOL, FLOAT64, DType
from tensorad._backend.layout import contiguous
from tensorad._core.dispatch import apply
from tensorad._core.handle import ARRAY
from tensorad._core.registry import FUNCTIONS, numpy_function
from tensorad._core.tensor import Tensor, is_scalar
from tensorad._ops.creation import as_tensor, copy_of, zeros_like
from tensorad._ops.pointwise import (
    Elementwise,
    Function,
    broadcast_shapes,
    cast,
    conjugated,
    elementwise,
    from_parts,
    imag_part,
    real_part,
    scale,
    shape_of,
)
from tensorad._ops.views import root_of, take_view

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "allclose", "angle", "arccos", "arccosh", "arcsin",
    "arcsinh", "arctan", "arctan2", "arctanh", "around", "asin", "asinh", "atan", "atan2", "atanh",
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "cbrt", "ceil", "clip", "conj", "conjugate", "copysign", "cos", "cosh",
    "deg2rad", "degrees", "divide", "divmod", "equal", "exp", "exp2", "expm1", "fabs", "fix",
    "float_power", "floor", "floor_divide", "fmax", "fmin", "fmod", "greater", "greater_equal",
    "heaviside", "hypot", "imag", "invert", "isclose", "iscomplex", "isfinite", "isinf", "isnan",
    "isneginf", "isposinf", "isreal", "left_shift", "less", "less_equal", "log", "log1p", "log2",
    "log10", "logaddexp", "logaddexp2", "logical_and", "logical_not", "logical_or", "logical_xor",
    "maximum", "minimum", "mod", "modf", "multiply", "nan_to_num", "negative", "nextafter",
    "not_equal", "positive", "pow", "power", "rad2deg", "radians", "real", "reciprocal",
    "remainder", "right_shift", "rint", "round", "sign", "signbit", "sin", "sinc", "sinh", "sqrt",
    "square", "subtract", "tan", "tanh", "true_divide", "trunc", "where",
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
cbrt = elementwise("cbrt", "cbrt{f}({x})", [lambda out: 1 / (3 * out * out)])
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
fmod = elementwise(
    "fmod",
    {
        "f": "fmod{f}({x}, {y})",
        "i": "{y} == 0 || {y} == -1 ? 0 : {x} % {y}",
        "u": "{y} ? {x} % {y} : 0",
    },
    [1, lambda x, y, out: rint((out - x) / y)],
)

# Exponentials and logarithms

exp = elementwise("exp", "ta_exp{f}({x})", ["out"])
exp2 = elementwise("exp2", "exp2{f}({x})", [lambda out: out * _ln(2)])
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
logaddexp2 = elementwise(
    "logaddexp2",
    "ta_logaddexp2{f}({x}, {y})",
    [lambda x, y: 1 / (1 + exp2(y - x)), lambda x, y: 1 / (1 + exp2(x - y))],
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
tanh = elementwise("tanh", "ta_tanh{f}({x})", [lambda out: _tanh_slope(out)])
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


def _tanh_slope(out: Any) -> Any:
    """Return `1 - out * out`: as one op if it will be differentiated, which halves that work."""
    is_differentiated = isinstance(out, Tensor) and out._has_derivative()
    return one_minus_square(out) if is_differentiated else 1 - out * out


one_minus_square = Elementwise(
    "one_minus_square",
    "1 - {x} * {x}",
    [lambda x: -2 * x],
    lambda xp, x, out: xp.subtract(1, xp.multiply(x, x, out=out), out=out),
    np.positive,
)


def _sinc(xp: Any, x: Any, out: Any) -> None:
    xp.multiply(x, np.pi, out=out)
    xp.copyto(out, float(np.finfo(out.dtype).eps), where=out == 0)
    xp.divide(xp.sin(out), out, out=out)


def _sinc_slope(x: Any, out: Any) -> Any:
    """The quotient rule cancels near 0, so Taylor's series gives the derivatives there."""
    is_near = absolute(x) < 0.3
    near, far = np.pi * select(is_near, x, 0), select(is_near, 1, x)
    series, squared = 0.0, near * near
    for k in range(12, 0, -1):
        series = (-1) ** k * 2 * k / factorial(2 * k + 1) + series * squared
    return select(is_near, np.pi * near * series, (cos(np.pi * far) - out) / far)


sinc = elementwise(
    "sinc",
    "{x} == 0 ? 1 : sin{f}(3.141592653589793{f} * {x}) / (3.141592653589793{f} * {x})",
    [_sinc_slope],
    function=_sinc,
    like=lambda x: [np.result_type(x, 1.0)] * 2,
)

# Steps and kinks. The derivative is 0 at the kink of `absolute` and `relu`; ties share equally.

floor = elementwise("floor", {"f": "floor{f}({x})", "iub": "{x}"}, [0])
ceil = elementwise("ceil", {"f": "ceil{f}({x})", "iub": "{x}"}, [0])
trunc = elementwise("trunc", {"f": "trunc{f}({x})", "iub": "{x}"}, [0])
rint: Function = elementwise("rint", "rint{f}({x})", [0])
sign = elementwise(
    "sign",
    {"fiu": "{x} > 0 ? 1 : {x} < 0 ? -1 : {x} == 0 ? 0 : {x}"},
    [0],
    on_complex=lambda g, x, out: scale(imag_part(scale(g, out)), 1j / x),
    complex_tangent=lambda t, x, out: scale(imag_part(scale(t, 1 / x)), 1j * out),
)
absolute = elementwise(
    "absolute",
    {"f": "fabs{f}({x})", "iub": "{x} < 0 ? -{x} : {x}"},
    [lambda x: sign(x)],
    on_complex=lambda g, x, out: scale(g, conjugated(sign(x))),
)
fabs = elementwise("fabs", "fabs{f}({x})", [lambda x: sign(x)])
copysign = elementwise("copysign", "copysign{f}({x}, {y})", [lambda x, out: sign(x) * sign(out), 0])
nextafter = elementwise("nextafter", "nextafter{f}({x}, {y})", [1, 0])
heaviside = elementwise(
    "heaviside", "{x} > 0 ? 1 : {x} < 0 ? 0 : {x} == 0 ? {y} : {x}", [0, lambda x: x == 0]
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
fmax = elementwise(
    "fmax",
    {"fiub": "({x} >= {y}) | ({y} != {y}) ? {x} : {y}"},
    [lambda x, y: _share(x, y) + _wins(x, y), lambda x, y: _share(y, x) + _wins(y, x)],
)
fmin = elementwise(
    "fmin",
    {"fiub": "({x} <= {y}) | ({y} != {y}) ? {x} : {y}"},
    [lambda x, y: _share(y, x) + _wins(x, y), lambda x, y: _share(x, y) + _wins(y, x)],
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


def _wins(x: Any, y: Any) -> Any:
    """Return where `x` is chosen because `y` alone is NaN."""
    return isnan(y) > isnan(x)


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
signbit = elementwise("signbit", "copysign{f}(1, {x}) < 0")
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

# The array API standard's names, and NumPy's other names, for the same functions

abs, pow, mod, true_divide = absolute, power, remainder, divide
asin, acos, atan, atan2 = arcsin, arccos, arctan, arctan2
asinh, acosh, atanh = arcsinh, arccosh, arctanh
bitwise_invert, bitwise_left_shift, bitwise_right_shift = invert, left_shift, right_shift

# Complex numbers


def _part(value: Tensor, x: Tensor) -> Tensor:
    """Return a part of `x` that refuses writes while `x` lives, since they could not reach it."""
    if not x.shape and x._kind != ARRAY:  # a scalar is immutable anyway
        return value
    return take_view(value, contiguous(x.shape), x.dtype.kind != "c" or weakref.ref(root_of(x)))


@numpy_function
def real(x: Any, /) -> Tensor:
    """Return the real part, or `x` itself if it is real.

    The real part of a complex tensor is a copy. So it is read-only for as long as `x` is held, and
    does not follow later writes to `x`.

    Examples
    --------
    >>> ta.grad(lambda t: ta.real((t + 2j) ** 2))(3.0)
    tensor(6.)
    """
    x = as_tensor("real", x)
    return _part(apply(real_part, x), x) if x.dtype.kind == "c" else x


@numpy_function
def imag(x: Any, /) -> Tensor:
    """Return the imaginary part; see `real`."""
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
    return rad2deg(result) if deg else result


@numpy_function
def iscomplex(x: Any, /) -> Tensor:
    """Return where the imaginary part is not zero."""
    return not_equal(imag(as_tensor("iscomplex", x)), 0)


@numpy_function
def isreal(x: Any, /) -> Tensor:
    """Return where the imaginary part is zero."""
    return equal(imag(as_tensor("isreal", x)), 0)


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
def clip(
    x: Any, /, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None
) -> Tensor:
    """Return `x` limited to the range from `min` to `max`. Either may be None.

    `a_min` and `a_max` are NumPy's other names for the bounds.

    Examples
    --------
    >>> ta.clip([-1.0, 0.5, 2.0], 0, 1)
    tensor([0. , 0.5, 1. ])
    """
    if (min is not None and a_min is not None) or (max is not None and a_max is not None):
        raise ValueError("clip: a_min means min, and a_max means max. Give each bound only once.")
    min, max = a_min if min is None else min, a_max if max is None else max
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


# Compositions


def _real(name: str, x: Any) -> Tensor:
    x = as_tensor(name, x)
    if x.dtype.kind == "c":
        raise TypeError(f"{name}: got {x.dtype}, expected real numbers. Take ta.real or ta.abs.")
    return x


def _real_floats(name: str, x: Any) -> Tensor:
    """Return `x` in the smallest floating dtype that holds it, as a ufunc takes it."""
    x = _real(name, x)
    return cast(x, np.promote_types(x.dtype, np.float16))


@numpy_function
def deg2rad(x: Any, /) -> Tensor:
    """Convert angles from degrees to radians."""
    return multiply(_real_floats("deg2rad", x), np.pi / 180)


@numpy_function
def rad2deg(x: Any, /) -> Tensor:
    """Convert angles from radians to degrees."""
    return multiply(_real_floats("rad2deg", x), 180 / np.pi)


@numpy_function
def radians(x: Any, /) -> Tensor:
    """Convert angles from degrees to radians, as `deg2rad` does."""
    return deg2rad(_real("radians", x))


@numpy_function
def degrees(x: Any, /) -> Tensor:
    """Convert angles from radians to degrees, as `rad2deg` does."""
    return rad2deg(_real("degrees", x))


@numpy_function
def float_power(x: Any, y: Any, /) -> Tensor:
    """Return `x` to the power `y`, computed in double precision whatever their dtypes."""
    x = as_tensor("float_power", x, y)
    wide = cast(x, np.promote_types(x.dtype, FLOAT64))
    return power(wide, as_tensor("float_power", y, x) if is_scalar(x) else y)


@numpy_function
def divmod(x: Any, y: Any, /) -> tuple[Tensor, Tensor]:
    """Return `x // y` and `x % y`."""
    return floor_divide(x, y), remainder(x, y)


@numpy_function
def modf(x: Any, /) -> tuple[Tensor, Tensor]:
    """Return the fractional and the whole part of `x`, both with its sign."""
    x = _real_floats("modf", x)
    return fmod(select(isinf(x), copysign(0, x), x), 1), trunc(x)


@numpy_function
def fix(x: Any, /) -> Tensor:
    """Round towards zero, as `trunc` does."""
    return trunc(_real("fix", x))


@numpy_function
def round(x: Any, /, decimals: int = 0) -> Tensor:
    """Round to `decimals` places, with halves going to the even neighbour. The derivative is 0.

    Examples
    --------
    >>> ta.round([0.5, 1.5, 2.567])
    tensor([0., 2., 3.])
    >>> ta.round([1234, 1250], -2)
    tensor([1200, 1200])
    """
    x = as_tensor("round", x)
    try:
        decimals = operator.index(decimals)
    except TypeError:
        raise TypeError(f"round: got decimals={decimals!r}, expected an integer.") from None
    kind = x.dtype.kind
    if kind in "iu" and decimals >= 0:
        return copy_of(x)
    if decimals == 0:
        return rint(x)
    if kind == "b":
        raise TypeError("round: booleans have no decimals. Convert them with .astype(float).")
    if kind == "c":
        return from_parts(round(real_part(x), decimals), round(imag_part(x), decimals))
    unit = float(f"1e{max(decimals, -decimals)}")
    return rint(x * unit) / unit if decimals > 0 else cast(rint(x / unit) * unit, x.dtype)


@numpy_function
def around(x: Any, /, decimals: int = 0) -> Tensor:
    """Round to `decimals` places, as `round` does."""
    return round(x, decimals)


@numpy_function
def isposinf(x: Any, /) -> Tensor:
    """Return where `x` is positive infinity."""
    return equal(_real("isposinf", x), np.inf)


@numpy_function
def isneginf(x: Any, /) -> Tensor:
    """Return where `x` is negative infinity."""
    return equal(_real("isneginf", x), -np.inf)


@numpy_function
def nan_to_num(
    x: Any, /, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    """Replace NaN by `nan`, and infinities by `posinf` and `neginf` or the extreme finite numbers.

    With `copy=False` the result is written into `x`. A replaced element has no gradient.

    Examples
    --------
    >>> ta.nan_to_num([np.nan, np.inf, 2.0], posinf=9)
    tensor([0., 9., 2.])
    """
    x = as_tensor("nan_to_num", x, nan, posinf, neginf)
    if x.dtype.kind not in "fc":
        return copy_of(x) if copy else x
    largest = float(np.finfo(x.dtype).max)

    def mended(part: Tensor) -> Any:
        result = select(isnan(part), nan, part)
        result = select(isposinf(part), largest if posinf is None else posinf, result)
        result = select(isneginf(part), -largest if neginf is None else neginf, result)
        return cast(result, part.dtype)

    result = mended(x) if x.dtype.kind == "f" else from_parts(mended(real(x)), mended(imag(x)))
    if copy or (not x.shape and x._kind != ARRAY):  # a scalar is immutable
        return result
    x[...] = result
    return x


@numpy_function
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    """Return where `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    if not is_scalar(a):
        a = as_tensor("isclose", a, b)
    is_number = is_scalar(b)
    reference = as_tensor("isclose", b, a)
    reference = cast(reference, np.result_type(reference.dtype, 1.0))
    b = b * 1.0 if is_number else reference  # a Python number takes the precision of `a`
    broadcast_shapes("isclose", [shape_of(a), reference.shape])
    with np.errstate(invalid="ignore"):
        is_near = absolute(subtract(a, b)) <= absolute(reference) * rtol + atol
    result = is_near & isfinite(reference) | equal(a, b)
    return result | isnan(as_tensor("isclose", a, b)) & isnan(reference) if equal_nan else result


@numpy_function
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    """Return whether `isclose` holds everywhere, as a 0-d tensor.

    Examples
    --------
    >>> bool(ta.allclose([1.0, 2.0], [1.0, 2.0 + 1e-9]))
    True
    """
    return FUNCTIONS["all"](isclose(a, b, rtol, atol, equal_nan))
