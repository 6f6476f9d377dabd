"""Bands: runs of steps that threads take in parts, each part through all of the steps.

A part is a block of the batch's rows, so what one step writes the next finds in the cache, and the
threads meet once a band. A step that folds the rows, such as a weight's gradient, writes a partial
result for each part, and a later step folds those in order. The division depends on the shapes
alone, so no result depends on the number of threads.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from math import gcd

from tensorad._compiler.fusion import base_of
from tensorad._compiler.schedule import Band, Cut, Schedule, Step
from tensorad._compiler.splits import ENOUGH_PARTS, Split, splits, turns, work
from tensorad._core.node import Node, nbytes
from tensorad._ops.matmul import matmul_op
from tensorad._ops.reduction import Reduction, sum_op

LEAST_WORK = 600_000  # in the units of `work`; about 15 microseconds
LEAST_TURNS = 4096  # a smaller step neither begins a band nor ends one

_PART_BYTES = 16 << 10  # of the largest value; a part's live values then fit a core's own cache
_MOST_PARTS = 1024
_SUMMED_ROWS = 512  # a column sum loses accuracy with each row that it adds in one run
_WIDE_WORK = 16 * LEAST_WORK  # enough for many threads
_SLIGHT_WORK = LEAST_WORK // 16  # a sum this small, as of a bias in a loop, waits for the end
_MOST_STEPS = 512
_MOST_HELD = 16 << 20  # bytes that the steps which wait for a band's end may keep alive
_VECTOR = 16  # elements


def form_bands(plan: Schedule, state: Collection[Node]) -> Schedule:
    """Reorder the steps into bands, as far as their buffers allow.

    A step that writes one of `state` has a band to itself and never moves earlier, so that it can
    still overwrite the old value.
    """
    if all(turns(step) < LEAST_TURNS for step in plan.steps):
        return plan
    result, queue = Schedule([], dict(plan.donors)), deque(plan.steps)
    kept = {plan.donors.get(node, node) for node in state}
    while queue:
        step = queue.popleft()
        ways = splits(step) if step.is_native and turns(step) >= LEAST_TURNS else []
        if not ways:
            result.steps.append(step)
            continue
        band = _Forming(result, kept)
        band.join(step, ways[0])
        if not band.writes_state(step, ways[0]):
            while queue and band.offer(queue[0]):
                queue.popleft()
        queue.extendleft(reversed(band.close()))
    return Schedule(result.steps, {node: _owner(result, node) for node in result.donors})


def _owner(plan: Schedule, node: Node) -> Node:
    """Return the node that first writes the buffer of `node`."""
    while node in plan.donors:
        node = plan.donors[node]
    return node


def _share(units: int, parts: int) -> int:
    """Return the units for each of about `parts` parts, in equal parts or whole vectors if it can.

    There are never more parts than that.
    """
    least = -(-units // parts)
    step = _VECTOR if least >= 4 * _VECTOR else 1
    least += -least % step
    equal = (size for size in range(least, 3 * least // 2, step)[:256] if units % size == 0)
    return next(equal, least)


class _Forming:
    """A band that is taking steps. Those that it cannot take run before it, or wait for its end."""

    def __init__(self, plan: Schedule, state: set[Node]) -> None:
        self._plan, self._state = plan, state
        self._members: list[tuple[Step, Split]] = []
        self._units, self._most_parts = 0, _MOST_PARTS
        self._rows: set[int] = set()
        self._by_rows: dict[Node, bool] = {}  # whether each part keeps to its own run of a buffer
        self._written: set[Node] = set()
        self._waiting: list[Step] = []
        self._read_later: set[Node] = set()
        self._written_later: set[Node] = set()
        self._held = self._work = 0

    def _buffers(self, nodes: Sequence[Node]) -> list[Node]:
        return [_owner(self._plan, base_of(node)) for node in nodes]

    def writes_state(self, step: Step, split: Split | None = None) -> bool:
        """Whether `step` writes what replaces state. A partial result does not."""
        is_folded = split is not None and split.is_folded
        return not self._state.isdisjoint(self._buffers(step.writes[: -1 if is_folded else None]))

    def _accesses(self, step: Step, split: Split) -> list[tuple[Node, bool]]:
        nodes = step.reads + step.writes
        return [(b, split.follows_rows(n, nodes[n])) for n, b in enumerate(self._buffers(nodes))]

    def _fits(self, step: Step, split: Split) -> bool:
        """Whether no part would touch what another writes, and enough parts would be left."""
        fewest = ENOUGH_PARTS if self._work > _WIDE_WORK else ENOUGH_PARTS // 2
        parts = min(gcd(self._units, split.rows), split.most_parts)
        if parts < min(self._units, self._most_parts, fewest):
            return False
        if self.writes_state(step, split):
            return False
        is_related = split.rows in self._rows and turns(step) >= LEAST_TURNS
        for number, (buffer, by_rows) in enumerate(self._accesses(step, split)):
            if buffer in self._by_rows:
                if by_rows and self._by_rows[buffer]:
                    is_related = True
                elif buffer in self._written or number >= len(step.reads):
                    return False
        return is_related

    def join(self, step: Step, split: Split) -> None:
        """Make `step` a member."""
        self._members.append((step, split))
        self._units = gcd(self._units, split.rows)
        self._most_parts = min(self._most_parts, split.most_parts)
        self._rows.add(split.rows)
        self._work += work(step)
        for buffer, by_rows in self._accesses(step, split):
            self._by_rows[buffer] = by_rows and self._by_rows.get(buffer, True)
        self._written.update(self._buffers(step.writes))
        if split.is_folded:
            self._written_later.add(step.writes[-1])

    def offer(self, step: Step) -> bool:
        """Find the next step a place in, before or after the band. False means that it must end."""
        is_full = len(self._members) + len(self._waiting) >= _MOST_STEPS or self._held > _MOST_HELD
        if is_full or not step.is_native:
            return False
        reads, writes = set(self._buffers(step.reads)), set(self._buffers(step.writes))
        is_blocked = (reads | writes) & self._written_later or writes & self._read_later
        ways = splits(step)
        if not is_blocked and (way := next((w for w in ways if self._fits(step, w)), None)):
            self.join(step, way)
            return True
        depends = reads & self._written or any(buffer in self._by_rows for buffer in writes)
        is_slight = isinstance(step.nodes[-1].op, Reduction) and work(step) < _SLIGHT_WORK
        if turns(step) >= LEAST_TURNS and not is_slight and (ways or is_blocked or not depends):
            return False
        if not (is_blocked or depends or self.writes_state(step)):
            self._plan.steps.append(step)
            return True
        self._waiting.append(step)
        self._held += sum(map(nbytes, reads - self._read_later))
        self._read_later |= reads
        self._written_later |= writes
        return True

    def close(self) -> list[Step]:
        """Add the members to the plan, and return the steps that are to follow them."""
        steps = [step for step, _ in self._members]
        is_lone_product = len(steps) == 1 and steps[0].nodes[-1].op is matmul_op  # divides itself
        if is_lone_product or self._work < LEAST_WORK:
            self._plan.steps += steps
            return self._waiting
        divided = [
            nbytes(node)
            for step, split in self._members
            for node, layout in zip(step.reads + step.writes, split.layouts)
            if layout.strides[split.axis]
        ]
        largest = max(divided, default=0)
        wanted = max(1 << (largest // _PART_BYTES).bit_length() >> 1, ENOUGH_PARTS)
        for step, split in self._members:
            if split.is_folded and step.nodes[-1].op is sum_op and split.layouts[-1].strides[-1]:
                wanted = max(wanted, split.rows // _SUMMED_ROWS)
        band = Band(self._units, _share(self._units, min(wanted, self._most_parts)))
        folds = []
        for step, split in self._members:
            by_rows = [by_rows for _, by_rows in self._accesses(step, split)]
            step = Step(step.nodes, True, step.reads, step.writes)
            step.cut = Cut(band, split.layouts, split.axis, by_rows)
            if split.is_folded:
                folds.append(self._fold_later(step, band.parts))
            self._plan.steps.append(step)
        return folds + self._waiting

    def _fold_later(self, step: Step, parts: int) -> Step:
        """Have `step` write a result for each part, and return the step that folds them."""
        whole = step.nodes[-1]
        rest = whole.dtype, whole.backend
        partial = Node(whole.op, whole.inputs, whole.params, (parts, *whole.shape), *rest)
        step.nodes, step.writes = [*step.nodes[:-1], partial], [*step.writes[:-1], partial]
        op = sum_op if whole.op is matmul_op else whole.op
        folded = Node(op, (partial,), {"axes": (0,), "keepdims": False}, whole.shape, *rest)
        self._plan.donors[whole] = folded
        if whole in self._state:
            self._state.add(folded)
        return Step([folded], True, [partial], [folded])
