"""The passes. Each is a function from tape to tape, and linear in the tape's length."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._compiler.calls import call_of
from tensorad._compiler.collector import collector_paused
from tensorad._compiler.pooled_gradients import shrink_pooled_gradients
from tensorad._compiler.product_sums import sum_products
from tensorad._compiler.recorder import Recorder
from tensorad._compiler.shared_weights import stack_products, turn_weights
from tensorad._compiler.simplify import is_small_view, simplify
from tensorad._compiler.tape import CONSTANT, INPUT, Builder, Tape, rewrite
from tensorad._compiler.thin_products import expand_thin_products
from tensorad._compiler.transposes import absorb_transposes
from tensorad._core.mode import switch
from tensorad._core.node import PICK, Node
from tensorad._core.op import Op, Spec
from tensorad._core.tensor import wrap
from tensorad._ops.fused.base import Fused
from tensorad._ops.gather import gather
from tensorad._ops.reduction import Reduction
from tensorad._ops.views import view


def _fine_print(value: Any) -> Any:
    """Return what tells apart values that `==` does not: 1 from True, and 0.0 from -0.0."""
    if type(value) is tuple:
        return tuple(map(_fine_print, value))
    return repr(value) if isinstance(value, (float, complex, np.generic)) else type(value)


def key_of(params: dict[str, Any]) -> tuple[Any, ...]:
    """Return a key that is equal only for parameters that mean the same."""
    return tuple([(name, value, _fine_print(value)) for name, value in params.items()])


@lru_cache(maxsize=256)
def _composite_tape(
    op: Op, specs: tuple[Spec, ...], params_key: tuple[Any, ...], on_cpu: bool
) -> Tape:
    """Record an op's composite form, on zeros on the CPU: a composite never branches on values."""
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
    return _expanded(Tape(recorder.builder.nodes, inputs, outputs), lambda node: on_cpu)


def has_own_kernel(node: Node) -> bool:
    """Whether a hand-written kernel computes `node`, if that is on CUDA."""
    return isinstance(node.op, Fused) and node.inputs[0].dtype.itemsize > 2


def expand_composites(tape: Tape) -> Tape:
    """Replace each op by its composite form, which fuses with its neighbours.

    The ops that have a hand-written kernel for their device stay.
    """
    return _expanded(tape, lambda node: node.backend is CPU)


def _expanded(tape: Tape, is_for_cpu: Callable[[Node], bool]) -> Tape:
    def is_expanded(node: Node) -> bool:
        if node.op.composite is None or isinstance(node.op, Reduction):
            return False
        return call_of(node) is None if is_for_cpu(node) else not has_own_kernel(node)

    if not any(map(is_expanded, tape.nodes)):
        return tape
    expanded: dict[Node, list[Node]] = {}

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op is PICK and node.inputs[0] in expanded:
            return expanded[node.inputs[0]][node.params["index"]]
        if not is_expanded(node):
            return builder.keep(node, inputs)
        specs = tuple([(source.shape, source.dtype) for source in inputs])
        body = _composite_tape(node.op, specs, key_of(node.params), is_for_cpu(node))
        new = dict(zip(body.inputs, inputs))
        for inner in body.nodes:
            if inner.op is not INPUT:
                sources = tuple([new[source] for source in inner.inputs])
                new[inner] = builder.keep(inner, sources, node.backend)
        expanded[node] = [new[output] for output in body.outputs]
        return expanded[node][0]

    return rewrite(tape, rule)


def merge_duplicates(tape: Tape) -> Tape:
    """Compute each distinct node once. Every op is pure: two draws differ in their state input."""
    seen: dict[tuple[Any, ...], Node] = {}

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        if not inputs:
            return builder.keep(node, inputs)
        key = (node.op, inputs, key_of(node.params) if node.params else ())
        if (new := seen.get(key)) is None:
            new = seen[key] = builder.keep(node, inputs)
        return new

    return rewrite(tape, rule)


def _can_raise(node: Node) -> bool:
    """Whether `node` is a guard, or an integer power, which refuses a negative exponent."""
    if node.op.name == "power":
        return node.dtype.kind == "i" and node.inputs[1].op is not CONSTANT
    return node.op.is_guard


def drop_dead(tape: Tape) -> Tape:
    """Remove what neither an output nor a guard depends on. Inputs stay."""
    live = {*tape.inputs, *tape.outputs}
    for node in reversed(tape.nodes):
        if node in live or _can_raise(node):
            live.add(node)
            live.update(node.inputs)
    return Tape([node for node in tape.nodes if node in live], tape.inputs, tape.outputs)


def add_copies(tape: Tape) -> Tape:
    """Give a buffer of its own to each value that needs one.

    Those are the outputs, the roots of views, gathers and updates, and the small views of a value
    yet to be updated: left as views, they would keep the update from running in place.
    """
    updates_left = Counter(node.inputs[0] for node in tape.nodes if node.op.overwrites)

    def rule(builder: Builder, node: Node, inputs: tuple[Node, ...]) -> Node:
        op = node.op
        if inputs and inputs[0].op is view:
            is_scattered = op is gather and not inputs[0].params["layout"].is_contiguous
            if is_scattered or op is view or op.overwrites:
                inputs = (builder.copy(inputs[0]), *inputs[1:])
        new = builder.keep(node, inputs)
        if op.overwrites:
            updates_left[node.inputs[0]] -= 1
        elif op is view and updates_left.get(node.inputs[0]) and is_small_view(node):
            return builder.copy(new)
        return new

    if any(node.op is view for node in tape.nodes):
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
    simplify,
    merge_duplicates,
    shrink_pooled_gradients,
    drop_dead,
    absorb_transposes,
    stack_products,
    turn_weights,
    sum_products,
    expand_thin_products,
    drop_dead,
    add_copies,
]


def optimize(tape: Tape) -> Tape:
    """Run every pass."""
    with collector_paused(tape):
        for step in PASSES:
            tape = step(tape)
    return tape
