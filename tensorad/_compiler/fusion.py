"""Fusion: which nodes share a loop.

An elementwise node sinks into the first step that reads it. A Python loop can make that group as
long as the tape, so a long group is cut, at places chosen by the ops around them and not by
counting. Every iteration is then cut alike, and gives the same kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import accumulate, pairwise
from math import prod
from zlib import crc32

from tensorad._backend.layout import Shape
from tensorad._compiler.tape import INPUT, Tape, is_operation
from tensorad._core.node import Node
from tensorad._core.op import Op
from tensorad._ops.pointwise import Elementwise
from tensorad._ops.reduction import Reduction
from tensorad._ops.views import add_view, put_view, view

MOST_FUSED = 32  # compile time grows faster than a kernel's length
_SHORTEST_CUT = 8


def base_of(node: Node) -> Node:
    """Return the node whose buffer holds the value of `node`."""
    return node.inputs[0] if node.op is view else node


def loop_shape(node: Node) -> Shape | None:
    """Return the shape of the loop that computes `node`, if elementwise work can join that loop."""
    op = node.op
    if isinstance(op, Elementwise):
        return node.shape
    if op is put_view or op is add_view:
        return None if node.params["layout"].repeats else node.params["layout"].shape
    return node.inputs[0].shape if isinstance(op, Reduction) else None


def writes_one(update: Node) -> bool:
    """Whether `update` writes one element. Its kernel may then read the buffer that it changes."""
    return (update.op is put_view or update.op is add_view) and (
        prod(update.params["layout"].shape) == 1
    )


def fuse(tape: Tape, is_native: Callable[[Node], bool]) -> list[list[Node]]:
    """Return the operations in groups, each for one kernel, in an order in which they can run."""
    nodes = [node for node in tape.nodes if node.op is not view and is_operation(node)]
    loops = [loop_shape(node) if is_native(node) else None for node in nodes]
    groups = _sink(nodes, loops, {})
    if all(len(group) <= MOST_FUSED for group in groups):
        return groups
    # A piece runs where its own last node stood, so that what it reads is freed as early as ever.
    pieces = [piece for group in groups for piece in _cut(group)]
    return _sink(nodes, loops, {node: at for at, piece in enumerate(pieces) for node in piece})


def _sink(nodes: list[Node], loops: list[Shape | None], piece: dict[Node, int]) -> list[list[Node]]:
    """Sink each elementwise node into the first group that reads it, if loop and `piece` agree.

    A node only ever moves later, and to no later than its first reader, so the order stays valid.
    Nor does it move past an update of what it reads, which could then not run in place.
    """
    readable_until: dict[Node, int] = {}
    for position, node in enumerate(nodes):
        if node.op.overwrites:
            root = node.inputs[0]  # if that is state, it is handed over before its first update
            readable_until[root] = position - (root.op is INPUT or not writes_one(node))
    groups: dict[int, list[Node]] = {}  # by the position of the last node
    first_reader: dict[Node, int] = {}  # twice its position, plus 1 if it reads by element

    for position in range(len(nodes) - 1, -1, -1):
        node, loop = nodes[position], loops[position]
        at, joins = divmod(first_reader.get(node, 0), 2)
        joins = (
            joins
            and loop == loops[at]
            and isinstance(node.op, Elementwise)
            and piece.get(node) == piece.get(nodes[at])
        )
        if joins and readable_until:
            for source in node.inputs:
                joins = joins and not position <= readable_until.get(base_of(source), at) < at
        if joins:
            groups[at].append(node)
        else:
            groups[at := position] = [node]
        root = node.inputs[0] if node.op.overwrites else None
        for source in node.inputs:
            if source.op is view:
                source, use = source.inputs[0], 2 * at
            else:
                use = 2 * at + (loop is not None and source is not root)
            if use <= first_reader.get(source, use):
                first_reader[source] = use
    return [group[::-1] for group in reversed(groups.values())]


@cache
def _fingerprint(op: Op) -> int:
    return crc32(op.name.encode())  # `hash` differs between processes, which share compiled code


def _cut(group: list[Node]) -> list[list[Node]]:
    """Cut a group into pieces of at most MOST_FUSED nodes.

    Each place has a rank that depends only on its neighbourhood: how many values cross it, and
    then a hash of the ops before it. The next cut is the nearest place of the lowest rank in reach.
    """
    if len(group) <= MOST_FUSED:
        return [group]
    numbers = {node: number for number, node in enumerate(group)}
    last_reader: dict[int, int] = {}
    for number, node in enumerate(group):
        for source in node.inputs:
            if source in numbers and number - numbers[source] <= MOST_FUSED:
                last_reader[numbers[source]] = number
    changes = [0] * len(group)
    for number, reader in last_reader.items():
        changes[number] += 1
        changes[reader] -= 1
    ranks, recent = [0], 0
    for node, crossing in zip(group, accumulate(changes)):
        recent = (4 * recent + _fingerprint(node.op)) & 0xFFFFFFFF  # it forgets after 16 nodes
        ranks.append(crossing << 32 | recent)
    cuts = [0]
    while len(group) - cuts[-1] > MOST_FUSED:
        reach = range(cuts[-1] + _SHORTEST_CUT, cuts[-1] + MOST_FUSED + 1)
        cuts.append(min(reach, key=ranks.__getitem__))
    return [group[start:end] for start, end in pairwise([*cuts, len(group)])]
