"""The norms, and the LSTM."""

import numpy as np

import tensorad as ta
import tensorad.nn.functional as F
from tensorad._ops.fused.lstm import lstm_cell
from tensorad._ops.fused.lstm_sequence import lstm_sequence
from tests.ops.record import FLOATS, Record

EPS = 0.5  # keeps tied values well-conditioned


def _standard(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + EPS)


def _frozen(x, mean, variance, weight, bias):
    return (x - mean) / np.sqrt(variance + EPS) * weight + bias


def _cell(of_input, of_hidden, cell):
    enter, forget, candidate, leave = np.split(of_input + of_hidden, 4, axis=1)
    new = cell / (1 + np.exp(-forget)) + np.tanh(candidate) / (1 + np.exp(-enter))
    return np.hstack([np.tanh(new) / (1 + np.exp(-leave)), new])


def _sequence(shares, hidden, cell, weight):
    states = []
    for share in shares:
        hidden, cell = np.hsplit(_cell(share, hidden @ weight.T, cell), 2)
        states.append(hidden)
    return np.stack([*states, cell])


def _fused_sequence(*operands):
    hiddens, cell, _, _ = lstm_sequence(*operands)
    return ta.concatenate([hiddens, cell[None]])


RECORDS = [
    Record("layer_norm", lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
           lambda x, w, b: _standard(x, 1) * w + b,
           [[(2, 3), (3,), (3,)], [(0, 2), (2,), (2,)]], FLOATS),
    Record("rms_norm", lambda x: F.rms_norm(x, 3, eps=EPS),
           lambda x: x / np.sqrt((x * x).mean(1, keepdims=True) + EPS), [[(2, 3)]], FLOATS),
    Record("batch_norm", lambda x, w, b: F.batch_norm(x, None, None, w, b, True, eps=EPS),
           lambda x, w, b: _standard(x, (0, 2)) * w[:, None] + b[:, None],
           [[(2, 2, 2), (2,), (2,)]], FLOATS),
    Record("frozen_batch_norm", lambda *operands: F.batch_norm(*operands, eps=EPS), _frozen,
           [[(3, 2), *[(2,)] * 4]], FLOATS, (0.1, 2.0)),
    Record("lstm_cell", lambda *operands: ta.concatenate(lstm_cell(*operands)[:2], axis=1), _cell,
           [[(2, 8), (2, 8), (2, 2)], [(0, 4), (0, 4), (0, 1)]], FLOATS),
    Record("lstm_sequence", _fused_sequence, _sequence, [[(2, 2, 4), (2, 1), (2, 1), (4, 1)]],
           FLOATS[:2]),
]  # fmt: skip
