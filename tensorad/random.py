"""Random tensors. One seed gives the same draws eager and compiled, and on every device.

The state is a Philox key and a count of draws, held in a tensor, so a compiled function reads and
advances it like any other. Draws are made on the host and then moved to the current device.
"""

from __future__ import annotations

import operator
import os
import threading
from math import prod
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.device import find_backend
from tensorad._backend.dtypes import FLOAT64, INDEX, DType, checked_dtype
from tensorad._backend.layout import Shape
from tensorad._core.dispatch import apply, common_backend
from tensorad._core.mode import current_mode, no_grad
from tensorad._core.protocols import whole_batch
from tensorad._core.registry import LIBRARY_STATE
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_shape, as_tensor, convert
from tensorad._ops.elementwise import log
from tensorad._ops.pointwise import broadcast_shapes, cast
from tensorad._ops.random import draw
from tensorad._ops.reduction import argmax
from tensorad._ops.shape import one_axis

__all__ = [
    "Generator", "categorical", "choice", "default_rng", "get_state", "integers", "normal",
    "permutation", "seed", "set_state", "uniform",
]  # fmt: skip

_ONE_DRAW = np.array([0, 0, 1], np.uint64)
_lock = threading.RLock()


def _initial_state(seed: Any) -> np.ndarray:
    if seed is None:
        return np.frombuffer(os.urandom(16) + bytes(8), np.uint64)
    if isinstance(seed, float) or (isinstance(seed, int) and seed < 0):
        raise (TypeError if isinstance(seed, float) else ValueError)(
            f"seed: got {seed}, expected an integer that is not negative."
        )
    return np.append(np.random.SeedSequence(seed).generate_state(2, np.uint64), np.uint64(0))


def _shape(name: str, size: Any, *parameters: Any) -> Shape:
    """Return the shape of a draw: `size`, or else that of the distribution's parameters."""
    implied = broadcast_shapes(name, [np.shape(parameter) for parameter in parameters])
    if size is None:
        return implied
    shape = as_shape(name, size)
    if min(shape, default=0) < 0 or broadcast_shapes(name, [shape, implied]) != shape:
        raise ValueError(f"{name}: size {shape} is negative or does not fit parameters {implied}.")
    return shape


def _floating(name: str, dtype: Any) -> DType:
    result = FLOAT64 if dtype is None else checked_dtype(name, dtype)
    if result not in (np.float32, np.float64):
        raise TypeError(f"{name}: got dtype {result}, expected float32 or float64.")
    return result


def _require(holds: Any, complaint: str) -> None:
    if not (holds if isinstance(holds, bool) else whole_batch(holds).all()):
        raise ValueError(complaint)


def _parameter(name: str, value: Any, *others: Any) -> Any:
    return value if type(value) in (int, float) else as_tensor(name, value, *others)


def _draw_for_each_example(
    state: Tensor, operands: list[Tensor], method: str, shape: Shape, dtype: DType
) -> Tensor:
    """Draw from `state`. Under `vmap`, each example gets other numbers."""
    levels = current_mode().batches
    sizes = tuple([level.size for level in levels])

    def by_example(batch: Tensor) -> Tensor:
        for level in levels:
            batch = level.example_of(batch)
        return batch

    is_shared = not any(value._batch() for value in (state, *operands))
    if is_shared and method not in ("permutation", "choice"):  # its elements are independent
        shape = (*sizes, *shape)
        return by_example(apply(draw, state, *operands, method=method, shape=shape, dtype=dtype))
    if levels:  # a key of its own for each example
        offsets = np.zeros((*sizes, 3), np.uint64)
        offsets[..., 0] = np.arange(1, prod(sizes) + 1).reshape(sizes)
        state = state + by_example(convert(method, offsets, None, CPU))
    return apply(draw, state, *operands, method=method, shape=shape, dtype=dtype)


