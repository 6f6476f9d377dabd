"""Records of the optimizers' ops."""

import numpy as np

import tensorad as ta
from tensorad._ops.fused import updates
from tests.ops.record import FLOATS, Record


def _fused_adam(param, grad, mean, square):
    step, rate = ta.full((), 3.0), ta.full((), 0.1)
    options = {"beta1": 0.5, "beta2": 0.75, "eps": 0.01, "weight_decay": 0.25}
    return ta.stack(updates.adam(param, grad, mean, square, step, rate, **options))


def _adam(param, grad, mean, square):
    grad = grad + 0.25 * param
    mean, square = (mean + grad) / 2, 0.75 * square + 0.25 * grad**2
    move = 0.1 * mean / (1 - 0.5**3) / (np.sqrt(square / (1 - 0.75**3)) + 0.01)
    return np.stack([param - move, mean, square])


RECORDS = [
    Record("adam", _fused_adam, _adam, [[(2, 3)] * 4, [()] * 4, [(0,)] * 4], FLOATS[:2], (0.6, 2)),
]
