"""Dropout and embeddings."""

import numpy as np

import tensorad as ta
import tensorad.nn.functional as F
from tensorad._ops.fused.dropout import dropout, kept
from tests.ops.record import FLOATS, Record

STATE = np.array([7, 8, 0], np.uint64)
IDS = np.array([[2, 0], [2, 2]])


def _mask(shape):
    stream = np.random.Generator(np.random.Philox(key=STATE[:2]))
    return stream.integers(2**32, size=shape, dtype=np.uint32) >= 2**31


def _both_routes(x):
    state = ta.tensor(STATE)
    return dropout(x, state, rate=0.5) + kept(state, shape=x.shape, rate=0.5)


RECORDS = [
    Record("dropout", _both_routes, lambda x: np.where(_mask(x.shape), 2 * x + 1, 0),
           [[(3, 4)], [()], [(0, 3)]], FLOATS),
    Record("embedding", lambda w: F.embedding(IDS, w), lambda w: w[IDS],
           [[(3, 4)], [(5, 0)], [(2, 4)]], FLOATS),
]  # fmt: skip
