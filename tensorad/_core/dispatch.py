"""`apply`: the one place where an op runs and is recorded."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.device import current_backend
from tensorad._backend.dtypes import PYTHON_SCALARS, SUPPORTED, host_array
from tensorad._backend.protocol import Backend
from tensorad._core.handle import WEAK
from tensorad._core.level import Level, levels_of
from tensorad._core.mode import Mode, current_mode, run_rule
from tensorad._core.node import Node
from tensorad._core.op import OPS, OUTPUT, Op
from tensorad._core.protocols import mixed_devices
from tensorad._core.registry import HOOKS, hook
from tensorad._core.tensor import Tensor, snapshot, wrap

_ndarray = np.ndarray


@hook
def apply(op: Op, *operands: Any, **params: Any) -> Any:
    """Run `op` at once, and record it for the derivative graph, the readers and the levels."""
    backend: Backend | None = None
    arrays = []
    nodes: list[Node | None] = []
    tracked = borrowed = marked = transformed = False
    for operand in operands:
        if isinstance(operand, Tensor):
            array = operand._array
            if array is None:
                array = operand._value()
            if operand._backend is not backend:
                if backend is not None:
                    return apply(op, *_conform(op, operands), **params)
                backend = operand._backend
            if operand._kind == WEAK and len(operands) > 1:
                return apply(op, *_conform(op, operands), **params)
            node = operand._node
            if node is not None:
                if not node.origin:
                    tracked = True
                elif node.is_over():  # or state that a transform has written would pin its graph
                    node = None
                else:
                    tracked = transformed = True
            if operand._marks is not None:
                marked = True
            arrays.append(array)
            nodes.append(node)
            continue
        if type(operand) not in PYTHON_SCALARS:
            if type(operand) is not _ndarray or operand.dtype not in SUPPORTED:
                return apply(op, *_conform(op, operands), **params)
            borrowed = True
        arrays.append(operand)
        nodes.append(None)
    if backend is None:
        backend = current_backend()
        for operand in operands:
            if type(operand) is int and not borrowed:
                host_array(op.name, operand)  # refuses one that no dtype holds

    mode = current_mode()
    tracked = tracked and mode.grad
    if tracked and mode.oldest:
        tracked = _forget_old(nodes, mode.oldest, op)
    levels = levels_of(operands) if marked else ()
    readers, differentiable = mode.readers, op.differentiable
    if (
        (tracked and not differentiable) or (levels and _expands(op, levels, mode))
    ) and op.composite is not None:
        return op.composite(*operands, **params)
    if backend is not CPU and (borrowed or PYTHON_SCALARS.issuperset(map(type, operands))):
        return apply(op, *_conform(op, operands, lift=True), **params)

    if levels and levels[0].batches:
        results = list(levels.pop(0).read(op, operands, params, ()))
        backend = results[0]._backend
    else:
        try:
            if backend is CPU:
                out = op.evaluate(CPU, *arrays, **params)
            else:
                with backend.activate():
                    out = op.evaluate(backend, *arrays, **params)
        except Exception:
            for reader in readers:
                reader.failed(op)
            raise
        if "target" in params:  # a transfer: the result is on another device than the operand
            backend = params["target"]
        results = [wrap(out, backend)] if op.outputs == 1 else list(map(wrap, out, repeat(backend)))
        for reader in readers:
            if op.aliases:
                for operand, result in zip(operands, results):
                    reader.read(OPS["identity"], (operand,), {}, (result,))
            else:
                reader.read(op, operands, params, results)

    if (tracked or levels) and differentiable:
        first, node = results[0]._array, None
        if op.outputs == 1 and first.dtype.kind not in "fc":
            return results[0]
        if tracked:
            node = Node(op, tuple(nodes), params, first.shape, first.dtype, backend)
            if transformed:
                node.origin = min([source.origin for source in nodes if source is not None])
            if op.outputs == 1:
                results[0]._node = node
            else:
                for index, result in enumerate(results):
                    if result._array.dtype.kind in "fc":
                        result._node = node.pick(index, result._array)
        if levels and mode.grad:
            _carry(levels, op, operands, params, results)
        if node is not None:
            is_followed = bool(marked or readers or op.aliases)
            if positions := op.saves(node.inputs):
                _save(node, positions, operands, results, is_followed)
            if is_followed:
                for follower in (*readers, *levels):
                    follower.noted(node)
    elif levels:
        for level in levels:
            level.passed_over(op)
    return results[0] if op.outputs == 1 else results


def _forget_old(nodes: list[Node | None], oldest: int, op: Op) -> bool:
    """Drop the nodes from before `oldest`, but for one written to. Return whether any is left."""
    for position in range(op.overwrites, len(nodes)):
        if (node := nodes[position]) is not None and node.serial < oldest:
            nodes[position] = None
    return any(nodes)


def _expands(op: Op, levels: list[Level], mode: Mode) -> bool:
    """Whether the levels need the op's composite form."""
    return op.fused or (mode.grad and not op.differentiable and not levels[-1].batches)


