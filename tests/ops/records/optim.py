"""Records of the optimizers' ops."""

import numpy as np

import tensorad as ta
from tensorad._ops.fused import updates
from tests.ops.record import FLOATS, Record


def _numbers(*numbers):
    return [ta.full((), number) for number in numbers]


def _fused_adam(param, grad, mean, square):
    step, *numbers = _numbers(2.0, 0.1, 0.5)
    options = {"beta2": 0.75, "eps": 0.01, "weight_decay": 0.25}
    operands = (param, mean, square, step, grad, *numbers)
    return ta.stack(updates.adam(1, 4)(*operands, **options, decoupled=False, maximize=False)[:3])


def _adam(param, grad, mean, square):
    grad = grad + 0.25 * param
    mean, square = (mean + grad) / 2, 0.75 * square + 0.25 * grad**2
    move = 0.1 * mean / (1 - 0.5**3) / (np.sqrt(square / (1 - 0.75**3)) + 0.01)
    return np.stack([param - move, mean, square])


def _fused_sgd(param, grad, velocity):
    options = {"dampening": 0.0, "weight_decay": 0.25, "nesterov": True, "maximize": False}
    return ta.stack(updates.sgd(1, 2)(param, velocity, grad, *_numbers(0.125, 0.5), **options))


def _sgd(param, grad, velocity):
    grad = grad + 0.25 * param
    velocity = velocity / 2 + grad
    return np.stack([param - (grad + velocity / 2) / 8, velocity])


RECORDS = [
    Record("adam", _fused_adam, _adam, [[(2, 3)] * 4, [()] * 4, [(0,)] * 4], FLOATS[:2], (0.6, 2)),
    Record("sgd", _fused_sgd, _sgd, [[(2, 3)] * 3, [()] * 3, [(0,)] * 3], FLOATS[:2]),
]
