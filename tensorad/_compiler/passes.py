"""The passes. Each is a function from tape to tape, and linear in the tape's length."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._compiler.recorder import Recorder
from tensorad._compiler.tape import CONSTANT, INPUT, Builder, Tape, rewrite
from tensorad._core.mode import switch
from tensorad._core.node import PICK, Node
from tensorad._core.op import OPS, Op, Spec
from tensorad._core.tensor import wrap
from tensorad._ops.creation import Alias
from tensorad._ops.gather import gather
from tensorad._ops.pointwise import Elementwise
from tensorad._ops.reduction import Reduction
from tensorad._ops.views import view

_LARGEST_FOLD = 256  # elements; beyond this, computing a value is as cheap as loading it


def _params_key(params: dict[str, Any]) -> tuple[Any, ...]:
    """Return a key that tells apart what `==` does not: 1 from True, and 0.0 from -0.0."""
    return tuple([(k, v, repr(v) if isinstance(v, float) else type(v)) for k, v in params.items()])


@lru_cache(maxsize=256)
def _composite_tape(op: Op, specs: tuple[Spec, ...], params_key: tuple[Any, ...]) -> Tape:
    """Record an op's composite form, on zeros: a composite never branches on values."""
    operands = [wrap(np.zeros(*spec), CPU) for spec in specs]
    recorder = Recorder(operands)
    inputs: list[Any] = [recorder.node_of(operand) for operand in operands]
    assert op.composite is not None
    with switch(grad=False, readers=(recorder,)), np.errstate(all="ignore"):
        results = op.composite(*operands, **{key: value for key, value, _ in params_key})
        outputs: list[Any] = [
            recorder.node_of(r) for r in (results if op.outputs > 1 else [results])
        ]
    assert recorder.refusal is None, recorder.refusal
    return expand_composites(Tape(recorder.builder.nodes, inputs, outputs))


def expand_composites(tape: Tape) -> Tape:
    """Replace each fused op on the CPU by its composite form, which fuses with its neighbours."""
    expanded: dict[Node, list[Node]] = {}

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op is PICK and node.inputs[0] in expanded:
            return expanded[node.inputs[0]][node.params["index"]]
        if node.op.composite is None or isinstance(node.op, Reduction) or node.backend is not CPU:
            return builder.keep(node, inputs)
        specs = tuple([(source.shape, source.dtype) for source in inputs])
        body = _composite_tape(node.op, specs, _params_key(node.params))
        new = dict(zip(body.inputs, inputs))
        for inner in body.nodes:
            if inner.op is not INPUT:
                new[inner] = builder.keep(inner, tuple([new[source] for source in inner.inputs]))
        expanded[node] = [new[output] for output in body.outputs]
        return expanded[node][0]

    return rewrite(tape, rule)


def fold_constants(tape: Tape) -> Tape:
    """Compute now what is small and depends on constants alone. Such a guard has already passed."""

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        op = node.op
        if (
            isinstance(op, Elementwise | Reduction | type(view))
            and prod(node.shape) <= _LARGEST_FOLD
            and all(source.op is CONSTANT for source in inputs)
        ):
            value = op.evaluate(CPU, *[source.params["value"] for source in inputs], **node.params)
            return builder.constant(value, node.backend)
        return builder.keep(node, inputs)

    with np.errstate(all="ignore"):
        return rewrite(tape, rule)


def _scalar(node: Node) -> Any:
    """Return the value of a 0-d constant, or None for any other node."""
    return node.params["value"].item() if node.op is CONSTANT and not node.shape else None


def _simple_view(builder: Builder, source: Node, layout: Any) -> Node:
    if source.op is view:
        if (composed := layout.through(source.params["layout"])) is not None:
            source, layout = source.inputs[0], composed
        else:
            source = builder.copy(source)
    if layout.shape == source.shape and layout.offset == 0 and layout.is_contiguous:
        return source
    return builder.derive(view, source, layout=layout)


def _simple_power(builder: Builder, base: Node, exponent: Any) -> Node | None:
    if base.dtype.kind == "c":
        return None
    if exponent in (1, 2, 3, 4):
        result = base
        for _ in range(int(exponent) - 1):
            result = builder.derive(OPS["multiply"], result, base)
        return result
    if exponent in (0.5, -1) and base.dtype.kind == "f":  # NumPy takes these short cuts too
        return builder.derive(OPS["sqrt" if exponent == 0.5 else "reciprocal"], base)
    return None


def simplify(tape: Tape) -> Tape:
    """Apply rewrites that keep NaN and infinity. Afterwards no view is taken of a view."""

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        op = node.op
        if isinstance(op, Alias):
            return inputs[0]
        if op is view:
            return _simple_view(builder, inputs[0], node.params["layout"])
        if op.name == "power" and (power := _simple_power(builder, inputs[0], _scalar(inputs[1]))):
            return power
        if op.name in ("multiply", "scale") and node.dtype.kind == "f":
            for factor, other in (inputs, inputs[::-1]):
                if _scalar(factor) == 1:
                    return other
        return builder.keep(node, inputs)

    return rewrite(tape, rule)


def merge_duplicates(tape: Tape) -> Tape:
    """Compute each distinct node once. Every op is pure: two draws differ in their state input."""
    seen: dict[tuple[Any, ...], Node] = {}

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        if not inputs:
            return builder.keep(node, inputs)
        key = (node.op, inputs, _params_key(node.params))
        if key not in seen:
            seen[key] = builder.keep(node, inputs)
        return seen[key]

    return rewrite(tape, rule)


def drop_dead(tape: Tape) -> Tape:
    """Remove what neither an output nor a guard depends on. Inputs stay."""
    live = {*tape.inputs, *tape.outputs}
    for node in reversed(tape.nodes):
        if node in live or node.op.is_guard:
            live.add(node)
            live.update(node.inputs)
    return Tape([node for node in tape.nodes if node in live], tape.inputs, tape.outputs)


def add_copies(tape: Tape) -> Tape:
    """Give a buffer of its own to each value that needs one.

    Those are the outputs, the roots of gathers and updates, and the small views of a value that
    is updated: left as views, they would keep the update from running in place.
    """
    updated = {node.inputs[0] for node in tape.nodes if node.op.overwrites}

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        if (
            node.op is gather
            and inputs[0].op is view
            and not inputs[0].params["layout"].is_contiguous
        ):
            inputs = (builder.copy(inputs[0]), *inputs[1:])
        if node.op.overwrites and inputs[0].op is view:
            inputs = (builder.copy(inputs[0]), *inputs[1:])
        new = builder.keep(node, inputs)
        if (
            node.op is view
            and node.inputs[0] in updated
            and 2 * prod(node.shape) <= prod(inputs[0].shape)
        ):
            return builder.copy(new)
        return new

    tape = rewrite(tape, rule)
    builder = Builder()
    outputs: dict[Node, None] = {}
    for node in tape.outputs:
        is_borrowed = node in outputs or node.op in (view, INPUT, CONSTANT)
        outputs[builder.copy(node) if is_borrowed else node] = None
    return Tape([*tape.nodes, *builder.nodes], tape.inputs, list(outputs))


PASSES: list[Callable[[Tape], Tape]] = [
    drop_dead,
    expand_composites,
    fold_constants,
    simplify,
    merge_duplicates,
    drop_dead,
    add_copies,
]


def optimize(tape: Tape) -> Tape:
    """Run every pass."""
    for step in PASSES:
        tape = step(tape)
    return tape
