"""Writes the CUDA kernels of a step: the division among threads around what `expressions` gives.

Neighbouring threads take neighbouring elements of the innermost loop. There are no atomics, and
the division depends on the shapes alone, so that every result repeats bit for bit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from tensorad._backend.cuda_launch import WARP
from tensorad._backend.layout import Layout
from tensorad._compiler.expressions import (
    Indexed,
    Source,
    c_type,
    fold,
    identity,
    layouts_of,
    looped_layouts,
    names_of,
    term,
    walk,
)
from tensorad._compiler.fusion import base_of, loop_shape
from tensorad._compiler.schedule import Step
from tensorad._core.node import Node
from tensorad._ops.fused.grids import pieces, power_of_two
from tensorad._ops.gather import gather
from tensorad._ops.reduction import ArgExtreme, Reduction

THREADS = 256  # as in support.cuh
MERGED = 16  # the runs that one pass of `ta_merge` joins

LARGEST_NARROW = 2**30  # up to so many elements, indices are 32-bit, which divides much faster
FEWEST_UNROLLED = 2**19  # from so many, a thread takes several, to have more loads in flight
_UNROLLED = 4
_LONGEST_UNROLLED = 16  # nodes
_ENOUGH_BLOCKS = 1024  # to fill the largest GPU
_TURNS = 8  # of one thread, before more threads are worth another fold

# Signed overflow is undefined in CUDA, so these are computed in unsigned types, which wrap.
_WRAPPING = {"add", "subtract", "multiply", "negative", "square"}


class Launch(NamedTuple):
    """One kernel of a step."""

    text: str | None
    """Its parameters and body, or None for a pass of `ta_merge`."""
    operands: Sequence[int]
    """Its pointers. They count the step's reads, its writes, and then its scratch buffers."""
    grid: tuple[int, ...]
    sizes: tuple[int, ...] = ()
    """The scalars of `ta_merge`."""


class Kernels(NamedTuple):
    """What a step launches, and the bytes of each scratch buffer that it needs meanwhile."""

    launches: list[Launch]
    scratch: list[int]


class Traits(NamedTuple):
    """What a step's kernels depend on, beyond the step."""

    is_gated: bool
    """Whether they must do nothing once a guard has failed."""
    is_in_place: bool
    """Whether a result takes the buffer of an operand."""


class _Kernel(Source):
    """A kernel being written. It takes the pointers a0, a1 and so on, and the guards' flag."""

    def __init__(self, step: Step, traits: Traits, scratch: Sequence[str] = ()) -> None:
        super().__init__()
        nodes = step.reads + step.writes
        self._types = [f"const {c_type(node.dtype)}" for node in step.reads]
        self._types += [*[c_type(node.dtype) for node in step.writes], *scratch]
        self._star = "*" if traits.is_in_place else "* __restrict__"
        self._guards = any(node.op.is_guard for node in step.nodes)
        self.may_unroll = len(step.nodes) <= _LONGEST_UNROLLED
        sizes = [prod(base_of(node).shape) for node in nodes] + [prod(_looped(step))]
        self.line(f"typedef {'int' if max(sizes) <= LARGEST_NARROW else 'i64'} I;")
        if traits.is_gated:
            self.line("if (*flag) return;")
        if self._guards:
            self.line("int failed = 0;")

    def value(self, node: Node, values: Sequence[str], fails: str | None) -> str:
        if node.dtype.kind in "iu" and node.op.name in _WRAPPING:
            values = [f"({'u64' if node.dtype.itemsize == 8 else 'u32'}){v}" for v in values]
        text = super().value(node, values, fails)
        # The kernels that follow a failed guard still run, so a bad index must not reach them.
        return text if fails is None else f"({fails}) ? 0 : ({text})"

    def counters(self, flat: str, sizes: Sequence[int], names: Sequence[str]) -> None:
        """Define the counters of a loop nest, given the number of its turn."""
        for axis, name in enumerate(names):
            inner = f" / @{prod(sizes[axis + 1 :])}" if axis < len(sizes) - 1 else ""
            self.line(f"const I {name} = {flat}{inner}{f' % @{sizes[axis]}' if axis else ''};")

    def finish(self, *grid: int) -> Launch:
        """Return the launch."""
        if self._guards:
            self.line("if (failed) *flag = 1;")
        pointers = "".join(f"{kind}{self._star} a{n}, " for n, kind in enumerate(self._types))
        return Launch(f"{pointers}int* flag) {{\n{self}\n}}", range(len(self._types)), grid)

    def each(self, count: int, turn: Callable[[], None]) -> Launch:
        """Finish a kernel that takes `turn` once for each `t` below `count`."""
        share = _UNROLLED if count >= FEWEST_UNROLLED and self.may_unroll else 1
        self.line("const auto turn = [&](const I t) {")
        turn()
        self.line("};")
        self.line(f"const I first = (I)blockIdx.x * {share * THREADS} + threadIdx.x;")
        if share == 1:
            self.line(f"if (first < @{count}) turn(first);")
        else:  # with no test between the turns, their loads can all be issued first
            turns = ", ".join(f"turn(first + {n * THREADS})" for n in range(share))
            self.line(f"if (first + {(share - 1) * THREADS} < @{count}) {turns};")
            self.line(f"else for (I t = first; t < @{count}; t += THREADS) turn(t);")
        return self.finish(pieces(count, share * THREADS))


