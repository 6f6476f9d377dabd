from functools import partial

import numpy as np

from tensorad._ops.fused import dense
from tests.cuda.case import Case, normal


def bias_activation_case(rows, columns, activation, dtype):
    (x, exact_x), (bias, exact_bias) = (
        normal(0, (rows, columns), dtype),
        normal(1, columns, dtype),
    )
    total = exact_x + exact_bias
    out = np.maximum(total, 0) if activation == "relu" else np.tanh(total)
    return Case(dense.bias_activation, (x, bias), {"activation": activation}, (out,), (0,))


def bias_activation_adjoint_case(rows, columns, activation, dtype):
    (g, exact_g), (x, _) = normal(0, (rows, columns), dtype), normal(1, (rows, columns), dtype)
    out = np.maximum(x, 0) if activation == "relu" else np.tanh(x)
    d_x = exact_g * (x > 0 if activation == "relu" else 1 - out.astype(np.float64) ** 2)
    op, params = dense.bias_activation_adjoint, {"activation": activation}
    return Case(op, (g, out), params, (d_x, d_x.sum(axis=0)), (0,), rows)


# Empty; one element; ragged last blocks; several warps to a column; and enough rows for two stages
# of column sums.
_COLUMNS = [(0, 5), (4, 0), (1, 1), (33, 10), (32, 128), (2, 1500), (203, 37), (2500, 1), (777, 3)]


CASES = {
    f"{make.__name__.removesuffix('_case')}-{activation}-{rows}x{columns}": partial(
        make, rows, columns, activation
    )
    for make in (bias_activation_case, bias_activation_adjoint_case)
    for activation, shapes in [("relu", _COLUMNS), ("tanh", [(33, 10), (203, 37)])]
    for rows, columns in shapes
}
