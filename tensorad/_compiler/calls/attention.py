"""The calls of kernels/cpu/attention.c."""

from __future__ import annotations

from math import prod

from tensorad._backend.layout import Layout
from tensorad._compiler.calls.call import SMALLEST_SHARED, Call, bits

_MOST_KEYS, _MOST_FEATURES, _MOST_AXES = 2048, 256, 5
_FEWEST_QUERIES = 8  # fewer would leave most lanes idle
_FEWEST_LARGE_HEADS = 4  # a head stays on one thread, whereas the composite shares out its rows


def _sizes(
    operands: tuple[Layout, ...], g: Layout | None, factor: float, causal: bool
) -> list[int] | None:
    q, k, v, *mask = operands
    *stack, queries, width = q.shape
    keys, value_width = v.shape[-2:]
    if len(q.shape) > _MOST_AXES or keys > _MOST_KEYS or max(width, value_width) > _MOST_FEATURES:
        return None
    heads, cycles = prod(stack), queries * keys * (width + value_width + 32) // 16
    if queries < _FEWEST_QUERIES or (heads < _FEWEST_LARGE_HEADS and cycles > SMALLEST_SHARED):
        return None
    missing = _MOST_AXES - len(q.shape)
    sizes = [*[1] * missing, *stack, queries, keys, width, value_width, causal]
    sizes += heads * cycles >= SMALLEST_SHARED, bits(factor)
    scores = mask[0].broadcast((*stack, queries, keys)) if mask else q
    for layout in (q, k, v, scores, g or q):  # `q` stands in for what is absent
        sizes += *[0] * missing, *layout.strides
    return sizes


def forward(*operands: Layout, itemsize: int, factor: float, causal: bool) -> Call | None:
    """Return the call for `attention`."""
    if (sizes := _sizes(operands, None, factor, causal)) is None:
        return None
    return Call("ta_attention", [sizes], absent=range(len(operands), 4))


def adjoint(
    g: Layout, out: Layout, *operands: Layout, itemsize: int, factor: float, causal: bool
) -> Call | None:
    """Return the call for `attention_adjoint`."""
    if (sizes := _sizes(operands, g, factor, causal)) is None:
        return None
    return Call("ta_attention_adjoint", [sizes], absent=range(2 + len(operands), 6))
