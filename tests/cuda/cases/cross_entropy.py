from functools import partial

import numpy as np
from scipy.special import logsumexp, softmax

from tensorad._ops.fused import cross_entropy
from tests.cuda.case import Case, normal


def _classes(rows, columns, dtype):
    logits = 3 * normal(0, (rows, columns), dtype)[0] + 200  # exp overflows float32 unshifted
    labels = np.random.default_rng(1).integers(0, columns, rows)
    labels[:1], labels[-1:] = 0, columns - 1
    return logits, logits.astype(np.float64) - 200, labels


def cross_entropy_case(rows, columns, dtype):
    logits, exact, labels = _classes(rows, columns, dtype)
    losses = logsumexp(exact, axis=1) - exact[np.arange(rows), labels]
    return Case(cross_entropy.cross_entropy, (logits, labels), {}, (losses,))


def cross_entropy_adjoint_case(rows, columns, dtype):
    logits, exact, labels = _classes(rows, columns, dtype)
    g, exact_g = normal(2, rows, dtype)
    d_logits = softmax(exact, axis=1)
    d_logits[np.arange(rows), labels] -= 1
    expected = (exact_g[:, None] * d_logits,)
    return Case(cross_entropy.cross_entropy_adjoint, (logits, labels, g), {}, expected, (0,))


# Empty; one element; rows packed in a warp; ragged last blocks; several warps to a row; and the
# largest block.
_ROWS = [(0, 5), (1, 1), (70, 1), (33, 10), (19, 32), (9, 77), (3, 257), (5, 1000), (2, 8300)]


CASES = {
    f"{make.__name__.removesuffix('_case')}-{rows}x{columns}": partial(make, rows, columns)
    for make in (cross_entropy_case, cross_entropy_adjoint_case)
    for rows, columns in _ROWS
}
