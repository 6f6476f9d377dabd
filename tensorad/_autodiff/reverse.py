"""The reverse sweep: from the cotangents of some nodes to those of their ancestors."""

from __future__ import annotations

from collections.abc import Container, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import PYTHON_SCALARS
from tensorad._core.dispatch import overwrite
from tensorad._core.handle import ARRAY
from tensorad._core.mode import GRAD, RAW, current_mode
from tensorad._core.node import SPENT, Marker, Node
from tensorad._core.op import OPS, OUTPUT, Patch
from tensorad._core.tensor import Tensor, snapshot, wrap
from tensorad._ops.creation import constant, zeros

by_serial = attrgetter("serial")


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
    root: Node,
    seed: Tensor,
    nodes: Sequence[Node],
    *,
    only: Container[Node] | None = None,
    create_graph: bool,
    retire: Marker | None,
) -> dict[Node, Tensor]:
    """Pull `seed` back from `root`, and return the cotangents that reach nodes with no inputs.

    Parameters
    ----------
    nodes
        The nodes to pass through, latest first.
    only
        The nodes whose cotangents are wanted. By default, all.
    create_graph
        Whether the sweep's own work is differentiable.
    retire
        What a node with saved values becomes once passed, or None to keep them.
    """
    raw = not (create_graph or current_mode().readers) and {n.backend for n in nodes} <= {CPU}
    pending: dict[Node, Any] = {root: seed._value() if raw else seed}
    with RAW if raw else GRAD[bool(create_graph)], np.errstate(all="ignore"):
        for node in nodes:
            if node.inputs:
                if node in pending:
                    _pass(node, pending, only, raw)
                if retire is not None and node.saved is not None:
                    node.retire(retire)
        if raw:
            return {node: wrap(np.asarray(g), CPU, ARRAY) for node, g in pending.items()}
        return {node: snapshot(g, ARRAY) for node, g in pending.items()}


def _pass(node: Node, pending: dict[Node, Any], only: Container[Node] | None, raw: bool) -> None:
    """Turn the finished cotangent of `node` into additions to those of its inputs."""
    inputs, op = node.inputs, node.op
    if only is not None:
        inputs = tuple([source if source in only else None for source in inputs])
    saved = node.saved if raw or node.saved is None else _saved_tensors(node)
    if op.overwrites:  # in C order once, not once for every write that the cotangent passes
        if raw:
            pending[node] = CPU.contiguous(pending[node])
        else:
            pending[node]._array = node.backend.contiguous(pending[node]._value())
    parts = op.pullback(node, pending[node], inputs, saved)
    if op.overwrites and inputs[0] is not None and type(parts[0]) is Patch:
        _patch(pending, node, parts[0], raw)
        parts[0] = pending[node]
    del pending[node]
    for source, part in zip(inputs, parts):
        if source is None or part is None:
            continue
        if type(part) is Patch:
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


def _saved_tensors(node: Node) -> dict[int, Any]:
    """Return the saved values as the tensors that they were, so that rules can be recorded."""
    assert node.saved is not None
    tensors = {}
    for position, value in node.saved.items():
        if type(value) not in PYTHON_SCALARS:
            value = wrap(value, node.backend)
            if position >= 0:
                value._node = node.inputs[position]
            elif value.dtype.kind in "fc":
                value._node = node if node.op.outputs == 1 else node.pick(OUTPUT - position, value)
            if node.marks is not None and position in node.marks:
                value._marks = node.marks[position]
            elif node.marks is not None:  # a copy of the caller's NumPy array
                for reader in current_mode().readers:
                    reader.created(value)
        tensors[position] = value
    return tensors


def is_spent(nodes: Sequence[Node]) -> bool:
    """Whether an earlier `backward` has freed any of `nodes`."""
    return SPENT in [node.op for node in nodes]
