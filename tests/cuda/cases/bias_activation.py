from functools import partial

import numpy as np
from scipy.special import expit, ndtr

from tensorad._ops.fused import dense
from tests.cuda.case import Case, normal


def exactly(activation, x):
    """Return the activation and its slope."""
    if activation == "relu":
        return np.maximum(x, 0), x > 0
    if activation == "tanh":
        return np.tanh(x), np.cosh(x) ** -2
    if activation == "gelu":
        gate, rise = ndtr(x), np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    elif activation == "silu":
        gate, rise = expit(x), expit(x) * expit(-x)
    else:
        inner = np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)
        gate = (1 + np.tanh(inner)) / 2
        rise = np.sqrt(0.5 / np.pi) * (1 + 3 * 0.044715 * x * x) / np.cosh(inner) ** 2
    return x * gate, gate + x * rise


def _sum(rows, columns, dtype):
    """Return a matrix, a bias, and their sum as `dtype` rounds it."""
    x, bias = normal(0, (rows, columns), dtype)[0], normal(1, columns, dtype)[0]
    return x, bias, (x + bias).astype(np.float64)


def bias_activation_case(rows, columns, activation, dtype):
    x, bias, total = _sum(rows, columns, dtype)
    op = dense.gated if activation in dense.GATED else dense.bias_activation
    return Case(op, (x, bias), {"activation": activation}, exactly(activation, total)[:1], (0,))


def bias_activation_adjoint_case(rows, columns, activation, dtype):
    (g, exact_g), (x, bias, total) = normal(2, (rows, columns), dtype), _sum(rows, columns, dtype)
    out, slope = exactly(activation, total)
    kept = (x, bias) if activation in dense.GATED else (out.astype(dtype),)
    op, d_x = dense.bias_activation_adjoint, exact_g * slope
    return Case(op, (g, *kept), {"activation": activation}, (d_x, d_x.sum(axis=0)), (0,), rows)


def gated_case(rows, columns, activation, dtype):
    x, exact = normal(0, (rows, columns), dtype)
    return Case(dense.gated, (x,), {"activation": activation}, exactly(activation, exact)[:1], (0,))


def gated_adjoint_case(rows, columns, activation, dtype):
    (x, exact), (g, exact_g) = (normal(seed, (rows, columns), dtype) for seed in (0, 1))
    d_x = exact_g * exactly(activation, exact)[1]
    return Case(dense.gated_adjoint, (g, x), {"activation": activation}, (d_x,), (0,))


# Empty; one element; ragged last blocks, packed and not; several warps to a column; and enough
# rows for two stages of column sums.
_BIASED = {
    "relu": [(0, 5), (4, 0), (1, 1), (33, 10), (32, 128), (2, 1500), (203, 37), (2500, 1)],
    "tanh": [(33, 10), (150, 132)],
    "gelu": [(33, 12)],
    "gelu_tanh": [(33, 7)],
    "silu": [(777, 12)],
}
_ALONE = {"gelu": [(0, 3), (33, 68)], "gelu_tanh": [(5, 4)], "silu": [(33, 17)]}

CASES = {
    f"{make.__name__.removesuffix('_case')}-{activation}-{rows}x{columns}": partial(
        make, rows, columns, activation
    )
    for makers, sizes in [
        ((bias_activation_case, bias_activation_adjoint_case), _BIASED),
        ((gated_case, gated_adjoint_case), _ALONE),
    ]
    for make in makers
    for activation, shapes in sizes.items()
    for rows, columns in shapes
}
