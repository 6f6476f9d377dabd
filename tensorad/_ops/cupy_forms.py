"""NumPy's meaning for the ufuncs to which CuPy gives another, written in those that agree."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorad._backend.protocol import Array


def converted(xp: Any, x: Any, out: Array) -> Array:
    """Return an array or a Python scalar as a new array, in the dtype to compute `out` in."""
    result = xp.empty(getattr(x, "shape", ()), out.dtype)
    xp.copyto(result, x, casting="unsafe")
    return result.astype(np.float32) if out.dtype == np.float16 else result  # as NumPy computes


def _truncated(xp: Any, x: Any, y: Any, out: Array) -> tuple[Array, Array, Array, Array]:
    """Return both converted operands, C's remainder, and where its sign is wrong."""
    x, y = (converted(xp, operand, out) for operand in (x, y))
    rest = xp.fmod(x, y)
    return x, y, rest, (rest != 0) & ((rest < 0) != (y < 0))


def _floor_divide(xp: Any, x: Any, y: Any, out: Array) -> None:
    """CuPy rounds the quotient before it takes the floor, so that 1 // 0.1 is 10 and not 9."""
    if out.dtype.kind != "f":
        xp.floor_divide(x, y, out=out)
        return
    x, y, rest, crosses = _truncated(xp, x, y, out)
    ratio = x / y
    xp.copysign(xp.rint((x - rest) / y - crosses), ratio, out=out)
    xp.copyto(out, ratio, where=y == 0)


def _remainder(xp: Any, x: Any, y: Any, out: Array) -> None:
    if out.dtype.kind != "f":
        xp.remainder(x, y, out=out)
        return
    _, y, rest, crosses = _truncated(xp, x, y, out)
    xp.copysign(rest, y, out=out)
    xp.copyto(out, rest + y, where=crosses)


def _fmod(xp: Any, x: Any, y: Any, out: Array) -> None:
    """CuPy divides integers as floats, which hold only 53 of their bits."""
    if out.dtype.kind == "f":
        xp.fmod(x, y, out=out)
        return
    x, y = (converted(xp, operand, out) for operand in (x, y))
    xp.remainder(x, y, out=out)
    xp.copyto(out, out - y, where=(out != 0) & ((x < 0) != (y < 0)))


def _power(xp: Any, x: Any, y: Any, out: Array) -> None:
    """CuPy truncates a negative power of an integer, where NumPy raises."""
    if out.dtype.kind == "i" and out.size and (y < 0 if isinstance(y, int) else (y < 0).any()):
        raise ValueError("power: integers have no negative integer powers. Convert to floats.")
    xp.power(x, y, out=out)


def _logical(name: str) -> Callable[..., None]:
    """CuPy's logical functions take no complex numbers."""

    def form(xp: Any, *operands: Any, out: Array) -> None:
        is_complex = [np.result_type(getattr(x, "dtype", type(x))).kind == "c" for x in operands]
        getattr(xp, name)(*[x != 0 if c else x for x, c in zip(operands, is_complex)], out=out)

    return form


CUPY_FORMS: dict[str, Callable[..., None]] = {
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "power": _power,
    **{f"logical_{name}": _logical(f"logical_{name}") for name in ("not", "and", "or", "xor")},
}
"""Functions `(xp, *operands, out=)`, by the name of the ufunc that each stands in for."""
