"""Fused ops that a plan on the CPU keeps whole, and hands to C that was written by hand.

Each has a function that takes the layouts of its operands, their item size and its parameters. That
returns a `Call`, or None where the composite serves better. It decides by the shapes alone, since
the passes may still change the strides.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tensorad._backend.cpu import CPU
from tensorad._backend.layout import Layout, contiguous
from tensorad._compiler.calls import attention, convolution, norms, pooling
from tensorad._compiler.calls.call import Call
from tensorad._core.node import Node
from tensorad._ops.views import view

FORMS: dict[str, Callable[..., Call | None]] = {
    "attention": attention.forward,
    "attention_adjoint": attention.adjoint,
    "convolution": convolution.forward,
    "convolution_to_input": convolution.to_input,
    "convolution_to_weight": convolution.to_weight,
    "layer_norm": norms.forward,
    "layer_norm_adjoint": norms.adjoint,
    "max_pool": pooling.forward,
    "max_pool_adjoint": pooling.adjoint,
}


def call_of(node: Node) -> Call | None:
    """Return the call that computes `node`, if it has one."""
    if node.op.name not in FORMS or node.backend is not CPU:
        return None
    dtype = node.inputs[0].dtype
    if dtype.char not in "fd" or any(x.dtype.kind == "f" and x.dtype != dtype for x in node.inputs):
        return None
    layouts = [x.params["layout"] if x.op is view else contiguous(x.shape) for x in node.inputs]
    if any(0 in layout.shape for layout in layouts):
        return None
    from_start = tuple([Layout(shape, strides) for shape, strides, _ in layouts])
    return _call(node.op.name, from_start, dtype.itemsize, repr(node.params), **node.params)


@lru_cache(maxsize=256)
def _call(
    name: str, layouts: tuple[Layout, ...], itemsize: int, text: str, /, **params: Any
) -> Call | None:
    """`text` tells apart parameters that compare equal, as 0.0 and -0.0 do."""
    return FORMS[name](*layouts, itemsize=itemsize, **params)
