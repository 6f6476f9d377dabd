from functools import partial

import numpy as np

from tensorad._ops.fused import norms
from tests.cuda.case import Case, normal

EPS = 0.25  # large, so that a wrong use of it shows, and no short row is ill-conditioned


def _axes(x):
    """Return the axes that share a mean, those that share a weight, and a weight's shape."""
    return ((1,), (0,), (-1,)) if x.ndim == 2 else ((0, 2), (0, 2), (-1, 1))


def norm_case(op, shape, affine, dtype, **params):
    """Return a case with that many `affine` operands. A frozen norm is given its statistics."""
    x, exact = normal(0, shape, dtype)
    axes, _, fitted = _axes(x)
    drawn = [normal(seed, shape[1], dtype)[0] for seed in (1, 2)][:affine]
    weight, bias = [*drawn, *[np.ones(1), np.zeros(1)][affine:]]
    mean = exact.mean(axes) * params.get("centred", True)
    variance = ((exact - mean[:, None]) ** 2).mean(axes)
    given = ()
    if op is norms.frozen_batch_norm:
        given = mean, variance = (mean + 0.5).astype(dtype), (variance + 0.5).astype(dtype)
    standard = (exact - mean[:, None]) / np.sqrt(variance[:, None].astype(float) + EPS)
    out = standard * weight.reshape(fitted) + bias.reshape(fitted)
    expected = (out,) if given else (out, mean, variance)
    terms = (4, 1, 1)[: len(expected)]
    return Case(op, (x, *given, *drawn), {"eps": EPS, **params}, expected, (0,), terms)


def adjoint_case(op, shape, affine, dtype, **params):
    (g, exact_g), (x, exact) = normal(3, shape, dtype), normal(0, shape, dtype)
    axes, shared, fitted = _axes(x)
    weight = normal(1, shape[1], dtype)[0] if affine else np.ones(1)
    centred = params.get("centred", True)
    mean = (exact.mean(axes) * centred).astype(dtype)
    variance = ((exact - mean[:, None]) ** 2).mean(axes).astype(dtype)
    spread = np.sqrt(variance[:, None].astype(float) + EPS)
    standard, d_x = (exact - mean[:, None]) / spread, exact_g * weight.reshape(fitted)
    if not params.get("frozen"):
        along = (d_x * standard).mean(axes, keepdims=True)
        d_x = d_x - centred * d_x.mean(axes, keepdims=True) - along * standard
    sums = [(exact_g * standard).sum(shared), exact_g.sum(shared)]
    if x.ndim == 2 and not affine:
        sums = [np.zeros(0)] * 2
    operands, count = (g, x, mean, variance, weight)[: 4 + bool(affine)], x.size // shape[1]
    expected = d_x / spread, *sums
    return Case(op, operands, {"eps": EPS, **params}, expected, (0,), (4, count, count))


# Several warps to a row, packed and not; several rows to a warp, with a ragged last block; one
# element; enough rows for two stages of column sums; and more of a row than registers hold.
_ROWS = [
    ((3, 1100), 2, True), ((2, 301), 1, False), ((37, 12), 2, True), ((33, 10), 0, True),
    ((1, 1), 2, True), ((150, 37), 1, True), ((9, 8), 0, False), ((70, 32), 1, False),
    ((3, 2101), 2, True),
]  # fmt: skip

CASES = {
    f"{op.name}-{shape[0]}x{shape[1]}": partial(make, op, shape, affine, centred=centred)
    for make, op in [(adjoint_case, norms.layer_norm_adjoint), (norm_case, norms.layer_norm)]
    for shape, affine, centred in _ROWS
}
