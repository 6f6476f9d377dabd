"""Work on the gradient of max pooling, moved to before it is spread over the windows.

Only each window's winner gets a gradient. So a ReLU before the pooling can mask it by the pooled
value, and a bias can sum it, while it is still small.
"""

from __future__ import annotations

from tensorad._compiler.tape import Builder, Tape, rewrite
from tensorad._core.node import PICK, Node
from tensorad._ops.fused.max_pool import max_pool, max_pool_adjoint
from tensorad._ops.pointwise import copy, scale
from tensorad._ops.reduction import sum_op


def _is_mask_of_pooled(mask: Node, spread: Node) -> bool:
    """Whether `mask` compares the operand of the pooling that chose for `spread` with a number."""
    indices = spread.inputs[1]
    if mask.op is not copy or indices.op is not PICK or indices.inputs[0].op is not max_pool:
        return False
    (test,), (pooled,) = mask.inputs, indices.inputs[0].inputs
    return test.op.name == "greater" and test.inputs[0] is pooled and not test.inputs[1].shape


def shrink_pooled_gradients(tape: Tape) -> Tape:
    """Mask and sum the cotangents of max pooling, and not their adjoints."""
    if not any(node.op is max_pool_adjoint for node in tape.nodes):
        return tape
    maxima: dict[Node, Node] = {}

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op is PICK and node.params["index"] == 0:
            return maxima.setdefault(inputs[0], builder.keep(node, inputs))
        if not inputs or (spread := inputs[0]).op is not max_pool_adjoint:
            return builder.keep(node, inputs)
        g, indices = spread.inputs
        if node.op is sum_op and {2, 3}.issubset(node.params["axes"]):
            return builder.keep(node, (g,))
        is_masked = node.op is scale and node.dtype == g.dtype and node.shape == spread.shape
        if is_masked and _is_mask_of_pooled(inputs[1], spread) and indices.inputs[0] in maxima:
            test = inputs[1].inputs[0]
            small = builder.derive(test.op, maxima[indices.inputs[0]], test.inputs[1])
            g = builder.derive(scale, g, builder.copy(small, inputs[1].dtype))
            return builder.keep(spread, (g, indices))
        return builder.keep(node, inputs)

    return rewrite(tape, rule)
