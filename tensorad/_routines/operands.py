"""How the routines read their array arguments and cut them along an axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorad._backend.dtypes import FLOAT64, INDEX, DType
from tensorad._core.dispatch import common_backend
from tensorad._core.tensor import Tensor, is_scalar, snapshot
from tensorad._ops.creation import constant, convert
from tensorad._ops.pointwise import cast
from tensorad._ops.shape import one_axis
from tensorad._ops.views import reshaped


def tensors(name: str, *values: Any) -> list[Tensor]:
    """Return the values as strongly typed tensors on one device."""
    backend = common_backend(name, values)
    made = [convert(name, value, None, backend) for value in values]
    return [snapshot(x).to(backend.name) if is_scalar(x) else x for x in made]


def beside(name: str, x: Tensor, value: Any, dtype: Any = None) -> Tensor:
    """Return `value` as a strongly typed tensor on the device of `x`."""
    result = convert(name, value, dtype, common_backend(name, (x, value)))
    return snapshot(result).to(x.device) if is_scalar(value) else result


def integers(name: str, x: Tensor, value: Any, error: type[Exception] = TypeError) -> Tensor:
    """Return indices or counts as int64 on the device of `x`."""
    result = beside(name, x, value)
    if result.dtype.kind not in "iub" and (result.size or hasattr(value, "dtype")):
        raise error(f"{name}: got {result.dtype}, expected integers. Use .astype(ta.int64).")
    return cast(result, INDEX)


def counting(x: Tensor, *bounds: int) -> Tensor:
    """Return `range(*bounds)` as a tensor on the device of `x`."""
    return constant(np.arange(*bounds, dtype=INDEX), x._backend)


def inexact(dtype: DType) -> DType:
    """Return `dtype` if it is floating or complex, else float64."""
    return dtype if dtype.kind in "fc" else FLOAT64


def flat(x: Tensor) -> Tensor:
    """Return the value of `x` in one axis."""
    return reshaped(x, (x.size,))


def with_axis(name: str, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Return `x` and `axis` counted from the front. None, or a 0-d `x`, flattens."""
    if axis is None or not x.shape:
        x = flat(x)
    return x, one_axis(name, 0 if axis is None else axis, x.ndim)


def resized(shape: tuple[int, ...], axis: int, *sizes: int) -> tuple[int, ...]:
    """Return `shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def lined_up(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """Return a vector in the shape that broadcasts along `axis`."""
    return reshaped(vector, resized((1,) * ndim, axis, vector.size))


def cut(x: Any, axis: int, start: int | None, stop: int | None = None) -> Any:
    """Return the view `start:stop` along `axis`, of a tensor or a raw array."""
    return x[(slice(None),) * axis + (slice(start, stop),)]


def one_of(name: str, argument: str, value: Any, *choices: Any) -> None:
    """Raise unless an option is one of `choices`."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name}: {argument}={value!r} is not supported. Use one of {listed}.")
