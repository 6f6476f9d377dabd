"""Writes the C kernel of a step.

Shapes and strides are constants in the source. Addresses and constant values are operands, so the
steps of a Python loop share their kernels. Nothing that a user wrote reaches the source.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Layout, Shape
from tensorad._compiler.schedule import Operand, Step, loop_shape, operand
from tensorad._core.node import Node
from tensorad._core.op import OPS
from tensorad._ops.gather import gather, index_shape
from tensorad._ops.matmul import matmul_op
from tensorad._ops.pointwise import OPERAND_NAMES, Elementwise
from tensorad._ops.reduction import ArgExtreme, Reduction, spread
from tensorad._ops.views import Update

# A product of more multiplications than this goes to BLAS; docs/performance.md has the method.
LARGEST_OWN_PRODUCT = 1_000_000

_TYPES = {"b1": "u8", "f4": "float", "f8": "double"} | {
    f"{kind}{size}": f"{kind}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)
}


def _type(dtype: DType) -> str:
    return _TYPES.get(dtype.str[1:], "")


def _suffix(dtype: DType) -> str:
    return "f" if _type(dtype) == "float" else ""


def has_native_form(node: Node) -> bool:
    """Whether there is a C kernel for `node`."""
    op = node.op
    if not all(n.backend is CPU and _type(n.dtype) for n in (node, *node.inputs)):
        return False
    if isinstance(op, Elementwise):
        return op.c_expression([source.dtype for source in node.inputs], node.dtype) is not None
    if op is matmul_op:
        return node.dtype.kind == "f"
    return op is gather or isinstance(op, Reduction | ArgExtreme | Update)


class Kernel:
    """The body of a C function being written, and the operands that it takes in `p`."""

    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self._lines: list[str] = []
        self._depth = 1

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def line(self, text: str) -> None:
        """Add a line, indented by the braces around it."""
        self._depth -= text.startswith("}")
        self._lines.append("    " * self._depth + text)
        self._depth += text.endswith("{")

    def close(self, loops: int) -> None:
        """End that many loops."""
        for _ in range(loops):
            self.line("}")

    def pointer(self, node: Node, layout: Layout) -> str:
        """Declare a pointer to where `layout` starts in the buffer of `node`. Return its name."""
        number, kind = len(self.operands), _type(node.dtype)
        self.operands.append(Operand(node, layout))
        self.line(f"{kind} *a{number} = ({kind} *)p[{number}];")
        return f"a{number}"

    def loop(self, axis: int, size: int) -> None:
        """Begin a loop."""
        self.line(f"for (i64 i{axis} = 0; i{axis} < {size}; i{axis}++) {{")

    def walk(
        self, shape: Shape, operands: Sequence[Operand]
    ) -> tuple[list[int], list[str], list[str]]:
        """Declare the operands, broadcast to `shape`, and return how to loop over them.

        That is the size of each loop, with the axes merged that all operands allow, and each
        operand's pointer and its index in the counters i0, i1 and so on.
        """
        layouts = [layout.broadcast(shape) for _, layout in operands]
        sizes: list[int] = []
        steps: list[list[int]] = []
        for axis, size in enumerate(shape):
            strides = [layout.strides[axis] for layout in layouts]
            if size == 1:
                continue
            if steps and steps[-1] == [size * stride for stride in strides]:
                size *= sizes.pop()
                steps.pop()
            sizes.append(size)
            steps.append(strides)
        indices = [
            " + ".join([_term(f"i{a}", step[n]) for a, step in enumerate(steps) if step[n]]) or "0"
            for n in range(len(operands))
        ]
        return sizes, [self.pointer(*pair) for pair in operands], indices

    def nest(self, shape: Shape, operands: Sequence[Operand]) -> tuple[int, list[str], list[str]]:
        """Like `walk`, but begin the loops too, and return their number for `close`."""
        sizes, pointers, indices = self.walk(shape, operands)
        for axis, size in enumerate(sizes):
            self.loop(axis, size)
        return len(sizes), pointers, indices


def _term(counter: str, stride: int) -> str:
    return counter if stride == 1 else f"{stride} * {counter}"


def _expression(
    op: Elementwise, values: Sequence[str], dtypes: Sequence[DType], result: DType
) -> str:
    template = op.c_expression(dtypes, result)
    assert template is not None
    text = template.format(f=_suffix(dtypes[-1]), **dict(zip(OPERAND_NAMES, values)))
    return f"({text}) != 0" if result.kind == "b" else text


def _fold(node: Node, total: str, value: str) -> str:
    assert isinstance(node.op, Reduction)
    op = OPS[node.op.fold.__name__]
    assert isinstance(op, Elementwise)
    return f"{total} = {_expression(op, (total, value), [node.dtype] * 2, node.dtype)};"


def _identity(node: Node) -> str:
    """Return the value that a reduction starts from."""
    assert isinstance(node.op, Reduction)
    if node.op.fold.identity is not None:
        return str(node.op.fold.identity)
    is_max, kind, bits = node.op.name == "max", node.dtype.kind, 8 * node.dtype.itemsize
    if kind == "f":
        return "-__builtin_inf()" if is_max else "__builtin_inf()"
    if kind == "i":
        return f"{'~' * is_max}{2 ** (bits - 1) - 1}LL"
    return "0" if is_max else "1" if kind == "b" else f"{2**bits - 1}ULL"


def _fused(kernel: Kernel, step: Step) -> None:
    """Elementwise nodes in one loop nest, which may end in a reduction."""
    last = step.nodes[-1]
    shape = loop_shape(last)
    assert shape is not None
    reduces = isinstance(last.op, Reduction)
    operands = [operand(node) for node in step.reads + step.writes]
    if reduces:
        operands[-1] = Operand(last, spread(shape, last.params["axes"]))
    sizes, pointers, indices = kernel.walk(shape, operands)
    elements = [f"{pointer}[{index}]" for pointer, index in zip(pointers, indices)]
    names = {node: f"v{number}" for number, node in enumerate(step.reads + step.nodes)}
    unread = dict(zip(step.reads, zip(elements, indices)))
    guards = [node for node in step.nodes if node.op.is_guard]

    def load(depth: int) -> None:
        """Load the operands that the loops from `depth` inwards do not move."""
        for node, (element, index) in list(unread.items()):
            if not any(f"i{axis}" in index.split() for axis in range(depth, len(sizes))):
                kernel.line(f"const {_type(node.dtype)} {names[node]} = {element};")
                del unread[node]

    if guards:
        kernel.line("int failed = 0;")
    if reduces:
        kernel.line(
            f"for (i64 i = 0; i < {prod(last.shape)}; i++) {pointers[-1]}[i] = {_identity(last)};"
        )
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
                wide = "double" if is_sum and last.dtype.kind == "f" else _type(last.dtype)
                kernel.line(f"{wide} total = {_identity(last)};")
            if is_sum or not in_local:  # all loads come before all stores, so turns are independent
                clauses = " reduction(+ : total)" * is_sum + " reduction(| : failed)" * bool(guards)
                kernel.line(f"#pragma omp simd{clauses}")
        kernel.loop(axis, size)
    load(len(sizes))
    for node in step.nodes:
        if isinstance(node.op, Elementwise):
            values = [names[source] for source in node.inputs]
            if node.op.c_fails is not None:
                kernel.line(
                    f"failed |= {node.op.c_fails.format(**dict(zip(OPERAND_NAMES, values)))};"
                )
            text = _expression(
                node.op, values, [source.dtype for source in node.inputs], node.dtype
            )
            kind = "int" if node.dtype.kind == "b" else _type(node.dtype)  # gcc vectorises this
            kernel.line(f"const {kind} {names[node]} = {text};")
    for node, element in zip(step.writes, elements[len(step.reads) :]):
        if isinstance(node.op, Elementwise):
            kernel.line(f"{element} = {names[node]};")
        else:
            kernel.line(_fold(node, "total" if in_local else element, names[node.inputs[0]]))
    kernel.close(min(len(sizes), 1))
    if in_local:
        kernel.line(_fold(last, elements[-1], "total"))
    kernel.close(len(sizes) - 1)
    if guards:
        kernel.line("if (failed) return 1;")


def _indexed(kernel: Kernel, node: Node) -> None:
    """A gather, a scatter, or an update of a view: each moves values to or from a layout."""
    layout: Layout = node.params["layout"]
    is_update = isinstance(node.op, Update)
    arrays = node.inputs[2 if is_update else 1 :]
    root = operand(node if is_update else node.inputs[0])
    lead, rest = index_shape(arrays), layout.shape[len(arrays) :]
    strides = (0,) * len(lead) + layout.strides[len(arrays) :]
    operands = [
        Operand(root.node, Layout(lead + rest, strides, root.layout.offset + layout.offset)),
        operand(node.inputs[1] if is_update else node),
    ]
    for base, (shape, steps, offset) in map(operand, arrays):
        operands.append(
            Operand(base, Layout(shape + (1,) * len(rest), steps + (0,) * len(rest), offset))
        )
    loops, pointers, indices = kernel.nest(lead + rest, operands)
    jumps = [_term(f"{p}[{i}]", s) for p, i, s in zip(pointers[2:], indices[2:], layout.strides)]
    selected, plain = (
        f"{pointers[0]}[{' + '.join([indices[0], *jumps])}]",
        f"{pointers[1]}[{indices[1]}]",
    )
    if isinstance(node.op, Update):
        kernel.line(f"{selected} {'+=' if node.op.adds else '='} {plain};")
    else:
        kernel.line(f"{plain} = {selected};")
    kernel.close(loops)


def _arg_extreme(kernel: Kernel, node: Node) -> None:
    """The first position of the extreme, or of a NaN, as in NumPy."""
    assert isinstance(node.op, ArgExtreme)
    (base, layout), axis = operand(node.inputs[0]), node.params["axis"]
    others = layout.permuted([other for other in range(len(layout.shape)) if other != axis])
    loops, (x, out), (row, index) = kernel.nest(node.shape, [Operand(base, others), operand(node)])
    kernel.line(f"{_type(base.dtype)} best = {x}[{row}];")
    kernel.line("i64 position = 0;")
    kernel.line(f"for (i64 j = 1; j < {layout.shape[axis]} && best == best; j++) {{")
    kernel.line(
        f"const {_type(base.dtype)} value = {x}[{row} + {_term('j', layout.strides[axis])}];"
    )
    kernel.line(f"if (value {node.op.beats} best || value != value) best = value, position = j;")
    kernel.close(1)
    kernel.line(f"{out}[{index}] = position;")
    kernel.close(loops)


def _blas_form(rows: int, columns: int, row: int, column: int) -> str | None:
    """Return how BLAS is told a matrix's strides, or None if it cannot be."""
    if max(rows, columns, row, column) >= 2**31:
        return None
    if column == 1 and row >= columns:
        return f"'N', {row}"
    return f"'T', {column}" if row == 1 and column >= rows else None


