"""`Tensor.backward`: gradients accumulated into the leaves."""

from __future__ import annotations

import threading
from typing import Any

from tensorad._autodiff.arguments import without_node
from tensorad._autodiff.reverse import by_serial, is_spent, spent_error, sweep, unit_seed, zeros_for
from tensorad._core.mode import GRAD
from tensorad._core.node import LEAF, SPENT, ancestors
from tensorad._core.protocols import check_like
from tensorad._core.registry import AFTER_BACKWARD, due_after_backward, hook
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import convert, stop_gradient

_accumulating = threading.RLock()  # threads may share a leaf, and none may lose another's part


def seed_for(name: str, option: str, output: Tensor, given: Any, create_graph: bool) -> Tensor:
    """Return the cotangent of `output`, which the caller may have `given` as `option`."""
    if given is not None:
        seed = convert(name, given, output.dtype, output._backend)
        check_like(f"{name}: {option}", seed, output)
        return seed if create_graph else without_node(seed)
    if output.size != 1:
        raise ValueError(
            f"{name}: got a tensor of shape {output.shape}, but needs one element. Reduce it "
            f"with .sum() or .mean(), or pass {option}= of the same shape."
        )
    return unit_seed(output)


@hook
def backward(output: Tensor, gradient: Any, retain_graph: bool, create_graph: bool) -> None:
    """Implement `Tensor.backward`. No `grad` changes unless the whole sweep succeeds."""
    output._touch()
    if output._batch():
        raise RuntimeError(
            "backward: under vmap there is a gradient for each example, which .grad cannot hold. "
            "Use ta.grad inside vmap, or call backward() on its result."
        )
    root = output._node
    nodes = [] if root is None else ancestors([root])
    if is_spent(nodes):
        raise spent_error("backward")
    leaves = [node for node in nodes if node.op is LEAF]
    if root is None or not leaves:
        raise RuntimeError(
            "backward: this tensor was not computed from one that requires a gradient. Set "
            "requires_grad=True on an input, and compute it outside ta.no_grad()."
        )
    seed = seed_for("backward", "gradient", output, gradient, create_graph)
    nodes.sort(key=by_serial, reverse=True)
    keep = retain_graph or create_graph
    found = sweep({root: seed}, nodes, create_graph=create_graph, retire=None if keep else SPENT)
    if not keep and root.op is not LEAF:
        root.retire(SPENT)

    with _accumulating, GRAD[bool(create_graph)]:
        for node in leaves:
            leaf = node.params["tensor"]()
            if leaf is not None and leaf._node is node:
                part = found[node] if node in found else zeros_for(node)
                if not create_graph and part._has_derivative():
                    part = stop_gradient(part)
                old = leaf.grad
                if old is None:
                    leaf._set_grad(part)
                elif old._view is not None or old._is_leaf():
                    leaf.grad = old + part
                else:
                    old._rebind(old + part)
    if AFTER_BACKWARD:
        reached = [node.params["tensor"]() for node in leaves]
        for action in due_after_backward():
            action(reached, create_graph)
