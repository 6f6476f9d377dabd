"""Writes the C kernel of a step: the loops around what `expressions` gives."""

from __future__ import annotations

from collections.abc import Sequence

from tensorad._backend.cpu import CPU
from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._compiler.calls import call_of
from tensorad._compiler.expressions import (
    Indexed,
    Source,
    c_type,
    fold,
    has_form,
    identity,
    layouts_of,
    looped_layouts,
    names_of,
    suffix,
    term,
    walk,
)
from tensorad._compiler.fusion import loop_shape
from tensorad._compiler.product_sums import matmul_sum
from tensorad._compiler.products import is_product, write_product
from tensorad._compiler.schedule import Step
from tensorad._core.node import Node
from tensorad._ops.reduction import ArgExtreme, Reduction


def has_native_form(node: Node) -> bool:
    """Whether there is a C kernel for `node`."""
    return node.backend is CPU and (has_form(node) or node.op is matmul_sum or bool(call_of(node)))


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


def _fused(kernel: Kernel, step: Step) -> None:
    """Elementwise nodes in one loop nest, which may end in a reduction or an update of a view."""
    last = step.nodes[-1]
    shape = loop_shape(last)
    assert shape is not None
    reduces = isinstance(last.op, Reduction)
    layouts = step.loop or looped_layouts(step, shape)
    shape = layouts[0].shape if step.loop else shape
    sizes, indices = walk(shape, layouts)
    elements = [f"a{number}[{index}]" for number, index in enumerate(indices)]
    names = names_of(step)
    unread = dict(zip(step.reads, zip(elements, indices)))
    guards = [node for node in step.nodes if node.op.is_guard]

    def load(depth: int) -> None:
        """Load the operands that the loops from `depth` inwards do not move."""
        for node, (element, index) in list(unread.items()):
            if not any(f"i{axis}" in index.split() for axis in range(depth, len(sizes))):
                kernel.line(f"const {c_type(node.dtype)} {names[node]} = {element};")
                del unread[node]

    if guards:
        kernel.line("int failed = 0;")
    if reduces:
        kept = [axis for axis, stride in enumerate(layouts[-1].strides) if stride]
        out = layouts[-1].permuted(kept) if step.loop else contiguous(last.shape)
        loops, (index,) = kernel.nest(out.shape, [out])
        kernel.line(f"a{len(layouts) - 1}[{index}] = {identity(last)};")
        kernel.close(loops)
    if 0 in sizes:
        return
    # Reducing along the innermost loop goes through a local. A float32 sum gathers in float64,
    # which is at least as accurate as NumPy's pairwise sum.
    in_local = reduces and bool(sizes) and f"i{len(sizes) - 1}" not in indices[-1].split()
    is_sum = in_local and last.op.name == "sum" and last.dtype.kind != "b"
    for axis, size in enumerate(sizes):
        load(axis)
        if axis == len(sizes) - 1:
            if in_local:
                wide = "double" if is_sum and last.dtype.kind == "f" else c_type(last.dtype)
                kernel.line(f"{wide} total = {identity(last)};")
            if is_sum or not in_local:  # all loads come before all stores, so turns are independent
                clauses = " reduction(+ : total)" * is_sum + " reduction(| : failed)" * bool(guards)
                kernel.line(f"#pragma omp simd{clauses}")
        kernel.loop(axis, size)
    load(len(sizes))
    kernel.compute(step, elements, "total" if in_local else elements[-1])
    kernel.close(min(len(sizes), 1))
    if in_local:
        kernel.line(fold(last, elements[-1], "total"))
    kernel.close(len(sizes) - 1)
    if guards:
        kernel.line("if (failed) return 0;")


def _indexed(kernel: Kernel, node: Node) -> None:
    """A gather or a scatter: each moves values from or to a layout, at its index arrays."""
    how = Indexed.of(node)
    loops, indices = kernel.nest(how.lead + how.rest, how.layouts)
    selected, plain, out = how.selected(indices), indices[1], f"a{len(how.strides) + 1}"
    if node.op.overwrites:
        kernel.line(fold(node, f"{out}[{selected}]", f"a0[{plain}]"))
    else:
        kernel.line(f"{out}[{plain}] = a0[{selected}];")
    kernel.close(loops)


def _arg_extreme(kernel: Kernel, node: Node) -> None:
    """The first position of the extreme, or of a NaN, as in NumPy."""
    assert isinstance(node.op, ArgExtreme)
    (layout, out), axis = layouts_of([*node.inputs, node]), node.params["axis"]
    kind = c_type(node.inputs[0].dtype)
    others = layout.permuted([other for other in range(len(layout.shape)) if other != axis])
    loops, (start, index) = kernel.nest(node.shape, [others, out])
    kernel.line(f"{kind} best = a0[{start}];")
    kernel.line("i64 position = 0;")
    kernel.line(f"for (i64 j = 1; j < @{layout.shape[axis]} && best == best; j++) {{")
    kernel.line(f"const {kind} value = a0[{start} + {term('j', layout.strides[axis])}];")
    kernel.line(f"if (value {node.op.beats} best || value != value) best = value, position = j;")
    kernel.close(1)
    kernel.line(f"a1[{index}] = position;")
    kernel.close(loops)


def emit(step: Step) -> str:
    """Return the statements of a native step's kernel. They return 0 if a guard fails."""
    kernel, last = Kernel(step), step.nodes[-1]
    if is_product(last):
        write_product(kernel, last)
    elif call := call_of(last):
        for text in call.statements(len(step.reads + step.writes), suffix(step.reads[0].dtype)):
            kernel.line(text)
    elif isinstance(last.op, ArgExtreme):
        _arg_extreme(kernel, last)
    elif loop_shape(last) is None:
        _indexed(kernel, last)
    else:
        _fused(kernel, step)
    return str(kernel)
