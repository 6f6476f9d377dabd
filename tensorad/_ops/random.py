"""The op that draws random numbers from a counter-based state."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Shape
from tensorad._backend.protocol import Array, Backend
from tensorad._core.op import Spec
from tensorad._ops.families import OneByOne


def philox(state: np.ndarray) -> np.random.Philox:
    """Return the stream of the draw that `state` names."""
    return np.random.Philox(key=state[:2], counter=np.array([0, 0, 0, state[2]], np.uint64))


class _Draw(OneByOne):
    """What `numpy.random.Generator.<method>` draws from the Philox stream that `state` names.

    The state is three uint64 words on the CPU: a 128-bit key, and the number of draws so far.
    That number picks a stream of its own for each draw, so a draw is a pure function of its
    operands, and a replay with the state as an input gives what eager code gives.
    """

    is_guard = True  # NumPy checks the other operands, such as the probabilities of a choice

    def infer(self, *operands: Array, method: str, shape: Shape, dtype: DType) -> Spec:
        return shape, dtype

    def compute(
        self,
        backend: Backend,
        out: Array,
        state: Array,
        *operands: Any,
        method: str,
        shape: Shape,
        dtype: DType,
    ) -> None:
        generator = np.random.Generator(philox(state))
        if method in ("random", "standard_normal"):
            getattr(generator, method)(dtype=dtype, out=out)
        elif method == "integers":
            low, high, endpoint = operands
            out[...] = generator.integers(low, high, shape, dtype, bool(endpoint))
        elif method == "permutation":
            out[...] = generator.permutation(out.size)
        else:
            count, replace, shuffle, *weights = operands
            p = weights[0] if weights else None
            out[...] = generator.choice(int(count), shape, bool(replace), p, 0, bool(shuffle))


draw = _Draw("draw")
