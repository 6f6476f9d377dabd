"""Writes the call for a matrix product: to `kernels/cpu/matmul.c`, or to BLAS if it is huge."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from tensorad._backend.layout import Layout, Shape
from tensorad._compiler.expressions import Source, c_type, layouts_of, suffix, term
from tensorad._compiler.product_sums import matmul_sum
from tensorad._core.node import Node
from tensorad._ops.matmul import matmul_op

# A product of more multiplications than this goes to BLAS; docs/performance.md has the method.
LARGEST_OWN_PRODUCT = 2_000_000_000
SHORTEST_BLAS_SIDE = 128  # on a thinner product ours is as fast, however long it is

_STACK_AXES = 2  # how many `ta_matmul_stack` takes


def is_product(node: Node) -> bool:
    """Whether `write_product` writes the kernel of `node`."""
    return node.op is matmul_op or node.op is matmul_sum


def _numbers(*values: int) -> str:
    return ", ".join(f"@{value}" for value in values)


def _blas_form(rows: int, columns: int, row: int, column: int) -> str | None:
    """Return how BLAS is told a matrix's strides, or None if it cannot be."""
    if max(rows, columns, row, column) >= 2**31:
        return None
    if column == 1 and row >= columns:
        return f"'N', @{row}"
    return f"'T', @{column}" if row == 1 and column >= rows else None


def _stack_axes(layouts: Sequence[Layout]) -> list[list[int]]:
    """Return the size and then each layout's stride, for a stack's axes, merged if possible."""
    shape = layouts[-1].shape[:-2]
    stacks = [layout.permuted(range(len(layout.shape) - 2)).broadcast(shape) for layout in layouts]
    axes: list[list[int]] = []
    for size, *strides in zip(shape, *[stack.strides for stack in stacks]):
        if size == 1:
            continue
        if axes and axes[-1][1:] == [size * stride for stride in strides]:
            size *= axes.pop()[0]
        axes.append([size, *strides])
    return axes


def _factors(node: Node) -> tuple[Shape, Shape, Shape]:
    """Return m, n and k, and the strides of an a of m by k and of a b of k by n."""
    a, b = layouts_of(node.inputs[:2])
    b_steps = b.strides[-2:][:: -1 if node.params["transposed"] else 1]
    return (*node.shape[-2:], a.shape[-1]), a.strides[-2:], b_steps


def _write_sum(kernel: Source, node: Node) -> None:
    sizes, a_steps, b_steps = _factors(node)
    terms, has_start = divmod(len(node.inputs), 2)
    for side, name in enumerate(("left", "right")):
        pointers = ", ".join(f"a{2 * at + side}" for at in range(terms))
        kernel.line(f"const {c_type(node.dtype)} *const {name}[] = {{{pointers}}};")
    start = f"a{2 * terms}" if has_start else "0"
    factors = f"left, {_numbers(*a_steps)}, right, {_numbers(*b_steps)}"
    arguments = f"{terms}, {_numbers(*sizes)}, {factors}, {start}, a{len(node.inputs)}"
    kernel.line(f"ta_matmul_sum{suffix(node.dtype)}({arguments});")


def _write_stack(kernel: Source, node: Node) -> None:
    (m, n, k), a_steps, b_steps = _factors(node)
    blas_forms = _blas_form(m, k, *a_steps), _blas_form(k, n, *b_steps)
    is_huge = m * n * k > LARGEST_OWN_PRODUCT and min(m, n, k) >= SHORTEST_BLAS_SIDE
    uses_blas = is_huge and all(blas_forms)

    axes = _stack_axes(layouts_of([*node.inputs, node]))
    looped = axes if uses_blas else axes[:-_STACK_AXES]
    pointers = ["a0", "a1", "a2"]
    for axis, (size, *strides) in enumerate(looped):
        kernel.line(f"for (i64 i{axis} = 0; i{axis} < @{size}; i{axis}++) {{")
        pointers = [f"{at} + {term(f'i{axis}', stride)}" for at, stride in zip(pointers, strides)]
    name = "ta_matmul"
    sizes: Shape = (m, n, k)
    if stacked := axes[len(looped) :]:
        counts, a_stack, b_stack, _ = zip(*[[1, 0, 0, 0], *stacked][-_STACK_AXES:])
        name, sizes = "ta_matmul_stack", counts + sizes
        a_steps, b_steps = a_stack + a_steps, b_stack + b_steps
    forms = blas_forms if uses_blas else (_numbers(*a_steps), _numbers(*b_steps))
    left, right, out = pointers
    arguments = f"{_numbers(*sizes)}, {left}, {forms[0]}, {right}, {forms[1]}, {out}"
    kernel.line(f"{'ta_blas' if uses_blas else name}{suffix(node.dtype)}({arguments});")
    kernel.close(len(looped))


def write_product(kernel: Source, node: Node) -> None:
    """Write a product's kernel, in which the inputs and then the result are a0, a1 and so on."""
    if prod(node.shape):
        (_write_sum if node.op is matmul_sum else _write_stack)(kernel, node)