def _looped(step: Step) -> tuple[int, ...]:
    """Return the shape that a step visits."""
    last = step.nodes[-1]
    if (shape := loop_shape(last)) is not None:
        return shape
    if isinstance(last.op, ArgExtreme):
        return last.inputs[0].shape
    return Indexed.of(last).layouts[0].shape


def _named(name: str, sizes: Sequence[int]) -> list[str]:
    return [f"{name}{axis}" for axis in range(len(sizes))]


def _may_overlap(layout: Layout) -> bool:
    """Whether two elements of a layout may be one, as in a broadcast or in sliding windows."""
    reach = 0
    for stride, size in sorted((abs(s), n) for n, s in zip(layout.shape, layout.strides) if n > 1):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _turn(kernel: _Kernel, step: Step, indices: Sequence[str], total: str | None = None) -> None:
    """Write one turn of a fused step. All loads come first, as a result may replace an operand."""
    names, elements = names_of(step), [f"a{n}[{index}]" for n, index in enumerate(indices)]
    for node, element in zip(step.reads, elements):
        kernel.line(f"const {c_type(node.dtype)} {names[node]} = {element};")
    kernel.compute(step, elements, total or elements[-1])


def _elementwise(step: Step, traits: Traits) -> Kernels:
    """Elementwise nodes, which may end in an update of a view."""
    kernel, shape = _Kernel(step, traits), _looped(step)
    layouts = looped_layouts(step, shape)
    sizes, indices = walk(shape, layouts)

    def turn() -> None:
        kernel.counters("t", sizes, _named("i", sizes))
        _turn(kernel, step, indices)

    if not _may_overlap(layouts[-1]):
        return Kernels([kernel.each(prod(shape), turn)], [])
    kernel.line(f"for (I t = 0; t < @{prod(shape)} && threadIdx.x == 0; t++) {{")
    turn()
    kernel.close(1)
    return Kernels([kernel.finish(1)], [])


