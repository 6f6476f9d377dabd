"""From a tape to steps, with functional updates turned back into in-place ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorad._backend.layout import Layout, contiguous
from tensorad._compiler.calls import call_of
from tensorad._compiler.collector import collector_paused
from tensorad._compiler.fusion import base_of, fuse, loop_shape, writes_one
from tensorad._compiler.tape import CONSTANT, INPUT, Builder, Tape
from tensorad._core.node import PICK, Node
from tensorad._ops.views import view

# How many nodes the distinct fused kernels may hold. A long tape that never repeats itself would
# otherwise keep the C compiler busy for minutes, to save microseconds.
MOST_DISTINCT = 3000


class Operand(NamedTuple):
    """Part of the buffer that holds the value of `node`."""

    node: Node
    layout: Layout


def operand(node: Node) -> Operand:
    """Return where the value of `node` lies. A view has no buffer of its own."""
    if node.op is view:
        return Operand(node.inputs[0], node.params["layout"])
    return Operand(node, contiguous(node.shape))


@dataclass(eq=False, frozen=True)
class Band:
    """Consecutive steps that run in parts. Each part takes `share` of every `units` rows."""

    units: int
    share: int

    @property
    def parts(self) -> int:
        """How many parts there are. The last may be shorter."""
        return -(-self.units // self.share)


class Cut(NamedTuple):
    """How a step of a band is divided. The lists go by its reads and then its writes."""

    band: Band
    layouts: list[Layout]
    """In the shape of the step's loop."""
    axis: int
    by_rows: list[bool]
    """Whether each part keeps to its own run of the buffer."""


@dataclass(eq=False, slots=True)
class Step:
    """One kernel or one library call.

    It computes `nodes` in order. All but the last are elementwise, in the shape that the last one
    loops over, and the step reads each operand once. A step with no such loop reads its node's
    inputs in order. An update finds operand 0 already in its result's buffer, and does not read it.
    """

    nodes: list[Node]
    is_native: bool
    reads: list[Node] = field(default_factory=list)
    writes: list[Node] = field(default_factory=list)
    cut: Cut | None = None
    loop: tuple[Layout, ...] | None = None
    """For one part of a step, the layouts that it loops over in place of its operands' own."""


@dataclass
class Schedule:
    """Steps in order, and the node whose buffer each in-place update takes over."""

    steps: list[Step]
    donors: dict[Node, Node]


def copy_step(source: Node, is_native: Callable[[Node], bool]) -> Step:
    """Return a step that copies `source` to a new node."""
    node = Builder().copy(source)
    return Step([node], is_native(node), [source], [node])


def wiring(step: Step) -> tuple[Any, ...]:
    """Return what a step computes from what, which is all of its kernel but shapes and strides."""
    numbers = {node: number for number, node in enumerate(step.reads + step.nodes)}
    key: list[Any] = [node.dtype for node in step.reads]
    for node in step.nodes:
        key += node.op, node.dtype
        key += map(numbers.get, node.inputs)
    key += map(numbers.get, step.writes)
    return tuple(key)


def _without_rare_kernels(steps: list[Step]) -> list[Step] | None:
    """Take apart all but the commonest fused steps, if there are too many kinds to compile."""
    fused = [step for step in steps if len(step.nodes) > 1]
    if sum(len(step.nodes) for step in fused) <= MOST_DISTINCT:
        return None
    kinds: dict[tuple[Any, ...], list[Step]] = defaultdict(list)
    for step in fused:
        kinds[wiring(step)].append(step)
    if sum(len(alike[0].nodes) for alike in kinds.values()) <= MOST_DISTINCT:
        return None
    kept: set[Step] = set()
    room = MOST_DISTINCT // 8
    for alike in sorted(kinds.values(), key=len, reverse=True):
        if (room := room - len(alike[0].nodes)) >= 0:
            kept.update(alike)
    return [
        Step(nodes, step.is_native)
        for step in steps
        for nodes in ([step.nodes] if step in kept else [[node] for node in step.nodes])
    ]


def _connect(tape: Tape, steps: list[Step]) -> None:
    """Fill in what each step reads from, and writes to, memory."""
    stored = set(tape.outputs)
    for step in steps:
        last = step.nodes[-1]
        sources = [source for node in step.nodes for source in node.inputs]
        if last.op.overwrites:
            stored.add(sources.pop(-len(last.inputs)))
        if loop_shape(last) is not None:
            inside = set(step.nodes)
            sources = [source for source in dict.fromkeys(sources) if source not in inside]
        step.reads = sources
        stored.update(map(base_of, step.reads))
    picks = {(n.inputs[0], n.params["index"]): n for n in tape.nodes if n.op is PICK}
    for step in steps:
        last = step.nodes[-1]
        if last.op.outputs == 1:
            step.writes = [node for node in step.nodes if node in stored or node is last]
            step.writes += _scratch(step)
            continue
        for index, (shape, dtype) in enumerate(last.op.infer(*last.inputs, **last.params)):
            unused = Node(PICK, (last,), {"index": index}, shape, dtype, last.backend)
            step.writes.append(picks.get((last, index), unused))
        step.writes += _scratch(step)


def _scratch(step: Step) -> list[Node]:
    """Return the buffer that a hand-written function works in, as a result that nothing reads."""
    last = step.nodes[-1]
    if not (step.is_native and (call := call_of(last)) and call.scratch):
        return []
    params = {"index": last.op.outputs}
    return [Node(PICK, (last,), params, (call.scratch,), last.inputs[0].dtype, last.backend)]


def last_reads(steps: list[Step]) -> dict[Node, int]:
    """Return the last step that reads each buffer as an operand."""
    return {base_of(source): at for at, step in enumerate(steps) for source in step.reads}


def schedule(tape: Tape, is_native: Callable[[Node], bool]) -> Schedule:
    """Return the steps of an optimised tape. Only nodes that `is_native` accepts are fused."""
    with collector_paused(tape):
        steps = [Step(nodes, is_native(nodes[-1])) for nodes in fuse(tape, is_native)]
        _connect(tape, steps)
        if plainer := _without_rare_kernels(steps):
            _connect(tape, steps := plainer)
        return _in_place(tape, steps, is_native)


def _in_place(tape: Tape, fused: list[Step], is_native: Callable[[Node], bool]) -> Schedule:
    """Give each update the buffer of its root, or of a copy where the old value is still needed."""
    last_read, outputs = last_reads(fused), set(tape.outputs)
    last_update = {
        s.nodes[-1].inputs[0]: at for at, s in enumerate(fused) if s.nodes[-1].op.overwrites
    }
    result = Schedule([], {})
    for at, step in enumerate(fused):
        update = step.nodes[-1]
        if update.op.overwrites:
            root = update.inputs[0]
            free_from = last_read.get(root, -1) + (not (step.is_native and writes_one(update)))
            is_needed = free_from > at or last_update[root] > at or root in outputs
            if is_needed or root.op in (INPUT, CONSTANT):
                result.steps.append(copy_step(root, is_native))
                root = result.steps[-1].writes[0]
            result.donors[update] = result.donors.get(root, root)
        result.steps.append(step)
    return result
