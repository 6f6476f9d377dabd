"""Linear algebra and contractions."""

import numpy as np
import scipy.linalg

import tensorad as ta
from tests.ops.record import Record, call, use

LAPACK = {"dtypes": ("float64", "float32", "complex128", "int64"), "special": False}
WIDE = {"dtypes": ("float64", "complex128"), "special": False}
PRODUCT = {"dtypes": ("float64", "float32", "complex128", "int8", "bool"), "special": False}
SQUARE = [[(3, 3)], [(2, 2, 2)], [(0, 0)], [(0, 2, 2)], [(2, 3)], [(3,)]]
OBLONG = [[(3, 2)], [(2, 2, 3)], [(0, 2)], [(3,)]]
SYSTEMS = [
    [(3, 3), (3,)], [(2, 2), (2, 2, 1)], [(2, 1, 2, 2), (2, 2, 1)], [(0, 0), (0, 2)],
    [(2, 2), (3,)],
]  # fmt: skip


def dominant(xp, a):
    """Return `a` with a heavy, uneven diagonal: well conditioned, definite and free of ties."""
    if a.ndim < 2:
        return a
    weights = np.eye(*a.shape[-2:]) * (12 + 8 * np.arange(a.shape[-1]))
    return a + xp.asarray(weights.astype(a.dtype))


def joined(xp, *parts):
    return xp.concatenate([xp.ravel(part) for part in parts])


def linalg(name, function, shapes, **options):
    """Return the record of `function(xp, a, ...)` on a well-conditioned `a` of order one."""

    def run(xp, a, *others):
        a = dominant(xp, a)
        return function(xp, a if a.dtype.kind == "i" else a / 16, *others)

    return use(f"linalg.{name}", run, shapes, **{**LAPACK, **options})


def eigh(xp, a):
    w, v = xp.linalg.eigh(a, "U")
    return joined(xp, w, abs(v) ** 2, xp.linalg.eigvalsh(a))


def svd(xp, a):
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    return joined(xp, s, u @ vh, abs(u) ** 2, xp.linalg.svdvals(a))


def cofactors(xp, a):
    if xp is ta:
        return ta.grad(lambda a: ta.linalg.det(a).sum())(a)
    return np.linalg.det(a)[..., None, None] * np.linalg.inv(a).mT


def triangular(solver, a, b):
    return solver(a, b, lower=True) + solver(a, b, "T", unit_diagonal=True)


def filled(xp, a, value):
    a, b = a.copy(), a.copy()
    xp.fill_diagonal(a, value)
    xp.fill_diagonal(b, value, wrap=True)
    return xp.stack([a, b])


def norms(*orders, **how):
    return lambda xp, x: xp.stack([xp.linalg.norm(x, order, **how) for order in orders])


