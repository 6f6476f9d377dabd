"""Records of the linear map, the activations and the losses."""

import numpy as np
from scipy.special import ndtr

import tensorad.nn.functional as F
from tensorad._ops.fused import dense, gates
from tensorad._ops.kinks import clamp, negative_part
from tensorad.nn._functions.linear import activated_linear
from tests.ops.record import ANY_SHAPE, FLOATS, MATRIX, Record

LABELS = np.array([3, 0, 3])
PADDED = np.array([3, -100, 1])


def _cross_entropy(logits, labels=LABELS):
    shifted = logits - logits.max(1, keepdims=True)
    return np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(labels)), labels]


def _gelu(x):
    return np.where(x == -np.inf, 0, x * ndtr(x)).astype(x.dtype)


def _silu(x):
    return np.where(x == -np.inf, 0, x / (1 + np.exp(-x)))


def _binary_cross_entropy(p, q):
    if not (abs(np.stack([p, q]) - 0.5) <= 0.5).all():
        raise ValueError
    return (q - 1) * np.maximum(np.log1p(-p), -100) - q * np.maximum(np.log(p), -100)


AFFINE = [[(3, 4), (2, 4), (2,)], [(4,), (2, 4), (2,)], [(2, 1, 3), (2, 3), (2,)],
          [(0, 4), (2, 4), (2,)], [(3, 5), (2, 4), (2,)]]  # fmt: skip
RECORDS = [
    Record("linear", F.linear, lambda x, w, b: x @ w.T + b, AFFINE, FLOATS),
    Record("linear and relu", lambda *a: activated_linear(*a, "relu"),
           lambda x, w, b: np.maximum(x @ w.T + b, 0), AFFINE, FLOATS),
    Record("linear and tanh", lambda *a: activated_linear(*a, "tanh"),
           lambda x, w, b: np.tanh(x @ w.T + b), AFFINE, FLOATS),
    Record("bias_activation", lambda x, b: dense.bias_activation(x, b, activation="tanh"),
           lambda x, b: np.tanh(x + b), [[(3, 4), (4,)], [(0, 2), (2,)]], FLOATS),
    Record("cross_entropy", lambda x: F.cross_entropy(x, LABELS, reduction="none"),
           _cross_entropy, [[(3, 4)], [(3, 9)], [(3, 3)]], FLOATS),
    Record("mean cross_entropy", lambda x: F.cross_entropy(x, PADDED),
           lambda x: _cross_entropy(x[::2], PADDED[::2]).mean(), MATRIX, FLOATS),
    Record("bias and silu", lambda x, b: dense.gated(x, b, activation="silu"),
           lambda x, b: _silu(x + b), [[(3, 4), (4,)]], FLOATS),
    Record("gelu", F.gelu, _gelu, ANY_SHAPE, FLOATS),
    Record("gelu, composed", lambda x: gates.gated(x, "gelu"), _gelu, MATRIX, FLOATS),
    Record("clamp", lambda x, y: clamp(negative_part(x), y - 2, y / 4 - 0.25),
           lambda x, y: np.clip(np.minimum(x, 0), y - 2, y / 4 - 0.25), [[(3, 4), (4,)]], FLOATS,
           special=False),
    Record("softplus of elu", lambda x: F.softplus(F.elu(x)),
           lambda x: np.logaddexp(0, np.where(x > 0, x, np.expm1(x))), ANY_SHAPE, FLOATS),
    Record("binary_cross_entropy", lambda p, q: F.binary_cross_entropy(p, q, reduction="none"),
           _binary_cross_entropy, [[(2, 3), (2, 3)]], FLOATS, (0.2, 0.8)),
]  # fmt: skip
