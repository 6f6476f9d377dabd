"""The user's equation, with its state as a list of tensors, which are called its parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorad._autodiff.arguments import is_array_like
from tensorad._backend.dtypes import FLOAT64
from tensorad._core.dispatch import common_backend
from tensorad._core.handle import ARRAY, COMPUTED, WEAK
from tensorad._core.protocols import mixed_devices
from tensorad._core.tensor import Tensor, snapshot
from tensorad._core.tree import flatten, flatten_values, leaves_along, paths, unflatten
from tensorad._ops.creation import convert
from tensorad._ops.pointwise import cast

Parts = list[Tensor]
BAD_TIMES = "odeint: t must be finite, and only rise or only fall."


def direction_of(times: np.ndarray) -> int:
    """Return 1 if the times rise, or -1 if they fall."""
    sign = -1 if times[-1] < times[0] else 1
    if not np.isfinite(times).all() or (sign * np.diff(times) < 0).any():
        raise ValueError(BAD_TIMES)
    return sign


def handles(parts: Sequence[Tensor]) -> Parts:
    """Return tensors that may be written, and that do not change when `parts` are."""
    return [snapshot(part, ARRAY if part.shape else COMPUTED) for part in parts]


class Equation:
    """A checked initial value problem.

    Attributes
    ----------
    start
        The parts of the first state.
    times
        In float64, on the state's device.
    host_times
        The same as a NumPy array, unless the caller gave tensors.
    """

    def __init__(self, f: Callable[..., Any], y0: Any, t: Any, args: Sequence[Any]) -> None:
        self._f, self._args = f, args
        leaves, self._structure = flatten_values(y0)
        self._labels = paths(self._structure, "y0")
        for leaf, label in zip(leaves, self._labels):
            if not is_array_like(leaf):
                raise TypeError(f"odeint: {label} is a {type(leaf).__name__}, expected an array.")
        placed = [x for x in leaves if isinstance(x, Tensor) and x._kind != WEAK]
        self.backend = common_backend("odeint", placed or flatten(args)[0])
        if type(y0) is list and not any(getattr(leaf, "ndim", 0) for leaf in leaves):
            leaves, self._structure, self._labels = [y0], None, ["y0"]
        self.start = [self._floating(leaf) for leaf in leaves]
        if not sum(part.size for part in self.start):
            raise ValueError("odeint: y0 holds no number.")

        times = convert("odeint", t, None, self.backend)
        if times.ndim != 1 or not times.size or times.dtype.kind not in "fiu":
            raise ValueError(
                f"odeint: t has shape {times.shape} and dtype {times.dtype}, expected a vector of "
                "real times that begins with the time of y0."
            )
        self.time_dtype = times.dtype if times.dtype == np.float32 else FLOAT64
        self.times: Tensor = cast(times, FLOAT64).to(self.backend.name)
        is_host = not any(isinstance(leaf, Tensor) for leaf in flatten(t)[0])
        self.host_times = np.asarray(t, FLOAT64) if is_host else None

    def _floating(self, leaf: Any) -> Tensor:
        part = convert("odeint", leaf, None, self.backend).to(self.backend.name)
        dtype = np.result_type(part.dtype, np.float32) if part.dtype.kind in "fc" else FLOAT64
        return snapshot(cast(part, dtype))

    def tree(self, parts: Sequence[Tensor]) -> Any:
        """Return the parts in the structure of `y0`."""
        return unflatten(self._structure, handles(parts))

    def rates(self, y: Parts, t: Tensor | float) -> Parts:
        """Call the user's function, and return its result as parts like `y`."""
        now = snapshot(convert("odeint", t, self.time_dtype, self.backend))
        result = self._f(self.tree(y), now, *self._args)
        if (leaves := leaves_along(self._structure, result)) is None:
            raise ValueError(
                f"odeint: f returned a {type(result).__name__} that lacks the structure of y0."
            )
        return list(map(self._rate, leaves, y, self._labels))

    def _rate(self, leaf: Any, part: Tensor, label: str) -> Tensor:
        if not (is_array_like(leaf) or isinstance(leaf, list | tuple)):
            got = "None" if leaf is None else f"a {type(leaf).__name__}"
            raise TypeError(f"odeint: f returned {got} for {label}, expected an array.")
        rate = convert("odeint", leaf, None, self.backend)
        if rate._kind == WEAK:
            rate = snapshot(rate).to(self.backend.name)
        if rate._backend is not self.backend:
            raise mixed_devices("odeint: y0 and f's result", self.backend.name, rate._backend.name)
        if rate.shape != part.shape:
            if rate.shape or part.size != 1:
                raise ValueError(
                    f"odeint: f returned shape {rate.shape}, but {label} has {part.shape}. It is "
                    "called as f(y, t, *args), with the state first."
                )
            rate = rate.reshape(part.shape)
        if rate.dtype.kind == "c" and part.dtype.kind != "c":
            raise TypeError(
                f"odeint: f returned {rate.dtype}, but {label} is real. Make it complex."
            )
        return snapshot(cast(rate, part.dtype))