def _carry(
    levels: list[Level],
    op: Op,
    operands: Sequence[Any],
    params: dict[str, Any],
    results: Sequence[Tensor],
) -> None:
    """Have each level mark the results. An inner level's rule relies on the outer ones' marks."""
    with np.errstate(all="ignore"):
        for level in levels:
            for result, mark in zip(
                results, run_rule(op, level.read, op, operands, params, results)
            ):
                if mark is not None:
                    level.mark(result, mark)


def _save(
    node: Node,
    positions: Sequence[int],
    operands: Sequence[Any],
    results: list[Tensor],
    marks: bool,
) -> None:
    """Keep the values that `node`'s rules need, safe from any later write."""
    saved = node.saved = {}
    if marks:
        node.marks = {}
    for position in positions:
        value = results[OUTPUT - position] if position < 0 else operands[position]
        if isinstance(value, Tensor):
            if node.marks is not None:
                node.marks[position] = value._marks
            value = value._unpinned()
        elif type(value) is _ndarray:
            value = CPU.copy(value)  # the caller may overwrite it
        saved[position] = value


def _conform(op: Op, operands: Sequence[Any], lift: bool = False) -> list[Any]:
    """Return the operands as strongly typed tensors on one device, and Python scalars.

    With `lift`, operands that are all Python scalars become tensors too.
    """
    backend = common_backend(op.name, operands)
    values = [
        operand
        if isinstance(operand, Tensor) or type(operand) in PYTHON_SCALARS
        else HOOKS["convert"](op.name, operand, None, backend)
        for operand in operands
    ]
    if lift and not any(isinstance(value, Tensor) for value in values):
        dtypes: Sequence[Any] = op.operand_dtypes(promotion_types(values)) or [None] * len(values)
        return [HOOKS["convert"](op.name, *pair, backend) for pair in zip(values, dtypes)]
    for position, value in enumerate(list(values)):
        if isinstance(value, Tensor) and value._kind == WEAK:
            casts = op.operand_dtypes(promotion_types(values))
            if casts is not None and casts[position] != value.dtype:
                value = apply(OPS["copy"], value, shape=(), dtype=casts[position])
            values[position] = snapshot(value).to(backend.name)
    common_backend(op.name, values)  # a list may have held tensors of another device
    return values


def promotion_types(operands: Sequence[Any]) -> tuple[Any, ...]:
    """Return each operand's dtype, or its Python type where it is weakly typed."""
    return tuple(
        [
            type(operand)
            if type(operand) in PYTHON_SCALARS
            else float
            if isinstance(operand, Tensor) and operand._kind == WEAK
            else operand.dtype
            for operand in operands
        ]
    )


def common_backend(name: str, operands: Sequence[Any]) -> Backend:
    """Return the device of the tensors among `operands`, or the current one if there are none."""
    found = weak = None
    for operand in operands:
        if isinstance(operand, Tensor):
            if operand._array is None:
                operand._value()
            if operand._kind == WEAK:
                weak = operand._backend
            elif found is None:
                found = operand._backend
            elif operand._backend is not found:
                raise mixed_devices(name, found.name, operand._backend.name)
    return found or weak or current_backend()


def overwrite(op: Op, root: Tensor, *operands: Any, **params: Any) -> None:
    """Rebind `root` to the result of an overwriting op, in its own buffer if nobody can tell."""
    root._touch()
    root._own()
    root._rebind(apply(op, root, *operands, **params))
