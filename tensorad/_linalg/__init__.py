"""Linear algebra and contractions. `__all__` has the names that stand directly in `ta`."""

from tensorad._linalg.diagonals import (
    diag,
    diagflat,
    diagonal,
    fill_diagonal,
    identity,
    trace,
    tri,
    tril,
    triu,
)
from tensorad._linalg.products import (
    cross,
    dot,
    inner,
    kron,
    matvec,
    outer,
    tensordot,
    vdot,
    vecdot,
    vecmat,
)
from tensorad._linalg.subscripts import einsum

__all__ = [
    "cross", "diag", "diagflat", "diagonal", "dot", "einsum", "fill_diagonal", "identity", "inner",
    "kron", "matvec", "outer", "tensordot", "trace", "tri", "tril", "triu", "vdot", "vecdot",
    "vecmat",
]  # fmt: skip
