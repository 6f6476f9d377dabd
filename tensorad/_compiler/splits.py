"""The ways to divide one step's loop, so that each part is the same step on fewer rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from tensorad._backend.layout import Layout, Shape
from tensorad._compiler.expressions import calls_in, layouts_of, looped_layouts, merged
from tensorad._compiler.fusion import base_of, loop_shape
from tensorad._compiler.loops import LONGEST_FOLD
from tensorad._compiler.schedule import Step
from tensorad._core.node import Node
from tensorad._ops.matmul import matmul_op
from tensorad._ops.reduction import Reduction
from tensorad._ops.views import view

ENOUGH_PARTS = 8

_SHORTEST_RUN = 64  # adjacent elements in a part; fewer would share cache lines and split vectors
_FEWEST_FOLDED = 32  # values for each element of a partial result
_LARGEST_WEIGHT = 128 << 10  # bytes; every part reads a product's undivided operand again
_FEWEST_ROWS = 64  # of a product's part, to repay the packing of that operand
_TILE_ROWS = 4  # a short product needs no more, unless it must transpose that operand
_SMALL_PRODUCT = 2_000_000  # multiplications; left whole, it would not keep many threads busy

_CALL_WORK = 10


class Split(NamedTuple):
    """A step's loop, and the axis along which it can be divided."""

    layouts: list[Layout]
    """Those of the step's reads and then its writes, all in the shape of the loop."""
    axis: int
    most_parts: int

    @property
    def rows(self) -> int:
        """The size of the axis."""
        return self.layouts[0].shape[self.axis]

    @property
    def is_folded(self) -> bool:
        """Whether the last result folds the axis, so that each part has a partial one."""
        return not self.layouts[-1].strides[self.axis]

    def follows_rows(self, number: int, node: Node) -> bool:
        """Whether turn i along the axis touches only the i-th of `rows` equal runs of a buffer."""
        shape, strides, offset = self.layouts[number]
        spans = [(size - 1) * stride for size, stride in zip(shape, strides)]
        del spans[self.axis]
        low, high = offset + sum(min(s, 0) for s in spans), offset + sum(max(s, 0) for s in spans)
        stride = strides[self.axis]
        return stride * self.rows == prod(base_of(node).shape) and 0 <= low <= high < stride


def turns(step: Step) -> int:
    """Return how many elements a step's loop visits, or else how many it writes."""
    shape = loop_shape(step.nodes[-1])
    return prod(step.writes[0].shape if shape is None else shape)


def work(step: Step) -> int:
    """Return the rough cost of a loop or a product, in loads, stores and arithmetic on elements."""
    if step.nodes[-1].op is matmul_op:
        return turns(step) * (step.reads[0].shape[-1] + 2)
    each = len(step.nodes) + sum([bool(node.shape) for node in step.reads + step.writes])
    return turns(step) * (each + _CALL_WORK * calls_in(step))


def splits(step: Step) -> list[Split]:
    """Return the ways to divide a native step, the best first."""
    last = step.nodes[-1]
    if not turns(step):
        return []
    if last.op is matmul_op:
        return list(_of_product(last))
    if (shape := loop_shape(last)) is None:
        return []
    layouts = merged(shape, looped_layouts(step, shape))
    sizes, found = layouts[0].shape, []
    for axis, size in enumerate(sizes):
        most = min(size, prod(sizes[axis:]) // _SHORTEST_RUN) if axis else size
        if any(0 < abs(each.strides[axis]) < abs(each.strides[-1]) for each in layouts):
            most = min(most, size // _SHORTEST_RUN)  # an operand is transposed
        if is_folded := not layouts[-1].strides[axis]:
            most = min(most, prod(sizes) // prod(last.shape) // _FEWEST_FOLDED)
        is_long = is_folded and size > LONGEST_FOLD and axis < len(sizes) - 1
        if most > 1 and (not is_folded or isinstance(last.op, Reduction)):
            found.append(((not is_long, -min(most, ENOUGH_PARTS)), Split(layouts, axis, most)))
    return [split for _, split in sorted(found, key=lambda pair: pair[0])]


def _of_product(node: Node) -> Iterator[Split]:
    """A product loops over its stack, m, n and k. It divides along the first of these, or k."""
    a, b, out = layouts_of([*node.inputs, node])
    *stack, m, n = node.shape
    k, shape = a.shape[-1], (*node.shape, a.shape[-1])
    if not k:
        return
    b_steps = b.strides[-2:] if node.params["transposed"] else b.strides[:-3:-1]
    inner = [(a.strides[-2], 0, a.strides[-1]), (0, *b_steps), (*out.strides[-2:], 0)]
    layouts = [
        Layout(shape, each.broadcast((*stack, *each.shape[-2:])).strides[:-2] + steps, each.offset)
        for each, steps in zip((a, b, out), inner)
    ]
    if prod(stack) > 1:
        axis = next(axis for axis, size in enumerate(stack) if size > 1)
        choices = [(axis, stack[axis])]
    else:
        choices = [(len(shape) - 1, min(k // _FEWEST_ROWS, k * (m + n) // (2 * m * n)))]
        if n * k * node.dtype.itemsize <= _LARGEST_WEIGHT:
            is_read_in_place = b_steps[0] == 1 and m < ENOUGH_PARTS // 2 * _FEWEST_ROWS
            rows = _TILE_ROWS if is_read_in_place else _FEWEST_ROWS
            choices.insert(m < k, (len(stack), m // rows))
    fewest = ENOUGH_PARTS // 2 if prod(shape) <= _SMALL_PRODUCT else 2 * ENOUGH_PARTS
    yield from (Split(layouts, axis, most) for axis, most in choices if most >= fewest)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def piece(step: Step, layouts: Sequence[Layout], axis: int, rows: int) -> Step:
    """Return a step whose kernel does `rows` turns along an axis of these layouts."""
    shape, last = _resized(layouts[0].shape, axis, rows), step.nodes[-1]
    if last.op is not matmul_op:
        loop = tuple([Layout(shape, layout.strides) for layout in layouts])
        return Step(step.nodes, True, step.reads, step.writes, loop=loop)
    *stack, m, n, k = range(len(shape))
    b_axes = (n, k) if last.params["transposed"] else (k, n)
    operands = []
    for source, layout, axes in zip(step.reads, layouts, [(m, k), b_axes]):
        part = Layout(shape, layout.strides).permuted((*stack, *axes))
        params = {"layout": part}
        operands.append(
            Node(view, (base_of(source),), params, part.shape, last.dtype, last.backend)
        )
    node = Node(matmul_op, tuple(operands), last.params, shape[:-1], last.dtype, last.backend)
    return Step([node], True, operands, [node])
