"""The reverse sweep: from the cotangents of some nodes to those of their ancestors."""

from __future__ import annotations

from collections.abc import Container, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from tensorad._autodiff.saved import SavedValues, can_run_raw
from tensorad._backend.cpu import CPU
from tensorad._core.dispatch import overwrite
from tensorad._core.handle import ARRAY
from tensorad._core.mode import GRAD, RAW, current_mode, run_rule
from tensorad._core.node import SPENT, Marker, Node
from tensorad._core.op import OPS, Patch
from tensorad._core.tensor import Tensor, snapshot, wrap
from tensorad._ops.creation import constant, zeros

by_serial = attrgetter("serial")
_ndarray = np.ndarray


def zeros_for(node: Node) -> Tensor:
    """Return the zero cotangent of `node`."""
    return zeros(node.shape, node.dtype, device=node.backend.name)


def unit_seed(output: Tensor) -> Tensor:
    """Return the cotangent 1 for a tensor of one element."""
    array = output._array
    return constant(np.array(1, array.dtype, ndmin=array.ndim), output._backend)


def spent_error(name: str) -> RuntimeError:
    """Return the error for a second pass through a graph."""
    return RuntimeError(
        f"{name}: an earlier backward() has already been through this graph and freed its saved "
        "values. Compute the result again, or pass retain_graph=True to the first call."
    )


def sweep(
    seeds: dict[Node, Tensor],
    nodes: Sequence[Node],
    *,
    only: Container[Node] | None = None,
    also: Container[Node] = (),
    create_graph: bool,
    retire: Marker | None,
    frozen: bool = False,
) -> dict[Node, Tensor]:
    """Pull `seeds` back through `nodes`, and return the cotangents that come out at the far end.

    The results are always differentiable in the seeds, and carry the tangents of running levels.

    Parameters
    ----------
    nodes
        The nodes to pass through, latest first.
    only
        The nodes whose cotangents are computed. By default, all.
    also
        Those of `nodes` whose cotangents are returned too.
    create_graph
        Whether the results are differentiable in the saved values.
    retire
        What a node with saved values becomes once passed, or None to keep them.
    frozen
        Whether the saved values lose their tangents too, having been made under `no_grad`.
    """
    raw = (
        not (create_graph or current_mode().readers)
        and all(s._node is None and not s._marks and s._backend is CPU for s in seeds.values())
        and {(n.marks is None or can_run_raw(n)) and n.backend for n in nodes} <= {CPU}
    )
    pending: dict[Node, Any] = {n: seed._value() if raw else seed for n, seed in seeds.items()}
    found, values = {}, None if raw else SavedValues(create_graph, frozen)
    with RAW if raw else GRAD[True], np.errstate(all="ignore"):
        for node in nodes:
            if node.inputs:
                if node in pending:
                    if node in also:
                        found[node] = pending[node]
                    _pass(node, pending, only, values)
                if retire is not None and node.saved is not None:
                    node.retire(retire)
        found.update(pending)
        if raw:
            return {node: wrap(np.asarray(g), CPU, ARRAY) for node, g in found.items()}
        return {node: snapshot(g, ARRAY) for node, g in found.items()}


def _pass(
    node: Node, pending: dict[Node, Any], only: Container[Node] | None, values: SavedValues | None
) -> None:
    """Turn the finished cotangent of `node` into additions to those of its inputs.

    Without `values`, the cotangents are raw arrays.
    """
    inputs, op, raw = node.inputs, node.op, values is None
    if only is not None:
        inputs = tuple([source if source in only else None for source in inputs])
    if op.overwrites:  # in C order once, not once for every write that the cotangent passes
        if raw:
            pending[node] = CPU.contiguous(pending[node])
        else:
            pending[node]._array = node.backend.contiguous(pending[node]._value())
    if values is None:
        parts = op.pullback(node, pending[node], inputs, node.saved)
    else:
        parts = run_rule(node, op.pullback, node, pending[node], inputs, values.of(node))
    if op.overwrites and inputs[0] is not None and type(parts[0]) is Patch:
        _patch(pending, node, parts[0], raw)
        parts[0] = pending[node]
    del pending[node]
    for source, part in zip(inputs, parts):
        if source is None or part is None:
            continue
        if type(part) is _ndarray:
            if source not in pending:
                pending[source] = part
            elif 1 < part.size < CPU.small:
                pending[source] = pending[source] + part
            else:
                _add_raw(pending, source, part)
        elif type(part) is Patch:
            if source not in pending:
                pending[source] = _raw_zeros(source) if raw else zeros_for(source)
            _patch(pending, source, part, raw)
        elif type(part) is dict:  # for one result of an op with several
            sums = pending.setdefault(source, {})
            sums.update({i: OPS["add"](sums[i], g) if i in sums else g for i, g in part.items()})
        elif source in pending:
            pending[source] = OPS["add"](pending[source], part)
        else:
            pending[source] = part


def _add_raw(pending: dict[Node, Any], node: Node, part: np.ndarray) -> None:
    """Add to a raw running cotangent: in place, unless that is shared."""
    if CPU.is_exclusive(pending[node]):
        pending[node] += part
    else:
        pending[node] = OPS["add"].evaluate(CPU, pending[node], part)


def _raw_zeros(node: Node) -> np.ndarray:
    array = CPU.empty(node.shape, node.dtype)
    array.fill(0)
    return array


def _patch(pending: dict[Node, Any], node: Node, patch: Patch, raw: bool) -> None:
    """Run `patch` on the running cotangent of `node`: in place, unless that is shared."""
    if raw:
        if not CPU.is_exclusive(pending[node]):
            pending[node] = CPU.copy(pending[node])
        patch.op.evaluate(CPU, pending[node], *patch.operands, **patch.params)
    else:
        pending[node] = snapshot(pending[node])  # another node may hold the same handle
        overwrite(patch.op, pending[node], *patch.operands, **patch.params)


def is_spent(nodes: Sequence[Node]) -> bool:
    """Whether an earlier `backward` has freed any of `nodes`."""
    return SPENT in [node.op for node in nodes]
