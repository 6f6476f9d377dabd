"""What a record of the op table is, and short ways to write one."""

import warnings
import zlib
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

import tensorad as ta

FLOATS = ("float64", "float32", "float16")
INTEGERS = ("int64", "int32", "int8", "uint8", "uint64", "bool")
REALS = FLOATS + INTEGERS
NUMBERS = (*REALS, "complex128")
MIXED = [
    ("float32", "float64"), ("int64", "float32"), ("float32", "bool"), ("uint8", "int8"),
    ("int64", "uint64"),
]  # fmt: skip
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -2.5]

ANY_SHAPE = [[(3, 4)], [()], [(0, 3)], [(1,)]]
PAIRS = [[(3, 4), (3, 4)], [(2, 1, 3), (2, 1)], [(), (3,)], [(), ()], [(0, 3), (3,)]]
MATRIX = [[(3, 4)]]
CUBE = [[(2, 3, 4)]]


@contextmanager
def quietly():
    """Hide NumPy's warnings about NaN, empty slices and discarded imaginary parts."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


@dataclass(frozen=True)
class Record:
    """One function of tensors, with its meaning in NumPy and the arguments to try it on."""

    name: str
    ours: Callable
    reference: Callable
    shapes: list
    """Lists of argument shapes. The first is also tried in every dtype, strided and tied."""
    dtypes: tuple = NUMBERS
    domain: tuple = (-2.0, 2.0)
    """The range of floating arguments. The function is smooth almost everywhere in it."""
    special: bool = True
    """Whether to try NaN, infinities and signed zeros."""
    differentiable: bool = True
    """False where the derivative is by design not that of the value."""

    def samples(self):
        """Yield the tuples of NumPy arguments that the reference accepts."""
        return (args for args in self._candidates() if self._error(args) is None)

    def rejected(self):
        """Yield each tuple of arguments that the reference refuses, with its exception."""
        return ((args, error) for args in self._candidates() if (error := self._error(args)))

    def smooth_samples(self):
        """Yield float64 arguments with no ties, where the result is floating and differentiable."""
        if self.differentiable and "float64" in self.dtypes:
            rng = self._rng()
            for shapes in self.shapes:
                args = tuple(self._draw(rng, shape, "float64") for shape in shapes)
                if self._error(args) is None and self.expected(*args).dtype == np.float64:
                    yield args

    def expected(self, *args):
        """Return the reference's result as an array."""
        with quietly():
            return np.asarray(self.reference(*args))

    def _error(self, args):
        try:
            self.expected(*args)
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            return error
        return None

    def _rng(self):
        return np.random.default_rng(zlib.crc32(self.name.encode()))

    def _draw(self, rng, shape, dtype):
        kind = np.dtype(dtype).kind
        if kind in "biu":
            values = rng.integers(-4 if kind == "i" else 0, 2 if kind == "b" else 6, shape)
        else:
            values = rng.uniform(*self.domain, shape)
            values = values + 1j * rng.uniform(-1, 1, shape) if kind == "c" else values
        return np.array(values, dtype)

    def _candidates(self):
        rng, first, usual = self._rng(), self.shapes[0], self.dtypes[0]
        for shapes in self.shapes:
            yield tuple(self._draw(rng, shape, usual) for shape in shapes)
        if not first:
            return
        for dtype in self.dtypes[1:]:
            yield tuple(self._draw(rng, shape, dtype) for shape in first)
        for pair in MIXED:
            if len(first) == 2 and self.dtypes in (REALS, NUMBERS):
                yield tuple(self._draw(rng, shape, dtype) for shape, dtype in zip(first, pair))
        if all(first):  # reversed and transposed, then broadcast
            yield tuple(self._draw(rng, shape[::-1], usual)[::-1].T for shape in first)
            yield tuple(np.broadcast_to(self._draw(rng, s[1:], usual), s) for s in first)
        yield tuple(np.array(self._draw(rng, shape, usual).round(), usual) for shape in first)
        if len(first) > 1 and len(set(first)) == 1:
            yield (self._draw(rng, first[0], usual),) * len(first)
        for dtype in ("float64", "float32"):
            if self.special and dtype in self.dtypes:
                yield tuple(np.array(rng.choice(SPECIAL, shape), dtype) for shape in first)


def as_tensors(arrays):
    """Return new tensors on the current device, which are views or one object if the arrays are."""

    def convert(array):
        if array.size and array.ndim and array.strides[0] == 0:
            return ta.broadcast_to(ta.tensor(array[0]), array.shape)
        if array.size and not array.flags.c_contiguous:
            return ta.tensor(array.T[::-1])[::-1].T
        return ta.tensor(array)

    made = {id(array): convert(array) for array in arrays}
    return [made[id(array)] for array in arrays]


def assert_matches(actual, expected, context=""):
    """Check a tensor's shape, dtype and value: exactly for integers, else to a few roundings."""
    actual, expected = actual.numpy(), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), context
    if expected.dtype.kind in "fc":
        tolerance = {2: 4, 4: 32}.get(expected.itemsize, 256) * float(np.finfo(expected.dtype).eps)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=context)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=context)


def use(name, function, shapes=MATRIX, **options):
    """Return the record of `function(xp, *args)`, where `xp` is either tensorad or NumPy."""
    return Record(name, lambda *a: function(ta, *a), lambda *a: function(np, *a), shapes, **options)


def call(name, shapes, *extra, options=None, **keywords):
    """Return the record of the function that has this name in both libraries."""
    spelled = [*map(repr, extra), *(f"{key}={value}" for key, value in keywords.items())]
    return use(
        f"{name}({', '.join(spelled)})" if spelled else name,
        lambda xp, *args: getattr(xp, name)(*args, *extra, **keywords),
        shapes,
        **options or {},
    )


def unary(names, **options):
    return [call(name, ANY_SHAPE, options=options) for name in names.split()]


def binary(names, **options):
    return [call(name, [*PAIRS, [(3,), (4,)]], options=options) for name in names.split()]


def written(name, key, value_shape, update=None, misfits=((7,),)):
    """Return the record of `x[key] = v`, or of `x[key] += v` and its kin, on a copy of `x`."""

    def write(xp, x, value):
        x = x.copy()
        x[key] = value if update is None else update(x[key], value)
        return x

    return use(name, write, [[(3, 4), v] for v in (value_shape, (), *misfits)], dtypes=REALS)
