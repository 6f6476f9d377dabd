"""One call of a function as a derivative graph, which can be swept in either direction."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorad._autodiff.arguments import (
    Inputs,
    deriving,
    outputs_of,
    split_aux,
    without_node,
)
from tensorad._autodiff.reverse import by_serial, is_spent, spent_error, sweep
from tensorad._autodiff.saved import SavedValues
from tensorad._core.mode import GRAD, current_mode, run_rule
from tensorad._core.node import (
    ARGUMENT,
    CLOSED,
    LEAF,
    RUNNING,
    Marker,
    Node,
    ancestors,
    nbytes,
    next_serial,
)
from tensorad._core.op import OPS
from tensorad._core.tensor import Tensor, snapshot
from tensorad._core.tree import flatten, unflatten
from tensorad._ops.creation import identity

Seeds = Sequence[Tensor | None]
"""A tangent or a cotangent for each of some tensors. None is zero."""


_kept: set[weakref.ref[Graph]] = set()
"""The graphs of live pullbacks, where an enclosing transform shares their nodes."""


def _is_open(node: Node) -> bool:
    """Whether a derivative might flow on from `node`, which is at the edge of a transform."""
    return node.op in (LEAF, ARGUMENT) or not (isinstance(node.op, Marker) or node.is_over())


def descendants(nodes: Sequence[Node], sources: set[Node]) -> set[Node]:
    """Return `sources` and those of `nodes`, earliest first, that depend on one of them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


class Graph:
    """Calls `f` on `inputs`, and keeps what leads from them to its outputs.

    Each input gets a new node, and the graph is differentiated in those alone, so nested
    transforms cannot confuse their perturbations.

    Attributes
    ----------
    outputs, structure
        The leaves of the result, whose dtypes are of `kinds`, and how they fit together.
    aux
        What `f` returned beside it, with `has_aux`.
    """

    def __init__(
        self,
        name: str,
        f: Callable[..., Any],
        inputs: Inputs,
        has_aux: bool = False,
        kinds: str = "f",
    ) -> None:
        self._name, is_tracking = name, current_mode().grad
        mode, start = deriving(), next_serial()
        self._start, self._is_frozen = start, not is_tracking
        outer = [tensor._node and tensor._node.inputs[0] for tensor in inputs.tensors]
        self.inputs = [_make_argument(tensor) for tensor in inputs.tensors]
        arguments, inputs.tensors = inputs.trees(inputs.tensors), []
        try:
            RUNNING.add(start)
            with mode:
                output, aux = split_aux(name, f(*arguments), has_aux)
                outputs, self.structure = outputs_of(name, output, kinds)
                extras, aux_structure = flatten(aux)
                results = outputs + [extra for extra in extras if isinstance(extra, Tensor)]
                for tensor in results:
                    tensor._touch()

            nodes = ancestors([t._node for t in results if t._node is not None], since=start)
            nodes.sort(key=by_serial)
            if is_spent([node for node in nodes if node.serial > start]):
                raise spent_error(name)
            self._ours = descendants(nodes, set(self.inputs))
            self._nodes = [node for node in nodes if node.inputs and node in self._ours]
            # The results stay differentiable in whatever else differentiable the function read.
            edge = [n for n in nodes if n.serial < start or n.op is LEAF]
            outside = {n for n in edge if _is_open(n)} | {
                n for n, o in zip(self.inputs, outer) if o
            }
            self._open = descendants(nodes, outside) if is_tracking and outside else set()
        finally:
            RUNNING.discard(start)
            for node, source in zip(self.inputs, outer):
                if source is None:
                    node.retire(CLOSED)
                else:
                    node.op, node.inputs = identity, (source,)
        self._roots = [t._node if t._node in self._ours else None for t in outputs]
        self.outputs = list(map(self._handed_back, outputs))
        self.aux = unflatten(aux_structure, map(self._handed_back, extras))

    def keep(self) -> None:
        """Stop an enclosing transform from freeing these nodes, for as long as the graph lives."""
        if self._open:
            _kept.add(weakref.ref(self, _kept.discard))

    def _encloses_kept(self) -> bool:
        graphs = [alive() for alive in list(_kept)]
        return any(graph and graph._start > self._start for graph in graphs)

    def _handed_back(self, result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        return snapshot(result) if result._node in self._open else without_node(result)

    def _is_differentiable(self) -> bool:
        """Whether a sweep must be recorded, because the saved values have derivatives."""
        if not all(node.inputs for node in self._nodes):  # they have been retired
            raise spent_error(self._name)
        return current_mode().grad and not self._open.isdisjoint(self._roots)

    def pull(self, cotangents: Seeds, is_last: bool = False) -> list[Tensor | None]:
        """Return the cotangent of each input. The last sweep may free the saved values."""
        seeds: dict[Node, Tensor] = {}
        for root, g in zip(self._roots, cotangents):
            if root is not None and g is not None:
                seeds[root] = OPS["add"](seeds[root], g) if root in seeds else snapshot(g)
        is_last = is_last and not self._open and not (_kept and self._encloses_kept())
        found = sweep(
            seeds,
            self._nodes[::-1],
            only=self._ours,
            create_graph=self._is_differentiable(),
            retire=CLOSED if is_last else None,
            frozen=self._is_frozen,
        )
        return [_as_result(found.get(node)) for node in self.inputs]

    def push(self, tangents: Seeds) -> list[Tensor | None]:
        """Return the tangent of each output."""
        values, last_use = (
            SavedValues(self._is_differentiable(), self._is_frozen),
            self._last_uses(),
        )
        live: dict[Any, Any] = {n: t for n, t in zip(self.inputs, tangents) if t is not None}
        with GRAD[True], np.errstate(all="ignore"):
            for node in self._nodes:
                given = [live.get(source) for source in node.inputs]
                for source in node.inputs:
                    if last_use.get(source) is node:
                        live.pop(source, None)
                if any(tangent is not None for tangent in given):
                    if node.op.overwrites and given[0] is not None:
                        given[0] = snapshot(given[0])
                    live[node] = run_rule(node, node.op.pushforward, node, given, values.of(node))
        return [_as_result(live.get(root)) for root in self._roots]

    def prefers_reverse(self) -> bool:
        """Whether a user's rule in the graph is for reverse mode alone."""
        return any(node.op.prefers_reverse for node in self._nodes)

    def _last_uses(self) -> dict[Node | None, Node | None]:
        last: dict[Node | None, Node | None] = {s: n for n in self._nodes for s in n.inputs}
        return last | dict.fromkeys(self._roots)

    def width(self) -> int:
        """Return the most bytes of tangents, or of cotangents, that one sweep holds at once."""
        last_use = self._last_uses()
        held = most = sum(map(nbytes, self.inputs))
        for node in self._nodes:
            held += nbytes(node)
            most = max(most, held)
            done = {s for s in node.inputs if s in self._ours and last_use[s] is node}
            held -= sum(map(nbytes, done))
        return most


def spec_of(tensor: Tensor) -> Node:
    """Return a node with no inputs that has the shape, dtype and device of `tensor`."""
    return Node(ARGUMENT, (), {}, tensor.shape, tensor.dtype, tensor._backend)


def _make_argument(tensor: Tensor) -> Node:
    node = spec_of(tensor)
    node.origin = node.serial if tensor._node is None else tensor._node.origin
    tensor._node = node
    return node


def _as_result(value: Tensor | None) -> Tensor | None:
    """Return a sweep's result with no derivative, if the caller is under `no_grad`."""
    return value if value is None or current_mode().grad else snapshot(value, value._kind)
