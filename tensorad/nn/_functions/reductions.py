"""What the losses share: their `reduction` argument, and how they weigh a logarithm."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorad._backend.dtypes import DType
from tensorad._core.tensor import Tensor
from tensorad._ops.pointwise import cast, scale

REDUCTIONS = ("mean", "sum", "none")


def check_reduction(
    name: str,
    reduction: str,
    size_average: Any = None,
    reduce: Any = None,
    choices: tuple[str, ...] = REDUCTIONS,
) -> None:
    """Raise unless `reduction` is among the choices, and its two forerunners are left out."""
    if size_average is not None or reduce is not None:
        raise NotImplementedError(
            f"{name}: size_average= and reduce= are deprecated in PyTorch, and not supported. "
            "Pass reduction= by keyword."
        )
    if reduction not in choices:
        raise ValueError(f"{name}: reduction is {reduction!r}, expected one of {choices}.")


def weighed(share: Any, logarithm: Any) -> Any:
    """Return the product, in which a share of 0 adds nothing even if the logarithm is infinite."""
    with np.errstate(invalid="ignore"):
        return scale(share, logarithm)


def reduced(losses: Tensor, reduction: str, dtype: DType, divisor: Any = None) -> Tensor:
    """Return the losses, their sum, or their sum over `divisor` (by default their number)."""
    if reduction != "none":
        count, losses = losses.size, losses.sum()
        if reduction != "sum":
            with np.errstate(divide="ignore", invalid="ignore"):  # the mean of nothing is NaN
                losses = losses / (count if divisor is None else divisor)
    return cast(losses, dtype)
