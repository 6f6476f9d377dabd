"""Records of the linear map, the activations and the losses."""

import numpy as np

import tensorad.nn.functional as F
from tensorad._ops.fused import dense
from tensorad.nn._functions.linear import activated_linear
from tests.ops.record import FLOATS, Record

LABELS = np.array([3, 0, 3])


def _cross_entropy(logits):
    shifted = logits - logits.max(1, keepdims=True)
    return np.log(np.exp(shifted).sum(1)) - shifted[np.arange(3), LABELS]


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
]  # fmt: skip
