"""Records of the ops that the other functions are composed from."""

import operator

import numpy as np

import tensorad as ta
import tensorad.nn.functional as F
from tensorad._backend.cpu import CPU
from tensorad._ops.creation import transfer
from tensorad._ops.elementwise import one_minus_square
from tensorad._ops.pointwise import scale
from tests.ops.record import (
    ANY_SHAPE,
    CUBE,
    FLOATS,
    INTEGERS,
    MATRIX,
    PAIRS,
    REALS,
    Record,
    binary,
    call,
    unary,
    use,
    written,
)

ELEMENTWISE = [
    *unary("negative positive square exp expm1 sin cos sinh cosh tanh arctan arcsinh"),
    *unary("absolute sign floor ceil trunc rint isnan isinf isfinite logical_not invert"),
    *unary("sqrt log log1p log2 log10 reciprocal", domain=(0.3, 3.0)),
    *unary("arcsin arccos arctanh tan", domain=(-0.8, 0.8)),
    *unary("arccosh", domain=(1.3, 3.0)),
    *binary("add subtract multiply maximum minimum logaddexp hypot arctan2"),
    *binary("divide power floor_divide remainder", domain=(0.4, 3.0)),
    *binary("equal not_equal less less_equal greater greater_equal"),
    *binary("logical_and logical_or logical_xor"),
    *binary("bitwise_and bitwise_or bitwise_xor left_shift right_shift", dtypes=INTEGERS + FLOATS),
    *[
        use(name, lambda xp, x, function=function: function(x), ANY_SHAPE, **options)
        for name, function, options in [
            ("x + 1", lambda x: x + 1, {}),
            ("2.5 - x", lambda x: 2.5 - x, {}),
            ("x * True", lambda x: x * True, {}),
            ("0 * x", lambda x: 0 * x, {}),
            ("x / 4", lambda x: x / 4, {}),
            ("3 / x", lambda x: 3 / x, {"domain": (0.4, 3.0)}),
            ("x ** 3", lambda x: x**3, {}),
            ("1.5 ** x", lambda x: 1.5**x, {}),
            ("x // -3", lambda x: x // -3, {}),
            ("x % -0.75", lambda x: x % -0.75, {}),
            ("x // 1 // 0.1", lambda x: x // 1 // 0.1, {"differentiable": False}),
            ("x ** -1", lambda x: x**-1, {"domain": (0.4, 3.0)}),
            ("x + 300", lambda x: x + 300, {}),
            ("x < -1", lambda x: x < -1, {}),
            ("x >= 0.5", lambda x: x >= 0.5, {}),
            ("-abs(+x)", lambda x: -abs(+x), {}),
            ("bit operators", lambda x: (~x & 5 | 8 ^ x) << 1 >> 2, {}),
            ("x << 70", lambda x: x << 70, {"dtypes": INTEGERS}),
            ("x * float64", lambda x: x * np.float64(0.1), {}),
            ("array * x", lambda x: np.array([[2], [3]], np.float32)[:, None] * x, {}),
        ]
    ],
    use("where", lambda xp, x, y: xp.where(x > 0, x, y), PAIRS, dtypes=REALS),
    use("where with a scalar", lambda xp, x: xp.where(x > 0, 0.5, x), ANY_SHAPE, dtypes=REALS),
    use("where on numbers", lambda xp, x: xp.where(x, 1, 0.0), differentiable=False),
    call("clip", ANY_SHAPE, -1, 1, options={"dtypes": REALS}),
    call("clip", MATRIX, None, 0.5, options={"dtypes": REALS}),
    call("clip", MATRIX, 2, 1000, options={"dtypes": REALS}),
    call("clip", [[(3, 4), (4,), (3, 1)]], options={"dtypes": REALS}),
    Record("relu", F.relu, lambda x: np.maximum(x, 0), ANY_SHAPE, FLOATS + INTEGERS[:-1]),
    Record("one_minus_square", one_minus_square, lambda x: 1 - x * x, ANY_SHAPE, FLOATS),
    Record("scale", scale, lambda x, y: np.where((x == 0) | (y == 0), 0, x * y), PAIRS, FLOATS),
]

REDUCIBLE = [[(2, 3, 4)], [(3, 1, 2)], [(0, 3, 2)], [(2, 0, 3)], [(5,)]]
REDUCTIONS = [
    *[
        record
        for name in ("sum", "prod", "max", "min", "mean", "var", "std", "any", "all")
        for record in (
            call(name, [*ANY_SHAPE, [(5,)]]),
            call(name, REDUCIBLE, axis=1),
            call(name, REDUCIBLE, axis=(-1, 0), keepdims=True),
        )
    ],
    *[
        record
        for name in ("argmax", "argmin")
        for record in (
            call(name, ANY_SHAPE),
            call(name, MATRIX, keepdims=True),
            call(name, REDUCIBLE, axis=1),
            call(name, REDUCIBLE, axis=-1, keepdims=True),
        )
    ],
    call("sum", MATRIX, axis=()),
    call("sum", MATRIX, dtype="float32", options={"dtypes": FLOATS[:2] + INTEGERS}),
    call("mean", MATRIX, dtype="float64", options={"dtypes": REALS}),
    call("var", MATRIX, axis=0, ddof=1),
    call("std", MATRIX, axis=1, correction=1),
]

PRODUCTS = [
    call("matmul", [[(3, 4), (4, 2)], [(0, 4), (4, 2)], [(3, 0), (0, 2)], [(3, 4), (3, 4)]]),
    use("matmul of vectors", lambda xp, a, b: a @ b,
        [[(4,), (4,)], [(3, 4), (4,)], [(4,), (4, 2)], [(0,), (0,)], [(), (3,)], [(3,), (2,)]]),
    use("matmul of stacks", lambda xp, a, b: a @ b,
        [[(2, 3, 3), (2, 3, 3)], [(2, 1, 2, 3), (3, 3, 2)], [(2, 2, 3), (3, 2)], [(2, 2, 3), (3,)],
         [(2, 3), (2, 3, 2)], [(3,), (2, 3, 2)], [(0, 2, 3), (1, 3, 2)], [(2, 2, 2), (3, 2, 2)]]),
]  # fmt: skip

SHAPES = [
    call("reshape", [[(3, 4)], [(0, 3)], [(5,)]], (2, -1)),
    call("reshape", [[(1, 1)], [()], [(2,)]], ()),
    call("ravel", ANY_SHAPE),
    call("transpose", ANY_SHAPE),
    call("transpose", CUBE + MATRIX, (1, -1, 0)),
    call("swapaxes", CUBE + MATRIX, 0, 2),
    call("matrix_transpose", [*CUBE, [(3,)]]),
    call("moveaxis", CUBE + MATRIX, (0, 1), (2, 0)),
    call("expand_dims", ANY_SHAPE, (0, -1)),
    call("squeeze", [[(1, 3, 1)], [(1,)], [()]]),
    call("squeeze", [[(1, 3, 1)], [(2, 1)]], 0),
    call("flip", ANY_SHAPE),
    call("flip", [*CUBE, [(3,)]], 1),
    call("broadcast_to", [[(3, 1)], [()], [(2, 3, 4)], [(5,)]], (2, 3, 4)),
    call("broadcast_to", [[(3,)], [(1, 1)]], (0, 3)),
    use("flatten", lambda xp, x: x.T.flatten(), ANY_SHAPE),
    use("chain of views", lambda xp, x: x.mT[::-1, 1:].reshape(2, 3, 3, 1).T[0], CUBE),
    use("concatenate", lambda xp, x, y: xp.concatenate([x, y, x], axis=-1),
        [[(2, 3), (2, 3)], [(2, 0), (2, 1)], [(0, 2), (0, 1)], [(2, 3), (3, 3)], [(), ()]]),
    use("concatenate flat", lambda xp, x, y: xp.concatenate([x, y], axis=None), PAIRS),
    use("stack", lambda xp, x, y: xp.stack([x, y], axis=-1), PAIRS),
]  # fmt: skip

CREATION = [
    use("asarray of a list", lambda xp, x, y: xp.asarray([[x, y], [y, x]]), PAIRS),
    Record("tensor", lambda x: ta.tensor(x), np.array, ANY_SHAPE),
    Record("stop_gradient", lambda x: ta.stop_gradient(x), np.array, ANY_SHAPE,
           differentiable=False),
    Record("transfer", lambda x: transfer(transfer(x, target=CPU), target=x._backend), np.array,
           ANY_SHAPE),
    call("astype", ANY_SHAPE, "float64", options={"dtypes": REALS}),
    call("astype", MATRIX, "float32", options={"dtypes": REALS}),
    call("astype", MATRIX, "int32", options={"dtypes": REALS, "special": False}),
    call("astype", MATRIX, "bool"),
    *unary("zeros_like ones_like"),
    call("full_like", ANY_SHAPE, 3),
    use("full", lambda xp, x: xp.full((2, 3), x), [[(3,)], [()], [(2,)]]),
    use("linspace", lambda xp, x, y: xp.linspace(x, y, 4), PAIRS, special=False),
    use("linspace open", lambda xp, x: xp.linspace(x, 3, 5, endpoint=False), [[()]], special=False),
    Record("empty_like", lambda x: ta.empty_like(x), np.zeros_like, ANY_SHAPE),
    Record("empty", lambda: ta.empty((2, 3)), lambda: np.zeros((2, 3)), [[]]),
    call("zeros", [[]], (2, 0)),
    call("zeros", [[]], -1),
    call("ones", [[]], 3, dtype="int8"),
    call("ones", [[]], 2.5),
    call("arange", [[]], 5),
    call("arange", [[]], 1, -1, -0.25, dtype="float32"),
    call("linspace", [[]], 0, 1, 5),
    call("eye", [[]], 2, 3, k=1),
]  # fmt: skip

ROWS, COLUMNS = np.array([[2], [0], [2]]), np.array([1, -1])
MASK = np.array([True, False, True])
KEYS = {
    "1": (1, (4,)),
    "-1, 2": ((-1, 2), ()),
    "::-1, 1::2": (np.s_[::-1, 1::2], (3, 2)),
    "..., None, 0": (np.s_[..., None, 0], (3, 1)),
    "2:1": (np.s_[2:1], (4,)),
    "...": (..., (3, 4)),
    "[2, 0, 2]": ([2, 0, 2], (3, 4)),
    ":, columns": (np.s_[:, COLUMNS], (3, 2)),
    "rows, columns": ((ROWS, COLUMNS), (3, 2)),
    "mask": (MASK, (2, 4)),
}


def _masked_fill(xp, x):
    x = x.copy()
    x[x > 1] = 1
    return x


def _recurrence(xp, x):
    y = xp.zeros_like(x)
    for row in range(1, len(x)):
        y[row] = y[row - 1] * x[row] + x[row - 1]
    return y


def _overlapping(xp, x):
    x = x.copy()
    x[:, 1:] *= x[:, :-1]
    x[::-1] = x
    return x


def _accumulated(xp, x, values):
    x = x.copy()
    np.add.at(x, [2, 0, 2], values)
    np.subtract.at(x.T, (slice(1, None), 1), x[0, 1:].copy())
    return x


INDEXING = [
    *[use(f"x[{text}]", lambda xp, x, key=key: x[key]) for text, (key, _) in KEYS.items()],
    *[written(f"x[{text}] = v", key, shape) for text, (key, shape) in KEYS.items()],
    *[use(f"x[{key}]", lambda xp, x, key=key: x[key]) for key in (3, [0, 3], 0.5, (0, 0, 0))],
    *[written(f"x[{key}] = v", key, (4,), misfits=()) for key in (3, [0, 3])],
    written("x[1:] += v", np.s_[1:], (4,), operator.iadd),
    written("x[[2, 0, 2]] *= v", [2, 0, 2], (3, 1), operator.imul),
    use("x[rows, :, columns]", lambda xp, x: x[ROWS // 2, :, COLUMNS], CUBE),
    use("x[argmax]", lambda xp, x: x[xp.arange(3), x.argmax(1)]),
    use("x[scalar tensor]", lambda xp, x: x[x[:, 0].argmin()]),
    use("x[x > 0]", lambda xp, x: x[x > 0], ANY_SHAPE, dtypes=REALS),
    use("x[x > 1] = 1", _masked_fill, ANY_SHAPE, dtypes=REALS),
    use("recurrence", _recurrence),
    use(
        "nonzero", lambda xp, x: xp.stack(xp.nonzero(x > 0)), [*CUBE, [(0, 2)], [()]], dtypes=REALS
    ),
    use("argwhere", lambda xp, x: xp.argwhere(x > 0), ANY_SHAPE, dtypes=FLOATS),
    call("flatnonzero", ANY_SHAPE),
    use(
        "add.at",
        _accumulated,
        [[(3, 4), (3, 4)], [(3, 4), ()]],
        dtypes=("float64", "float32", "int64", "complex128"),
    ),
    use("overlapping writes", _overlapping),
]


def _philox():
    return np.random.Generator(np.random.Philox(7))


TRAINING = [
    Record("normal", lambda x: ta.random.default_rng(7).normal(x, 2.0),
           lambda x: _philox().normal(x, 2.0), ANY_SHAPE, ("float64",)),
]  # fmt: skip

RECORDS = [*ELEMENTWISE, *REDUCTIONS, *PRODUCTS, *SHAPES, *CREATION, *INDEXING, *TRAINING]
