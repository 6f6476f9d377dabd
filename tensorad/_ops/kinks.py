"""The piecewise ops behind activations and losses, which take PyTorch's side at each kink.

`maximum` and `minimum` would share the gradient of a tie.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorad._backend.protocol import Array
from tensorad._ops.pointwise import Elementwise


def _clamp(xp: Any, x: Array, lowest: Any, highest: Any, out: Array) -> None:
    if xp is np:
        np.clip(x, lowest, highest, out)  # one pass
    else:
        xp.minimum(xp.maximum(x, lowest, out=out), highest, out=out)


def _clamp_loop(*dtypes: Any) -> list[np.dtype[Any]]:
    return [np.result_type(*[kind() if isinstance(kind, type) else kind for kind in dtypes])] * 4


clamp = Elementwise(
    "clamp",
    {"fiu": "{x} < {y} ? {y} : {x} > {z} ? {z} : {x}"},
    [
        lambda x, y, z: ~((x <= y) | (x >= z)),
        lambda x, y: x <= y,
        lambda x, y, z: (x >= z) & (x > y),
    ],
    _clamp,
    _clamp_loop,
)
"""`x` limited to `y` and `z`, for `y <= z`. At a bound, the gradient is the bound's."""

negative_part = Elementwise(
    "negative_part",
    "{x} > 0 ? 0 : {x}",
    [lambda x: ~(x > 0)],
    lambda xp, x, out: xp.minimum(x, 0, out=out),
    np.positive,
)
"""What `relu` leaves out of `x`, so that its gradient at 0 is 1."""
