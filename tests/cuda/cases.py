"""Inputs for each hand-written kernel, with the results that NumPy gives in float64."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from tensorad._ops import fused

ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}


class Case(NamedTuple):
    op: Any
    operands: tuple
    params: dict
    expected: tuple
    overwrites: tuple = ()
    """For each of the first outputs, the operand whose buffer it may share."""
    terms: int = 1
    """How many numbers of about unit size are summed into an element of the last output."""


def _normal(seed, shape, dtype):
    """Return draws in `dtype`, and the very same numbers in float64."""
    values = np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)
    return values, values.astype(np.float64)


def _classes(rows, columns, dtype):
    logits = 3 * _normal(0, (rows, columns), dtype)[0] + 200  # exp overflows float32 unshifted
    labels = np.random.default_rng(1).integers(0, columns, rows)
    labels[:1], labels[-1:] = 0, columns - 1
    return logits, logits.astype(np.float64) - 200, labels


def cross_entropy_case(rows, columns, dtype):
    logits, exact, labels = _classes(rows, columns, dtype)
    losses = logsumexp(exact, axis=1) - exact[np.arange(rows), labels]
    return Case(fused.cross_entropy, (logits, labels), {}, (losses,))


def cross_entropy_adjoint_case(rows, columns, dtype):
    logits, exact, labels = _classes(rows, columns, dtype)
    g, exact_g = _normal(2, rows, dtype)
    d_logits = softmax(exact, axis=1)
    d_logits[np.arange(rows), labels] -= 1
    expected = (exact_g[:, None] * d_logits,)
    return Case(fused.cross_entropy_adjoint, (logits, labels, g), {}, expected, (0,))


def bias_activation_case(rows, columns, activation, dtype):
    (x, exact_x), (bias, exact_bias) = (
        _normal(0, (rows, columns), dtype),
        _normal(1, columns, dtype),
    )
    total = exact_x + exact_bias
    out = np.maximum(total, 0) if activation == "relu" else np.tanh(total)
    return Case(fused.bias_activation, (x, bias), {"activation": activation}, (out,), (0,))


def bias_activation_adjoint_case(rows, columns, activation, dtype):
    (g, exact_g), (x, _) = _normal(0, (rows, columns), dtype), _normal(1, (rows, columns), dtype)
    out = np.maximum(x, 0) if activation == "relu" else np.tanh(x)
    d_x = exact_g * (x > 0 if activation == "relu" else 1 - out.astype(np.float64) ** 2)
    op, params = fused.bias_activation_adjoint, {"activation": activation}
    return Case(op, (g, out), params, (d_x, d_x.sum(axis=0)), (0,), rows)


def adam_case(shape, step, weight_decay, dtype):
    (param, p), (grad, g), (mean, m), (square, v) = [_normal(n, shape, dtype) for n in range(4)]
    params = {**ADAM, "eps": 1e-3, "weight_decay": weight_decay}
    g = g + weight_decay * p
    m, v = 0.9 * m + 0.1 * g, 0.999 * abs(v) + 0.001 * g**2
    p = p - 0.01 * (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - 0.999**step)) + 1e-3)
    operands = param, grad, mean, np.asarray(abs(square)), np.array(float(step)), np.array(0.01)
    return Case(fused.adam, operands, params, (p, m, v), (0, 2, 3))


# Empty; one element; rows packed in a warp; ragged last blocks; several warps to a row or column;
# the largest block; and enough rows for two stages of column sums.
_ROWS = [(0, 5), (1, 1), (70, 1), (33, 10), (19, 32), (9, 77), (3, 257), (5, 1000), (2, 8300)]
_COLUMNS = [(0, 5), (4, 0), (1, 1), (33, 10), (32, 128), (2, 1500), (203, 37), (2500, 1), (777, 3)]
_ADAMS = [((0, 3), 1, 0.0), ((), 1, 0.0), ((31,), 2, 0.1), ((7, 149), 1, 0.0), ((513,), 5000, 0.1)]

CASES = {
    **{
        f"{make.__name__.removesuffix('_case')}-{rows}x{columns}": partial(make, rows, columns)
        for make in (cross_entropy_case, cross_entropy_adjoint_case)
        for rows, columns in _ROWS
    },
    **{
        f"{make.__name__.removesuffix('_case')}-{activation}-{rows}x{columns}": partial(
            make, rows, columns, activation
        )
        for make in (bias_activation_case, bias_activation_adjoint_case)
        for activation, shapes in [("relu", _COLUMNS), ("tanh", [(33, 10), (203, 37)])]
        for rows, columns in shapes
    },
    **{f"adam-{np.prod(case[0], dtype=int)}": partial(adam_case, *case) for case in _ADAMS},
}
"""By name, a function from a dtype to a `Case`."""


def run(backend, op, operands, params, overwrites=()):
    """Return the results of `op` on `backend`. Outputs start as NaN, or as their operand."""
    arrays = [backend.from_host(operand) for operand in operands]
    specs = op.infer(*arrays, **params) if op.outputs > 1 else [op.infer(*arrays, **params)]
    outs = [backend.from_host(np.full(shape, np.nan, dtype)) for shape, dtype in specs]
    outs[: len(overwrites)] = [arrays[position] for position in overwrites]
    with backend.activate():
        op.compute(backend, outs if op.outputs > 1 else outs[0], *arrays, **params)
    for position, (array, operand) in enumerate(zip(arrays, operands)):
        assert position in overwrites or backend.to_host(array).tobytes() == operand.tobytes()
    return [backend.to_host(out) for out in outs]


def assert_close(result, expected, terms=1):
    """Allow a few roundings. Those of a sum grow as the root of the number of its terms."""
    eps = np.finfo(result.dtype).eps
    assert result.shape == np.shape(expected)
    assert_allclose(result, expected, rtol=16 * eps, atol=4 * eps * np.sqrt(terms))


def check(backend, case, in_place=False):
    results = run(backend, case.op, case.operands, case.params, case.overwrites if in_place else ())
    terms = [1] * (len(results) - 1) + [case.terms]
    for result, expected, count in zip(results, case.expected, terms, strict=True):
        assert result.dtype == case.operands[0].dtype
        assert_close(result, expected, count)
