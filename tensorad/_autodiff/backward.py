"""`Tensor.backward`: gradients accumulated into the leaves."""

from __future__ import annotations

import threading
from typing import Any

from tensorad._autodiff.reverse import by_serial, is_spent, spent_error, sweep, unit_seed, zeros_for
from tensorad._core.mode import GRAD
from tensorad._core.node import LEAF, SPENT, ancestors
from tensorad._core.protocols import check_like
from tensorad._core.registry import hook
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import convert

_accumulating = threading.RLock()  # threads may share a leaf, and none may lose another's part


def _seed(output: Tensor, gradient: Any) -> Tensor:
    if gradient is not None:
        seed = convert("backward", gradient, output.dtype, output._backend)
        check_like("backward: gradient", seed, output)
        return seed
    if output.size != 1:
        raise ValueError(
            f"backward: got a tensor of shape {output.shape}, but needs one element. Reduce it "
            "with .sum() or .mean(), or pass gradient= of the same shape."
        )
    return unit_seed(output)


@hook
def backward(output: Tensor, gradient: Any, retain_graph: bool, create_graph: bool) -> None:
    """Implement `Tensor.backward`. No `grad` changes unless the whole sweep succeeds."""
    output._touch()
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
    seed = _seed(output, gradient)
    nodes.sort(key=by_serial, reverse=True)
    keep = retain_graph or create_graph
    found = sweep(root, seed, nodes, create_graph=create_graph, retire=None if keep else SPENT)
    if not keep and root.op is not LEAF:
        root.retire(SPENT)

    with _accumulating, GRAD[bool(create_graph)]:
        for node in leaves:
            leaf = node.params["tensor"]()
            if leaf is not None and leaf._node is node:
                part = found[node] if node in found else zeros_for(node)
                old = leaf.grad
                if old is None:
                    leaf._set_grad(part)
                elif old._view is not None or old._is_leaf():
                    leaf.grad = old + part
                else:
                    old._rebind(old + part)
