"""Special functions, with the values, dtypes and arguments of `scipy.special`."""

from typing import Any

import numpy as np

from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Shape
from tensorad._core.registry import FUNCTIONS, export
from tensorad._core.tensor import Tensor, is_scalar
from tensorad._ops import special as _ops
from tensorad._ops.creation import as_tensor
from tensorad._ops.elementwise import absolute, exp, isfinite, log, log1p, select, sign
from tensorad._ops.fused import softmax as _fused
from tensorad._ops.pointwise import broadcast_shapes, cast, real_of, scale
from tensorad._ops.reduction import reduced_shape, sum_op
from tensorad._ops.shape import Axes, several_axes
from tensorad._ops.views import reshaped

__all__ = [
    "betaln", "digamma", "entr", "erf", "erfc", "erfinv", "expit", "gamma", "gammaln", "log_expit",
    "log_ndtr", "log_softmax", "logit", "logsumexp", "ndtr", "polygamma", "psi", "softmax",
    "xlog1py", "xlogy",
]  # fmt: skip


def erf(x: Any, /) -> Tensor:
    """Return the error function.

    Examples
    --------
    >>> ta.special.erf([0.0, 1.0])
    tensor([0.        , 0.84270079])
    """
    return _ops.erf(x)


def erfc(x: Any, /) -> Tensor:
    """Return `1 - erf(x)`, accurately for large `x` too."""
    return _ops.erfc(x)


def erfinv(y: Any, /) -> Tensor:
    """Return the inverse of the error function, on the range from -1 to 1."""
    return _ops.erfinv(y)


def ndtr(x: Any, /) -> Tensor:
    """Return the distribution function of the standard normal distribution."""
    return _ops.ndtr(x)


def log_ndtr(x: Any, /) -> Tensor:
    """Return `log(ndtr(x))`, accurately in both tails.

    Examples
    --------
    >>> ta.grad(ta.special.log_ndtr)(-100.0)
    tensor(100.009998)
    """
    return _ops.log_ndtr(x)


def gamma(x: Any, /) -> Tensor:
    """Return the gamma function."""
    return _ops.gamma(x)


def gammaln(x: Any, /) -> Tensor:
    """Return the logarithm of the absolute value of the gamma function.

    Examples
    --------
    >>> ta.grad(ta.special.gammaln)(1.0)
    tensor(-0.57721566)
    """
    return _ops.gammaln(x)


def digamma(x: Any, /) -> Tensor:
    """Return the derivative of `gammaln`."""
    return _ops.digamma(x)


psi = digamma


def polygamma(n: Any, x: Any) -> Tensor:
    """Return the `n`th derivative of `digamma` at the real `x`, in float64."""
    return _ops.polygamma(n, x)


def betaln(a: Any, b: Any, /) -> Tensor:
    """Return the logarithm of the absolute value of the beta function."""
    return _ops.betaln(a, b)


def expit(x: Any, /) -> Tensor:
    """Return the logistic function, `1 / (1 + exp(-x))`.

    Examples
    --------
    >>> ta.grad(ta.special.expit)(0.0)
    tensor(0.25)
    """
    return _ops.expit(x)


def log_expit(x: Any, /) -> Tensor:
    """Return `log(expit(x))`, accurately in both tails."""
    return _ops.log_expit(x)


def logit(p: Any, /) -> Tensor:
    """Return `log(p / (1 - p))`, the inverse of `expit`."""
    return _ops.logit(p)


def xlogy(x: Any, y: Any, /) -> Tensor:
    """Return `x * log(y)`, which is 0 where `x` is 0 unless `y` is NaN.

    Examples
    --------
    >>> ta.special.xlogy([0.0, 2.0], [0.0, np.e])
    tensor([0., 2.])
    """
    return _ops.xlogy(x, y)


def xlog1py(x: Any, y: Any, /) -> Tensor:
    """Return `x * log1p(y)`, which is 0 where `x` is 0 unless `y` is NaN."""
    return _ops.xlog1py(x, y)


def entr(x: Any, /) -> Tensor:
    """Return `-x * log(x)`, which is 0 at 0 and minus infinity below."""
    return _ops.entr(x)


# Sums of exponentials. Their rules take zero times anything as zero, so a row that is NaN but is
# not used adds nothing to any derivative.


def _widened(x: Tensor, dtype: DType) -> Tensor:
    """Return `x` in the dtype to compute a result of `dtype` in. Sums overflow float16."""
    return cast(x, np.promote_types(dtype, np.float32))


def _axes(name: str, x: Tensor, axis: Axes | None) -> Shape:
    if not x.shape and axis in (0, -1):  # NumPy allows this on a 0-d array
        return ()
    return tuple(sorted(several_axes(name, axis, x.ndim)))


