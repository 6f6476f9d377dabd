"""Linear algebra on stacks of matrices: the array API standard's, with NumPy's additions."""

from numpy.linalg import LinAlgError

from tensorad._core.registry import export as _export
from tensorad._linalg.determinants import det, slogdet
from tensorad._linalg.least_squares import lstsq, matrix_rank, pinv
from tensorad._linalg.norms import cond, matrix_norm, norm, vector_norm
from tensorad._linalg.products import multi_dot, tensordot, vecdot
from tensorad._linalg.spectral import eigh, eigvalsh, svd, svdvals
from tensorad._linalg.standard import cross, diagonal, outer, trace
from tensorad._linalg.systems import inv, matrix_power, solve, solve_triangular
from tensorad._linalg.triangular import cholesky, qr
from tensorad._ops.matmul import matmul
from tensorad._ops.shape import matrix_transpose

__all__ = [
    "LinAlgError", "cholesky", "cond", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv",
    "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose",
    "multi_dot", "norm", "outer", "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd",
    "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip

_export("linalg", *[globals()[n] for n in __all__ if n not in ("LinAlgError", "solve_triangular")])
