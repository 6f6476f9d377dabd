from functools import partial

import numpy as np
from scipy.special import logsumexp, softmax

from tensorad._ops.fused import cross_entropy
from tests.cuda.case import Case, normal


def _classes(rows, columns, dtype):
    """Return logits, the same less an offset, and labels. Every fifth row is NaN, and ignored."""
    logits = 3 * normal(0, (rows, columns), dtype)[0] + 200  # exp overflows float32 unshifted
    exact, labels = (
        logits.astype(np.float64) - 200,
        np.random.default_rng(1).integers(0, columns, rows),
    )
    labels[:1], labels[-1:] = 0, columns - 1
    logits[3::5], labels[3::5] = np.nan, -1
    return logits, exact, labels


def cross_entropy_case(rows, columns, dtype, mean=False):
    logits, exact, labels = _classes(rows, columns, dtype)
    losses = (logsumexp(exact, axis=1) - exact[np.arange(rows), labels]) * (labels >= 0)
    expected = losses[labels >= 0].mean() if mean else losses
    return Case(cross_entropy.cross_entropy, (logits, labels), {"mean": mean}, (expected,))


def cross_entropy_adjoint_case(rows, columns, dtype, mean=False):
    logits, exact, labels = _classes(rows, columns, dtype)
    g, exact_g = normal(2, () if mean else rows, dtype)
    d_losses = (labels >= 0) * (exact_g / (labels >= 0).sum() if mean else exact_g)
    d_logits = softmax(exact, axis=1)
    d_logits[np.arange(rows), labels] -= 1
    op, expected = cross_entropy.cross_entropy_adjoint, d_losses[:, None] * d_logits
    return Case(op, (logits, labels, g), {"mean": mean}, (expected,), (0,))


# Empty; one element; rows that share a warp; ragged last blocks; several warps to a row, packed and
# not; and the largest block. For the mean: several warps, and more rows than threads.
_ROWS = [(0, 5), (1, 1), (70, 1), (33, 10), (19, 32), (9, 77), (4, 257), (5, 1100), (2, 8301)]
_AVERAGED = [(70, 4), (1100, 2)]

CASES = {
    f"{make.__name__.removesuffix('_case')}{'-mean' * mean}-{rows}x{columns}": partial(
        make, rows, columns, mean=mean
    )
    for make in (cross_entropy_case, cross_entropy_adjoint_case)
    for mean, shapes in [(False, _ROWS), (True, _AVERAGED)]
    for rows, columns in shapes
}
