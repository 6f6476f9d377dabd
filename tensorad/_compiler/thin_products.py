"""A product over very few terms, written as elementwise work so that it fuses with what follows.

The first layer of a network on coordinates is one, and so is the pullback of a last layer with one
output. Either would only fill a buffer for the next loop to read.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from tensorad._backend.layout import Layout
from tensorad._compiler.schedule import operand
from tensorad._compiler.tape import Builder, Tape, rewrite
from tensorad._core.node import Node
from tensorad._core.op import OPS
from tensorad._ops.matmul import matmul_op
from tensorad._ops.views import view

_MOST_TERMS = 3
_FEWEST_COLUMNS = 8  # the loop over them should fill a vector


def _is_thin(node: Node) -> bool:
    return (
        node.op is matmul_op
        and len(node.shape) == 2
        and node.dtype in (np.float32, np.float64)  # float16 is summed in more bits than its own
        and 0 < node.inputs[0].shape[1] <= _MOST_TERMS
        and node.shape[0] > 0
        and node.shape[1] >= _FEWEST_COLUMNS
    )


def expand_thin_products(tape: Tape) -> Tape:
    """Write each thin product as a sum of columns times rows."""
    if not any(map(_is_thin, tape.nodes)):
        return tape
    copies: dict[tuple[Node, Layout], Node] = {}

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        if not _is_thin(node):
            return builder.keep(node, inputs)
        (a, left), (b, right) = map(operand, inputs)
        if node.params["transposed"]:
            right = right.permuted((1, 0))
        if right.strides[1] != 1:
            if (b, right) not in copies:
                copies[b, right] = builder.copy(builder.derive(view, b, layout=right))
            b, right = operand(copies[b, right])
        (m, n), spec = node.shape, (node.shape, node.dtype, node.backend)

        def term(at: int) -> Node:
            column = Layout((m, 1), left.strides, left.offset + at * left.strides[1])
            row = Layout((n,), (1,), right.offset + at * right.strides[0])
            factors = builder.derive(view, a, layout=column), builder.derive(view, b, layout=row)
            return builder.add(OPS["multiply"], factors, {}, *spec)

        terms = map(term, range(left.shape[1]))
        return reduce(lambda *pair: builder.add(OPS["add"], pair, {}, *spec), terms)

    return rewrite(tape, rule)
