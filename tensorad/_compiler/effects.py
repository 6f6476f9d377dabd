"""What a recorded call read, wrote and left behind, which a replay must do in its place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tensorad._compiler.environment import is_plain
from tensorad._compiler.errors import Unreplayable
from tensorad._compiler.lineage import Graph, Lineage, is_entry
from tensorad._compiler.recorder import Recorder
from tensorad._compiler.variable import Variable
from tensorad._core.handle import COMPUTED, View
from tensorad._core.node import LEAF, SPENT, Node
from tensorad._core.tensor import Tensor
from tensorad._core.tree import Structure, flatten
from tensorad._ops.views import root_of


class Handle(NamedTuple):
    """A tensor that the call leaves behind: the one in `slot`, or a view of it."""

    slot: int
    view: tuple[Any, ...] | None = None
    """The fields of `View` after the root."""


@dataclass
class Effects:
    """What a call reads, writes and returns.

    Slots number the tensors concerned: first the inputs among the arguments, then the captured
    tensors, then the gradients that the call found, then the tensors that it made, and last the
    values that are stored only for a later backward pass.
    """

    inputs: list[Node] = field(default_factory=list)
    captured: list[Tensor] = field(default_factory=list)
    captured_slots: range = range(0)
    grads_found: list[tuple[int, bool]] = field(default_factory=list)
    """Each slot whose `grad` was read, and whether there was one."""
    written: dict[int, Node] = field(default_factory=dict)
    made: list[tuple[Node, int]] = field(default_factory=list)
    """The value and the kind of each new tensor."""
    grads_set: list[tuple[int, Handle | None]] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    """The leaves of the result: handles and plain values."""
    structure: Structure = None
    assigned: list[tuple[Variable, list[Any], Structure]] = field(default_factory=list)
    """The variables that the call assigns, each with the leaves and structure of its value."""
    spent: set[int] = field(default_factory=set)
    """The new tensors whose graph a `backward` in the call has freed."""
    leaves: set[int] = field(default_factory=set)
    """The new tensors that are leaves."""
    graph: Graph | None = None
    """What makes the other new tensors differentiable, if any is."""

    def handles(self) -> list[Handle]:
        """Return the tensors that the call returns, or leaves in a `grad` or a variable."""
        left = [*self.results, *[handle for _, handle in self.grads_set]]
        left += [leaf for _, leaves, _ in self.assigned for leaf in leaves]
        return [handle for handle in left if type(handle) is Handle]

    def without_tape(self) -> Effects:
        """Return these effects with nodes that have no inputs, and so keep no tape alive."""

        def bare(node: Node) -> Node:
            return Node(node.op, (), {}, node.shape, node.dtype, node.backend)

        written = {slot: bare(node) for slot, node in self.written.items()}
        return replace(self, written=written, made=[(bare(n), kind) for n, kind in self.made])


class Altered(Unreplayable):
    """The call changed what a tensor is, as an optimizer does once after `Module.to`."""


class Survey:
    """Gives a slot to each tensor that a finished call touched or left behind."""

    def __init__(self, recorder: Recorder, arguments: list[Tensor]) -> None:
        self._recorder, self._effects = recorder, Effects()
        found = recorder.found
        grads = {id(f.grad) for f in found.values() if f.grad_read and f.grad is not None}
        others = grads | set(map(id, arguments))
        self._effects.captured = [f.tensor for key, f in found.items() if key not in others]
        self.existing = [found[id(tensor)] for tensor in arguments + self._effects.captured]
        self._effects.captured_slots = range(len(arguments), len(self.existing))
        for slot, owner in enumerate(list(self.existing)):
            if owner.grad_read:
                self._effects.grads_found.append((slot, owner.grad is not None))
                self.existing += [] if owner.grad is None else [found[id(owner.grad)]]
        if any(f.grad_read or f.grad_set for key, f in found.items() if key in grads):
            raise Unreplayable("it uses the grad of a grad")
        self._slots = {id(f.tensor): slot for slot, f in enumerate(self.existing)}
        self.made: dict[int, Tensor] = {}

    def effects(self, result: Any, assigned: Sequence[tuple[Variable, Any]], start: int) -> Effects:
        """Return the effects of a call whose nodes have serials from `start` on."""
        effects = self._effects
        for slot, found in enumerate(self.existing):
            tensor, old = found.tensor, found.input
            effects.inputs.append(old)
            if (tensor.dtype, tensor._backend) != (old.dtype, old.backend):
                raise Altered("it changes the dtype or device of a tensor from outside")
            if (node := self._node(tensor)) is not old:
                effects.written[slot] = node
        effects.results, effects.structure = self._tree(result, "returns")
        effects.assigned = [(where, *self._tree(value, "keeps")) for where, value in assigned]
        for slot, found in enumerate(self.existing):
            if found.grad_set:
                grad = found.tensor._grad
                effects.grads_set.append((slot, None if grad is None else self._handle(grad)))
        self._trace(start)
        return effects

    def _node(self, tensor: Tensor) -> Node:
        node = self._recorder.node_of(tensor)
        if node is None:
            raise Unreplayable(self._recorder.refusal)
        return node

    def _tree(self, tree: Any, verb: str) -> tuple[list[Any], Structure]:
        leaves, structure = flatten(tree)
        for leaf in leaves:
            if not isinstance(leaf, Tensor) and not is_plain(leaf):
                raise Unreplayable(f"it {verb} a {type(leaf).__name__}, which a replay cannot make")
        return [self._handle(v) if isinstance(v, Tensor) else v for v in leaves], structure

    def _handle(self, tensor: Tensor) -> Handle:
        root = root_of(tensor)
        if id(root) not in self._slots:
            if root._grad is not None:
                raise Unreplayable("it returns or keeps a new tensor that has a grad")
            if type(root) is not Tensor:
                raise Unreplayable(f"it makes a {type(root).__name__}, which a replay cannot")
            self._slots[id(root)] = slot = self._add(self._node(root), root._kind)
            self.made[slot] = root
        view: View | None = tensor._view
        return Handle(self._slots[id(root)], view and view[1:])

    def _add(self, node: Node, kind: int) -> int:
        self._effects.made.append((node, kind))
        return len(self.existing) + len(self._effects.made) - 1

    def _trace(self, start: int) -> None:
        """Note where in the derivative graph the call has left each new tensor."""
        effects = self._effects
        sources = {
            found.node: slot
            for slot, found in enumerate(self.existing)
            if found.node is not None and (found.node.op is LEAF or is_entry(found.node))
        }
        moved = [found for found in self.existing if found.tensor._node is not found.node]
        nodes = {slot: tensor._node for slot, tensor in self.made.items() if tensor._node}
        roots = [*nodes.values(), *[f.tensor._node for f in moved if f.tensor._node is not None]]
        lineage = Lineage(self._recorder, roots, sources, start)
        if any(lineage.is_live(f.tensor._node) or f.node in sources for f in moved):
            raise Unreplayable("it changes how a tensor from outside is differentiated")

        effects.spent = {slot for slot, node in nodes.items() if node in lineage.spent}
        live = {slot: node for slot, node in nodes.items() if lineage.is_live(node)}
        effects.leaves = {slot for slot, node in live.items() if node.op is LEAF}
        results = {slot: node for slot, node in live.items() if slot not in effects.leaves}
        if not lineage.open.issuperset(results.values()) or (
            effects.leaves and not lineage.local.isdisjoint(results.values())
        ):
            raise Unreplayable("its result needs a gradient in a leaf that it makes itself")
        if results:
            # A tensor's array is safe to hold, since a write then copies it. A caller's is not.
            stored = {
                node: slot for slot, (node, _) in enumerate(effects.made, len(effects.inputs))
            }
            for slot, found in enumerate(self.existing):
                if slot not in effects.written and not found.tensor._is_host:
                    stored[found.input] = slot

            def store(node: Node) -> int:
                if node not in stored:
                    stored[node] = self._add(node, COMPUTED)
                return stored[node]

            effects.graph = lineage.graph(results, store)
        for tensor in [*self.made.values(), *[found.tensor for found in moved]]:
            if tensor._node in lineage.spent:  # as after a replay, so that the next key is the same
                tensor._node = Node(SPENT, (), {}, tensor.shape, tensor.dtype, tensor._backend)
