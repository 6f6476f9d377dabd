from functools import partial

from tensorad._ops.fused import attention
from tests.cuda.case import Case, normal
from tests.cuda.cases.softmax import masked_weights, masks


def _problem(stack, queries, keys, width, value_width, mask_shape, causal, dtype):
    shapes = (queries, width), (keys, width), (keys, value_width)
    operands, exact = zip(*[normal(n, stack + shape, dtype) for n, shape in enumerate(shapes)])
    mask, factor = masks(mask_shape, dtype), 0.5 / max(width, 1) ** 0.5
    weights = masked_weights(factor * exact[0] @ exact[1].mT, mask, causal)
    return operands + mask, {"factor": factor, "causal": causal}, exact, weights


def attention_case(*arguments):
    operands, params, (_, _, v), weights = _problem(*arguments)
    return Case(attention.attention, operands, params, (weights @ v,), terms=4)


def attention_adjoint_case(*arguments):
    operands, params, (q, k, v), weights = _problem(*arguments)
    out = (weights @ v).astype(arguments[-1])
    g, exact_g = normal(3, out.shape, out.dtype)
    d_weights = exact_g @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    d_scores *= params["factor"]
    expected = d_scores @ k, d_scores.mT @ q, weights.mT @ exact_g
    terms = (max(v.shape[-1], q.shape[-2]),) * 3
    return Case(attention.attention_adjoint, (g, out, *operands), params, expected, terms=terms)


# The stack; queries and keys; the widths of a key and a value; the mask's shape; causality.
_PROBLEMS = {
    "several_tiles": ((1,), 70, 37, 64, 40, None, False),
    "causal_blocks": ((1,), 37, 45, 128, 128, None, True),
    "a_thread_a_row": ((3,), 67, 41, 8, 8, (1, 67, 41), True),
    "unpacked": ((2, 2), 5, 9, 3, 21, (2, 1, 1, 9), False),
    "no_keys": ((2,), 3, 0, 4, 4, None, False),
    "no_queries": ((2,), 0, 3, 4, 4, None, True),
    "no_features": ((), 2, 3, 0, 1, None, False),
}

CASES = {
    f"{make.__name__.removesuffix('_case')}-{name}": partial(make, *problem)
    for make in (attention_case, attention_adjoint_case)
    for name, problem in _PROBLEMS.items()
}
