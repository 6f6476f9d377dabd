"""`cupyx.scipy.special`."""

import numpy as np
import scipy.special

from tests.cuda.standin.arrays import array_on_host, deliver, launches, on_host

_REAL = "betaln entr erf erfc erfcx erfinv expit gammaln log_expit log_ndtr logit ndtr"
_COMPLEX = "digamma gamma xlog1py xlogy"

__all__ = ["polygamma"]


def _ufunc(name, takes_complex):
    @launches
    def function(*args, out=None):
        operands = [on_host(arg) for arg in args]
        if not takes_complex and any(map(np.iscomplexobj, operands)):
            raise TypeError(f"Wrong type of arguments for cupyx_scipy_special_{name}")
        with np.errstate(all="ignore"):
            result = getattr(scipy.special, name)(*operands)
        if name == "xlog1py":  # a zero factor hides even a NaN, which it does not in SciPy
            result = np.where(operands[0] == 0, 0, result)
        return deliver(result if out is None else np.broadcast_to(result, out.shape), out)

    return function


@launches
def polygamma(n, x):
    """It is no ufunc: it has no `out`, and takes no scalars."""
    with np.errstate(all="ignore"):
        return deliver(scipy.special.polygamma(array_on_host(n), array_on_host(x)))


for _name in f"{_REAL} {_COMPLEX}".split():
    globals()[_name] = _ufunc(_name, _name in _COMPLEX.split())
    __all__ += [_name]
