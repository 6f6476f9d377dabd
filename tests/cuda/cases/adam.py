from functools import partial

import numpy as np

from tensorad._ops.fused import updates
from tests.cuda.case import Case, normal

ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}


def adam_case(shape, step, weight_decay, dtype):
    (param, p), (grad, g), (mean, m), (square, v) = [normal(n, shape, dtype) for n in range(4)]
    params = {**ADAM, "eps": 1e-3, "weight_decay": weight_decay}
    g = g + weight_decay * p
    m, v = 0.9 * m + 0.1 * g, 0.999 * abs(v) + 0.001 * g**2
    p = p - 0.01 * (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - 0.999**step)) + 1e-3)
    operands = param, grad, mean, np.asarray(abs(square)), np.array(float(step)), np.array(0.01)
    return Case(updates.adam, operands, params, (p, m, v), (0, 2, 3))


_ADAMS = [((0, 3), 1, 0.0), ((), 1, 0.0), ((31,), 2, 0.1), ((7, 149), 1, 0.0), ((513,), 5000, 0.1)]


CASES = {f"adam-{np.prod(case[0], dtype=int)}": partial(adam_case, *case) for case in _ADAMS}
