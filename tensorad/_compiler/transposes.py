"""Products that are only ever read transposed, as the gradient of `w` in `x @ w.T` is."""

from __future__ import annotations

from tensorad._backend.layout import contiguous
from tensorad._compiler.schedule import operand
from tensorad._compiler.tape import Builder, Tape, count_uses, rewrite
from tensorad._core.node import Node
from tensorad._ops.matmul import matmul_op
from tensorad._ops.views import view


def _transposes_product(node: Node) -> bool:
    if node.op is not view or node.inputs[0].op is not matmul_op:
        return False
    shape = node.inputs[0].shape
    return len(shape) == 2 and node.params["layout"] == contiguous(shape).permuted((1, 0))


def absorb_transposes(tape: Tape) -> Tape:
    """Compute `(a @ b).T` as `b.T @ a.T`, so that what reads it finds it in order."""
    if not any(map(_transposes_product, tape.nodes)):
        return tape
    uses = count_uses(tape)

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        if not _transposes_product(node) or uses[node.inputs[0]] > 1:
            return builder.keep(node, inputs)
        a, b = inputs[0].inputs
        if not inputs[0].params["transposed"]:
            base, layout = operand(b)
            b = builder.derive(view, base, layout=layout.permuted((1, 0)))
        return builder.derive(matmul_op, b, a, transposed=True)

    return rewrite(tape, rule)
