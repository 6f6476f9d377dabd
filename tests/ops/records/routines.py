"""Records of NumPy's routines."""

import numpy as np

import tensorad as ta
from tests.ops.record import CUBE, MATRIX, Record, call, use

FEW = ("float64", "float32", "int32")
MANY = (*FEW, "bool", "complex128")
VECTOR = [[(5,)]]
LINES = [[(3, 4)], [(5,)], [()], [(0, 3)]]
TWO = [[(2, 3), (2, 3)], [(3,), (3,)], [(), ()], [(2, 3), (4,)]]
MASK = np.array([True, False, True, True])
PICKS = np.array([[3, 0], [1, 1], [-1, 2]])
KNOTS = np.array([-1.5, -0.25, 0.5, 1.75])


def case(name, function, shapes=MATRIX, dtypes=FEW, **options):
    return use(name, function, shapes, dtypes=dtypes, **options)


def plain(name, shapes, *extra, dtypes=FEW, special=True, **keywords):
    return call(name, shapes, *extra, options={"dtypes": dtypes, "special": special}, **keywords)


def several(name, function, shapes=MATRIX, **options):
    """Return the record of a function with several results: each one's shape, then its elements."""

    def joined(xp, *args):
        parts = [(np.array(part.shape, "i1"), part) for part in function(xp, *args)]
        return xp.concatenate([piece for pair in parts for piece in pair], axis=None)

    return case(name, joined, shapes, **options)


def writing(name, write, shapes):
    def written(xp, x, value):
        x = x.copy()
        write(xp, x, value)
        return x

    return case(name, written, shapes)


def rising(x):
    return KNOTS + x / 32


ARGUMENTS = [
    *[plain(name, MATRIX, 1, None, None, True, 2, MASK) for name in ("sum", "prod")],
    *[plain(name, [[(3, 4)], [(0, 4)], [(3,)]], 0, None, True, 1, MASK) for name in ("max", "min")],
    *[plain(name, MATRIX, 1, where=MASK) for name in ("mean", "var", "any", "all")],
    plain("std", MATRIX, 1, None, None, 1, True, where=MASK),
    plain("reshape", CUBE, (4, -1), "F"),
    plain("ravel", CUBE, "F"),
    case("stack to a dtype", lambda xp, x: xp.stack([x, x], dtype="complex128")),
    case("stack to integers", lambda xp, x: xp.stack([x, x], dtype="int64")),
]

SCANS = [
    plain("cumsum", LINES, dtypes=MANY),
    plain("cumsum", CUBE + VECTOR, 1),
    plain("cumprod", [*LINES, [(1,)]], dtypes=MANY),
    plain("cumprod", CUBE, 1),
    plain("cumulative_sum", LINES, include_initial=True),
    plain("cumulative_prod", LINES, axis=-1, include_initial=True),
]

SORTING = [
    plain("sort", LINES, dtypes=MANY),
    plain("sort", MATRIX, None),
    plain("argsort", LINES, 0, stable=True),
    Record("sort descending", lambda x: ta.sort(x, 0, descending=True),
           lambda x: np.sort(x, 0)[::-1], MATRIX, FEW),
    Record("topk", lambda x: ta.topk(x, 2).values, lambda x: np.sort(x)[:, :-3:-1], MATRIX, FEW),
    case("searchsorted", lambda xp, a, v: xp.searchsorted(a, v, "right", xp.argsort(a)),
         [[(5,), (2, 3)], [(0,), (2,)], [(3,), ()]]),
    several("unique", lambda xp, x: xp.unique(x, True, True, True), LINES),
    several("unique rows", lambda xp, x: xp.unique(x > 0, True, True, True, 0), [[(6, 2)]]),
    several("unique_all", lambda xp, x: xp.unique_all(x)),
    several("unique_counts", lambda xp, x: xp.unique_counts(x)),
    several("unique_inverse", lambda xp, x: xp.unique_inverse(x), special=False),
    case("unique_values", lambda xp, x: xp.sort(xp.unique_values(x))),
    plain("isin", [[(3, 4), (3, 4)], [(), (2,)], [(2,), (0,)]]),
    case("array_equal", lambda xp, x, y: xp.asarray(xp.array_equal(x, y, True)), TWO),
    plain("count_nonzero", LINES[:2], -1, keepdims=True),
    plain("bincount", [[(6,)], [(0,)], [(2, 2)]], dtypes=("uint8", "int64", "bool"), minlength=3),
    case("bincount of weights", lambda xp, w: xp.bincount([3, 0, 3, 1, 0], w), [[(5,)], [(4,)]]),
]  # fmt: skip

