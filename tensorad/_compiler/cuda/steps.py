"""What each step of a program on CUDA is: generated, hand-written, or a library's call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from tensorad._backend import cublas
from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Backend
from tensorad._compiler.expressions import has_form
from tensorad._compiler.passes import has_own_kernel
from tensorad._compiler.placement import Destination, Program, place
from tensorad._compiler.schedule import Step, last_reads, schedule
from tensorad._compiler.tape import Tape
from tensorad._core.node import Node
from tensorad._ops.gather import gather
from tensorad._ops.matmul import matmul_op
from tensorad._ops.pointwise import Elementwise
from tensorad._ops.reduction import ArgExtreme, Reduction

# Ops that CuPy serves by kernels alone, whatever the dtype.
_ONLY_LAUNCH = {"put_view", "add_view", "cumsum", "cumprod", "recurrence"}


def main_device(tape: Tape) -> Backend | None:
    """Return the CUDA device that has the most nodes, if any has one."""
    counts = Counter(node.backend for node in tape.nodes if node.backend is not CPU)
    return max(counts, key=counts.__getitem__, default=None)


def is_generated(backend: Backend, node: Node) -> bool:
    """Whether a generated kernel computes `node`."""
    return node.backend is backend and node.op is not matmul_op and has_form(node)


def has_guard(step: Step) -> bool:
    """Whether `step` may set the flag."""
    return step.is_native and any(node.op.is_guard for node in step.nodes)


def can_be_captured(backend: Backend, step: Step) -> bool:
    """Whether `step` only queues work on `backend`, and so never raises because of a value."""
    node = step.nodes[-1]
    if step.is_native:
        return True
    if node.op.is_guard or any(each.backend is not backend for each in (node, *node.inputs)):
        return False
    if node.op is matmul_op:
        return cublas.serves(node.dtype, node.shape, node.inputs[0].shape)
    if node.op.name == "power":  # it looks for a negative exponent
        return node.dtype.kind != "i"
    return (
        isinstance(node.op, Elementwise | Reduction | ArgExtreme)
        or node.op is gather
        or node.op.name in _ONLY_LAUNCH
        or has_own_kernel(node)
    )


def _unstoppable(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield the steps that cannot be made to do nothing when the flag is set.

    Nor may one be stopped whose integers a later step could take for indices.
    """
    read = last_reads(list(steps))
    for step in steps:
        last = step.nodes[-1]
        has_gate = step.is_native or (has_own_kernel(last) and bool(last.op.shares))
        if not has_gate or any(node.dtype.kind in "iu" and node in read for node in step.writes):
            yield step


def program_for(
    backend: Backend, tape: Tape, destinations: Sequence[Destination], host_first: bool = False
) -> Program:
    """Schedule and place an optimised tape whose work is mostly on `backend`.

    With `host_first` the result is only for show: it is as if the CPU's steps had run ahead.
    """
    is_native = partial(is_generated, backend)
    plan = schedule(tape, is_native)
    unstoppable = _unstoppable(plan.steps) if any(map(has_guard, plan.steps)) else ()

    def can_fail(step: Step) -> bool:
        if host_first and step.nodes[-1].inputs[0].backend is CPU:
            return False
        return has_guard(step) or not can_be_captured(backend, step)

    return place(tape, plan, destinations, is_native, can_fail, unstoppable)
