"""The derivative graph that a recorded call leaves behind, and how a replay leaves its like.

A call with one differentiable result becomes one node. With several, the graph is cut into
segments whose nodes all feed the same results, and each becomes one node. So a `backward` from any
result reaches the leaves, and frees the saved values, that it would in eager code, and no others.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

from tensorad._backend.protocol import Array, Backend
from tensorad._compiler.environment import is_plain
from tensorad._compiler.errors import Unreplayable
from tensorad._compiler.recorder import Recorder
from tensorad._compiler.segment import Pattern, Segment, Spec, Stored
from tensorad._compiler.tape import CONSTANT
from tensorad._core.mode import current_mode
from tensorad._core.node import LEAF, PICK, SPENT, Node, ancestors, can_differentiate
from tensorad._core.op import OPS, Op
from tensorad._ops.creation import Alias
from tensorad._ops.views import view

_PIN_RATIO = 4  # a saved view this many times smaller than its base is stored as a copy


class _Entry(Op):
    """Where an argument's graph, begun outside, enters a call that is being recorded.

    A sweep that went on through it would be recorded for this one graph, so it is stopped before
    it has freed anything there.
    """

    differentiable = True

    def __init__(self) -> None:
        self.name = "entry"

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        readers = current_mode().readers
        if inputs[0] is not None and (recorder := node.params["recorder"]) in readers:
            recorder.refuse("it goes backward through a derivative graph begun outside it")
            raise Unreplayable(recorder.refusal)
        return [g]


def entry(outer: Node, recorder: Recorder) -> Node:
    """Return a node to stand between `outer` and the call that `recorder` records."""
    return Node(_Entry(), (outer,), {"recorder": recorder}, *_spec(outer))


def is_entry(node: Node) -> bool:
    """Whether `entry` made `node`."""
    return type(node.op) is _Entry


def _spec(node: Node) -> Spec:
    return node.shape, node.dtype, node.backend


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_data, value))
    return is_plain(value) or isinstance(value, Backend | type)


class Graph(NamedTuple):
    """What a replay adds to the derivative graph.

    Its values are numbered: first the nodes of the `sources`, then each segment's results.
    """

    sources: list[int]
    """The slots of the tensors from outside that the results are differentiable in."""
    segments: list[tuple[Segment, list[int], list[int]]]
    """Each with the values that it reads, and the slots of the arrays that it stores."""
    results: list[tuple[int, int]]
    """The slot of each differentiable result, and its value."""

    def attach(self, tensors: Sequence[Any], arrays: Sequence[Array]) -> None:
        """Give the results of one replay their nodes. Both sequences go by slot."""
        nodes = [tensors[slot]._node for slot in self.sources]
        for segment, inputs, stored in self.segments:
            nodes += segment.nodes(tuple([nodes[n] for n in inputs]), [arrays[s] for s in stored])
        for slot, value in self.results:
            tensors[slot]._node = nodes[value]


class Lineage:
    """The ancestors of `roots` that a call made since the serial `start`, and what feeds them.

    `sources` gives the slot of each node from outside that a replay can find again.
    """

    def __init__(
        self, recorder: Recorder, roots: Iterable[Node], sources: dict[Node, int], start: int
    ) -> None:
        self._recorder, self._sources = recorder, sources
        self._nodes = sorted(ancestors(roots, since=start), key=attrgetter("serial"))
        self.spent: set[Node] = set()
        """Those that come from a node that `backward` has freed."""
        self.open: set[Node] = set(sources)
        """Those that come from a source."""
        self.local: set[Node] = set()
        """Those that come from a leaf that the call made."""
        for node in self._nodes:
            if node in sources:
                continue
            if node.serial < start and can_differentiate(node):
                raise Unreplayable("it extends a derivative graph that guards cannot find again")
            behind = ancestors([node]) if node.serial < start else [node]
            if any(each.op is SPENT for each in behind):
                self.spent.add(node)
            elif node.op is LEAF:
                self.local.add(node)
            for kind in (self.spent, self.open, self.local):
                if not kind.isdisjoint(node.inputs):
                    kind.add(node)

    def is_live(self, node: Node | None) -> bool:
        """Whether a later `backward` could pass through `node`."""
        return node not in self.spent and (node in self.open or node in self.local)

    def graph(self, results: dict[int, Node], store: Callable[[Node], int]) -> Graph:
        """Return the graph of `results`, by slot. `store` gives a value on the tape a slot."""
        feeds: dict[Node, int] = defaultdict(int)  # a bit for each result that a node feeds
        for bit, node in enumerate(dict.fromkeys(results.values())):
            feeds[node] = 1 << bit
        inner = [n for n in self._nodes if n in self.open and n not in self._sources]
        for node in reversed(inner):
            for source in node.inputs:
                feeds[source] |= feeds[node]
        inner = [node for node in inner if feeds[node]]
        groups: dict[int, list[Node]] = defaultdict(list)
        leaving = set(results.values())
        for node in inner:
            if node.op is PICK:  # it stays with its op, so that every value that leaves is an array
                feeds[node] = feeds[node.inputs[0]]
            groups[feeds[node]].append(node)
            leaving.update(s for s in node.inputs if feeds[s] != feeds[node])

        sources = [node for node in self._sources if feeds[node]]
        values = {node: number for number, node in enumerate(sources)}
        segments = []
        for bits in sorted(groups, key=int.bit_count, reverse=True):  # inputs feed more, not less
            nodes = groups[bits]
            inputs = list(dict.fromkeys(s for n in nodes for s in n.inputs if s in values))
            exits = [node for node in nodes if node in leaving]
            segment, stored = self._segment(inputs, nodes, exits)
            segments.append((segment, [values[n] for n in inputs], list(map(store, stored))))
            values.update({node: number for number, node in enumerate(exits, len(values))})
        slots = [self._sources[node] for node in sources]
        return Graph(slots, segments, [(slot, values[node]) for slot, node in results.items()])

    def _segment(
        self, inputs: list[Node], nodes: list[Node], exits: list[Node]
    ) -> tuple[Segment, list[Node]]:
        """Return the op for `nodes`, and the values on the tape that it needs stored."""
        numbers = {node: number for number, node in enumerate(inputs + nodes)}
        stored: dict[Node, int] = {}
        patterns = []
        for node in nodes:
            op, saved = node.op, node.saved
            is_built_in = op is PICK or OPS.get(op.name) is op
            if not is_built_in or not _is_data(tuple(node.params.values())):
                raise Unreplayable(
                    f"its result still needs a gradient through {op.name}, whose rule runs Python "
                    "code; call backward() inside it"
                )
            if saved is not None:
                saved = {position: self._saved(node, position, stored) for position in saved}
            sources = tuple(map(numbers.get, node.inputs))
            patterns.append(Pattern(op, sources, node.params, _spec(node), saved))
        backends = [node.backend for node in stored]
        leaving = [numbers[node] for node in exits]
        return Segment(list(map(_spec, inputs)), patterns, leaving, backends), list(stored)

    def _saved(self, node: Node, position: int, stored: dict[Node, int]) -> Any:
        """Return how a replay finds a saved value again, and add what that takes to `stored`."""
        assert node.saved is not None
        if node.marks is not None and position not in node.marks:  # no tensor, so a constant
            return node.saved[position]
        value = ((node.marks or {}).get(position) or {}).get(self._recorder)
        if value is None:
            raise Unreplayable(f"{node.op.name} saves a value that is not on the tape")
        layouts: list[Any] = []
        size = prod(value.shape)
        while isinstance(value.op, Alias) or (
            value.op is view and prod(value.inputs[0].shape) < _PIN_RATIO * size
        ):
            layouts[:0] = [value.params["layout"]] if value.op is view else []
            value = value.inputs[0]
        if value.op is CONSTANT:
            return node.saved[position]
        return Stored(stored.setdefault(value, len(stored)), tuple(layouts))