RECORDS = [
    linalg("solve", lambda xp, a, b: xp.linalg.solve(a, b), SYSTEMS),
    Record(
        "linalg.solve_triangular",
        lambda a, b: triangular(ta.linalg.solve_triangular, dominant(ta, a), b),
        lambda a, b: triangular(scipy.linalg.solve_triangular, dominant(np, a), b),
        [[(3, 3), (3,)], [(2, 2), (2, 3)], [(2, 2), (3,)]],
        **LAPACK,
    ),
    linalg("inv", lambda xp, a: xp.linalg.inv(a), SQUARE),
    linalg("det", lambda xp, a: joined(xp, xp.linalg.det(a), *xp.linalg.slogdet(a)), SQUARE),
    linalg("det's gradient", cofactors, SQUARE[:2], dtypes=("float64", "float32")),
    linalg(
        "cholesky",
        lambda xp, a: xp.linalg.cholesky(a) + 2 * xp.linalg.cholesky(a, upper=True),
        SQUARE,
    ),
    linalg("qr", lambda xp, a: joined(xp, *xp.linalg.qr(a)), OBLONG),
    linalg("qr(complete)", lambda xp, a: joined(xp, *xp.linalg.qr(a, "complete")), OBLONG[:1]),
    linalg("eigh", eigh, SQUARE),
    linalg("svd", svd, OBLONG),
    linalg("pinv", lambda xp, a: xp.linalg.pinv(a), OBLONG),
    linalg(
        "lstsq",
        lambda xp, a, b: joined(xp, *xp.linalg.lstsq(a, b)),
        [[(3, 2), (3,)], [(2, 3), (2, 2)], [(3, 2), (2,)]],
        **WIDE,
    ),
    linalg("matrix_rank", lambda xp, a: xp.linalg.matrix_rank(a), [*OBLONG[:2], [(3,)]]),
    linalg(
        "matrix_power",
        lambda xp, a: joined(xp, *[xp.linalg.matrix_power(a, n) for n in (0, 3, -2)]),
        SQUARE,
        **WIDE,
    ),
    linalg("cond", lambda xp, a: xp.linalg.cond(a) + xp.linalg.cond(a, "fro"), SQUARE),
    linalg("norm of matrices", norms(None, "nuc", 2, -2, 1, -np.inf), [[(3, 2)], [(2, 2, 2)]]),
    use("linalg.norm", norms(None, 0, 1, 3, np.inf, axis=0), [[(3, 2)], [(0,)], [()]], **LAPACK),
    use(
        "linalg.vector_norm and matrix_norm",
        lambda xp, x: (
            xp.linalg.vector_norm(x, axis=(0, -1), keepdims=True)
            + xp.linalg.matrix_norm(x, keepdims=True)
        ),
        [[(2, 2, 3)], [(3,)]],
        **LAPACK,
    ),
    use(
        "linalg.multi_dot",
        lambda xp, *chain: xp.linalg.multi_dot(chain),
        [[(2, 3), (3, 2), (2,)], [(2,), (2, 2), (2, 3)], [(2,), (3, 2), (2,)]],
        **PRODUCT,
    ),
    use(
        "linalg's forms of the products",
        lambda xp, a: joined(
            xp,
            xp.linalg.cross(a, a[::-1]),
            xp.linalg.diagonal(a, offset=1),
            xp.linalg.trace(a),
            xp.linalg.outer(a[0, 0], a[1, 1]),
            xp.linalg.matmul(a, xp.linalg.matrix_transpose(a)),
        ),
        [[(2, 2, 3)]],
        **LAPACK,
    ),
    use(
        "einsum(chain)",
        lambda xp, *operands: xp.einsum("...ij,jk,...k->i...", *operands),
        [[(2, 2, 3), (3, 2), (2,)], [(2, 1), (3, 2), (2, 2)], [(2, 2), (3, 2), (2,)]],
        **PRODUCT,
    ),
    use("einsum(kk,k->)", lambda xp, *x: xp.einsum("kk,k->", *x), [[(3, 3), (3,)]], **PRODUCT),
    call(
        "dot",
        [[(2, 3), (2, 3, 2)], [(3,), (3,)], [(), (2,)], [(2, 0), (0, 2)], [(2,), (3,)]],
        options=PRODUCT,
    ),
    call("vdot", [[(2, 3), (3, 2)], [(2,), (3,)]], options=PRODUCT),
    call("inner", [[(2, 3), (2, 3)], [(), (2,)], [(2,), (3,)]], options=PRODUCT),
    call("outer", [[(2, 2), (3,)], [(), (0,)]], options=PRODUCT),
    call("kron", [[(2, 2), (3,)], [(), (2,)]], options=PRODUCT),
    call("tensordot", [[(2, 3, 2), (2, 3)], [(2, 2), (3, 2)]], ([1, 0], [1, 0]), options=PRODUCT),
    call("vecdot", [[(2, 1, 3), (2, 3)], [(3,), (3,)], [(3,), (1,)]], options=PRODUCT),
    call("matvec", [[(2, 2, 3), (3,)], [(2, 3), (2, 3)], [(3,), (3,)]], options=PRODUCT),
    call("vecmat", [[(3,), (2, 3, 2)], [(2, 3), (3, 2)], [(3,), (3,)]], options=PRODUCT),
    call("cross", [[(2, 3), (3,)], [(4,), (4,)]], options=LAPACK),
    call("trace", [[(3, 4, 2)], [(0, 2)], [(3,)]], 1, options=PRODUCT),
    call("diagonal", [[(3, 2, 3)], [(1, 2, 1)], [(3, 3)]], -1, 2, 0),
    call("diag", [[(3,)], [(3, 4)], [(0,)], [()]], 1),
    call("diagflat", [[(2, 2)], [()]], -1),
    use(
        "tril and triu", lambda xp, x: xp.stack([xp.tril(x, 1), xp.triu(x)]), [[(2, 3, 4)], [(3,)]]
    ),
    use("fill_diagonal", filled, [[(5, 2), (2,)], [(2, 2, 2), ()], [(3,), ()]], **PRODUCT),
    use("identity and tri", lambda xp: xp.identity(3) + xp.tri(3, k=-1, dtype=int), [[]]),
]
