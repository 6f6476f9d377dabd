"""Writes the C loops of a fused step, in the order that suits memory and the vector unit."""

from __future__ import annotations

from collections.abc import Sequence

from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._compiler.expressions import (
    Source,
    c_type,
    calls_in,
    fold,
    identity,
    looped_layouts,
    merged,
    names_of,
    suffix,
    walk,
)
from tensorad._compiler.fusion import loop_shape
from tensorad._compiler.schedule import Step
from tensorad._core.node import Node
from tensorad._ops.reduction import Reduction

LONGEST_FOLD = 4096  # turns of an outer loop that a float32 sum may take in one run

_LANES = 8
_STRIP = 8  # lines that a transposing loop has open; a cache may have no more places for them


class Kernel(Source):
    """The body of a C function being written.

    What the step reads and then what it writes are the pointers a0, a1 and so on. Each points at
    the first element of its view, or of the part that a gather or an update selects.
    """

    def __init__(self, step: Step) -> None:
        super().__init__()
        for number, node in enumerate(step.reads + step.writes):
            self.line(f"{c_type(node.dtype)} *a{number} = ta_operand(row, arrays, {number});")

    def loop(self, axis: int, size: int) -> None:
        """Begin a loop."""
        self.line(f"for (i64 i{axis} = 0; i{axis} < @{size}; i{axis}++) {{")

    def nest(self, shape: Shape, layouts: Sequence[Layout]) -> tuple[int, list[str]]:
        """Begin the loops of `walk`. Return their number, for `close`, and each index."""
        sizes, indices = walk(shape, layouts)
        for axis, size in enumerate(sizes):
            self.loop(axis, size)
        return len(sizes), indices


def _ordered(step: Step, layouts: list[Layout]) -> list[Layout]:
    """Return merged layouts with the best axis for vectors last."""
    sizes = layouts[0].shape
    if len(sizes) < 2:
        return layouts
    inner = len(sizes) - 1
    if not layouts[-1].strides[inner] and sizes[inner] > LONGEST_FOLD:
        return layouts

    def adjacency(axis: int) -> int:
        steps = [abs(layout.strides[axis]) for layout in layouts]
        return steps.count(1) - sum(stride > 1 for stride in steps)

    long = [axis for axis in reversed(range(inner)) if sizes[axis] >= 2 * _LANES]
    if long and sizes[inner] < 2 * _LANES and sizes[inner] % _LANES and calls_in(step):
        best = long[0]  # full vectors of exp or tanh repay loading their elements one by one
    else:
        best = max([inner, *long], key=adjacency)
    return [
        layout.permuted([*range(best), *range(best + 1, inner + 1), best]) for layout in layouts
    ]


def _transposes(layouts: Sequence[Layout]) -> bool:
    """Whether the innermost loop jumps through an operand that the loop around it runs along."""
    sizes = layouts[0].shape
    if len(sizes) < 2 or min(sizes[-2:]) < 4 * _STRIP or not layouts[-1].strides[-1]:
        return False
    return any(abs(each.strides[-2]) == 1 and abs(each.strides[-1]) > 1 for each in layouts)


class _Total:
    """The local through which a reduction folds along the innermost loop.

    A float32 sum gathers in float64, which is at least as accurate as NumPy's pairwise sum. A
    floating extreme compares integer ranks, which unlike NaNs can be taken in any order.
    """

    def __init__(self, node: Node, length: int) -> None:
        self._node, name, kind = node, node.op.name, node.dtype.kind
        self.type, self.start, self.result = c_type(node.dtype), identity(node), "total"
        self._rank = "{}"
        self.operator = ""
        """That of the `omp simd` clause, if turns may be taken in any order."""
        if name == "sum" and kind != "b":
            self.operator, self.type = "+", "double" if kind == "f" else self.type
        elif name in ("max", "min") and length >= 2 * _LANES:
            self.operator = name
            if kind == "f":
                self._rank = f"ta_rank{suffix(node.dtype)}({{}}, {int(name == 'max')})"
                self.type, self.start = f"i{8 * node.dtype.itemsize}", self._rank.format(self.start)
                self.result = f"ta_of_rank{suffix(node.dtype)}(total)"

    def take(self, node: Node, total: str, value: str) -> str:
        """Return the statement that takes in a value."""
        if self.operator not in ("max", "min"):
            return fold(node, total, value)
        beats = ">" if self.operator == "max" else "<"
        rank = f"const {self.type} rank = {self._rank.format(value)};"
        return f"{rank} {total} = rank {beats} {total} ? rank : {total};"


def write_fused(kernel: Kernel, step: Step) -> None:
    """Write elementwise nodes in one loop nest, which may end in a reduction or an update."""
    last, shape = step.nodes[-1], loop_shape(step.nodes[-1])
    assert shape is not None
    layouts = step.loop or looped_layouts(step, shape)
    if reduces := isinstance(last.op, Reduction):
        kept = [axis for axis, stride in enumerate(layouts[-1].strides) if stride]
        out = layouts[-1].permuted(kept) if step.loop else contiguous(last.shape)
        loops, (index,) = kernel.nest(out.shape, [out])
        kernel.line(f"a{len(layouts) - 1}[{index}] = {identity(last)};")
        kernel.close(loops)
    if 0 in shape:
        return
    layouts = _ordered(step, merged(layouts[0].shape if step.loop else shape, layouts))
    layouts = merged(layouts[0].shape, layouts)
    sizes, indices = walk(layouts[0].shape, layouts)
    elements = [f"a{number}[{index}]" for number, index in enumerate(indices)]
    names, unread = names_of(step), dict(zip(step.reads, zip(elements, layouts)))
    has_guard, has_strips = any(node.op.is_guard for node in step.nodes), _transposes(layouts)
    is_inner = reduces and sizes and not layouts[-1].strides[-1]
    total = _Total(last, sizes[-1]) if is_inner else None

    def load(depth: int) -> None:
        """Load the operands that the loops from `depth` inwards do not move."""
        for node, (element, layout) in list(unread.items()):
            if not any(layout.strides[depth:]):
                kernel.line(f"const {c_type(node.dtype)} {names[node]} = {element};")
                del unread[node]

    if has_guard:
        kernel.line("int failed = 0;")
    for axis, size in enumerate(sizes):
        load(axis)
        if has_strips and axis == len(sizes) - 2:
            width, end = f"@{sizes[-1]}", f"strip + {_STRIP}"
            kernel.line(f"for (i64 strip = 0; strip < {width}; strip += {_STRIP}) {{")
            kernel.line(f"const i64 end = {end} < {width} ? {end} : {width};")
        if axis < len(sizes) - 1:
            kernel.loop(axis, size)
            continue
        clauses = " reduction(| : failed)" * has_guard
        if total:
            kernel.line(f"{total.type} total = {total.start};")
            clauses = f" reduction({total.operator} : total){clauses}"
        if not total or total.operator:  # loads come before stores, so turns are independent
            kernel.line(f"#pragma omp simd{clauses}")
        if has_strips:
            kernel.line(f"for (i64 i{axis} = strip; i{axis} < end; i{axis}++) {{")
        else:
            kernel.loop(axis, size)
    load(len(sizes))
    kernel.compute(
        step, elements, "total" if total else elements[-1], total.take if total else fold
    )
    kernel.close(min(len(sizes), 1))
    if total:
        kernel.line(fold(last, elements[-1], total.result))
    kernel.close(len(sizes) - 1 + has_strips)
    if has_guard:
        kernel.line("if (failed) return 0;")
