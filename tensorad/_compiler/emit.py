"""Writes the C kernel of a step: the loops around what `expressions` gives."""

from __future__ import annotations

from tensorad._backend.cpu import CPU
from tensorad._compiler.calls import call_of
from tensorad._compiler.expressions import (
    Indexed,
    c_type,
    fold,
    has_form,
    layouts_of,
    suffix,
    term,
)
from tensorad._compiler.fusion import loop_shape
from tensorad._compiler.loops import Kernel, write_fused
from tensorad._compiler.product_sums import matmul_sum
from tensorad._compiler.products import is_product, write_product
from tensorad._compiler.schedule import Step
from tensorad._core.node import Node
from tensorad._ops.reduction import ArgExtreme


def has_native_form(node: Node) -> bool:
    """Whether there is a C kernel for `node`."""
    return node.backend is CPU and (has_form(node) or node.op is matmul_sum or bool(call_of(node)))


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
        write_fused(kernel, step)
    return str(kernel)
