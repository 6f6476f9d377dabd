"""Fourier transforms, with the values, dtypes and arguments of `numpy.fft`.

`n` and `s` give the lengths to crop or zero-pad to. `norm` says which direction is divided by the
length: "backward", which is the default, "forward", or "ortho" for both by its square root.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._backend.device import DeviceLike
from tensorad._backend.dtypes import FLOAT64, checked_dtype
from tensorad._core.op import Op
from tensorad._core.registry import export
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor, asarray, copy_of
from tensorad._ops.fft import OPPOSITE, fft_op, ifft_op, irfft_op, rfft_op
from tensorad._ops.pointwise import cast, conj_of
from tensorad._ops.shape import Axes, concatenate, one_axis

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_Integers = Sequence[int] | None


def _checked_norm(name: str, norm: str | None) -> str:
    if norm is not None and norm not in tuple(OPPOSITE):
        raise ValueError(f'{name}: got norm={norm!r}, expected "backward", "ortho" or "forward".')
    return norm or "backward"


def _along(name: str, op: Op, x: Any, n: int | None, axis: int, norm: str | None) -> Tensor:
    """Return the transform `op` along one axis, on behalf of the function `name`."""
    x = as_tensor(name, x)
    axis = one_axis(name, axis, x.ndim)
    if n is None:
        n = 2 * (x.shape[axis] - 1) if op is irfft_op else x.shape[axis]
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"{name}: got the length {n!r}, expected an integer.") from None
    if n < 1:
        raise ValueError(
            f"{name}: got {n} points along axis {axis} of shape {x.shape}, expected at least 1."
        )
    if op is rfft_op and x.dtype.kind == "c":
        raise TypeError(f"{name}: got {x.dtype}, expected real numbers. Use a complex transform.")
    dtype = np.result_type(x.dtype, 1.0)
    wide = cast(x, np.promote_types(dtype, np.float32))
    result = op(wide, n=n, axis=axis, norm=_checked_norm(name, norm))
    return cast(result, np.finfo(dtype).dtype) if op is irfft_op else result


def _over(name: str, op: Op, x: Any, s: _Integers, axes: _Integers, norm: str | None) -> Tensor:
    """Return `op` along the last of `axes`, and the complex transform along the others."""
    x, norm = as_tensor(name, x), _checked_norm(name, norm)
    for label, value in ("s", s), ("axes", axes):
        if value is not None and not np.iterable(value):
            raise TypeError(f"{name}: got {label}={value!r}, expected a sequence of integers.")
    if axes is None:
        axes = range(-(x.ndim if s is None else len(s)), 0)
    axes = [one_axis(name, axis, x.ndim) for axis in axes]
    if s is not None and len(s) != len(axes):
        raise ValueError(f"{name}: got {len(s)} lengths for {len(axes)} axes. Give one for each.")
    if not axes:
        if op in (rfft_op, irfft_op):
            raise IndexError(f"{name}: got no axis of shape {x.shape}, expected at least one.")
        return copy_of(x)
    sizes = [x.shape[axis] for axis in axes]
    if s is not None:
        sizes = [size if n == -1 else n for n, size in zip(s, sizes)]
    elif op is irfft_op:
        sizes[-1] = 2 * (sizes[-1] - 1)
    other = ifft_op if op in (ifft_op, irfft_op) else fft_op
    steps = list(zip([other] * (len(axes) - 1) + [op], sizes, axes))
    for step, n, axis in steps if op is irfft_op else reversed(steps):
        x = _along(name, step, x, n, axis, norm)
    return x


def fft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """Return the discrete Fourier transform along `axis`.

    Examples
    --------
    >>> ta.fft.fft([1.0, 1.0])
    tensor([2.+0.j, 0.+0.j])
    """
    return _along("fft", fft_op, x, n, axis, norm)


def ifft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """Return the inverse of `fft`."""
    return _along("ifft", ifft_op, x, n, axis, norm)


def rfft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """Return the `n // 2 + 1` terms of non-negative frequency in the transform of real data.

    Examples
    --------
    >>> power = lambda x: (abs(ta.fft.rfft(x)) ** 2)[0]
    >>> ta.grad(power)(np.array([1.0, 2.0, 3.0]))
    tensor([12., 12., 12.])
    """
    return _along("rfft", rfft_op, x, n, axis, norm)


def irfft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """Return the inverse of `rfft`, of length `n`. An odd length must be given.

    Examples
    --------
    >>> ta.fft.irfft(ta.fft.rfft([1.0, 2.0, 4.0]), n=3)
    tensor([1., 2., 4.])
    """
    return _along("irfft", irfft_op, x, n, axis, norm)


def hfft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """Return the real transform, of length `n`, of a Hermitian signal given by its first half."""
    norm = OPPOSITE[_checked_norm("hfft", norm)]
    return _along("hfft", irfft_op, conj_of(as_tensor("hfft", x)), n, axis, norm)


def ihfft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """Return the inverse of `hfft`."""
    return conj_of(_along("ihfft", rfft_op, x, n, axis, OPPOSITE[_checked_norm("ihfft", norm)]))


def fftn(x: Any, /, s: _Integers = None, axes: _Integers = None, norm: str | None = None) -> Tensor:
    """Return the discrete Fourier transform over `axes`, by default over all."""
    return _over("fftn", fft_op, x, s, axes, norm)


def ifftn(
    x: Any, /, s: _Integers = None, axes: _Integers = None, norm: str | None = None
) -> Tensor:
    """Return the inverse of `fftn`."""
    return _over("ifftn", ifft_op, x, s, axes, norm)


def rfftn(
    x: Any, /, s: _Integers = None, axes: _Integers = None, norm: str | None = None
) -> Tensor:
    """Return `fftn` of real data, with the last of `axes` halved as in `rfft`."""
    return _over("rfftn", rfft_op, x, s, axes, norm)


def irfftn(
    x: Any, /, s: _Integers = None, axes: _Integers = None, norm: str | None = None
) -> Tensor:
    """Return the inverse of `rfftn`, with the lengths `s`."""
    return _over("irfftn", irfft_op, x, s, axes, norm)


def fft2(
    x: Any, /, s: _Integers = None, axes: _Integers = (-2, -1), norm: str | None = None
) -> Tensor:
    """Return the discrete Fourier transform over two axes, by default the last two."""
    return _over("fft2", fft_op, x, s, axes, norm)


def ifft2(
    x: Any, /, s: _Integers = None, axes: _Integers = (-2, -1), norm: str | None = None
) -> Tensor:
    """Return the inverse of `fft2`."""
    return _over("ifft2", ifft_op, x, s, axes, norm)


def rfft2(
    x: Any, /, s: _Integers = None, axes: _Integers = (-2, -1), norm: str | None = None
) -> Tensor:
    """Return `fft2` of real data, with the last of `axes` halved as in `rfft`."""
    return _over("rfft2", rfft_op, x, s, axes, norm)


def irfft2(
    x: Any, /, s: _Integers = None, axes: _Integers = (-2, -1), norm: str | None = None
) -> Tensor:
    """Return the inverse of `rfft2`, with the lengths `s`."""
    return _over("irfft2", irfft_op, x, s, axes, norm)


def _frequencies(name: str, n: int, d: Any, device: DeviceLike | None, dtype: Any) -> Tensor:
    if not isinstance(n, int | np.integer) or n < 1:
        raise ValueError(f"{name}: got n={n!r}, expected a positive integer.")
    dtype = FLOAT64 if dtype is None else checked_dtype(name, dtype)
    if dtype.kind != "f":
        raise ValueError(f"{name}: got the dtype {dtype}, expected a real floating one.")
    n = int(n)
    cycles = np.arange(n // 2 + 1) if name == "rfftfreq" else (np.arange(n) + n // 2) % n - n // 2
    if device is None and isinstance(d, Tensor):
        device = d.device
    return cast(asarray(cycles, FLOAT64, device=device) * (1.0 / (n * d)), dtype)


def fftfreq(n: int, d: Any = 1.0, device: DeviceLike | None = None, *, dtype: Any = None) -> Tensor:
    """Return the frequency of each term of `fft`, for `n` samples that are `d` apart.

    Examples
    --------
    >>> ta.fft.fftfreq(4, d=0.25)
    tensor([ 0.,  1., -2., -1.])
    """
    return _frequencies("fftfreq", n, d, device, dtype)


def rfftfreq(
    n: int, d: Any = 1.0, device: DeviceLike | None = None, *, dtype: Any = None
) -> Tensor:
    """Return the frequency of each term of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies("rfftfreq", n, d, device, dtype)


def _rolled_by_half(name: str, x: Any, axes: Any, direction: int) -> Tensor:
    x = copy_of(as_tensor(name, x))
    for given in range(x.ndim) if axes is None else axes if np.iterable(axes) else [axes]:
        axis = one_axis(name, given, x.ndim)
        before, cut = (slice(None),) * axis, -direction * (x.shape[axis] // 2)
        x = concatenate([x[(*before, slice(cut, None))], x[(*before, slice(cut))]], axis=axis)
    return x


def fftshift(x: Any, /, axes: Axes | None = None) -> Tensor:
    """Move the term of zero frequency to the middle of `axes`, by default of all."""
    return _rolled_by_half("fftshift", x, axes, 1)


def ifftshift(x: Any, /, axes: Axes | None = None) -> Tensor:
    """Return the inverse of `fftshift`."""
    return _rolled_by_half("ifftshift", x, axes, -1)


export("fft", *[globals()[name] for name in __all__])
