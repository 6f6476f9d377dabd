"""What generated C and generated CUDA have in common: types, indices, expressions and folds.

Addresses and constant values are operands, so the steps of a Python loop share their kernels.
Sizes and strides are written as `@12`, and `listing` makes each a constant or an operand. Nothing
that a user wrote reaches the source.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Layout, Shape
from tensorad._compiler.schedule import Step, operand
from tensorad._core.node import Node
from tensorad._core.op import OPS, Op
from tensorad._ops.gather import gather, index_shape
from tensorad._ops.matmul import matmul_op
from tensorad._ops.pointwise import OPERAND_NAMES, Elementwise, copy
from tensorad._ops.reduction import ArgExtreme, Reduction, spread
from tensorad._ops.views import Update

_TYPES = {"b1": "u8", "f4": "float", "f8": "double"} | {
    f"{kind}{size}": f"{kind}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)
}
_dtype = attrgetter("dtype")
_CALL = re.compile(r"(?<!scale\{f\})(?<!fabs\{f\})(?<=[\w}])\(")


def c_type(dtype: DType) -> str:
    """Return the name of a dtype in generated code, or "" if it has none."""
    return _TYPES.get(dtype.str[1:], "")


def suffix(dtype: DType) -> str:
    """Return what the names of functions of this dtype end in."""
    return "f" if c_type(dtype) == "float" else ""


def has_form(node: Node) -> bool:
    """Whether code can be written for `node`."""
    return _has_form(node.op, node.dtype, *map(_dtype, node.inputs))


@lru_cache(maxsize=4096)
def _has_form(op: Op, result: DType, *operands: DType) -> bool:
    if not all(map(c_type, (result, *operands))):
        return False
    if isinstance(op, Elementwise):
        return op.c_expression(operands, result) is not None
    if op is matmul_op:
        return result.kind == "f"
    return op is gather or isinstance(op, Reduction | ArgExtreme | Update)


def calls_in(step: Step) -> int:
    """Return how many nodes of a step call a function that takes many instructions."""
    texts = [
        node.op.c_expression(list(map(_dtype, node.inputs)), node.dtype)
        for node in step.nodes
        if isinstance(node.op, Elementwise)
    ]
    return sum([bool(_CALL.search(text or "")) for text in texts])


def layouts_of(nodes: Sequence[Node]) -> list[Layout]:
    """Return where each value lies in its buffer."""
    return [operand(node).layout for node in nodes]


def looped_layouts(step: Step, shape: Shape) -> list[Layout]:
    """Return the layouts of what a fused step reads and then writes, as its loop meets them."""
    last, layouts = step.nodes[-1], layouts_of(step.reads + step.writes)
    if isinstance(last.op, Reduction):
        layouts[-1] = spread(shape, last.params["axes"])
    elif last.op.overwrites:
        layouts[-1] = last.params["layout"]
    return layouts


class Indexed(NamedTuple):
    """A gather or a scatter, which loops over the shape `lead` of its indices, and then `rest`."""

    lead: Shape
    rest: Shape
    layouts: list[Layout]
    """Those of the root apart from its indexed axes, of the values moved, and of each index."""
    strides: Shape
    """Those of the indexed axes."""

    @staticmethod
    def of(node: Node) -> Indexed:
        """Describe `node`."""
        layout: Layout = node.params["layout"]
        value, *arrays = node.inputs[node.op.overwrites :]
        lead, rest = index_shape(arrays), layout.shape[len(arrays) :]
        whole = Layout(lead + rest, (0,) * len(lead) + layout.strides[len(arrays) :])
        layouts = [whole, operand(value if node.op.overwrites else node).layout]
        for shape, steps, _ in layouts_of(arrays):
            layouts.append(Layout(shape + (1,) * len(rest), steps + (0,) * len(rest)))
        return Indexed(lead, rest, layouts, layout.strides[: len(arrays)])

    def selected(self, indices: Sequence[str]) -> str:
        """Return the place in the root, given the index into each of `layouts`."""
        start, _, *others = indices
        jumps = [term(f"a{n + 1}[{index}]", self.strides[n]) for n, index in enumerate(others)]
        return " + ".join([start, *jumps])


def merged(shape: Shape, layouts: Sequence[Layout]) -> list[Layout]:
    """Return `layouts` broadcast to `shape`, with no unit axis and those merged that all allow."""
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
    return [
        Layout(tuple(sizes), tuple([step[n] for step in steps]), layout.offset)
        for n, layout in enumerate(layouts)
    ]


def walk(shape: Shape, layouts: Sequence[Layout], name: str = "i") -> tuple[list[int], list[str]]:
    """Return how to loop over `layouts`, once they are `merged`.

    That is the size of each loop, and each layout's index in the counters i0, i1 and so on, or
    those of another `name`.
    """
    layouts = merged(shape, layouts)
    return list(layouts[0].shape), [
        " + ".join([term(f"{name}{a}", step) for a, step in enumerate(strides) if step]) or "0"
        for _, strides, _ in layouts
    ]


def term(counter: str, stride: int) -> str:
    """Return a counter times a stride."""
    return counter if stride == 1 else f"@{stride} * {counter}"


def _expression(
    op: Elementwise, values: Sequence[str], dtypes: Sequence[DType], result: DType
) -> str:
    template = op.c_expression(dtypes, result)
    assert template is not None
    text = template.format(f=suffix(dtypes[-1]), **dict(zip(OPERAND_NAMES, values)))
    return f"({text}) != 0" if result.kind == "b" else text


def _value(node: Node, values: Sequence[str]) -> str:
    """Return the expression for an elementwise node, given those for its inputs."""
    assert isinstance(node.op, Elementwise)
    first = node.inputs[0].dtype
    text = _expression(node.op, values, [source.dtype for source in node.inputs], node.dtype)
    if node.op.name == "power" and not node.inputs[1].shape:  # as NumPy does, which -inf can tell
        return f"{values[1]} == 0.5 ? sqrt{suffix(first)}({values[0]}) : {text}"
    if node.op is copy and first.kind == "f" and node.dtype.kind in "iu":
        # gcc 12.2 takes (double)(int)x for trunc(x), and would make -0.0 of -0.5.
        return f"trunc{suffix(first)}({text}) + 0"
    return text


def fold(node: Node, total: str, value: str) -> str:
    """Return the statement by which a reduction or an update takes `value` into `total`."""
    assert isinstance(node.op, Reduction | Update)
    if isinstance(node.op, Update) and not node.op.adds:
        return f"{total} = {value};"
    op = OPS[node.op.fold.__name__ if isinstance(node.op, Reduction) else "add"]
    assert isinstance(op, Elementwise)
    return f"{total} = {_expression(op, (total, value), [node.dtype] * 2, node.dtype)};"


def identity(node: Node) -> str:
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


class Source:
    """The body of a kernel being written. A dialect adds its loops, and may refine `value`."""

    def __init__(self) -> None:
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

    def value(self, node: Node, values: Sequence[str], fails: str | None) -> str:
        """Return the expression for an elementwise node. `fails` is a guard's condition."""
        return _value(node, values)

    def compute(
        self,
        step: Step,
        elements: Sequence[str],
        total: str,
        take: Callable[[Node, str, str], str] = fold,
    ) -> None:
        """Write one turn of a fused step, whose operands have been loaded under `names_of`.

        A guard sets `failed`. Results go to `elements`, and a reduction or an update to `total`.
        """
        names = names_of(step)
        for node in step.nodes:
            if isinstance(node.op, Elementwise):
                values, fails = [names[source] for source in node.inputs], node.op.c_fails
                if fails is not None:
                    fails = fails.format(**dict(zip(OPERAND_NAMES, values)))
                    self.line(f"failed |= {fails};")
                kind = "int" if node.dtype.kind == "b" else c_type(node.dtype)  # gcc vectorises it
                self.line(f"const {kind} {names[node]} = {self.value(node, values, fails)};")
        for node, element in zip(step.writes, elements[len(step.reads) :]):
            if isinstance(node.op, Elementwise):
                self.line(f"{element} = {names[node]};")
            else:
                self.line(take(node, total, names[node.inputs[-1]]))


def names_of(step: Step) -> Mapping[Node, str]:
    """Return the variable of each value in a fused step."""
    return {node: f"v{number}" for number, node in enumerate(step.reads + step.nodes)}
