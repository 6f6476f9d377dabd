"""Which inputs each output depends on, from the structure of a sweep.

The sweep is linear in its tangents, so the pattern is how elements flow through its ops. Every
forward rule, a user's too, thus gives its op's pattern. No floating value is ever looked at: a
factor that happens to be zero counts as any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from tensorad._autodiff.graph import Graph, spec_of
from tensorad._autodiff.jacobians import places_of
from tensorad._autodiff.reverse import zeros_for
from tensorad._autodiff.unions import EMPTY, Sets, Unions
from tensorad._backend.cpu import CPU
from tensorad._backend.layout import Layout, Shape
from tensorad._core.mode import Reader, current_mode, switch
from tensorad._core.op import Op
from tensorad._core.tensor import Tensor
from tensorad._ops.pointwise import Elementwise
from tensorad._ops.reduction import Reduction


class _Flow(Reader):
    """Marks each value with the set of inputs that each of its elements depends on."""

    def __init__(self, name: str, inputs: int) -> None:
        self._name, self.unions = name, Unions(name, inputs)

    def sets_of(self, operand: Any) -> Sets | None:
        return (getattr(operand, "_marks", None) or {}).get(self)

    def mark(self, tensor: Tensor, sets: Sets | None) -> Tensor:
        tensor._mark(self, sets)
        return tensor

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> None:
        given = list(map(self.sets_of, operands))
        if all(sets is None for sets in given):
            return
        if op.fused and op.composite is not None:  # its definition shows how elements flow
            with switch(grad=False), np.errstate(all="ignore"):
                defined = op.composite(*operands, **params)
            for result, part in zip(results, defined if op.outputs > 1 else [defined]):
                self.mark(result, self.sets_of(part))
            return
        if op.overwrites:
            self.mark(operands[0], None)  # so that its sets, too, can be overwritten
        if isinstance(op, Elementwise):
            rule: Any = _elementwise
        else:
            rule = _reduced if isinstance(op, Reduction) else _RULES.get(op.name)
        made = rule and rule(self.unions, given, operands, results[0].shape, **params)
        if made is None:  # an op of which nothing is known, such as a primitive
            parts = [self.unions.along(s, tuple(range(s.ndim))) for s in given if s is not None]
            made = reduce(self.unions.pairs, [part.reshape(()) for part in parts])
        for result in results:
            self.mark(
                result, made if made.shape == result.shape else np.broadcast_to(made, result.shape)
            )

    def escaped(self, tensor: Tensor, how: str) -> None:
        if self.sets_of(tensor) is not None:
            raise TypeError(
                f"{self._name}: a rule uses {how} on a tangent, which hides the pattern. "
                "Write the rule in tensor ops, or make that step a ta.primitive."
            )

    def branched(self, tensor: Tensor) -> None:
        self.escaped(tensor, "a branch")


def _fixed(index: Tensor) -> np.ndarray:
    """Return an index array. The branch on it makes a compiled call guard every element."""
    values = index._backend.to_host(index._value())
    bool((index == values).all())
    return values


def _whole(sets: Sets | None, shape: Shape) -> Sets:
    return np.broadcast_to(np.int64(EMPTY) if sets is None else sets, shape)


def _elementwise(unions: Unions, given: Any, operands: Any, shape: Shape, /, **params: Any) -> Sets:
    return reduce(unions.pairs, [sets for sets in given if sets is not None])


def _reduced(unions: Unions, given: Any, operands: Any, shape: Shape, /, **params: Any) -> Sets:
    return unions.along(given[0], params["axes"]).reshape(shape)


def _view(unions: Unions, given: Any, operands: Any, shape: Shape, layout: Layout) -> Sets:
    part = CPU.window(CPU.contiguous(given[0]), layout)
    return part.copy() if 4 * part.size <= given[0].size else part


def _gather(unions: Unions, given: Any, operands: Any, shape: Shape, layout: Layout) -> Sets | None:
    if any(sets is not None for sets in given[1:]):
        return None
    return np.asarray(
        CPU.window(CPU.contiguous(given[0]), layout)[tuple(map(_fixed, operands[1:]))]
    )


def _update(adds: bool) -> Callable[..., Sets | None]:
    def rule(
        unions: Unions, given: Any, operands: Any, shape: Shape, layout: Layout
    ) -> Sets | None:
        if any(sets is not None for sets in given[2:]):
            return None
        if given[0] is None or not CPU.is_exclusive(given[0]):
            given[0] = np.array(_whole(given[0], shape), order="C")
        root, indices = given[0], tuple(map(_fixed, operands[2:]))
        target, value = CPU.window(root, layout), EMPTY if given[1] is None else given[1]
        if not adds:
            target[indices or ...] = value
        elif not indices:
            target[...] = unions.pairs(target, np.asarray(value))
        else:  # a place may be named several times
            lead, rest = np.broadcast_arrays(*indices), layout.shape[len(indices) :]
            grid = np.ix_(*map(np.arange, rest))
            where = [index.reshape(index.shape + (1,) * len(rest)) for index in lead] + list(grid)
            flat = np.asarray(sum(i * s for i, s in zip(where, layout.strides)) + layout.offset)
            places, groups = np.unique(flat.ravel(), return_inverse=True)
            members = np.concatenate(
                [root.flat[places], np.broadcast_to(value, flat.shape).ravel()]
            )
            groups = np.concatenate([np.arange(places.size), groups])
            root.flat[places] = unions.grouped(groups, members, places.size)
        return root

    return rule


def _concatenate(unions: Unions, given: Any, operands: Any, shape: Shape, /, **params: Any) -> Sets:
    return np.concatenate([_whole(s, x.shape) for s, x in zip(given, operands)], params["axis"])


def _matmul(unions: Unions, given: Any, operands: Any, shape: Shape, transposed: bool) -> Sets:
    a, b = given
    parts = [] if a is None else [unions.along(a, (a.ndim - 1,))]
    if b is not None:
        parts.append(unions.along(b.swapaxes(-1, -2) if transposed else b, (b.ndim - 2,)))
    return reduce(unions.pairs, parts)


def _spread(unions: Unions, sets: Sets, reach: int) -> Sets:
    """Join each set along the last axis with the `reach - 1` before it, by doubling."""
    sets, covered = np.array(sets, order="C"), 1
    while covered < reach:
        step = min(covered, reach - covered)
        sets[..., step:] = unions.pairs(sets[..., step:], sets[..., :-step])
        covered += step
    return sets


def _scan(
    unions: Unions, given: Any, operands: Any, shape: Shape, axis: int, backwards: bool = False
) -> Sets | None:
    if any(sets is not None for sets in given[:-1]):
        return None
    order = slice(None, None, -1 if backwards else 1)
    rows = _spread(unions, np.moveaxis(given[-1], axis, -1)[..., order], shape[axis])
    return np.moveaxis(rows[..., order], -1, axis)


def _convolve(unions: Unions, given: Any, operands: Any, shape: Shape, full: bool) -> Sets:
    sizes = [operand.size for operand in operands]
    parts = [
        _spread(unions, np.pad(sets, (0, other - 1), constant_values=EMPTY), other)
        for sets, other in zip(given, sizes[::-1])
        if sets is not None
    ]
    start = 0 if full else sizes[1] - 1
    return reduce(unions.pairs, parts)[start : start + shape[0]]


def _transform(unions: Unions, given: Any, operands: Any, shape: Shape, /, **params: Any) -> Sets:
    return unions.along(given[0], (params["axis"],))


def _solve(
    unions: Unions, given: Any, operands: Any, shape: Shape, /, **params: Any
) -> Sets | None:
    return None if given[0] is not None else unions.along(given[1], (len(shape) - 2,))


def _curvature(unions: Unions, given: Any, operands: Any, shape: Shape) -> Sets | None:
    axes = (len(shape) - 2, len(shape) - 1)
    return None if given[0] is not None else unions.along(given[1], axes)


_RULES: dict[str, Callable[..., Sets | None]] = {
    "transfer": _elementwise,
    "mean": _reduced,
    "view": _view,
    "gather": _gather,
    "concatenate": _concatenate,
    "matmul": _matmul,
    "convolve": _convolve,
    "det_curvature": _curvature,
    **dict.fromkeys(["put_view", "scatter"], _update(adds=False)),
    **dict.fromkeys(["add_view", "scatter_add"], _update(adds=True)),
    **dict.fromkeys(["cumsum", "recurrence"], _scan),
    **dict.fromkeys(["fft", "ifft", "rfft", "irfft"], _transform),
    **dict.fromkeys(["solve", "solve_triangular"], _solve),
}
"""The ops, other than elementwise ones and reductions, that forward rules apply to tangents.

A rule gives the result's sets, which may still need broadcasting, or None if it cannot tell.
"""


def pattern_of(name: str, graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """Return where each row of the Jacobian starts, and the columns of its entries, as in CSR."""
    is_reverse, near, far = graph.prefers_reverse(), graph.inputs, list(map(spec_of, graph.outputs))
    if is_reverse:
        near, far = far, near
    size = sum(prod(node.shape) for node in near)
    flow = _Flow(name, size)
    with switch(readers=(*current_mode().readers, flow)):
        seeds = [
            flow.mark(zeros_for(node), flow.unions.singles(places).reshape(node.shape))
            for node, places in zip(near, places_of(near))
        ]
        found = list(map(flow.sets_of, graph.pull(seeds) if is_reverse else graph.push(seeds)))
    lines = [_whole(sets, node.shape).ravel() for sets, node in zip(found, far)]
    starts, members = flow.unions.members(np.concatenate([np.zeros(0, np.int64), *lines]))
    if not is_reverse:
        return starts, members
    columns = np.repeat(np.arange(starts.size - 1), np.diff(starts))
    lengths = np.bincount(members, minlength=size)
    return np.concatenate([[0], np.cumsum(lengths)]), columns[np.argsort(members, kind="stable")]