SELECTION = [
    plain("take", LINES[:3], [[3, -1], [0, 3]]),
    plain("take", CUBE, 1, 1),
    plain("take", MATRIX, [-5, 9], 1, mode="wrap"),
    plain("take", MATRIX, [-5, 9], mode="clip"),
    case("take_along_axis", lambda xp, x: xp.take_along_axis(x, PICKS, 1),
         [[(3, 4)], [(1, 4)], [(3, 2)], [(4,)]]),
    writing("put_along_axis", lambda xp, x, v: xp.put_along_axis(x, PICKS, v, 1),
            [[(3, 4), (3, 2)], [(3, 4), ()]]),
    writing("put", lambda xp, x, v: xp.put(x.T, [7, -1, 2, 7], v),
            [[(3, 4), (3,)], [(9,), ()], [(2, 2), (1,)]]),
    writing("copyto", lambda xp, x, v: xp.copyto(x[1:], v, where=MASK),
            [[(3, 4), (4,)], [(3, 4), (3, 4)]]),
    case("select", lambda xp, x, y: xp.select([x > 1, y > 0], [x, y], 3), TWO),
    case("choose", lambda xp, x, y: xp.choose([2, 0, 1], [x, y, 4]), TWO),
    case("compress", lambda xp, x: xp.compress(x[0] > 0, x, 1)),
]  # fmt: skip

JOINING = [
    *[plain(f"atleast_{n}d", LINES[:3]) for n in (1, 2, 3)],
    *[
        case(name, lambda xp, x, y, name=name: getattr(xp, name)([x, y]), TWO)
        for name in ("hstack", "vstack", "dstack", "column_stack")
    ],
    case("block", lambda xp, x, y: xp.block([[x, y], [y, x]]), TWO),
    plain("append", TWO),
    case("insert", lambda xp, x, v: xp.insert(x, [3, -4, 3], v, 1),
         [[(3, 4), (3, 3)], [(3, 4), ()], [(3, 2), ()]]),
    case("insert at one place", lambda xp, x, v: xp.insert(x, 1, v, -1),
         [[(3, 4), (3,)], [(4,), (2,)], [(3, 4), (2, 3)]]),
    plain("delete", LINES[:3], [0, -1, 3]),
    plain("delete", MATRIX, slice(1, None, 2), 1),
    several("split", lambda xp, x: xp.split(x, 2, -1), LINES[:2]),
    several("array_split", lambda xp, x: xp.array_split(x, 3, -1), LINES[:2]),
    *[
        several(name, lambda xp, x, name=name: getattr(xp, name)(x, [1, 9]), CUBE + VECTOR)
        for name in ("hsplit", "vsplit", "dsplit")
    ],
    several("unstack", lambda xp, x: xp.unstack(x, axis=-1), LINES[:3]),
    case("apply_along_axis", lambda xp, x: xp.apply_along_axis(lambda v: v[:, None] * v, 0, x),
         [[(3, 2)], [(2,)], [(2, 0)]]),
]  # fmt: skip

ARRANGING = [
    *[plain(name, LINES[:3]) for name in ("fliplr", "flipud", "rot90")],
    plain("rot90", CUBE, -1, (2, 0)),
    plain("rollaxis", CUBE, 0, -1),
    plain("roll", LINES, 7),
    plain("roll", LINES, (1, -2, 5), (0, 1, 0)),
    plain("tile", [*LINES, *CUBE], (2, 3)),
    plain("repeat", LINES, 2, 0),
    plain("repeat", LINES, [2, 0, 1, 3], -1),
    several("broadcast_arrays", lambda xp, x, y: xp.broadcast_arrays(x, y), [[(2, 1), (3,)], *TWO]),
    several("meshgrid", lambda xp, x, y: xp.meshgrid(x, y, x), [[(2,), (3,)]]),
    several("meshgrid ij", lambda xp, *a: xp.meshgrid(*a, indexing="ij", sparse=True), TWO[1:3]),
    case("pad", lambda xp, x, c: xp.pad(x, ((1, 0), (2, 1)), constant_values=c),
         [[(2, 3), (2, 2)], [(0, 2), ()], [(3,), ()]], special=False),
    *[
        plain("pad", [[(2, 3)], [(1,)], [(0,)]], (1, 5), mode)
        for mode in ("edge", "reflect", "symmetric", "wrap")
    ],
    *[plain("pad", [[(2, 3)]], 1, mode, stat_length=(2, 3)) for mode in ("maximum", "mean")],
    plain("pad", [[(2, 3)]], (3, 2), "linear_ramp", end_values=(1, -2), special=False),
]  # fmt: skip

