"""Passes for a matrix that many products share, as the weight of a layer in a loop is."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from tensorad._backend.cpu import CPU
from tensorad._backend.layout import Layout
from tensorad._compiler.product_sums import is_plain_product
from tensorad._compiler.schedule import operand
from tensorad._compiler.tape import Builder, Tape, rewrite
from tensorad._core.node import Node, nbytes
from tensorad._ops.matmul import matmul_op
from tensorad._ops.views import view

# The bytes of results that one product may compute ahead. On the CPU they should stay in the cache.
_MOST_AHEAD_ON_CPU, _MOST_AHEAD = 256 << 10, 16 << 20

_NARROW = 4  # up to this many columns, `kernels/cpu/multiply.h` takes dot products
_FEW_ROWS = 255  # for more, packing the matrix anew costs a product little
_LEAST_SHARERS = 8  # the copy is a plain loop, which costs as much as packing several times


def _offset(product: Node) -> int:
    return int(product.inputs[0].params["layout"].offset)


def _runs(products: list[Node]) -> Iterator[list[Node]]:
    """Cut products into runs whose left factors lie evenly spaced."""
    most = _MOST_AHEAD_ON_CPU if products[0].backend is CPU else _MOST_AHEAD
    run: list[Node] = []
    for node in products:
        gaps = {_offset(b) - _offset(a) for a, b in (run[:2], (run[-1], node))} if run[1:] else ()
        if run and (len(gaps) > 1 or (len(run) + 1) * nbytes(node) > most):
            yield run
            run = []
        run.append(node)
    yield run


def _stacked(run: list[Node]) -> tuple[Layout, list[Layout]] | None:
    """Return all the left factors as one matrix, and where each result lies in its product."""
    (rows, depth), (row, column), _ = run[0].inputs[0].params["layout"]
    count, width, first = len(run), run[0].shape[1], min(map(_offset, run))
    gap = abs(_offset(run[1]) - _offset(run[0]))
    if gap and (rows == 1 or gap == rows * row):  # one after another, as x[t] are
        row, result_row, result_gap = gap // rows, width, rows * width
    elif gap and row == count * gap:  # interleaved, as all of x[:, t] are
        row, result_row, result_gap = gap, count * width, width
    else:
        return None
    if row < depth * abs(column) and abs(column) < count * rows * row and depth > 1:
        return None  # the parts overlap, which cuBLAS does not take
    starts = [(_offset(node) - first) // gap * result_gap for node in run]
    results = [Layout((rows, width), (result_row, 1), start) for start in starts]
    return Layout((count * rows, depth), (row, column), first), results


def stack_products(tape: Tape) -> Tape:
    """Multiply evenly spaced parts of one value by one matrix in one product, as for `x[t] @ w`."""
    alike: dict[tuple[Any, ...], list[Node]] = defaultdict(list)
    for node in tape.nodes:
        if node.op is matmul_op and len(node.shape) == 2 and nbytes(node):
            a, b = node.inputs
            if a.op is view and a.shape[1]:
                form = a.params["layout"][:2], node.params["transposed"]
                alike[a.inputs[0], b, form].append(node)
    parts: dict[Node, tuple[Node, Layout, Layout]] = {}
    for (base, _, _), products in alike.items():
        for run in _runs(products) if base not in parts else ():  # which would have no buffer
            if len(run) > 1 and (found := _stacked(run)):
                parts |= {node: (run[0], found[0], part) for node, part in zip(run, found[1])}
    if not parts:
        return tape
    wholes: dict[Node, Node] = {}

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op is view and node.inputs[0] in parts:  # a view of a view would be a copy
            if layout := node.params["layout"].through(inputs[0].params["layout"]):
                return builder.derive(view, inputs[0].inputs[0], layout=layout)
            inputs = (builder.copy(inputs[0]),)
        if node not in parts:
            return builder.keep(node, inputs)
        leader, factors, part = parts[node]
        if node is leader:
            a = builder.derive(view, inputs[0].inputs[0], layout=factors)
            wholes[node] = builder.derive(matmul_op, a, inputs[1], **node.params)
        return builder.derive(view, wholes[leader], layout=part)

    return rewrite(tape, rule)


def _wants_turning(node: Node) -> bool:
    """Whether C would transpose the right factor of `node`, at a cost that matters."""
    if not is_plain_product(node) or node.shape[0] > _FEW_ROWS or min(node.inputs[1].shape) <= 1:
        return False
    along_depth = operand(node.inputs[1]).layout.strides[node.params["transposed"]] == 1
    return along_depth != (node.shape[1] <= _NARROW)


def turn_weights(tape: Tape) -> Tape:
    """Transpose once a matrix that many small products on the CPU would each transpose."""
    wanting = {n: (n.inputs[1], n.params["transposed"]) for n in tape.nodes if _wants_turning(n)}
    sharers = Counter(wanting.values())
    if max(sharers.values(), default=0) < _LEAST_SHARERS:
        return tape
    turned: dict[tuple[Node, bool], Node] = {}

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        if node not in wanting or sharers[key := wanting[node]] < _LEAST_SHARERS:
            return builder.keep(node, inputs)
        transposed = node.shape[1] <= _NARROW
        if key not in turned:
            base, layout = operand(inputs[1])
            if transposed != node.params["transposed"]:
                layout = layout.permuted((1, 0))
            turned[key] = builder.copy(builder.derive(view, base, layout=layout))
        return builder.derive(matmul_op, inputs[0], turned[key], transposed=transposed)

    return rewrite(tape, rule)
