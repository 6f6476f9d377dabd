from copy import copy
from functools import partial

import numpy as np

from tensorad._ops.fused import updates
from tests.cuda.case import Case, normal

RATE, MOMENTUM = 0.01, 0.9
ADAM = {"beta2": 0.999, "eps": 1e-3, "weight_decay": 0.0, "decoupled": False, "maximize": False}
SGD = {"dampening": 0.0, "weight_decay": 0.0, "nesterov": False, "maximize": False}

# Empty, 0-d, less than a pack, whole packs, several warps, and several blocks with a ragged end.
MIXED = [(0, 3), (), (3,), (2, 4), (131,), (7, 299)]
STEPS = [0, 1, 4999, 0, 7, 2]


def _case(op, rows, grads, numbers, params, expected):
    held = [value for row in rows for value in row]
    operands = (*held, *grads, *map(np.array, numbers))
    results = tuple(value for row in expected for value in row)
    return Case(op(len(rows), len(rows[0])), operands, params, results, tuple(range(len(held))))


def _draws(shapes, count, dtype):
    """Yield each parameter's step count, its arrays, and the same in float64."""
    for at, shape in enumerate(shapes):
        pairs = [normal(count * at + n, shape, dtype) for n in range(count)]
        yield float(STEPS[at % len(STEPS)]), *zip(*pairs)


def adam_case(shapes, amsgrad, options, dtype):
    params, rows, grads, expected = {**ADAM, **options}, [], [], []
    decay = params["weight_decay"]
    for step, (param, grad, mean, *squares), (p, g, m, v, top) in _draws(shapes, 5, dtype):
        squares = [np.asarray(abs(square) + 1) for square in squares[: 1 + amsgrad]]
        rows.append((param, mean, *squares, np.array(step)))
        grads.append(grad)
        g, v, top = -g if params["maximize"] else g, *[x.astype(float) for x in (squares * 2)[:2]]
        p, g = (p * (1 - RATE * decay), g) if params["decoupled"] else (p, g + decay * p)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        top = np.maximum(top, v) if amsgrad else v
        scale = np.sqrt(top / (1 - 0.999 ** (step + 1))) + 1e-3
        p = p - RATE * m / (1 - 0.9 ** (step + 1)) / scale
        expected.append((p, m, v, *[top] * amsgrad, step + 1))
    return _case(updates.adam, rows, grads, (RATE, MOMENTUM), params, expected)


def sgd_case(shapes, width, options, dtype):
    params, rows, grads, expected = {**SGD, **options}, [], [], []
    for step, (param, grad, velocity), (p, g, v) in _draws(shapes, 3, dtype):
        rows.append((param, velocity, np.array(step))[:width])
        grads.append(grad)
        g = (-g if params["maximize"] else g) + params["weight_decay"] * p
        v = MOMENTUM * v + (1 - params["dampening"] * (step > 0)) * g
        move = g if width == 1 else g + MOMENTUM * v if params["nesterov"] else v
        expected.append((p - RATE * move, v, step + 1)[:width])
    return _case(updates.sgd, rows, grads, (RATE, MOMENTUM)[:width], params, expected)


def overwriting_case(dtype):
    """Return a case that is always launched in place, where `count_steps` advances the counts."""
    case = adam_case(MIXED[:3], False, {}, dtype)

    def compute(backend, outs, *operands, **params):
        for out, operand in zip(outs, operands):
            backend.xp.copyto(out, operand)
        case.op.compute(backend, outs, *outs, *operands[len(outs) :], **params)

    op = copy(case.op)
    op.compute = compute
    return case._replace(op=op)


DECAY = {"weight_decay": 0.1}
CASES = {
    "adam-plain": partial(adam_case, MIXED, False, {}),
    "adam-amsgrad": partial(adam_case, MIXED, True, {**DECAY, "maximize": True}),
    "adam-decoupled": partial(adam_case, [(1030,)], False, {**DECAY, "decoupled": True}),
    "adam-overwriting": overwriting_case,
    "sgd-plain": partial(sgd_case, [(1030,)], 1, {**DECAY, "maximize": True}),
    "sgd-nesterov": partial(sgd_case, MIXED, 2, {"nesterov": True}),
    "sgd-damped": partial(sgd_case, MIXED, 3, {**DECAY, "dampening": 0.25}),
}
