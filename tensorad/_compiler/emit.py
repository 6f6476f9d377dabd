"""Writes the C kernel of a step.

Addresses and constant values are operands, so the steps of a Python loop share their kernels.
Sizes and strides are written as `@12`, and `listing` makes each a constant or an operand. Nothing
that a user wrote reaches the source.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import attrgetter

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Layout, Shape
from tensorad._compiler.fusion import loop_shape
from tensorad._compiler.schedule import Step, operand
from tensorad._core.node import Node
from tensorad._core.op import OPS, Op
from tensorad._ops.gather import gather, index_shape
from tensorad._ops.matmul import matmul_op
from tensorad._ops.pointwise import OPERAND_NAMES, Elementwise, copy
from tensorad._ops.reduction import ArgExtreme, Reduction, spread
from tensorad._ops.views import Update

# A product of more multiplications than this goes to BLAS; docs/performance.md has the method.
LARGEST_OWN_PRODUCT = 1_000_000

_TYPES = {"b1": "u8", "f4": "float", "f8": "double"} | {
    f"{kind}{size}": f"{kind}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)
}
_dtype = attrgetter("dtype")


def _type(dtype: DType) -> str:
    return _TYPES.get(dtype.str[1:], "")


def _suffix(dtype: DType) -> str:
    return "f" if _type(dtype) == "float" else ""


def has_native_form(node: Node) -> bool:
    """Whether there is a C kernel for `node`."""
    return node.backend is CPU and _has_form(node.op, node.dtype, *map(_dtype, node.inputs))


@lru_cache(maxsize=4096)
def _has_form(op: Op, result: DType, *operands: DType) -> bool:
    if not all(map(_type, (result, *operands))):
        return False
    if isinstance(op, Elementwise):
        return op.c_expression(operands, result) is not None
    if op is matmul_op:
        return result.kind == "f"
    return op is gather or isinstance(op, Reduction | ArgExtreme | Update)


class Kernel:
    """The body of a C function being written.

    What the step reads and then what it writes are the pointers a0, a1 and so on. Each points at
    the first element of its view, or of the part that a gather or an update selects.
    """

    def __init__(self, step: Step) -> None:
        self._lines: list[str] = []
        self._depth = 1
        for number, node in enumerate(step.reads + step.writes):
            self.line(f"{_type(node.dtype)} *a{number} = ta_operand(row, arrays, {number});")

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

    def loop(self, axis: int, size: int) -> None:
        """Begin a loop."""
        self.line(f"for (i64 i{axis} = 0; i{axis} < @{size}; i{axis}++) {{")

    def nest(self, shape: Shape, layouts: Sequence[Layout]) -> tuple[int, list[str]]:
        """Begin the loops of `_walk`. Return their number, for `close`, and each index."""
        sizes, indices = _walk(shape, layouts)
        for axis, size in enumerate(sizes):
            self.loop(axis, size)
        return len(sizes), indices


def _layouts(nodes: Sequence[Node]) -> list[Layout]:
    return [operand(node).layout for node in nodes]


def _walk(shape: Shape, layouts: Sequence[Layout]) -> tuple[list[int], list[str]]:
    """Return how to loop over `layouts`, broadcast to `shape`.

    That is the size of each loop, with the axes merged that all layouts allow, and each layout's
    index in the counters i0, i1 and so on.
    """
    layouts = [layout.broadcast(shape) for layout in layouts]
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
    return sizes, [
        " + ".join([_term(f"i{a}", step[n]) for a, step in enumerate(steps) if step[n]]) or "0"
        for n in range(len(layouts))
    ]


def _term(counter: str, stride: int) -> str:
    return counter if stride == 1 else f"@{stride} * {counter}"


def _expression(
    op: Elementwise, values: Sequence[str], dtypes: Sequence[DType], result: DType
) -> str:
    template = op.c_expression(dtypes, result)
    assert template is not None
    text = template.format(f=_suffix(dtypes[-1]), **dict(zip(OPERAND_NAMES, values)))
    return f"({text}) != 0" if result.kind == "b" else text


def _value(node: Node, values: Sequence[str]) -> str:
    """Return the expression for an elementwise node, given those for its inputs."""
    assert isinstance(node.op, Elementwise)
    first = node.inputs[0].dtype
    text = _expression(node.op, values, [source.dtype for source in node.inputs], node.dtype)
    if node.op.name == "power" and not node.inputs[1].shape:  # as NumPy does, which -inf can tell
        return f"{values[1]} == 0.5 ? sqrt{_suffix(first)}({values[0]}) : {text}"
    if node.op is copy and first.kind == "f" and node.dtype.kind in "iu":
        # gcc 12.2 takes (double)(int)x for trunc(x), and would make -0.0 of -0.5.
        return f"trunc{_suffix(first)}({text}) + 0"
    return text


def _fold(node: Node, total: str, value: str) -> str:
    """Return the statement by which a reduction or an update takes `value` into `total`."""
    assert isinstance(node.op, Reduction | Update)
    if isinstance(node.op, Update) and not node.op.adds:
        return f"{total} = {value};"
    op = OPS[node.op.fold.__name__ if isinstance(node.op, Reduction) else "add"]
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
    """Elementwise nodes in one loop nest, which may end in a reduction or an update of a view."""
    last = step.nodes[-1]
    shape = loop_shape(last)
    assert shape is not None
    reduces = isinstance(last.op, Reduction)
    layouts = _layouts(step.reads + step.writes)
    if reduces:
        layouts[-1] = spread(shape, last.params["axes"])
    elif last.op.overwrites:
        layouts[-1] = last.params["layout"]
    sizes, indices = _walk(shape, layouts)
    elements = [f"a{number}[{index}]" for number, index in enumerate(indices)]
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
        start = f"a{len(layouts) - 1}[i] = {_identity(last)};"
        kernel.line(f"for (i64 i = 0; i < @{prod(last.shape)}; i++) {start}")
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
            kind = "int" if node.dtype.kind == "b" else _type(node.dtype)  # gcc vectorises this
            kernel.line(f"const {kind} {names[node]} = {_value(node, values)};")
    for node, element in zip(step.writes, elements[len(step.reads) :]):
        if isinstance(node.op, Elementwise):
            kernel.line(f"{element} = {names[node]};")
        else:
            kernel.line(_fold(node, "total" if in_local else element, names[node.inputs[-1]]))
    kernel.close(min(len(sizes), 1))
    if in_local:
        kernel.line(_fold(last, elements[-1], "total"))
    kernel.close(len(sizes) - 1)
    if guards:
        kernel.line("if (failed) return 0;")


def _indexed(kernel: Kernel, node: Node) -> None:
    """A gather or a scatter: each moves values from or to a layout, at its index arrays."""
    layout: Layout = node.params["layout"]
    value, *arrays = node.inputs[node.op.overwrites :]
    lead, rest = index_shape(arrays), layout.shape[len(arrays) :]
    whole = Layout(lead + rest, (0,) * len(lead) + layout.strides[len(arrays) :])
    layouts = [whole, operand(value if node.op.overwrites else node).layout]
    for shape, steps, _ in _layouts(arrays):
        layouts.append(Layout(shape + (1,) * len(rest), steps + (0,) * len(rest)))
    loops, (start, plain, *indices) = kernel.nest(lead + rest, layouts)
    jumps = [_term(f"a{n + 1}[{index}]", layout.strides[n]) for n, index in enumerate(indices)]
    selected, out = " + ".join([start, *jumps]), f"a{len(arrays) + 1}"
    if node.op.overwrites:
        kernel.line(_fold(node, f"{out}[{selected}]", f"a0[{plain}]"))
    else:
        kernel.line(f"{out}[{plain}] = a0[{selected}];")
    kernel.close(loops)


def _arg_extreme(kernel: Kernel, node: Node) -> None:
    """The first position of the extreme, or of a NaN, as in NumPy."""
    assert isinstance(node.op, ArgExtreme)
    (layout, out), axis = _layouts([*node.inputs, node]), node.params["axis"]
    kind = _type(node.inputs[0].dtype)
    others = layout.permuted([other for other in range(len(layout.shape)) if other != axis])
    loops, (start, index) = kernel.nest(node.shape, [others, out])
    kernel.line(f"{kind} best = a0[{start}];")
    kernel.line("i64 position = 0;")
    kernel.line(f"for (i64 j = 1; j < @{layout.shape[axis]} && best == best; j++) {{")
    kernel.line(f"const {kind} value = a0[{start} + {_term('j', layout.strides[axis])}];")
    kernel.line(f"if (value {node.op.beats} best || value != value) best = value, position = j;")
    kernel.close(1)
    kernel.line(f"a1[{index}] = position;")
    kernel.close(loops)


def _blas_form(rows: int, columns: int, row: int, column: int) -> str | None:
    """Return how BLAS is told a matrix's strides, or None if it cannot be."""
    if max(rows, columns, row, column) >= 2**31:
        return None
    if column == 1 and row >= columns:
        return f"'N', @{row}"
    return f"'T', @{column}" if row == 1 and column >= rows else None


