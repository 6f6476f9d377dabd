"""A stretch of a recorded call's derivative graph, as one op with a plan for its pullback.

The op keeps the stretch's nodes as a pattern, without their saved values. Each replay stores those
anew. The pullback rebuilds the nodes around them and sweeps, which is what eager code does, and
so is right for any cotangent. A plain first derivative records that once, and then replays it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorad._autodiff.reverse import sweep
from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Layout, Shape
from tensorad._backend.protocol import Array, Backend
from tensorad._compiler.placement import Destination
from tensorad._compiler.profiling import compiling
from tensorad._compiler.recorder import Recorder
from tensorad._compiler.replay import Runner
from tensorad._compiler.tape import Tape
from tensorad._core.mode import current_mode, switch
from tensorad._core.node import ARGUMENT, PICK, Node
from tensorad._core.op import Op
from tensorad._core.tensor import Tensor, wrap
from tensorad._ops.creation import identity
from tensorad._ops.views import view

Build = Callable[[Tape, list[Destination]], Runner]
"""Optimises a tape and returns its executor."""

Spec = tuple[Shape, DType, Backend]
_MOST_PLANS = 4  # one for each choice of the results that have a cotangent
_ON_TENSORS = switch(raw=False)


class Stored(NamedTuple):
    """A saved value: one of the arrays that a replay stores, seen through these views in turn."""

    number: int
    layouts: tuple[Layout, ...]


class Pattern(NamedTuple):
    """A node to rebuild. An input counts the segment's own inputs first, and then its nodes."""

    op: Op
    inputs: tuple[int | None, ...]
    params: dict[str, Any]
    spec: Spec
    saved: dict[int, Any] | None
    """By position, a `Stored` or a constant."""


class _Saved(dict[int, Any]):
    """Carries a node's stored arrays, so that they are freed when `backward` retires it."""

    __slots__ = ("arrays",)
    arrays: list[Array]


class _Backward(NamedTuple):
    executor: Runner
    reached: list[int]
    """The inputs that get a cotangent."""


