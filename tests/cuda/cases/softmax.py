from functools import partial

import numpy as np
import scipy.special

from tensorad._ops.fused import softmax
from tests.cuda.case import Case, normal


def _logits(shape, dtype):
    logits = normal(0, shape, dtype)[0] + 200  # exp overflows float32 unshifted
    return logits, logits.astype(np.float64) - 200


def _probabilities(x, axes):
    return scipy.special.softmax(x, axes) if x.size else x


def softmax_case(shape, axes, dtype):
    logits, exact = _logits(shape, dtype)
    expected = _probabilities(exact, axes)
    # With no absolute tolerance, since the probabilities of a long row are all small.
    return Case(softmax.softmax, (logits,), {"axes": axes}, (expected,), (0,), terms=0)


def log_softmax_case(shape, axes, dtype):
    logits, exact = _logits(shape, dtype)
    expected = np.log(_probabilities(exact, axes))
    return Case(softmax.log_softmax, (logits,), {"axes": axes}, (expected,), (0,))


def softmax_adjoint_case(shape, axes, dtype):
    g, exact_g = normal(1, shape, dtype)
    out = _probabilities(_logits(shape, dtype)[1], axes).astype(dtype)
    expected = out * (exact_g - (exact_g * out).sum(axes, keepdims=True))
    return Case(softmax.softmax_adjoint, (g, out), {"axes": axes}, (expected,), (0,))


def log_softmax_adjoint_case(shape, axes, dtype):
    g, exact_g = normal(1, shape, dtype)
    out = np.log(_probabilities(_logits(shape, dtype)[1], axes)).astype(dtype)
    expected = exact_g - np.exp(out, dtype=np.float64) * exact_g.sum(axes, keepdims=True)
    return Case(softmax.log_softmax_adjoint, (g, out), {"axes": axes}, (expected,), (0,), terms=4)


def masks(shape, dtype):
    """Return no mask, or one that hides some keys, and all of them from its second row."""
    if shape is None:
        return ()
    mask = normal(5, shape, dtype)[0]
    mask[mask < -0.7] = mask[..., 1:2, :] = -np.inf
    return (mask,)


def masked_weights(scores, mask, causal):
    weights = np.exp(scores + sum(mask)) * (np.tri(*scores.shape[-2:]) if causal else 1)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def masked_softmax_case(shape, mask_shape, causal, dtype):
    (scores, exact), mask = normal(0, shape, dtype), masks(mask_shape, dtype)
    expected = (masked_weights(exact, mask, causal),)
    return Case(softmax.masked_softmax, (scores, *mask), {"causal": causal}, expected, (0,), 0)


_LAYOUTS = {
    "no rows": ((0, 5), (1,)),
    "no columns": ((3, 0), (1,)),
    "ragged": ((37, 7), (1,)),
    "packed": ((5, 4, 17), (1, 2)),
    "several warps": ((3, 1100), (1,)),
    "beyond registers": ((1, 8301), (1,)),
    "middle axis": ((3, 19, 9), (1,)),
}
_MASKS = {
    "causal": ((3, 9, 12), None, True),
    "by example": ((2, 3, 5, 7), (2, 1, 1, 7), True),
    "by head": ((2, 3, 5, 8), (1, 3, 5, 8), False),
    "by rows, around an axis": ((2, 3, 2, 3, 4), (2, 1, 2, 3, 1), False),
    "beyond registers": ((2, 8304), (1, 8304), False),
    "no keys": ((2, 3, 0), (1, 3, 0), True),
}
_MAKERS = softmax_case, log_softmax_case, softmax_adjoint_case, log_softmax_adjoint_case

CASES = {
    f"{make.__name__.removesuffix('_case')}-{name.replace(' ', '_')}": partial(make, *arguments)
    for makers, table in ((_MAKERS, _LAYOUTS), ([masked_softmax_case], _MASKS))
    for make in makers
    for name, arguments in table.items()
}
