"""NumPy, with tensors for arrays: `import tensorad.numpy as np`.

Every name means what it means in NumPy. A function that tensorad has is differentiable. Any other
runs in NumPy on the tensors' values, and raises if that would lose a derivative.

Examples
--------
>>> import tensorad.numpy as np
>>> def f(x):
...     y = np.zeros(2)
...     y[1] = x * x
...     return np.sum(y)
>>> ta.grad(f)(3.0)
tensor(6.)
"""

import sys as _sys
from typing import Any as _Any

import numpy as _numpy

from tensorad._interop import drop_in as _drop_in

ndarray = _drop_in.ndarray
r_, c_, mgrid, ogrid = map(_drop_in.Bracketed, ("r_", "c_", "mgrid", "ogrid"))
linalg = _drop_in.submodule(__name__, _numpy.linalg)
fft = _drop_in.submodule(__name__, _numpy.fft)
random = _drop_in.random_module(__name__)


def __getattr__(name: str) -> _Any:
    """Give what NumPy itself loads only on demand, such as `testing`."""
    return getattr(_numpy, name)


_drop_in.fill(_sys.modules[__name__], _numpy)
