"""What a fused op is, and what the NumPy forms share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Array, Backend
from tensorad._core.mode import current_mode, switch
from tensorad._core.op import Op
from tensorad._core.tensor import Tensor, wrap
from tensorad._ops.pointwise import mend_zero_products

_UNRECORDED = switch(raw=False, grad=False, readers=())


class Fused(Op):
    """An op defined by `composite`, with fast paths for float32 and float64.

    Parameters
    ----------
    composite
        The definition, in ops and operators on tensors.
    infer
        The shape and dtype rule.
    numpy
        `numpy(*operands, **params)` returns the result for NumPy arrays. With None, the composite
        runs.
    cuda
        `cuda(backend, out, *operands, **params)` launches the kernel on C-ordered operands.
    """

    fused = True

    def __init__(
        self,
        name: str,
        composite: Callable[..., Any],
        infer: Callable[..., Any],
        numpy: Callable[..., Any] | None,
        cuda: Callable[..., None],
        outputs: int = 1,
        shares: tuple[int, ...] = (),
    ) -> None:
        super().__init__(name)
        self.shares = shares
        self.composite = composite
        self.infer, self._numpy, self._cuda, self.outputs = infer, numpy, cuda, outputs

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        if operands[0].dtype.itemsize > 2:
            if backend is not CPU:
                return super().evaluate(backend, *operands, **params)
            if self._numpy is not None:
                return self._numpy(*operands, **params)
        return by_composite(self, backend, *operands, **params)

    def compute(self, backend: Backend, out: Any, *operands: Array, **params: Any) -> None:
        if backend is not CPU and operands[0].dtype.itemsize > 2:
            self._cuda(backend, out, *map(backend.contiguous, operands), **params)
            return
        result = self.evaluate(backend, *operands, **params)
        for target, value in zip(out, result) if self.outputs > 1 else [(out, result)]:
            backend.xp.copyto(target, value)


def by_composite(op: Op, backend: Backend, *operands: Array, **params: Any) -> Array:
    """Return what the op's composite makes of arrays, unseen by any reader."""
    assert op.composite is not None
    with _UNRECORDED, np.errstate(all="ignore"):
        result = op.composite(*[wrap(array, backend) for array in operands], **params)
    return result._value() if op.outputs == 1 else [r._value() for r in result]


def is_for_cpu_plan(x: Tensor) -> bool:
    """Whether work on `x` is being recorded for a plan that may call hand-written C.

    Some ops pay only there: eager mode does better to keep what their adjoints would find again.
    """
    if x._backend is not CPU or x.dtype.itemsize == 2:
        return False
    return any(reader.compiles for reader in current_mode().readers)


def empty_like(x: Array) -> Array:
    """Return an uninitialised C-ordered array, from the pool unless it is tiny."""
    return np.empty(x.shape, x.dtype) if x.size < CPU.small else CPU.empty(x.shape, x.dtype)


def scaled(x: Array, like: Array) -> Array:
    """Return `scale(x, like)`, which has the shape and dtype of `like`."""
    out = np.multiply(x, like, None if like.size < CPU.small else empty_like(like))
    mend_zero_products(np, x, like, out)
    return out
