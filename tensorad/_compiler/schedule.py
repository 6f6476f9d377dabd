"""From a tape to steps: fusion, and functional updates turned back into in-place ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._compiler.tape import CONSTANT, INPUT, Builder, Tape, is_operation
from tensorad._core.node import PICK, Node
from tensorad._ops.pointwise import Elementwise
from tensorad._ops.reduction import Reduction
from tensorad._ops.views import view

# Compile time grows faster than a kernel's length, and short kernels recur in a loop's steps.
MOST_FUSED = 32


class Operand(NamedTuple):
    """Part of the buffer that holds the value of `node`."""

    node: Node
    layout: Layout


def operand(node: Node) -> Operand:
    """Return where the value of `node` lies. A view has no buffer of its own."""
    if node.op is view:
        return Operand(node.inputs[0], node.params["layout"])
    return Operand(node, contiguous(node.shape))


@dataclass(eq=False)
class Step:
    """One kernel or one library call.

    It computes `nodes` in order. All but the last are elementwise, in the shape that the last one
    loops over. An update finds operand 0 already in its result's buffer, and does not read it.
    """

    nodes: list[Node]
    is_native: bool
    reads: list[Node] = field(default_factory=list)
    writes: list[Node] = field(default_factory=list)


@dataclass
class Schedule:
    """Steps in order, and the node whose buffer each in-place update takes over."""

    steps: list[Step]
    donors: dict[Node, Node]


def copy_step(source: Node, is_native: Callable[[Node], bool]) -> Step:
    """Return a step that copies `source` to a new node."""
    node = Builder().copy(source)
    return Step([node], is_native(node), [source], [node])


def loop_shape(node: Node) -> Shape | None:
    """Return the shape of the loop that computes `node`, if elementwise work can join that loop."""
    if isinstance(node.op, Elementwise):
        return node.shape
    return node.inputs[0].shape if isinstance(node.op, Reduction) else None


def _fuse(tape: Tape, is_native: Callable[[Node], bool]) -> list[Step]:
    """Sink each elementwise node into the first step that reads it, where their loops agree.

    A node only ever moves later, and to no later than its first reader, so the order stays valid.
    """
    overwritten_at: dict[Node, int] = {}
    for position, node in enumerate(tape.nodes):
        if node.op.overwrites:
            overwritten_at[node.inputs[0]] = position
    steps: dict[int, Step] = {}  # by the position of the last node
    first_reader: dict[Node, tuple[int, bool]] = {}  # and False if it needs the whole value stored
    end = len(tape.nodes)

    for position in range(end - 1, -1, -1):
        node = tape.nodes[position]
        if not is_operation(node) or node.op is view:
            continue
        native, sources = is_native(node), [operand(source).node for source in node.inputs]
        at, by_element = first_reader.get(node, (position, False))
        if not (
            by_element
            and native
            and isinstance(node.op, Elementwise)
            and loop_shape(steps[at].nodes[0]) == node.shape
            and len(steps[at].nodes) < MOST_FUSED
            and all(at < overwritten_at.get(source, end) for source in sources)
        ):
            at = position
            steps[at] = Step([], native)
        steps[at].nodes.append(node)
        for source, base in zip(node.inputs, sources):
            use = (at, native and source is base)
            first_reader[base] = min(first_reader.get(base, use), use)

    for step in steps.values():
        step.nodes.reverse()
    return list(reversed(steps.values()))


def _connect(tape: Tape, steps: list[Step]) -> None:
    """Fill in what each step reads from, and writes to, memory."""
    stored = set(tape.outputs)
    for step in steps:
        inside, last = set(step.nodes), step.nodes[-1]
        sources = (
            last.inputs[1:] if last.op.overwrites else [s for n in step.nodes for s in n.inputs]
        )
        step.reads = [source for source in dict.fromkeys(sources) if source not in inside]
        stored.update([operand(source).node for source in step.reads])
        if last.op.overwrites:
            stored.add(last.inputs[0])
    picks = {(n.inputs[0], n.params["index"]): n for n in tape.nodes if n.op is PICK}
    for step in steps:
        last = step.nodes[-1]
        if last.op.outputs == 1:
            step.writes = [node for node in step.nodes if node in stored or node is last]
            continue
        for index, (shape, dtype) in enumerate(last.op.infer(*last.inputs, **last.params)):
            unused = Node(PICK, (last,), {"index": index}, shape, dtype, last.backend)
            step.writes.append(picks.get((last, index), unused))


def last_reads(steps: list[Step]) -> dict[Node, int]:
    """Return the last step that reads each buffer as an operand."""
    return {operand(source).node: at for at, step in enumerate(steps) for source in step.reads}


def schedule(tape: Tape, is_native: Callable[[Node], bool]) -> Schedule:
    """Return the steps of an optimised tape. Only nodes that `is_native` accepts are fused."""
    fused = _fuse(tape, is_native)
    _connect(tape, fused)
    last_read, outputs = last_reads(fused), set(tape.outputs)
    last_update = {
        s.nodes[-1].inputs[0]: at for at, s in enumerate(fused) if s.nodes[-1].op.overwrites
    }
    result = Schedule([], {})
    for at, step in enumerate(fused):
        update = step.nodes[-1]
        if update.op.overwrites:
            root = update.inputs[0]
            is_needed = last_read.get(root, -1) >= at or last_update[root] > at or root in outputs
            if is_needed or root.op in (INPUT, CONSTANT):
                result.steps.append(copy_step(root, is_native))
                root = result.steps[-1].writes[0]
            result.donors[update] = result.donors.get(root, root)
        result.steps.append(step)
    return result