class _Split(NamedTuple):
    """How `kept` results, each of `folded` terms, are divided.

    A result is shared by `lanes` threads that are `gap` apart, in each of `parts` blocks.
    """

    kept: int
    folded: int
    lanes: int
    gap: int
    parts: int

    @staticmethod
    def of(kept: int, folded: int, along_rows: bool, may_part: bool = True) -> _Split:
        """`along_rows` says that the terms of a result are adjacent in memory."""
        gap = 1 if along_rows else power_of_two(kept, 1, WARP)
        fewest = power_of_two(folded, 1, WARP) if along_rows or kept == 1 else 1
        lanes = power_of_two(pieces(folded, _TURNS), fewest, THREADS // gap)
        blocks = max(pieces(kept, THREADS // lanes), 1)
        parts = min(folded // (lanes * _TURNS), _ENOUGH_BLOCKS // blocks) if may_part else 1
        return _Split(kept, folded, lanes, gap, parts if parts > 2 else 1)

    def begin(self, kernel: _Kernel) -> None:
        """Define `k`, the number of this thread's result, and its `lane`."""
        lanes, gap = self.lanes, self.gap
        place = f"threadIdx.x / {lanes * gap} * {gap} + threadIdx.x % {gap}"
        kernel.line(f"const I k = (I)blockIdx.x * {THREADS // lanes} + {place};")
        kernel.line(f"const I lane = threadIdx.x / {gap} % {lanes};")

    def loop(self, kernel: _Kernel) -> None:
        """Begin the loop over this thread's terms, `r`."""
        step = self.parts * self.lanes
        unrolls = kernel.may_unroll and self.folded >= _UNROLLED * step
        kernel.line(f"#pragma unroll {_UNROLLED if unrolls else 1}")
        start = f"(I)blockIdx.y * {self.lanes} + lane"
        kernel.line(f"for (I r = {start}; r < @{self.folded}; r += @{step}) {{")

    def end(self, kernel: _Kernel, out: int) -> Launch:
        """Fold the `total` of the lanes by the function `both`, and store it."""
        kernel.line(f"total = ta_fold<{self.lanes}, {self.gap}>(total, both);")
        kernel.line(
            f"if (k < @{self.kept} && lane == 0) a{out}[blockIdx.y * @{self.kept} + k] = total;"
        )
        return kernel.finish(pieces(self.kept, THREADS // self.lanes), self.parts)


def _in_stages(
    step: Step, traits: Traits, split: _Split, write: Callable[[_Kernel, _Split, str | None], None]
) -> Kernels:
    """Fold in one kernel, or in two with the totals of the parts between them.

    `write(kernel, split, part)` defines `total` and `both`. `part` is a term of the second kernel.
    """
    out, dtype = len(step.reads + step.writes) - 1, step.nodes[-1].dtype
    scratch = [c_type(dtype)] * (split.parts > 1)
    first = _Kernel(step, traits, scratch)
    split.begin(first)
    write(first, split, None)
    if not scratch:
        return Kernels([split.end(first, out)], [])
    second, rest = _Kernel(step, traits, scratch), _Split.of(split.kept, split.parts, False, False)
    rest.begin(second)
    write(second, rest, f"a{out + 1}[r * @{split.kept} + k]")
    launches = [split.end(first, out + 1), rest.end(second, out)]
    return Kernels(launches, [split.parts * split.kept * dtype.itemsize])


def _reduction(step: Step, traits: Traits) -> Kernels:
    """Elementwise nodes that end in a reduction over any axes."""
    last, shape = step.nodes[-1], _looped(step)
    sizes, indices = walk(shape, looped_layouts(step, shape))
    is_kept = [name in indices[-1].split() for name in _named("i", sizes)]
    kind, folded = c_type(last.dtype), prod([shape[axis] for axis in last.params["axes"]])

    def counters(kernel: _Kernel, flat: str, kept: bool) -> None:
        axes = [axis for axis, flag in enumerate(is_kept) if flag == kept]
        kernel.counters(flat, [sizes[axis] for axis in axes], [f"i{axis}" for axis in axes])

    def write(kernel: _Kernel, split: _Split, part: str | None) -> None:
        statement = fold(last, "x", "y")
        kernel.line(f"const auto both = []({kind} x, {kind} y) {{ {statement} return x; }};")
        kernel.line(f"{kind} total = {identity(last)};")
        if not folded:
            return
        kernel.line(f"if (k < @{split.kept}) {{")
        if part is None:
            counters(kernel, "k", True)
        split.loop(kernel)
        if part is None:
            counters(kernel, "r", False)
            _turn(kernel, step, indices, "total")
        else:
            kernel.line(f"total = both(total, {part});")
        kernel.close(2)

    split = _Split.of(prod(last.shape), folded, along_rows=not any(is_kept[-1:]))
    return _in_stages(step, traits, split, write)


def _arg_extreme(step: Step, traits: Traits) -> Kernels:
    """The first position of the extreme, or of a NaN, as in NumPy. Positions are what is folded."""
    (node,) = step.nodes
    assert isinstance(node.op, ArgExtreme)
    (layout,), axis, beats = layouts_of(node.inputs), node.params["axis"], node.op.beats
    others = layout.permuted([other for other in range(len(layout.shape)) if other != axis])
    sizes, (start,) = walk(node.shape, [others])
    stride = layout.strides[axis]

    def write(kernel: _Kernel, split: _Split, part: str | None) -> None:
        kernel.line(f"const I row = k < @{split.kept} ? k : 0;")
        kernel.counters("row", sizes, _named("i", sizes))
        kernel.line("const auto both = [&](i64 i, i64 j) {")
        kernel.line(f"const auto x = a0[{start} + {term('i', stride)}];")
        kernel.line(f"const auto y = a0[{start} + {term('j', stride)}];")
        kernel.line("if (x == y || (x != x && y != y)) return i < j ? i : j;")
        kernel.line(f"return y {beats} x || y != y ? j : i;")
        kernel.line("};")
        kernel.line("i64 total = 0;")
        split.loop(kernel)
        kernel.line(f"if (k == row) total = both(total, {part or 'r'});")
        kernel.close(1)

    split = _Split.of(prod(node.shape), layout.shape[axis], along_rows=abs(stride) == 1)
    return _in_stages(step, traits, split, write)


def _indexed(step: Step, traits: Traits) -> Kernels:
    """A gather, or a scatter whose writes cannot meet."""
    (node,), kernel = step.nodes, _Kernel(step, traits)
    how = Indexed.of(node)
    sizes, indices = walk(how.lead + how.rest, how.layouts)
    selected, plain, out = how.selected(indices), indices[1], f"a{len(step.reads)}"

    def turn() -> None:
        kernel.counters("t", sizes, _named("i", sizes))
        if node.op is gather:
            kernel.line(f"{out}[{plain}] = a0[{selected}];")
        else:
            kernel.line(fold(node, f"{out}[{selected}]", f"a0[{plain}]"))

    return Kernels([kernel.each(prod(sizes), turn)], [])


def _scatter(step: Step, traits: Traits) -> Kernels:
    """Sort the writes by place. One thread then makes all those to an element, in NumPy's order."""
    (node,) = step.nodes
    how, out = Indexed.of(node), len(step.reads)
    shape, cut = how.lead + how.rest, len(how.lead)
    layouts = [layout.broadcast(shape) for layout in how.layouts]
    if _may_overlap(node.params["layout"]):
        cut = len(shape)
    count, width = prod(shape[:cut]), prod(shape[cut:])
    if count == 1:
        return _indexed(step, traits)
    leads, at = walk(shape[:cut], [layout.permuted(range(cut)) for layout in layouts])
    inner = [layout.permuted(range(cut, len(shape))) for layout in layouts[:2]]
    rests, (target, source) = walk(shape[cut:], inner, "j")
    keys, writes = _Kernel(step, traits, ["i64"]), _Kernel(step, traits, ["i64"])
    keys.may_unroll = writes.may_unroll = False
    pairs = f"a{out + 1}"

    def find_place() -> None:
        keys.counters("t", leads, _named("i", leads))
        keys.line(f"{pairs}[t] = {how.selected(at)};")
        keys.line(f"{pairs}[(i64)@{count} + t] = t;")

    def write() -> None:
        writes.line(f"const I first = t / @{width};")
        writes.line(f"const i64 place = {pairs}[first];")
        writes.line(f"if (first && {pairs}[first - 1] == place) return;")
        writes.counters(f"t % @{width}", rests, _named("j", rests))
        writes.line(f"auto total = a{out}[place + {target}];")
        writes.line(f"for (i64 s = first; s < @{count} && {pairs}[s] == place; s++) {{")
        writes.counters(f"(I){pairs}[@{count} + s]", leads, _named("i", leads))
        writes.line(fold(node, "total", f"a0[{at[1]} + {source}]"))
        writes.close(1)
        writes.line(f"a{out}[place + {target}] = total;")

    launches, (newest, spare), run = [keys.each(count, find_place)], (out + 1, out + 2), 1
    while run < count:
        launches.append(Launch(None, (newest, spare), (pieces(count, THREADS),), (count, run)))
        newest, spare, run = spare, newest, run * MERGED
    launches.append(writes.each(count * width, write)._replace(operands=[*range(out + 1), newest]))
    return Kernels(launches, [16 * count] * 2)


def emit(step: Step, traits: Traits) -> Kernels:
    """Return the kernels of a native step. A guard that fails sets the flag."""
    last = step.nodes[-1]
    if isinstance(last.op, Reduction):
        return _reduction(step, traits) if prod(last.shape) else Kernels([], [])
    if 0 in _looped(step):
        return Kernels([], [])
    if isinstance(last.op, ArgExtreme):
        return _arg_extreme(step, traits)
    if loop_shape(last) is not None:
        return _elementwise(step, traits)
    return _indexed(step, traits) if last.op is gather else _scatter(step, traits)
