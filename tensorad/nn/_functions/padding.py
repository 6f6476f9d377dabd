"""Padding with PyTorch's arguments. Margins are views, so no gradient is scattered by index."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor, copy_of, full
from tensorad._ops.shape import flip, joined
from tensorad._ops.views import expanded
from tensorad._routines.operands import cut, one_of, resized

_SPARE = {"reflect": 1, "circular": 0}  # how much narrower than its axis a margin must be


def pad(
    input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Return a copy with margins around its last axes. `ta.pad` takes NumPy's arguments instead.

    Parameters
    ----------
    pad
        The widths before and after the last axis, then the axis before it, and so on. A negative
        width cuts elements off.
    mode
        "constant" for `value`, by default 0; "reflect", "replicate" or "circular".

    Examples
    --------
    >>> F.pad([[1, 2, 3]], (2, 1), mode="reflect")
    tensor([[3, 2, 1, 2, 3, 2]])
    """
    x, widths = as_tensor("pad", input), checked_widths("pad", pad)
    one_of("pad", "mode", mode, "constant", "reflect", "replicate", "circular")
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ValueError(
            f"pad: got {len(widths)} widths for an input of shape {x.shape}, expected a pair for "
            "each of its last axes."
        )
    if mode != "constant" and value is not None and value != 0:
        raise ValueError(f"pad: mode={mode!r} takes no value. Leave it out.")
    pairs = dict(zip(range(x.ndim - 1, -1, -1), zip(widths[::2], widths[1::2])))
    for axis, (before, after) in pairs.items():
        _check_fit(x, axis, before, after, mode)
    if mode == "constant":
        return _framed(x, pairs, 0 if value is None else value)
    result = x
    for axis, (before, after) in pairs.items():
        result = _extended(result, axis, before, after, mode) if before or after else result
    return copy_of(x) if result is x else result


def checked_widths(name: str, widths: Any) -> tuple[int, ...]:
    """Return a sequence of integers of any sign as a tuple."""
    try:
        return tuple(map(operator.index, widths))
    except TypeError:
        raise TypeError(
            f"{name}: got the widths {widths!r}, expected a tuple of integers."
        ) from None


def _check_fit(x: Tensor, axis: int, before: int, after: int, mode: str) -> None:
    size = x.shape[axis]
    kept = size + min(before, 0) + min(after, 0)
    problem = f"pad: axis {axis} of shape {x.shape} cannot take the widths {(before, after)}"
    if (kept if mode in ("constant", "circular") else size + before + after) < 0:
        raise ValueError(f"{problem}, which cut off more than it has.")
    if mode != "constant" and max(before, after) > 0:
        source = kept if mode == "circular" else size
        widest = max(source - _SPARE[mode], 0) if mode in _SPARE or not size else max(before, after)
        if max(before, after) > widest:
            raise ValueError(f"{problem}: mode={mode!r} can add at most {widest} to a side.")


def _trimmed(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Return `x` without what negative widths cut off."""
    if min(before, after) >= 0:
        return x
    return cut(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))


def _framed(x: Tensor, pairs: dict[int, tuple[int, int]], value: Any) -> Tensor:
    shape, inner = list(x.shape), [slice(None)] * x.ndim
    for axis, (before, after) in pairs.items():
        shape[axis] += before + after
        inner[axis] = slice(max(before, 0), shape[axis] - max(after, 0))
        x = _trimmed(x, axis, before, after)
    result = full(shape, value, x.dtype, device=x.device)
    result[(*inner, ...)] = x
    return result


def _extended(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """Pad one axis. A circular margin repeats what the cuts leave; the others precede the cuts."""
    if mode == "circular":
        x, before, after = _trimmed(x, axis, before, after), max(before, 0), max(after, 0)
    parts = [x]
    if before > 0:
        parts.insert(0, _margin(x, axis, before, mode))
    if after > 0:
        parts.append(flip(_margin(flip(x, axis), axis, after, mode), axis))
    result = joined(parts, axis)
    return copy_of(_trimmed(result, axis, before, after)) if min(before, after) < 0 else result


def _margin(x: Tensor, axis: int, width: int, mode: str) -> Tensor:
    """Return the margin that goes before an axis."""
    if mode == "reflect":
        return flip(cut(x, axis, 1, width + 1), axis)
    if mode == "circular":
        return cut(x, axis, -width)
    return expanded(cut(x, axis, 0, 1), resized(x.shape, axis, width))
