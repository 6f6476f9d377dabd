"""Records of softmax and attention. `special.softmax` has the records of the softmax itself."""

import numpy as np

from tensorad._ops.fused.attention import attention
from tensorad.nn import functional as F
from tests.ops.record import FLOATS, Record


def _log_softmax(x):
    shifted = x.astype(np.float64) - x.max(0, initial=-np.inf)
    return (shifted - np.log(np.exp(shifted).sum(0))).astype(x.dtype)


def _attention(q, k, v, mask=0):
    q, k, v, dtype = *[x.astype(np.float64) for x in (q, k, v)], q.dtype
    weights = np.tril(np.exp(0.5 * q @ k.mT + mask))
    return (weights / weights.sum(-1, keepdims=True) @ v).astype(dtype)


RECORDS = [
    Record("F.log_softmax", lambda x: F.log_softmax(x, 0), _log_softmax,
           [[(3, 4)], [(3, 0)], [(0, 2)]], FLOATS),
    Record("scaled_dot_product_attention",
           lambda *a: F.scaled_dot_product_attention(*a, is_causal=True, scale=0.5), _attention,
           [[(2, 2, 2), (3, 2), (2, 3, 1), (3,)]], FLOATS, special=False),
    Record("attention", lambda *a: attention(*a, factor=0.5, causal=True), _attention,
           [[(3, 2), (3, 2), (3, 2)], [(2, 1), (3, 1), (3, 2), (1, 3)]], FLOATS[:2], special=False),
]  # fmt: skip