STATISTICS = [
    plain("median", LINES),
    plain("median", CUBE, (2, 0), keepdims=True),
    plain("quantile", LINES[:3], 0.3),
    plain("quantile", MATRIX, [0.5, 1.0], 1, method="nearest"),
    plain("quantile", MATRIX, [0.5, 1.0], 0, method="midpoint"),
    plain("percentile", CUBE, [10, 75], (0, 2), keepdims=True),
    case("quantile in q", lambda xp, x, q: xp.quantile(x, q), [[(5,), (2,)]], FEW[:1],
         domain=(0.1, 0.9), special=False),
    plain("ptp", LINES, 0),
    several("average with weights", lambda xp, x, w: xp.average(x, -1, w * w + 1, True),
            [[(3, 4), (4,)], [(2, 2), (2, 2)], [(3, 4), (3,)]]),
    plain("average", LINES[:3]),
    plain("cov", [*LINES[:2], *CUBE], dtypes=MANY),
    case("cov with weights",
         lambda xp, x, y, w: xp.cov(x, y, False, fweights=[1, 2, 1, 3], aweights=w * w + 1),
         [[(4, 2), (4,), (4,)]], special=False),
    plain("corrcoef", [[(3, 6)], [(5,)]], dtypes=("float64", "int32", "complex128")),
    *[
        plain(f"nan{name}", [[(6, 2)], [(0, 3)], [(2, 0)]], 1)
        for name in ("sum", "prod", "mean", "var", "max", "min")
    ],
    plain("nanstd", MATRIX, 0, ddof=1, keepdims=True),
]  # fmt: skip

CALCULUS = [
    plain("diff", LINES, dtypes=MANY),
    plain("diff", MATRIX, 2, 0, 1, np.ones((2, 4), "f4")),
    plain("ediff1d", LINES, [1, 2], 0),
    several("gradient", lambda xp, x: xp.gradient(x, 0.5), [[(3, 2)], [(1, 3)]]),
    plain("gradient", MATRIX, axis=0, edge_order=2),
    case("gradient at points", lambda xp, f, x: xp.gradient(f, rising(x), axis=1, edge_order=2),
         [[(3, 4), (4,)], [(3, 5), (4,)]], special=False),
    plain("trapezoid", [[(3, 4), (4,)], [(2, 3), (2, 3)]]),
    plain("trapezoid", LINES[:2], dx=0.25, axis=0),
    case("interp", lambda xp, x, at, f: xp.interp(x, rising(at), f),
         [[(3, 4), (4,), (4,)], [(), (4,), (4,)], [(2,), (4,), (3,)]], special=False),
    case("interp with ends", lambda xp, x, f: xp.interp(x, KNOTS, f, -3, 7), [[(4, 6), (4,)]]),
    case("interp with a period", lambda xp, x, f: xp.interp(x, KNOTS, f, period=1.4),
         [[(5,), (4,)]], special=False),
    plain("polyval", [[(3,), (2, 2)], [(0,), (2,)], [(2,), ()]]),
    plain("vander", [[(4,)], [(0,)], [(1,)], [(2, 2)]]),
    plain("vander", VECTOR, 3, True),
    plain("logspace", [[(2,), (2,)], [(), ()]], 4, base=2.0, axis=-1, special=False),
    case("geomspace", lambda xp, x, y: xp.geomspace(-x, -y, 4), TWO[1:3], FEW[:2],
         domain=(0.6, 3), special=False),
    *[
        plain(name, [[(5,), (2,)], [(2,), (5,)], [(3,), (3,)], [(0,), (2,)]], mode, dtypes=dtypes)
        for name, mode, dtypes in [
            ("convolve", "full", MANY), ("convolve", "same", FEW), ("correlate", "valid", FEW),
            ("correlate", "same", ("float64", "complex128")),
        ]
    ],
]  # fmt: skip

RECORDS = [*ARGUMENTS, *SCANS, *SORTING, *SELECTION, *JOINING, *ARRANGING, *STATISTICS, *CALCULUS]
