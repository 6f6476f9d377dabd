"""Dropout as functions."""

from __future__ import annotations

from typing import Any

from tensorad import random
from tensorad._backend.cpu import CPU
from tensorad._core.dispatch import apply
from tensorad._core.mode import current_mode
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor
from tensorad._ops.fused import dropout as ops
from tensorad.nn._arguments import checked_probability, floating_operands

__all__ = ["dropout", "dropout1d", "dropout2d"]


def _dropped(name: str, input: Any, p: float, training: bool, inplace: bool, whole: int) -> Tensor:
    """Drop elements, or with `whole`, channels that span that many last axes."""
    rate, x = checked_probability(name, "p", p), as_tensor(name, input)
    if whole and x.ndim not in (whole + 1, whole + 2):
        raise ValueError(
            f"{name}: got shape {x.shape}, expected an optional batch axis, a channel axis and "
            f"{whole} more."
        )
    if not training or not rate:
        return x
    (x,) = floating_operands(name, x)
    state, levels = random._claim_draw().to(x.device), current_mode().batches
    if whole or levels or x._backend is CPU:  # there, keeping the mask is quicker than a redraw
        shape = (*[level.size for level in levels], *x.shape[: x.ndim - whole], *[1] * whole)
        mask = apply(ops.kept, state, shape=shape, rate=rate)
        for level in levels:
            mask = level.example_of(mask)
        result = ops.masked(x, mask, rate)
    else:
        result = apply(ops.dropout, x, state, rate=rate)
    if not inplace:
        return result
    x[...] = result
    return x


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and divide the others by `1 - p`.

    The mask comes from `ta.random`. One seed gives one mask, eager and compiled, on every device.

    Examples
    --------
    >>> sorted(set(F.dropout(ta.ones(100), 0.75).tolist()))
    [0.0, 4.0]
    """
    return _dropped("dropout", input, p, training, inplace, 0)


def dropout1d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Apply `dropout` to whole channels of an input of shape (N, C, L) or (C, L)."""
    return _dropped("dropout1d", input, p, training, inplace, 1)


def dropout2d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Apply `dropout` to whole channels of an input of shape (N, C, H, W)."""
    if as_tensor("dropout2d", input).ndim == 3:  # PyTorch reads that as (N, C, L), for now
        raise ValueError(
            f"dropout2d: got shape {input.shape}, which could be (C, H, W) or (N, C, L). Add a "
            "batch axis with x[None], or use dropout1d."
        )
    return _dropped("dropout2d", input, p, training, inplace, 2)
