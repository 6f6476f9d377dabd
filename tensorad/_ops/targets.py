"""The ops of losses that raise for a target out of range. Each is a guard in a compiled step."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import INDEX
from tensorad._backend.protocol import Array, Backend
from tensorad._ops.elementwise import log, log1p, maximum
from tensorad._ops.pointwise import Elementwise


def _check_label(xp: Any, labels: Array, ignored: Any, classes: Any, out: Array, loss: str) -> None:
    is_ignored = labels == ignored
    is_bad = ((labels < 0) | (labels >= classes)) & ~is_ignored
    if labels.size and is_bad.any():
        raise IndexError(
            f"{loss}: label {int(labels[is_bad][0])} is out of range for {int(classes)} classes, "
            f"which are 0 to {int(classes) - 1}, and is not ignore_index ({int(ignored)})."
        )
    xp.copyto(out, labels)
    xp.copyto(out, -1, where=is_ignored)


class _CheckedLabel(Elementwise):
    """The int64 label x, or -1 where it is y. It raises for any other outside 0 <= x < z."""

    is_guard = True
    c_fails = "({x} != {y}) & (({x} < 0) | ({x} >= {z}))"

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        labels, ignored, classes = operands
        # Read as unsigned, a negative label is huge, so one pass shows the usual case.
        is_plain = backend is CPU and labels.flags.c_contiguous and not 0 <= ignored < classes
        if is_plain and np.maximum.reduce(labels.view(np.uint64), None, initial=0) < classes:
            return labels
        return super().evaluate(backend, *operands, **params)


checked_label = _CheckedLabel(
    "checked_label",
    {"i": "({x} == {y}) | ({x} < 0) | ({x} >= {z}) ? -1 : {x}"},
    function=_check_label,
    like=lambda *dtypes: [INDEX] * 4,
)

# PyTorch's floors under a logarithm and under the variance p (1 - p), which keep the loss and its
# gradient finite for a probability of 0 or 1. It holds the second as a float32.
_LOWEST_LOG = -100
_LOWEST_VARIANCE = float(np.float32(1e-12))


def _binary_cross_entropy(xp: Any, x: Array, y: Array, out: Array) -> None:
    if out.size and not ((x >= 0) & (x <= 1) & (y >= 0) & (y <= 1)).all():
        raise ValueError(
            f"binary_cross_entropy: got input from {float(x.min())} to {float(x.max())} and target "
            f"from {float(y.min())} to {float(y.max())}, expected probabilities from 0 to 1. For "
            "logits, use binary_cross_entropy_with_logits."
        )
    with np.errstate(divide="ignore"):
        yes, no = xp.maximum(xp.log(x), _LOWEST_LOG), xp.maximum(xp.log1p(-x), _LOWEST_LOG)
    xp.subtract((y - 1) * no, y * yes, out=out)


class _BinaryCrossEntropy(Elementwise):
    """The cross-entropy of the probability x against y. It raises unless both are from 0 to 1."""

    is_guard = True
    c_fails = "!(({x} >= 0) & ({x} <= 1) & ({y} >= 0) & ({y} <= 1))"


def _floored(logarithm: str) -> str:
    return f"({logarithm} < {_LOWEST_LOG} ? {_LOWEST_LOG} : {logarithm})"


binary_cross_entropy = _BinaryCrossEntropy(
    "binary_cross_entropy",
    "({y} - 1) * " + _floored("log1p{f}(-{x})") + " - {y} * " + _floored("ta_log{f}({x})"),
    [
        lambda x, y: (x - y) / maximum(x * (1 - x), _LOWEST_VARIANCE),
        lambda x: maximum(log1p(-x), _LOWEST_LOG) - maximum(log(x), _LOWEST_LOG),
    ],
    _binary_cross_entropy,
    np.multiply,
)
