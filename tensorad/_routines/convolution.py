"""Convolution of vectors, by direct sums: exact for integers, and a NaN spoils only its window."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import BOOL
from tensorad._backend.layout import Layout
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import Spec
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops.families import Bilinear, OneByOne
from tensorad._ops.pointwise import cast, conj_of
from tensorad._routines.operands import flat, one_of, tensors
from tensorad._routines.scans import BACKWARDS, sliced

__all__ = ["convolve", "correlate"]

_MOST_TERMS = 1 << 22
"""How many products a GPU holds at once."""


def _sum_windows(backend: Backend, out: Array, a: Array, v: Array) -> None:
    """Convolve a block of results at a time. CuPy's `convolve` would go through an FFT."""
    xp, taps = backend.xp, v.size
    margin = (out.size - a.size + taps - 1) // 2
    padded, inside = xp.zeros(a.size + 2 * margin, a.dtype), xp.zeros(a.size + 2 * margin, BOOL)
    padded[margin : margin + a.size], inside[margin : margin + a.size] = a, True
    outside, rows = ~inside, max(_MOST_TERMS // taps, 1)
    wide = np.float32 if out.dtype == np.float16 else out.dtype
    weights = v[::-1].astype(wide)
    for start in range(0, out.size, rows):
        block = out[start : start + rows]
        windows = Layout((block.size, taps), (1, 1), start)
        terms = backend.window(padded, windows) * weights
        if margin:  # or an infinite weight would turn the padding into NaN
            xp.copyto(terms, False, where=backend.window(outside, windows))
        xp.copyto(block, terms.sum(1), casting="unsafe")


class _Convolve(Bilinear, OneByOne):
    """The full convolution of two vectors of one dtype, or the part where `v` lies within `a`."""

    def infer(self, a: Array, v: Array, full: bool) -> Spec:
        return (a.shape[0] + (v.shape[0] - 1) * (1 if full else -1),), a.dtype

    def compute(self, backend: Backend, out: Array, a: Array, v: Array, full: bool) -> None:
        if backend is CPU:
            out[...] = np.convolve(a, v, "full" if full else "valid")
        else:
            _sum_windows(backend, out, *((a, v) if a.size >= v.size else (v, a)))

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        full, mirrored = node.params["full"], {p: sliced(x, 0, BACKWARDS) for p, x in saved.items()}
        return [
            inputs[0] and self(g, mirrored[1], full=not full),
            inputs[1] and self(*((g, mirrored[0]) if full else (mirrored[0], g)), full=False),
        ]


_convolve = _Convolve("convolve")


def _convolved(name: str, a: Tensor, v: Tensor, mode: str, lean: bool = False) -> Tensor:
    """Return the convolution. With `lean`, a "same" part that cannot be central starts later."""
    one_of(name, "mode", mode, "full", "same", "valid")
    if a.ndim != 1 or v.ndim != 1 or not a.size or not v.size:
        raise ValueError(f"{name}: got shapes {a.shape} and {v.shape}, expected non-empty vectors.")
    dtype = np.result_type(a.dtype, v.dtype)
    a, v = (a, v) if a.size >= v.size else (v, a)
    result: Tensor = _convolve(cast(a, dtype), cast(v, dtype), full=mode != "valid")
    start = (v.size - 1 + lean) // 2
    return snapshot(result[start : start + a.size]) if mode == "same" else result


@numpy_function
def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    """Return the convolution of two vectors: the "full" one, or its "same" or "valid" part.

    Examples
    --------
    >>> ta.convolve([1, 2, 3], [1, 1])
    tensor([1, 3, 5, 3])
    """
    a, v = [x if x.shape else flat(x) for x in tensors("convolve", a, v)]
    return _convolved("convolve", a, v, mode)


@numpy_function
def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    """Return the sums of `a` times the conjugate of `v`, as `v` slides along it."""
    a, v = tensors("correlate", a, v)
    mirrored = conj_of(v)[::-1] if v.shape else v
    return _convolved("correlate", a, mirrored, mode, lean=a.size < v.size)