class Generator:
    """A stream of random draws, with the arguments of `numpy.random.Generator`.

    Examples
    --------
    >>> first, second = ta.random.default_rng(7), ta.random.default_rng(7)
    >>> bool((first.normal(size=3) == second.normal(size=3)).all())
    True
    """

    def __init__(self, seed: Any = None) -> None:
        self._state = convert("seed", np.zeros(3, np.uint64), None, CPU)
        self._salt: np.ndarray | None = None
        self.seed(seed)

    def _branch(self, number: int) -> None:
        """Give other draws for every seed and state from now on, unless `number` is 0.

        A saved state leaves the branch out, so each rank can go on from one that rank 0 saved.
        """
        if number:
            self._salt = np.array([0, number, 0], np.uint64)  # vmap varies the first word
            self._state[...] = self._salted(self._state)

    def _salted(self, state: Any) -> Any:
        return state if self._salt is None else state ^ self._salt

    def seed(self, seed: Any = None) -> None:
        """Restart the stream from an integer, or from the system's entropy.

        Under `ta.distributed`, `ta.random.seed` gives each rank another stream.
        """
        if seed is None:
            for reader in current_mode().readers:
                reader.escaped(self._state, "a seed from the system")
        self._state[...] = self._salted(_initial_state(seed))

    def get_state(self) -> Tensor:
        """Return a snapshot of the state, for `set_state`."""
        return self._salted(self._state).copy()

    def set_state(self, state: Any) -> None:
        """Continue the stream from where `get_state` was called."""
        state = convert("set_state", state, None, CPU)
        if state.shape != (3,) or state.dtype != np.uint64:
            raise ValueError(
                f"set_state: got shape {state.shape} and dtype {state.dtype}, expected what "
                "get_state() returns."
            )
        self._state[...] = self._salted(state.to("cpu"))

    def _draw(self, method: str, shape: Shape, dtype: DType, *operands: Any) -> Tensor:
        with _lock, no_grad():
            on_host = [convert(method, value, None, CPU).to("cpu") for value in operands]
            result = _draw_for_each_example(self._state, on_host, method, shape, dtype)
            self._state += _ONE_DRAW
        return result

    def normal(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = None
    ) -> Tensor:
        """Draw from a normal distribution. The draw is differentiable in `loc` and `scale`."""
        loc, scale = _parameter("normal", loc, scale), _parameter("normal", scale, loc)
        shape, dtype = _shape("normal", size, loc, scale), _floating("normal", dtype)
        _require(scale >= 0, "normal: scale must not be negative.")
        device = common_backend("normal", (loc, scale)).name
        return cast(loc + scale * self._draw("standard_normal", shape, dtype).to(device), dtype)

    def uniform(
        self, low: Any = 0.0, high: Any = 1.0, size: Any = None, dtype: Any = None
    ) -> Tensor:
        """Draw uniformly from `low` up to `high`. The draw is differentiable in both."""
        low, high = _parameter("uniform", low, high), _parameter("uniform", high, low)
        shape, dtype = _shape("uniform", size, low, high), _floating("uniform", dtype)
        _require(high >= low, "uniform: high must not be less than low.")
        device = common_backend("uniform", (low, high)).name
        return cast(low + (high - low) * self._draw("random", shape, dtype).to(device), dtype)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = None,
        endpoint: bool = False,
    ) -> Tensor:
        """Draw integers from `low` up to `high`, or from 0 up to `low` if `high` is None."""
        low, high = (0, low) if high is None else (low, high)
        if type(high) is int and high == 2**64 and not endpoint:  # no dtype holds this bound
            high, endpoint = high - 1, True
        dtype = INDEX if dtype is None else checked_dtype("integers", dtype)
        result = self._draw(
            "integers", _shape("integers", size, low, high), dtype, low, high, endpoint
        )
        return result.to(common_backend("integers", (low, high)).name)

    def permutation(self, x: Any, axis: int = 0, dtype: Any = None) -> Tensor:
        """Return `x` shuffled along `axis`, or `arange(x)` shuffled for an integer."""
        count, pick = _population("permutation", x, axis, dtype)
        return pick(self._draw("permutation", (max(count, 0),), INDEX))

    def choice(
        self,
        a: Any,
        size: Any = None,
        replace: bool = True,
        p: Any = None,
        axis: int = 0,
        shuffle: bool = True,
        dtype: Any = None,
    ) -> Tensor:
        """Draw from `a` along `axis`, or from `arange(a)`, with the probabilities `p`."""
        count, pick = _population("choice", a, axis, dtype)
        options = (count, replace, shuffle) if p is None else (count, replace, shuffle, p)
        return pick(self._draw("choice", _shape("choice", size), INDEX, *options))

    def categorical(self, logits: Any, axis: int = -1) -> Tensor:
        """Draw one index along `axis` with the probabilities `softmax(logits)`."""
        logits = as_tensor("categorical", logits)
        axis = one_axis("categorical", axis, logits.ndim)
        best = logits.detach().max(axis)
        _require(best - best == 0, "categorical: each row of logits needs a finite largest entry.")
        uniform = self._draw("random", logits.shape, FLOAT64).to(logits.device)
        return argmax(logits.detach() - log(-log(uniform)), axis)  # the Gumbel-max trick


def _population(name: str, source: Any, axis: int, dtype: Any) -> tuple[int, Any]:
    """Return how many items `source` offers, and a function from drawn positions to items."""
    if np.ndim(source) == 0:
        device = find_backend(None).name
        return operator.index(source), lambda index: convert(name, index, dtype, None).to(device)
    items = convert(name, source, dtype, None)
    before = (slice(None),) * one_axis(name, axis, items.ndim)
    return items.shape[axis], lambda index: items[(*before, index.copy().to(items.device))]


def default_rng(seed: Any = None) -> Generator:
    """Return a new `Generator`, which shares no state with this module's functions."""
    return seed if isinstance(seed, Generator) else Generator(seed)


_default = Generator()
LIBRARY_STATE.append(_default._state)


def _claim_draw() -> Tensor:
    """Return the state for one draw that the caller makes itself, and move on."""
    with _lock, no_grad():
        state = _default._state.copy()
        _default._state += _ONE_DRAW
    return state


seed = _default.seed
get_state = _default.get_state
set_state = _default.set_state
normal = _default.normal
uniform = _default.uniform
integers = _default.integers
permutation = _default.permutation
choice = _default.choice
categorical = _default.categorical
