"""The checks and conversions that the layers share."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tensorad._core.dispatch import common_backend
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor
from tensorad._ops.pointwise import cast


def refuse_unsupported(name: str, **arguments: tuple[Any, Any]) -> None:
    """Raise if one of PyTorch's arguments, given as (value, default), is not at its default."""
    for argument, (value, default) in arguments.items():
        if value is not default and (default is None or value != default):
            raise NotImplementedError(f"{name}: {argument}= is not supported. Leave it out.")


def checked_size(name: str, argument: str, value: Any, lowest: int = 0) -> int:
    """Return `value` as an integer of at least `lowest`."""
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: {argument} is {value!r}, expected an integer.") from None
    if size < lowest:
        bound = f"be at least {lowest}" if lowest else "not be negative"
        raise ValueError(f"{name}: {argument} is {size}, but must {bound}.")
    return size


def checked_probability(name: str, argument: str, value: Any) -> float:
    """Return `value` as a float from 0 to 1."""
    if not 0 <= value <= 1:
        raise ValueError(f"{name}: {argument} is {value}, expected a probability from 0 to 1.")
    return float(value)


def at_least_single(x: Tensor) -> Tensor:
    """Return a floating `x` in float32 if it is float16, else as it is."""
    return cast(x, np.promote_types(x.dtype, np.float32))


def floating_operands(name: str, *operands: Any, like: int = 0) -> list[Any]:
    """Return the operands as tensors on one device, all in the floating dtype of number `like`.

    None stays None. If operand `like` is None, the first operand sets the dtype.
    """
    given = [operand for operand in operands if operand is not None]
    tensors = [None if x is None else as_tensor(name, x, *given) for x in operands]
    common_backend(name, tensors)
    dtypes = [tensor.dtype for tensor in tensors if tensor is not None]
    leader = tensors[like]
    dtype = dtypes[0] if leader is None else leader.dtype
    if dtype.kind != "f" or any(other.kind == "c" for other in dtypes):
        got = " and ".join(map(str, dict.fromkeys(dtypes)))
        raise TypeError(f"{name}: got {got}, expected floats. Convert with .astype().")
    return [None if tensor is None else cast(tensor, dtype) for tensor in tensors]