class Segment(Op):
    """The op of a node that stands for `patterns`, whose results are those numbered in `exits`."""

    differentiable = True

    def __init__(
        self, inputs: list[Spec], patterns: list[Pattern], exits: list[int], stored: list[Backend]
    ) -> None:
        self.name, self.outputs = "compiled call", len(exits)
        self.build: Build | None = None
        self._inputs, self._patterns, self._exits, self._stored = inputs, patterns, exits, stored
        self._specs = [patterns[number - len(inputs)].spec for number in exits]
        self._saves = any(pattern.saved is not None for pattern in patterns)
        self._plans: dict[Any, _Backward | None] = {}

    def nodes(self, inputs: tuple[Node, ...], stored: list[Array]) -> list[Node]:
        """Return the node of each result of one call."""
        node = Node(self, inputs, {}, *self._specs[0])
        if self._saves:
            node.saved = saved = _Saved()
            saved.arrays = stored
        if self.outputs == 1:
            return [node]
        return [Node(PICK, (node,), {"index": at}, *spec) for at, spec in enumerate(self._specs)]

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        mode, seeds = current_mode(), g if self.outputs > 1 else {0: g}
        stored = node.saved.arrays if isinstance(node.saved, _Saved) else []
        wanted = tuple([source is not None for source in inputs])
        create_graph = not mode.raw and saved.with_nodes
        if mode.raw or not (
            create_graph or mode.readers or any(t._marks or t._node for t in seeds.values())
        ):
            arrays = {at: np.asarray(v) if mode.raw else v._value() for at, v in seeds.items()}
            if (parts := self._replay(stored, arrays, wanted)) is not None:
                if mode.raw:
                    return parts
                backends = [backend for _, _, backend in self._inputs]
                return [None if p is None else wrap(p, b) for p, b in zip(parts, backends)]
            seeds = self._wrapped(arrays)
        with _ON_TENSORS:
            values = list(map(wrap, stored, self._stored))
            parts = self._through_ops(values, seeds, wanted, node if create_graph else None)
        return [None if part is None else part._value() for part in parts] if mode.raw else parts

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        raise TypeError(
            "jacobian: a compiled function that was called in another thread has no forward rule. "
            'Pass mode="reverse", or call the plain function there.'
        )

    def _wrapped(self, seeds: dict[int, Array]) -> dict[int, Tensor]:
        return {at: wrap(array, self._specs[at][2]) for at, array in seeds.items()}

    def _replay(
        self, stored: list[Array], seeds: dict[int, Array], wanted: tuple[bool, ...]
    ) -> list[Any] | None:
        """Return the cotangents as raw arrays, or None if no plan gives them."""
        key = (wanted, *[(at, seed.shape, seed.dtype) for at, seed in seeds.items()])
        if key not in self._plans and len(self._plans) < _MOST_PLANS:
            self._plans[key] = self._record(stored, seeds, wanted)
        if (plan := self._plans.get(key)) is None:
            return None
        arrays = stored + [self._specs[at][2].contiguous(seed) for at, seed in seeds.items()]
        parts: list[Any] = [None] * len(wanted)
        for at in plan.reached:
            shape, dtype, backend = self._inputs[at]
            parts[at] = backend.empty(shape, dtype)
            arrays.append(parts[at])
        return parts if plan.executor.run(arrays) else None

    @compiling
    def _record(
        self, stored: list[Array], seeds: dict[int, Array], wanted: tuple[bool, ...]
    ) -> _Backward | None:
        if self.build is None:
            return None
        values, cotangents = list(map(wrap, stored, self._stored)), self._wrapped(seeds)
        recorder = Recorder(given := [*values, *cotangents.values()])
        with switch(grad=False, raw=False, readers=(recorder,)):
            inputs: list[Any] = [recorder.node_of(tensor) for tensor in given]
            parts = self._through_ops(values, cotangents, wanted, None)
            reached = [at for at, part in enumerate(parts) if part is not None]
            outputs: list[Any] = [recorder.node_of(parts[at]) for at in reached]
        recorder.unmark(given)
        if recorder.refusal is not None or any(
            (node.shape, node.dtype, node.backend) != self._inputs[at]
            for at, node in zip(reached, outputs)
        ):
            return None
        destinations = [Destination(len(inputs) + at, False) for at in range(len(outputs))]
        with _ON_TENSORS:
            executor = self.build(Tape(recorder.builder.nodes, inputs, outputs), destinations)
        return _Backward(executor, reached)

    def _through_ops(
        self,
        stored: list[Tensor],
        seeds: dict[int, Tensor],
        wanted: tuple[bool, ...],
        original: Node | None,
    ) -> list[Any]:
        """Return the cotangents as tensors, differentiable in the inputs of `original`."""
        edge = [Node(ARGUMENT, (), {}, *spec) for spec in self._inputs]
        nodes, needed = list(edge), dict.fromkeys(n for n, w in zip(edge, wanted) if w)
        for op, inputs, params, spec, saved in self._patterns:
            node = Node(op, tuple([None if n is None else nodes[n] for n in inputs]), params, *spec)
            if saved is not None:
                _restore(node, saved, stored)
            if any(source in needed for source in node.inputs):
                needed[node] = None
            nodes.append(node)
        roots = {nodes[self._exits[at]]: seed for at, seed in seeds.items()}
        roots = {node: seed for node, seed in roots.items() if node in needed}
        order = list(reversed(needed))
        found = sweep(roots, order, only=needed, create_graph=bool(original), retire=None)
        for node, source in zip(edge, original.inputs if original else ()):
            node.op, node.inputs = identity, (source,)
        return [found.get(node) for node in edge]


def _restore(node: Node, saved: dict[int, Any], stored: list[Tensor]) -> None:
    """Give a rebuilt node the saved values, and the marks, that `apply` would have."""
    node.saved = dict(saved)
    node.marks = {} if current_mode().readers else None
    for position, how in saved.items():
        if type(how) is Stored:
            value = stored[how.number]
            for layout in how.layouts:
                value = view(value, layout=layout)
            node.saved[position] = value._value()
            if node.marks is not None:
                node.marks[position] = value._marks
