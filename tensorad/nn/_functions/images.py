"""The checks that the functions of sequences and images share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorad._backend.layout import Shape
from tensorad._core.tensor import Tensor
from tensorad._ops.fused.windows import UNIT, Axes, Axis
from tensorad._ops.views import reshaped
from tensorad.nn._arguments import checked_size

Sizes = int | Sequence[int]
"""One number for all spatial axes, or one for each."""


def is_sequence(value: Any) -> bool:
    """Whether `value` gives several numbers."""
    return isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0


def per_axis(name: str, argument: str, value: Any, rank: int, lowest: int = 1) -> Shape:
    """Return an integer of at least `lowest` for each of `rank` spatial axes."""
    values = list(value) if is_sequence(value) else [value]
    if len(values) not in (1, rank):
        several = f" or {rank} of them" if rank > 1 else ""
        raise ValueError(f"{name}: {argument} is {value}, expected one integer{several}.")
    return tuple([checked_size(name, argument, v, lowest) for v in values]) * (rank // len(values))


def check_rank(name: str, x: Tensor, rank: int) -> None:
    """Raise unless `x` is one sequence or image with channels, or a batch of them."""
    names = "channels, length" if rank == 1 else "channels, height, width"
    if x.ndim not in (rank + 1, rank + 2):
        remedy = "Add a missing axis with None" if x.ndim <= rank else "Reshape it"
        raise ValueError(
            f"{name}: got an input of shape {x.shape}, expected (batch, {names}) or ({names}). "
            f"{remedy}."
        )
    if 0 in x.shape[-rank:]:
        raise ValueError(f"{name}: got an input of shape {x.shape}, but no side may be empty.")


def too_small(name: str, x: Tensor, padded: Sequence[int], reach: Sequence[int]) -> ValueError:
    """Return the error for an input that has no room for one window."""
    return ValueError(
        f"{name}: the input of shape {x.shape} is {tuple(padded)} with its padding, smaller than "
        f"the {tuple(reach)} that the kernel covers. Pad it, or use a smaller kernel."
    )


def as_images(x: Tensor, rank: int) -> Tensor:
    """Return `x` as (images, channels, height, width)."""
    lead = x.shape[:-rank]
    return reshaped(x, (1,) * (2 - len(lead)) + lead + (1,) * (2 - rank) + x.shape[-rank:])


def both_axes(axes: Sequence[Axis]) -> Axes:
    """Return the axes of `as_images`."""
    return (axes[0] if len(axes) == 2 else UNIT), axes[-1]
