"""Which dtypes a tensor may have, and how host data becomes an array of one of them."""

from typing import Any

import numpy as np

DType = np.dtype[Any]

SUPPORTED = frozenset(np.dtype(code) for code in "?bhilqBHILQefdFD")
PYTHON_SCALARS = frozenset({bool, int, float, complex})
BOOL = np.dtype(np.bool_)
INDEX = np.dtype(np.int64)
FLOAT64 = np.dtype(np.float64)


def checked_dtype(name: str, dtype: Any) -> DType:
    """Return `dtype` in native byte order, or raise TypeError on behalf of the op `name`."""
    result: DType = np.dtype(dtype)
    if not result.isnative:
        result = result.newbyteorder("=")
    if result not in SUPPORTED:
        raise TypeError(
            f"{name}: got data of dtype {result}, but a tensor holds booleans, integers, floats "
            "or complex numbers. Convert the data to numbers first."
        )
    return result


def host_array(name: str, data: Any, dtype: Any = None) -> np.ndarray:
    """Return `data` as a plain NumPy array of a supported dtype. It may share `data`'s memory."""
    if isinstance(data, np.ndarray) and hasattr(data, "filled"):
        raise TypeError(f"{name}: a masked array would lose its mask. Call .filled(value) first.")
    if isinstance(data, np.matrix) and name in ("multiply", "power"):
        raise TypeError(
            f"{name}: for an np.matrix, * and ** are matrix products. Use @, or convert it with "
            "np.asarray() to go element by element."
        )
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name}: the data is not a rectangular array: {error}") from None
    if dtype is None:
        return array.astype(checked_dtype(name, array.dtype), copy=False)
    # A list of integers may be too wide for any default dtype, and still fit the one asked for.
    if array.dtype.kind != "O" or not all(isinstance(item, int | float) for item in array.flat):
        checked_dtype(name, array.dtype)
    # Converting from `data` again keeps NumPy's range check on Python integers.
    return np.asarray(data, checked_dtype(name, dtype))
