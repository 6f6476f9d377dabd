"""Calls of LAPACK and cuSOLVER on raw arrays, which fail in the same way on both devices."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import DType
from tensorad._backend.protocol import Array, Backend


def singular(caller: str) -> str:
    """Return the message for a matrix with no inverse."""
    return (
        f"{caller}: Singular matrix, but an invertible one is needed. Add a multiple of the "
        "identity, or use lstsq or pinv."
    )


def call(backend: Backend, routine: str, failure: str, *arguments: Any) -> Any:
    """Return the result of `xp.linalg.<routine>`, or raise LinAlgError with the text `failure`."""
    function = getattr(backend.xp.linalg, routine)
    try:
        if backend is CPU:
            return function(*arguments)
        import cupyx

        with cupyx.errstate(linalg="raise"):  # by default CuPy returns garbage
            return function(*arguments)
    except LinAlgError:
        raise LinAlgError(failure) from None


def store(backend: Backend, outs: Sequence[Array], results: Sequence[Array]) -> None:
    """Copy each result to its place."""
    for out, result in zip(outs, results, strict=True):
        backend.xp.copyto(out, result)


@cache
def _lapack(routine: str, dtype: DType) -> Any:
    from scipy.linalg import get_lapack_funcs

    return get_lapack_funcs(routine, dtype=dtype)


def _diagonal(backend: Backend, a: Array) -> Array:
    if backend is CPU:
        return a.diagonal(0, -2, -1)
    n = a.shape[-1]
    return a.reshape(*a.shape[:-2], n * n)[..., :: n + 1]


def _refuse_zero_pivot(backend: Backend, a: Array, caller: str) -> None:
    if (_diagonal(backend, a) == 0).any():
        raise LinAlgError(singular(caller))


def lu_factor(backend: Backend, packed: Array, pivots: Array, a: Array) -> None:
    """Factorise each matrix. `packed` takes the transposed factors, which is LAPACK's order."""
    for at in np.ndindex(a.shape[:-2]):
        if backend is CPU:
            factors, swaps, _ = _lapack("getrf", packed.dtype)(a[at])
        else:
            from cupyx.scipy import linalg

            with warnings.catch_warnings():  # a zero pivot is an error only for a solve
                warnings.simplefilter("ignore", RuntimeWarning)
                factors, swaps = linalg.lu_factor(a[at], check_finite=False)
        store(backend, (packed[at], pivots[at]), (factors.T, swaps))


def solve(
    backend: Backend,
    out: Array,
    a: Array,
    b: Array,
    factors: Sequence[Array],
    transposed: bool,
    caller: str,
) -> None:
    """Solve with `a` or its transpose, by its LU `factors` if there are any."""
    if not factors:
        if out.size:
            matrix = a.swapaxes(-1, -2) if transposed else a
            backend.xp.copyto(out, call(backend, "solve", singular(caller), matrix, b))
        return
    packed, pivots = factors
    _refuse_zero_pivot(backend, packed, caller)
    for at in np.ndindex(a.shape[:-2]) if out.size else ():
        if backend is CPU:  # SciPy renumbers the pivots in place while it runs
            getrs = _lapack("getrs", packed.dtype)
            x, _ = getrs(packed[at].T, pivots[at].copy(), b[at], int(transposed))
        else:
            from cupyx.scipy import linalg

            pair = packed[at].T, pivots[at]
            x = linalg.lu_solve(pair, b[at], int(transposed), check_finite=False)
        backend.xp.copyto(out[at], x)


def slogdet(backend: Backend, a: Array, factors: Sequence[Array]) -> tuple[Array, Array]:
    """Return the determinant's sign and logarithm, from the LU `factors` if there are any."""
    xp = backend.xp
    with np.errstate(all="ignore"):
        if not factors:
            return tuple(xp.linalg.slogdet(a))
        packed, pivots = factors
        diagonal = _diagonal(backend, packed)
        sizes = abs(diagonal)
        if a.dtype.kind == "c":
            signs = diagonal / xp.where(sizes == 0, 1, sizes)
        else:
            signs = xp.sign(diagonal)
        signs = xp.where(pivots == xp.arange(a.shape[-1]), signs, -signs)
        return signs.prod(axis=-1), xp.log(sizes).sum(axis=-1)


def solve_triangular(
    backend: Backend, out: Array, a: Array, b: Array, lower: bool, unit: bool, caller: str
) -> None:
    """Solve with one triangle of `a`, whose diagonal counts as ones if `unit`."""
    if not out.size:
        return
    if not unit:
        _refuse_zero_pivot(backend, a, caller)
    n = a.shape[-1]
    if backend is not CPU:
        from cupyx.scipy import linalg

        backend.xp.copyto(out, linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit))
    elif n <= 16 and prod(a.shape[:-2]) > 4 * n:  # a loop over rows is the shorter one
        with np.errstate(all="ignore"):
            for i in range(n) if lower else reversed(range(n)):
                row, known = slice(i, i + 1), slice(i) if lower else slice(i + 1, n)
                rest = b[..., row, :] - a[..., row, known] @ out[..., known, :]
                out[..., row, :] = rest if unit else rest / a[..., row, row]
    else:
        trtrs = _lapack("trtrs", a.dtype)
        flipped = a.strides[-1] < a.strides[-2]  # LAPACK reads a C-ordered matrix as its transpose
        for at in np.ndindex(a.shape[:-2]):
            matrix = a[at].T if flipped else a[at]
            out[at], _ = trtrs(matrix, b[at], lower=lower != flipped, trans=flipped, unitdiag=unit)
