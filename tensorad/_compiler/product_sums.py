"""Sums of matrix products on the CPU, each as one node.

The gradient of a weight that a loop uses in every turn is a long sum of short products. Apart, each
is written out and read back. Together they are one product with a long inner axis.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Array, Backend
from tensorad._compiler.schedule import operand
from tensorad._compiler.tape import Builder, Tape, count_uses, rewrite
from tensorad._core.node import Node, nbytes
from tensorad._core.op import OPS, Op, Spec
from tensorad._ops.matmul import matmul_op

MOST_TERMS = 32  # `kernels/cpu/multiply.h` has room for them

# A factor now lives until its sum is taken. Up to this many bytes of them stay in the cache.
_MOST_WAITING = 256 << 10


class _MatmulSum(Op):
    """`a0 @ b0 + a1 @ b1 + ...`, plus an earlier sum if the number of operands is odd.

    The factors are matrices, and `transposed` is as for `matmul`. All the a's have the same shape
    and strides, and so have all the b's.
    """

    def infer(self, *operands: Any, transposed: bool) -> Spec:
        return matmul_op.infer(operands[0], operands[1], transposed)

    def compute(self, backend: Backend, out: Array, *operands: Array, transposed: bool) -> None:
        matmul_op.compute(backend, out, operands[0], operands[1], transposed)
        for a, b in zip(operands[2::2], operands[3::2]):
            np.add(out, matmul_op.evaluate(backend, a, b, transposed=transposed), out)
        if len(operands) % 2:
            np.add(out, operands[-1], out)


matmul_sum = _MatmulSum("matmul_sum")


def is_plain_product(node: Node) -> bool:
    """Whether `node` is one product of two matrices, of a kind that C computes."""
    return (
        node.op is matmul_op
        and len(node.shape) == 2
        and node.backend is CPU
        and node.dtype in (np.float32, np.float64)
    )


def _form(product: Node) -> tuple[Any, ...]:
    a, b = product.inputs[:2]
    return operand(a).layout[:2], operand(b).layout[:2], product.params["transposed"]


def _has_room(total: Node, term: Node) -> bool:
    """Whether the product `term` can be one more term of `total`, which is a product or a sum."""
    terms = len(total.inputs) // 2 + 1
    waiting = terms * sum(map(nbytes, term.inputs))
    is_small = terms <= MOST_TERMS and waiting <= max(_MOST_WAITING, nbytes(term))
    return is_small and _form(total) == _form(term)


def _is_short(node: Node) -> bool:
    """Whether `node` is a product that spends much of its time on its call or on its result."""
    most = max(_MOST_WAITING // 2, 8 * nbytes(node))
    return is_plain_product(node) and sum(map(nbytes, node.inputs)) < most


def sum_products(tape: Tape) -> Tape:
    """Let a short product add itself to other products.

    Only the order of a sum changes. No factor is drawn out, since `inf * (2 - 1)` is not
    `inf * 2 - inf * 1`.
    """
    add, short = OPS["add"], set(filter(_is_short, tape.nodes))
    if not any(node.op is add and not short.isdisjoint(node.inputs) for node in tape.nodes):
        return tape
    uses = count_uses(tape)

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        for side in (1, 0) if node.op is add else ():
            term, total = inputs[side], inputs[1 - side]
            if node.inputs[side] not in short or uses[node.inputs[side]] > 1:
                continue
            is_alike = (total.shape, total.dtype, total.backend) == (term.shape, term.dtype, CPU)
            if not is_alike or total.op not in (matmul_op, matmul_sum):
                continue
            if uses[node.inputs[1 - side]] > 1 or not _has_room(total, term):
                return builder.derive(matmul_sum, *term.inputs, total, **term.params)
            end = len(total.inputs) // 2 * 2
            operands = (*total.inputs[:end], *term.inputs, *total.inputs[end:])
            return builder.derive(matmul_sum, *operands, **term.params)
        return builder.keep(node, inputs)

    return rewrite(tape, rule)