def _total(x: Tensor, axes: Shape) -> Tensor:
    return sum_op(x, axes=axes, keepdims=True)


def _finite_peak(x: Tensor, axes: Shape) -> Tensor:
    peak = _fused.peak_of(x, axes)
    return select(isfinite(peak), peak, 0)


def _split_sum(shifted: Tensor, weights: Tensor | None, axes: Shape) -> tuple[Tensor, Tensor]:
    """Return the sum of `weights * exp(shifted)` in two parts: from the peaks, and from the rest.

    Kept apart, the rest is not rounded away where a peak dwarfs it.
    """
    peaks = cast(shifted == 0, shifted.dtype)
    rest = exp(shifted) - peaks
    if weights is not None:
        peaks, rest = scale(weights, peaks), scale(weights, rest)
    return _total(peaks, axes), _total(rest, axes)


def logsumexp(
    a: Any,
    axis: Axes | None = None,
    b: Any = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """Return `log(sum(b * exp(a)))` over `axis`, without overflow.

    Parameters
    ----------
    a : array_like
        The exponents. A sum of none, or of minus infinities only, gives minus infinity, and its
        gradient is 0.
    axis : int or tuple of ints, optional
        By default, all axes.
    b : array_like, optional
        Weights, which broadcast against `a`. A weight of 0 removes its term, even a NaN.
    keepdims : bool
        Whether the summed axes stay, with size 1.
    return_sign : bool
        Whether to return the logarithm of the sum's absolute value, and its sign. Otherwise a
        negative sum gives NaN.

    Examples
    --------
    >>> ta.special.logsumexp([1000.0, 1000.0])
    tensor(1000.69314718)
    >>> ta.grad(ta.special.logsumexp)(np.array([0.0, 0.0, -np.inf]))
    tensor([0.5, 0.5, 0. ])
    """
    given = [a] if b is None else [a, b]
    tensors = [as_tensor("logsumexp", x, *given) for x in given]
    broadcast_shapes("logsumexp", [x.shape for x in tensors])
    weak = [1j if x.dtype.kind == "c" else 1.0 for x in tensors]
    dtype = np.result_type(*weak, *[x.dtype for x, y in zip(tensors, given) if not is_scalar(y)])
    a = reshaped(_widened(tensors[0], dtype), tensors[0].shape or (1,))
    b = None if b is None else _widened(tensors[1], dtype)
    counted = a if b is None else select(b == 0, -np.inf, a)
    axes = _axes("logsumexp", counted, axis)
    shape = reduced_shape(counted.shape, axes, bool(keepdims))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        peak = _finite_peak(counted, axes)
        lead, rest = _split_sum(a - peak, b, axes)
        excess = lead - 1 + rest
        result = log1p(excess)
        if b is not None or return_sign or dtype.kind == "c":  # the sum may be far below 1
            total = lead + rest
            direct = log(absolute(total) if return_sign else total)
            result = select(absolute(excess) < 0.5, result, direct)
        result = cast(reshaped(result + peak, shape), dtype)
        return (
            (real_of(result), cast(reshaped(sign(total), shape), dtype)) if return_sign else result
        )


def softmax(x: Any, axis: Axes | None = None) -> Tensor:
    """Return `exp(x) / sum(exp(x))` over `axis`, by default over all elements, without overflow.

    A row of minus infinities gives NaN, which reaches no derivative unless that row is used.

    Examples
    --------
    >>> ta.special.softmax([[0.0, 0.0], [1000.0, -np.inf]], axis=1)
    tensor([[0.5, 0.5],
            [1. , 0. ]])
    """
    x = as_tensor("softmax", x)
    dtype, axes = np.promote_types(x.dtype, np.float16), _axes("softmax", x, axis)
    x = _widened(x, dtype)
    is_fused = dtype.kind == "f" and axes and axes[-1] - axes[0] < len(axes)
    function: Any = _fused.softmax if is_fused else _fused.softmax.composite
    return cast(function(x, axes=axes), dtype)


def log_softmax(x: Any, axis: Axes | None = None) -> Tensor:
    """Return `log(softmax(x))` over `axis`, accurately for probabilities near 0 and near 1.

    Examples
    --------
    >>> ta.special.log_softmax([1000.0, 0.0])
    tensor([    0., -1000.])
    """
    x = as_tensor("log_softmax", x)
    dtype, axes = np.promote_types(x.dtype, np.float16), _axes("log_softmax", x, axis)
    x = _widened(x, dtype)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        shifted = x - _finite_peak(x, axes)
        lead, rest = _split_sum(shifted, None, axes)
        return cast(shifted - log1p(lead - 1 + rest), dtype)


export("special", *[globals()[name] for name in __all__])
FUNCTIONS["special.psi"] = digamma  # the name of SciPy's ufunc