def _product(kernel: Kernel, node: Node) -> None:
    """A stack of matrix products."""
    a, b, c = map(operand, (*node.inputs, node))
    (m, n), k = node.shape[-2:], a.layout.shape[-1]
    a_steps, b_steps = a.layout.strides[-2:], b.layout.strides[-2:]
    if node.params["transposed"]:
        b_steps = b_steps[::-1]
    stacks = [Operand(base, at.permuted(range(len(at.shape) - 2))) for base, at in (a, b, c)]
    loops, pointers, indices = kernel.nest(node.shape[:-2], stacks)
    left, right, out = [
        p if index == "0" else f"{p} + {index}" for p, index in zip(pointers, indices)
    ]
    forms = _blas_form(m, k, *a_steps), _blas_form(k, n, *b_steps)
    if m * n * k > LARGEST_OWN_PRODUCT and all(forms):
        name, (a_form, b_form) = "ta_blas", forms
    else:
        name, (a_form, b_form) = (
            "ta_matmul",
            [f"{row}, {column}" for row, column in (a_steps, b_steps)],
        )
    kernel.line(
        f"{name}{_suffix(node.dtype)}({m}, {n}, {k}, {left}, {a_form}, {right}, {b_form}, {out});"
    )
    kernel.close(loops)


def emit(step: Step) -> Kernel:
    """Return the kernel of a native step."""
    kernel, last = Kernel(), step.nodes[-1]
    if last.op is matmul_op:
        _product(kernel, last)
    elif isinstance(last.op, ArgExtreme):
        _arg_extreme(kernel, last)
    elif last.op is gather or isinstance(last.op, Update):
        _indexed(kernel, last)
    else:
        _fused(kernel, step)
    kernel.line("return 0;")
    return kernel
