"""The ufuncs, and the array operators that call them."""

import numpy as np

from tests.cuda.standin.arrays import array_on_host, deliver, launches, ndarray, on_host

_NAMES = [
    "absolute", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "bitwise_and", "bitwise_or", "bitwise_xor", "cbrt", "ceil", "conjugate", "copysign", "cos",
    "cosh", "divide", "equal", "exp", "exp2", "expm1", "fabs", "floor", "floor_divide", "fmax",
    "fmin", "fmod", "greater", "greater_equal", "heaviside", "hypot", "invert", "isfinite", "isinf",
    "isnan", "left_shift", "less", "less_equal", "log", "log10", "log1p", "log2", "logaddexp",
    "logaddexp2", "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum",
    "multiply", "negative", "nextafter", "not_equal", "positive", "power", "reciprocal",
    "remainder", "right_shift", "rint", "sign", "signbit", "sin", "sinh", "sqrt", "square",
    "subtract", "tan", "tanh", "trunc",
]  # fmt: skip
_TINY = np.finfo(np.float32).tiny


def _flushed(value):
    """CuPy compiles every kernel with -ftz=true, so float32 subnormals count as zero."""
    if getattr(value, "dtype", None) != np.float32:
        return value
    return np.where(abs(value) < _TINY, value * 0, value)


def _is_float(*operands):
    return np.result_type(*operands).kind == "f"


def _floor_divide(x, y):
    """CuPy rounds the quotient first: 1.0 // 0.1 is 10, where NumPy has 9."""
    return np.floor(np.divide(x, y)) if _is_float(x, y) else np.floor_divide(x, y)


def _remainder(x, y):
    """It follows from that quotient: 1.0 % inf is NaN, where NumPy has 1."""
    return x - _floor_divide(x, y) * y if _is_float(x, y) else np.remainder(x, y)


def _power(x, y):
    """A negative power of an integer is truncated, where NumPy raises."""
    if np.result_type(x, y).kind != "i":
        return np.power(x, y)
    return np.power(x, abs(y)) * ((y >= 0) | (abs(x) == 1))


def _fmod(x, y):
    """Integers are divided as floats, so those beyond 2**53 are rounded first."""
    if _is_float(x, y):
        return np.fmod(x, y)
    rest = np.where(y == 0, 0, np.fmod(x, y, dtype=np.float64))
    return rest.astype(np.fmod(x, y).dtype)


_FORMULAS = {"floor_divide": _floor_divide, "remainder": _remainder, "power": _power, "fmod": _fmod}


class ufunc:
    def __init__(self, name):
        self._name, self._numpy = name, getattr(np, name)
        self.nin = self._numpy.nin
        self._takes_complex = not name.startswith("logical") and any(
            loop.startswith("F") for loop in self._numpy.types
        )

    @launches
    def __call__(self, *args, out=None, casting="same_kind"):
        if len(args) == self.nin + 1 and out is None:
            *args, out = args
        if len(args) != self.nin:
            raise TypeError(f"Wrong number of arguments for {self._name!r}")
        operands = [on_host(arg) for arg in args]
        if not self._takes_complex and any(map(np.iscomplexobj, operands)):
            raise TypeError(f"Wrong type of arguments for {self._name}")
        with np.errstate(all="ignore"):
            result = _flushed(_FORMULAS.get(self._name, self._numpy)(*map(_flushed, operands)))
        if out is None:
            return deliver(result)
        shape, dtype = array_on_host(out).shape, np.result_type(result)
        if not np.can_cast(dtype, out.dtype, casting):
            raise TypeError(f"Cannot cast the output from {dtype} to {out.dtype} ({casting!r})")
        return deliver(np.broadcast_to(result, shape), out)

    @launches
    def at(self, a, indices, b=None):
        if self._name != "add":
            raise NotImplementedError(f"`{self._name}.at` is not in the stand-in")
        host = array_on_host(a)
        if host.dtype.char not in "efdilqILQ":
            raise TypeError(f"cupy.add.at does not support {host.dtype}")
        with np.errstate(all="ignore"):
            np.add.at(host, a._key(indices)[0], np.asarray(on_host(b)).astype(host.dtype))

    def reduce(self, array, axis=0, dtype=None, out=None, keepdims=False):
        method = {"add": ndarray.sum, "multiply": ndarray.prod}.get(self._name)
        if method is None:
            raise NotImplementedError(f"`{self._name}.reduce` is not supported yet")
        return method(array, axis, dtype, out, keepdims)


UFUNCS = {name: ufunc(name) for name in _NAMES}


def _dispatch(self, function, method, *inputs, **options):
    """A NumPy ufunc that meets a device array hands over to CuPy's, NumPy operands and all."""
    if method != "__call__" or function.__name__ not in UFUNCS:
        return NotImplemented
    if "out" in options:
        (options["out"],) = options["out"]
    return UFUNCS[function.__name__](*inputs, **options)


def _add_operators():
    def define(operator, name, form):
        function = UFUNCS[name]
        setattr(ndarray, f"__{operator}__", lambda *operands: form(function, *operands))

    arithmetic = {
        "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power",
        "floordiv": "floor_divide", "mod": "remainder", "and": "bitwise_and", "or": "bitwise_or",
        "xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift",
    }  # fmt: skip
    others = {
        "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
        "ge": "greater_equal", "neg": "negative", "pos": "positive", "abs": "absolute",
        "invert": "invert",
    }  # fmt: skip
    for operator, name in {**arithmetic, **others}.items():
        define(operator, name, lambda function, *operands: function(*operands))
    for operator, name in arithmetic.items():
        define(f"r{operator}", name, lambda function, x, y: function(y, x))
        define(f"i{operator}", name, lambda function, x, y: function(x, y, out=x))
    ndarray.__array_ufunc__ = _dispatch


_add_operators()
