"""Cases for every kind of generated kernel. A family of them is one plan, and so one build.

Values are small integers, so that every sum is exact in whatever order it is taken. A stray
access kills the process, so test_generated.py runs this as a program, against guard pages.
"""

import resource
import sys

import numpy as np
from numpy.testing import assert_array_equal

import tensorad as ta
from tensorad._backend import cuda
from tensorad._compiler.cuda import emit
from tests.cuda import standin
from tests.cuda.guarded import guarded_pointer


def _numbers(shape, dtype="f4"):
    return lambda rng: rng.integers(-4, 5, shape).astype(dtype)


def _indices(shape, size):
    return lambda rng: rng.integers(-size, size, shape)


def _with_nan(shape):
    return lambda rng: np.where(rng.random(shape) < 1.5 / shape[-1], np.nan, _numbers(shape)(rng))


def _extremes(dtype):
    limits = np.iinfo(dtype)
    return lambda rng: rng.choice(np.array([limits.min, limits.max, 0, 1, 7], dtype), 70)


def _assigned(key):
    def function(xp, x, values, *indices):
        x = x.copy()
        x[key(*indices)] = values
        return x

    return function


def _added(key):
    """`np.add.at`, which for tensors is the pullback of indexing."""

    def function(xp, x, values, *indices):
        if xp is ta:
            return ta.grad(lambda x: (x[key(*indices)] * values).sum())(x)
        total = np.zeros_like(x)
        np.add.at(total, key(*indices), values)
        return total

    return function


def _gathered_from_a_broadcast(xp, x, values, rows):
    if xp is np:
        return values.sum((0, 2))
    return ta.grad(lambda x: (ta.broadcast_to(x[:, None], (4, 3, 5))[rows] * values).sum())(x)


def _sum(shape, axis, dtype="f4"):
    return lambda xp, x: (x * 2).sum(axis), _numbers(shape, dtype)


def _kept_and_summed(xp, x, y):
    product = x * y
    return product, product.sum(1)


FAMILIES = {
    "elementwise": [
        (lambda xp, x, y: xp.maximum(x * y, y) - x, _numbers((3, 1, 37)), _numbers((9, 1))),
        (lambda xp, x: x.T[::-1, 1::2] + 1, _numbers((13, 41), "f8")),
        (lambda xp, x: x * x - 1, _numbers(1500)),
        (lambda xp, x: x * x - 1, _numbers(2048 + 800)),
        (lambda xp, x: x + 1, _numbers((0, 3))),
        (lambda xp, x: -x, _numbers(())),
        (lambda xp, x, y: (x // y, x % y), _with_nan((70,)), _numbers(70)),
        (lambda xp, x, y: (x // y, x % y, x * y, x + 1 > x), _extremes("i8"), _numbers(70, "i8")),
        (lambda xp, x, y: (x * y, -x, x - y < x), _extremes("i4"), _extremes("i4")),
        (lambda xp, x, y: (x * y, x // y), _extremes("u2"), _extremes("u2")),
        (_assigned(lambda: np.s_[1::2, ::-3]), _numbers((21, 90)), _numbers(30)),
        (lambda xp, x, y: xp.concatenate([x, y * 2] * 5, 1), _numbers((3, 2)), _numbers((3, 9))),
    ],
    "reductions": [
        _sum((5, 3), 1),
        _sum((70, 33), 1),
        _sum((3, 700), 1, "f8"),
        _sum((2, 7000), 1),
        _sum((9000,), None),
        _sum((3, 300), 0),
        _sum((45, 70), 0, "i8"),
        _sum((2000, 3), 0),
        _sum((300, 40), 0),
        _sum((6, 5, 50), (0, 2)),
        _sum((3, 50, 4, 2), (1, 3)),
        _sum((4, 30, 5), 1),
        _sum((0, 3), 0),
        _sum((0, 3), 1),
        _sum((1, 1), None),
        (_kept_and_summed, _numbers((11, 300)), _numbers(300)),
        (lambda xp, x: (x.max(1), x.T.min(0)), _with_nan((9, 600))),
        (lambda xp, x: (x.max(0), x.min()), _numbers((90, 5), "i1")),
        (lambda xp, x: ((x > 3).max(1), xp.sign(x + 0.5).prod(0)), _numbers((40, 9))),
    ],
    "positions": [
        (lambda xp, x: (x.argmax(1), x.argmin(0)), _numbers((37, 45))),
        (lambda xp, x: (x.argmax(1), x[::-1, ::-1].argmin(1)), _with_nan((7, 600))),
        (lambda xp, x: (x.argmax(), x.argmin(0)), _with_nan((2500, 3))),
        (lambda xp, x: (x.cumsum().argmax(), x.argmin()), _numbers(7000, "i8")),
    ],
    "indexing": [
        (lambda xp, x, i: x[i], _numbers((11, 37)), _indices((3, 5), 11)),
        (lambda xp, x, i, j: x[1:, j, i], _numbers((3, 4, 5)), _indices(9, 5), _indices((7, 1), 4)),
        (lambda xp, x, i: x[i], _numbers((4, 2)), _indices(0, 4)),
        (_added(lambda i: i), _numbers((7, 37)), _numbers((40, 37)), _indices(40, 7)),
        (_added(lambda i: i), _numbers(50), _numbers(700), _indices(700, 50)),
        (_added(lambda i: i), _numbers((5, 3)), _numbers((1, 3)), _indices(1, 5)),
        (
            _added(lambda i, j: np.s_[::-1, i, j]),
            *(_numbers((3, 4, 5)), _numbers((3, 6, 7)), _indices((6, 1), 4), _indices(7, 5)),
        ),
        (_assigned(lambda i: i), _numbers((9, 3)), _numbers((300, 3)), _indices(300, 9)),
        (_assigned(lambda i: np.s_[:, i]), _numbers((2, 30)), _numbers(()), _indices(20, 30)),
        (_gathered_from_a_broadcast, _numbers(3), _numbers((6, 3, 5)), _indices(6, 4)),
    ],
}


def check(family, calls=2):
    """Compare a family with NumPy: at the first call uncaptured, and from then on as a graph."""
    functions = [case[0] for case in FAMILIES[family]]
    compiled = ta.compile(lambda given: [f(ta, *a) for f, a in zip(functions, given)], "native")
    for call in range(calls):
        rng = np.random.default_rng(call)
        given = [[np.asarray(make(rng)) for make in case[1:]] for case in FAMILIES[family]]
        results = compiled([[ta.tensor(x, device="cuda") for x in arrays] for arrays in given])
        for number, (function, arrays, ours) in enumerate(zip(functions, given, results)):
            with np.errstate(all="ignore"):
                expected = function(np, *arrays)
            pairs = zip(ours, expected) if type(ours) is tuple else [(ours, expected)]
            for result, value in pairs:
                assert_array_equal(result.numpy(), np.asarray(value), f"case {number}", strict=True)
    assert compiled.stats.replays == calls - 1


UNROLLED = 1000
"""A value of `emit.FEWEST_UNROLLED` that these cases reach."""


def main(*edit):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    cupy = sys.modules["cupy"] = standin.new_cupy()
    if edit:
        module = cupy.RawModule
        cupy.RawModule = lambda code, options: module(code.replace(*edit), options=options)
    emit.FEWEST_UNROLLED, backend = UNROLLED, cuda.backend(0)
    for family in FAMILIES:
        print(family, flush=True)
        for at_end in (True, False):
            backend._lend = lambda nbytes, at_end=at_end: guarded_pointer(cupy, nbytes, at_end)
            check(family, calls=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