def _product(kernel: Kernel, node: Node) -> None:
    """A stack of matrix products."""
    a, b, _ = layouts = _layouts([*node.inputs, node])
    (m, n), k = node.shape[-2:], a.shape[-1]
    a_steps, b_steps = a.strides[-2:], b.strides[-2:]
    if node.params["transposed"]:
        b_steps = b_steps[::-1]
    stacks = [layout.permuted(range(len(layout.shape) - 2)) for layout in layouts]
    loops, indices = kernel.nest(node.shape[:-2], stacks)
    left, right, out = [f"a{n}" if at == "0" else f"a{n} + {at}" for n, at in enumerate(indices)]
    name, forms = "ta_blas", [_blas_form(m, k, *a_steps), _blas_form(k, n, *b_steps)]
    if m * n * k <= LARGEST_OWN_PRODUCT or not all(forms):
        name, forms = "ta_matmul", [f"@{row}, @{column}" for row, column in (a_steps, b_steps)]
    arguments = f"@{m}, @{n}, @{k}, {left}, {forms[0]}, {right}, {forms[1]}, {out}"
    kernel.line(f"{name}{_suffix(node.dtype)}({arguments});")
    kernel.close(loops)


def emit(step: Step) -> str:
    """Return the statements of a native step's kernel. They return 0 if a guard fails."""
    kernel, last = Kernel(step), step.nodes[-1]
    if last.op is matmul_op:
        _product(kernel, last)
    elif isinstance(last.op, ArgExtreme):
        _arg_extreme(kernel, last)
    elif loop_shape(last) is None:
        _indexed(kernel, last)
    else:
        _fused(kernel, step)
    return str(kernel)
