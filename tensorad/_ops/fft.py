"""The Fourier transforms along one axis. The four ops are closed under differentiation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.layout import Shape, contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import Patch, Spec
from tensorad._ops.families import Linear, Stacked
from tensorad._ops.pointwise import conjugated, real_of
from tensorad._ops.views import add_view, view

OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
"""The `norm` that gives a transform the factor that its inverse has."""


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


class _Transform(Linear, Stacked):
    """NumPy's transform of this name, of length `n`, on floats of single or double precision."""

    def infer(self, x: Array, n: int, axis: int, norm: str) -> Spec:
        size = n // 2 + 1 if self is rfft_op else n
        dtype = np.finfo(x.dtype).dtype if self is irfft_op else np.result_type(x.dtype, 1j)
        return _resized(x.shape, axis, size), dtype

    def compute(self, backend: Backend, out: Array, x: Array, n: int, axis: int, norm: str) -> None:
        if x.size == 0:
            out.fill(0)
        elif backend is CPU:
            getattr(np.fft, self.name)(x, n, axis, norm, out=out)
        else:
            if self is irfft_op and x.dtype.kind == "c":
                x = _with_real_ends(backend.xp, x, n, axis)
            backend.xp.copyto(out, getattr(backend.xp.fft, self.name)(x, n, axis, norm))

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        """The matrix of a transform is symmetric, and a cotangent takes no conjugate."""
        (source,), (n, axis, norm) = inputs, map(node.params.__getitem__, ("n", "axis", "norm"))
        if self is irfft_op:  # each term stands for its mirror image too, unless it is that image
            counts = np.where(2 * np.arange(n // 2 + 1) % n, 2, 1).astype(node.dtype)
            part = conjugated(rfft_op(g, n=n, axis=axis, norm=OPPOSITE[norm]))
            part = part * counts.reshape(_resized((1,) * len(node.shape), axis, -1))
        else:
            part = (fft_op if self is rfft_op else self)(g, n=n, axis=axis, norm=norm)
        if part.shape[axis] > source.shape[axis]:  # the operand was padded
            part = view(part, layout=contiguous(part.shape)._replace(shape=source.shape))
        if source.dtype.kind != "c":
            part = real_of(part)
        if part.shape == source.shape:
            return [part]
        kept = contiguous(source.shape)._replace(shape=part.shape)  # the operand was cropped
        return [Patch(add_view, (part,), {"layout": kept})]


def _with_real_ends(xp: Any, x: Array, n: int, axis: int) -> Array:
    """Drop the imaginary parts that NumPy's `irfft` ignores, and that cuFFT requires to be 0."""
    x = x.copy()
    for end in (0,) if n % 2 else (0, n // 2):
        xp.copyto(x[(slice(None),) * axis + (slice(end, end + 1),)].imag, 0)
    return x


fft_op = _Transform("fft")
ifft_op = _Transform("ifft")
rfft_op = _Transform("rfft")
irfft_op = _Transform("irfft")
