"""`cupy.linalg`, and the parts of `cupyx` that go with it.

As in CuPy, a failed factorisation returns garbage unless `errstate(linalg="raise")` is in force.
"""

import warnings
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import scipy.linalg

from tests.cuda.standin.arrays import array_on_host, deliver

__all__ = ["cholesky", "eigh", "eigvalsh", "inv", "qr", "slogdet", "solve", "svd"]

_on_failure = ContextVar("on_failure", default="ignore")
_GARBAGE = 7  # finite, so that a search for NaN does not find it


@contextmanager
def errstate(*, linalg=None):
    token = _on_failure.set(linalg or _on_failure.get())
    try:
        yield
    finally:
        _on_failure.reset(token)


def _matrices(a, square=True):
    host = array_on_host(a)
    if host.ndim < 2 or (square and host.shape[-1] != host.shape[-2]):
        raise np.linalg.LinAlgError(f"Not a stack of suitable matrices: {host.shape}")
    if host.dtype == np.float16:
        raise TypeError("float16 is unsupported in linalg")
    return host


def _run(function, a, *others):
    try:
        with np.errstate(all="ignore"):
            result = function(a, *others)
    except np.linalg.LinAlgError:
        if _on_failure.get() == "raise":
            raise np.linalg.LinAlgError("Error reported by cuSOLVER.") from None
        harmless = _GARBAGE * np.eye(*a.shape[-2:], dtype=a.dtype)
        result = function(np.broadcast_to(harmless, a.shape), *others)
    return tuple(map(deliver, result)) if isinstance(result, tuple) else deliver(result)


def cholesky(a):
    return _run(np.linalg.cholesky, _matrices(a))


def eigh(a, UPLO="L"):
    return _run(np.linalg.eigh, _matrices(a), UPLO)


def eigvalsh(a, UPLO="L"):
    return _run(np.linalg.eigvalsh, _matrices(a), UPLO)


def inv(a):
    return _run(np.linalg.inv, _matrices(a))


def qr(a, mode="reduced"):
    return _run(np.linalg.qr, _matrices(a, square=False), mode)


def slogdet(a):
    return _run(np.linalg.slogdet, _matrices(a))


def solve(a, b):
    a, b = _matrices(a), array_on_host(b)
    if b.ndim != 1 and a.shape[:-1] != b.shape[:-1]:  # stacks do not broadcast
        raise ValueError("a must have (..., M, M) shape and b must have (..., M, K)")
    return _run(np.linalg.solve, a, b)


def svd(a, full_matrices=True, compute_uv=True):
    return _run(np.linalg.svd, _matrices(a, square=False), full_matrices, compute_uv)


def _one_matrix(a):
    if _matrices(a, square=False).ndim != 2:
        raise np.linalg.LinAlgError("Array must be two-dimensional")
    if a.dtype.char not in "fdFD":
        raise NotImplementedError("Only float32, float64, complex64 and complex128 are supported.")
    return array_on_host(a)


def lu_factor(a, overwrite_a=False, check_finite=True):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lu, pivots = scipy.linalg.lu_factor(_one_matrix(a), check_finite=check_finite)
    if not lu.diagonal().all():
        warnings.warn("Singular matrix.", RuntimeWarning, stacklevel=2)
    return deliver(lu), deliver(pivots.astype(np.intc))


def lu_solve(lu_and_piv, b, trans=0, overwrite_b=False, check_finite=True):
    lu, pivots = _one_matrix(lu_and_piv[0]), array_on_host(lu_and_piv[1])
    if pivots.dtype != np.intc:  # cuSOLVER would misread them
        raise TypeError(f"The pivots have dtype {pivots.dtype}")
    b = array_on_host(b).astype(lu.dtype)
    return deliver(scipy.linalg.lu_solve((lu, pivots), b, trans, check_finite=check_finite))


def solve_triangular(a, b, trans=0, lower=False, unit_diagonal=False):
    """It computes in the dtype of `a`, and never notices a zero on the diagonal."""
    a, b = _matrices(a), array_on_host(b)
    if a.shape[:-1] != b.shape[: a.ndim - 1]:
        raise ValueError("incompatible dimensions")
    x = np.full(b.shape, _GARBAGE, np.promote_types(a.dtype, "f"))
    for at in np.ndindex(a.shape[:-2]):
        if unit_diagonal or a[at].diagonal().all():
            x[at] = scipy.linalg.solve_triangular(
                a[at], b[at].astype(x.dtype), trans, lower, unit_diagonal, check_finite=False
            )
    return deliver(x)


IN_SCIPY = [lu_factor, lu_solve, solve_triangular]
IN_CUPYX = [errstate]
