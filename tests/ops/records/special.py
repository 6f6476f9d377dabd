"""Records of special functions, complex numbers and Fourier transforms."""

import numpy as np
import scipy.special

import tensorad as ta
from tests.ops.record import (
    ANY_SHAPE,
    CUBE,
    FLOATS,
    MATRIX,
    NUMBERS,
    PAIRS,
    REALS,
    Record,
    binary,
    call,
    unary,
    use,
)

WIDE = ("float64", "float32", "int64")
TWO_VECTORS = [[(3,), (3,)]]


def flattened(xp, z):
    """Return a real array that tells all of `z`, so that its derivatives are checked."""
    return xp.stack([xp.real(z), xp.imag(z)])


def on_complex(name, function, shapes=TWO_VECTORS):
    def ours(xp, x, y):
        return flattened(xp, function(xp, x + 1j * y))

    return use(f"{name} of complex", ours, shapes, dtypes=WIDE[:2], special=False)


ELEMENTWISE = [
    *unary("real imag conjugate angle iscomplex isreal signbit isposinf isneginf"),
    *unary("exp2 fabs fix round deg2rad rad2deg degrees radians sinc nan_to_num"),
    *unary("cbrt", domain=(0.3, 3.0)),
    *binary("copysign nextafter heaviside logaddexp2 fmax fmin isclose"),
    *binary("fmod float_power", domain=(0.4, 3.0)),
    call("angle", MATRIX, deg=True),
    call("round", MATRIX, 1, options={"dtypes": ("float64", "int8", "bool", "complex128")}),
    call("around", MATRIX, -1, options={"dtypes": WIDE, "domain": (-99, 99)}),
    call("nan_to_num", MATRIX, nan=3, posinf=7, neginf=-2, options={"dtypes": WIDE}),
    call("isclose", [[(3, 4), (4,)]], 0.5, 0.25, True, options={"dtypes": WIDE}),
    call("allclose", TWO_VECTORS, options={"dtypes": WIDE}),
    call("clip", MATRIX, a_min=-1, a_max=0.5, options={"dtypes": WIDE}),
    use("isclose to a number", lambda xp, x: xp.isclose(x, 1, equal_nan=True)),
    use("divmod", lambda xp, x, y: xp.stack(xp.divmod(x, y)), TWO_VECTORS, domain=(0.4, 3.0)),
    use("modf", lambda xp, x: xp.stack(xp.modf(x))),
    on_complex("absolute and sign", lambda xp, z: xp.absolute(z) + xp.sign(xp.conj(z))),
    on_complex("nan_to_num", lambda xp, z: xp.nan_to_num(z) ** 2),
    on_complex("sinc", lambda xp, z: xp.sinc(z / 4)),
]


def in_scipy(name, function, shapes, dtypes=REALS, **options):
    """Return the record of `function(special, *args)`, with either our module or SciPy's."""
    return Record(
        f"special.{name}",
        lambda *args: function(ta.special, *args),
        lambda *args: function(scipy.special, *args),
        shapes,
        dtypes,
        **options,
    )


def special(names, shapes=ANY_SHAPE, dtypes=REALS, domain=(-2.0, 2.0), **keywords):
    spelled = "".join(f", {key}={value}" for key, value in keywords.items())
    return [
        in_scipy(
            name + spelled,
            lambda module, *args, name=name: getattr(module, name)(*args, **keywords),
            shapes,
            dtypes,
            domain=domain,
        )
        for name in names.split()
    ]


def signed(module, a, b):
    value, sign = module.logsumexp(a, 1, b, return_sign=True)
    return value + 3 * sign


SPECIAL = [
    *special("erf erfc ndtr log_ndtr"),
    *special("expit log_expit", dtypes=NUMBERS),
    *special("erfinv", domain=(-0.8, 0.8)),
    *special("logit entr", domain=(0.1, 0.9)),
    *special("gamma gammaln digamma", domain=(0.4, 3.0)),
    *special("betaln xlogy xlog1py", PAIRS, domain=(0.4, 3.0)),
    in_scipy("polygamma", lambda m, x: m.polygamma(2, x), ANY_SHAPE, WIDE, domain=(1.0, 3.0)),
    in_scipy("polygamma of several orders", lambda m, x: m.polygamma(np.arange(4), x), MATRIX,
             ("float64",), domain=(1.0, 3.0), special=False),
    *special("logsumexp", [[(3, 4)], [()], [(1,)]], NUMBERS),
    *special("logsumexp", CUBE, WIDE, axis=(0, -1), keepdims=True),
    *special("softmax log_softmax", [[(3, 4)], [()]], (*FLOATS, "int64", "complex128")),
    *special("softmax log_softmax", [[(3, 4)], [(0, 3)], [(3,)]], WIDE, axis=1),
    in_scipy("logsumexp with weights", lambda m, a, b: m.logsumexp(a, -1, b),
             [[(3, 4), (3, 4)], [(3,), (2, 1)], [(), (3,)]], WIDE, domain=(0.3, 2.0)),
    in_scipy("logsumexp with signs", signed, [[(3, 4), (4,)]], WIDE, special=False),
]  # fmt: skip


def transform(name, shapes, *, dtypes=("float64",), **keywords):
    def function(xp, x):
        return flattened(xp, getattr(xp.fft, name)(x, **keywords))

    spelled = ", ".join(f"{key}={value}" for key, value in keywords.items())
    return use(f"fft.{name}({spelled})", function, shapes, dtypes=dtypes, special=False)


LINES = [[(2, 4)], [(5,)], [(1,)], [(0, 3)], [(2, 0)]]
FOURIER = [
    *[
        transform(name, LINES, dtypes=(*WIDE, "bool", "complex128"))
        for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    ],
    *[
        transform(name, [[(2, 3, 3)], [(3, 2)]], dtypes=("float64", "complex128"))
        for kind in ("fft", "ifft", "rfft", "irfft")
        for name in (f"{kind}n", f"{kind}2")
    ],
    on_complex("irfft", lambda xp, z: xp.fft.irfft(z, 4, norm="ortho")),
    transform("rfftn", CUBE, s=(3, 3), axes=(2, 0), norm="forward"),
    transform("fftshift", LINES, dtypes=WIDE),
    transform("ifftshift", [[(3, 4, 5)]], axes=(0, -1)),
    use("fft.fftfreq", lambda xp, d: xp.fft.fftfreq(5, d), [[()]], dtypes=WIDE[:1],
        domain=(0.5, 2.0), special=False),
    use("fft.rfftfreq", lambda xp, x: x * xp.fft.rfftfreq(6, 0.5), dtypes=WIDE[:1]),
]  # fmt: skip

RECORDS = [*ELEMENTWISE, *SPECIAL, *FOURIER]
