"""Dropout, from the Philox stream that a random state names.

Element i is kept if the i-th 32-bit word of the stream reaches `rate * 2**32`. NumPy and the kernel
compute the same words, so one seed gives one mask on every device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import BOOL
from tensorad._backend.layout import Shape
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import Spec
from tensorad._core.tensor import Tensor
from tensorad._ops.families import OneByOne
from tensorad._ops.fused.base import Fused
from tensorad._ops.fused.grids import by_elements, launch, pack_width, pieces, require
from tensorad._ops.pointwise import scale
from tensorad._ops.random import philox

_WORDS = 8  # that one Philox block gives, and so one thread takes


def _threshold(rate: float) -> int:
    return round(rate * 2**32)


def _gain(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


class _Kept(OneByOne):
    """Which elements dropout keeps."""

    def infer(self, state: Array, shape: Shape, rate: float) -> Spec:
        return shape, BOOL

    def compute(
        self, backend: Backend, out: Array, state: Array, shape: Shape, rate: float
    ) -> None:
        if backend is CPU:
            words = philox(state).random_raw(pieces(out.size, 2)).astype("<u8", copy=False)
            np.greater_equal(words.view("<u4")[: out.size].reshape(shape), _threshold(rate), out)
            return
        require(self.name, (3,), state)
        grid = by_elements(pieces(out.size, _WORDS))
        arguments = out, backend.contiguous(state), out.size, _threshold(rate)
        launch(backend, "dropout.cu", self.name, np.dtype(np.float32), *grid, *arguments)


kept = _Kept("dropout_mask")


def masked(x: Any, mask: Any, rate: float) -> Any:
    """Return zero where `mask` is false, and elsewhere `x`, scaled to keep its mean."""
    with np.errstate(invalid="ignore"):  # a dropped infinity is zero
        return scale(x, mask) * _gain(rate)


def _dropout(x: Tensor, state: Tensor, rate: float) -> Any:
    return masked(x, kept(state, shape=x.shape, rate=rate), rate)


def _dropout_cuda(backend: Backend, out: Array, x: Array, state: Array, rate: float) -> None:
    require("dropout", x.shape, out)
    require("dropout", (3,), state)
    grid, width = by_elements(pieces(x.size, _WORDS)), pack_width(x.size, out, x)
    arguments = out, x, state, x.size, _threshold(rate), _gain(rate), width
    launch(backend, "dropout.cu", "dropout", x.dtype, *grid, *arguments)


class _Dropout(Fused):
    """It is its own adjoint, and saves the state in place of the mask."""

    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (1,)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [self(g, saved[1], **node.params)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return self(tangents[0], saved[1], **node.params)


dropout = _Dropout(
    "dropout", _dropout, lambda x, state, rate: (x.shape, x.dtype), None, _dropout_cuda, shares=(0,)
)
