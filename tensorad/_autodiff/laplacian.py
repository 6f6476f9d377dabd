"""The Laplacian, by collapsed Taylor mode.

Each value carries its first derivative in every direction, as a batch, but only the sum of its
second derivatives. An op acts on that sum as on any tangent, and adds its own curvature.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorad._autodiff.arguments import Chosen, Inputs, check_callable
from tensorad._autodiff.batching import Batch
from tensorad._autodiff.forward import Rule, Tangents, carry, own
from tensorad._autodiff.graph import spec_of
from tensorad._autodiff.jacobians import places_of, refuse_if_too_large, unit_vectors
from tensorad._core.level import Level
from tensorad._core.op import Op
from tensorad._core.tensor import Tensor
from tensorad._ops.families import filled, total
from tensorad._ops.pointwise import Elementwise, cast, scale, spread_over, summed


class Jet(NamedTuple):
    """The mark of a value. None is zero."""

    first: Tensor | None
    """The derivative along one direction, which stands for each."""

    second: Tensor | None
    """The sum of the second derivatives along all of them."""


class Collapsed(Level):
    """Marks each value with its `Jet`."""

    def __init__(self, directions: Batch) -> None:
        super().__init__()
        self._directions = directions

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> Sequence[Any]:
        rule = Rule(self, op, operands, params, results)
        firsts, seconds = map(list, zip(*[self.mark_of(x) or (None, None) for x in operands]))
        if op.overwrites:
            firsts[0], seconds[0] = own(firsts[0]), own(seconds[0])
            self.unmark(operands[0])
        moving = [at for at, spec in enumerate(rule.node.inputs) if spec is not None]
        if rule.varying and isinstance(op, Elementwise) and len(moving) == 1:
            (at,) = moving
            if firsts[at] is not None and rule.node.dtype.kind == firsts[at].dtype.kind == "f":
                return [self._of_one_number(rule, at, firsts[at], seconds[at])]
        made = rule.push(firsts)
        bends = map(self._summed, _curvature(rule, firsts, made))
        jets = map(Jet, made, map(total, rule.push(seconds), bends))
        return [None if jet.first is None and jet.second is None else jet for jet in jets]

    def _summed(self, value: Tensor | None) -> Tensor | None:
        if value is None:
            return None
        return summed(self._directions.batch_of(value), (0,), keepdims=False)

    def _of_one_number(
        self, rule: Rule, at: int, first: Tensor, second: Tensor | None
    ) -> Jet | None:
        """Where the op is a function f of one real number, f' and f'' are the same for all."""
        unit: list[Any] = [None] * len(rule.node.inputs)
        unit[at] = filled(1, first.shape, first)
        (slope,) = rule.push(unit)
        if slope is None:
            return None
        (bend,), first = _curvature(rule, unit, [slope]), cast(first, rule.node.dtype)
        second = total(
            None if second is None else scale(second, slope),
            None if bend is None else scale(self._summed(first * first), bend),
        )
        return Jet(scale(first, slope), None if second is None else spread_over(second, rule.node))


def _curvature(rule: Rule, tangents: list[Any], made: list[Any]) -> list[Any]:
    """Return the op's second derivative along `tangents`, given its first."""
    if not rule.varying:
        return [None] * len(made)
    with Tangents() as level:
        return list(map(level.mark_of, rule.push(tangents, rule.marked(level, tangents, made))))


def laplacian(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that gives the trace of the Hessian of each output of `f`.

    It is taken in every element of the first argument, which may be a container, and has the shape
    of the output. For a batch of points, map it: `ta.vmap(ta.laplacian(f))`. With n input
    elements it costs about n + 2 evaluations of `f`, all in one pass.

    Examples
    --------
    >>> ta.laplacian(lambda x: (x**3).sum())(np.array([1.0, 2.0]))
    tensor(18.)
    """
    name = "laplacian"
    check_callable(name, f)
    chosen = Chosen(name, 0)

    @functools.wraps(f, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        function, arguments = chosen.split(f, args, kwargs)
        inputs = Inputs(name, arguments)
        specs = list(map(spec_of, inputs.tensors))
        places, count = places_of(specs), sum(tensor.size for tensor in inputs.tensors)
        for spec in specs[:1]:
            refuse_if_too_large(
                name,
                f"one direction for each of the {count:,} input elements",
                count * sum(tensor.nbytes for tensor in inputs.tensors),
                spec.backend,
                "If they are many separate points, use ta.vmap(ta.laplacian(f)).",
            )
        with Batch(count) as directions:
            units = [unit_vectors(range(count), *pair) for pair in zip(places, specs)]
            marks = [Jet(directions.example_of(unit), None) for unit in units]
            carried = carry(name, Collapsed(directions), function, inputs, marks, kinds="f")
        return carried.tree([jet and jet.second for jet in carried.marks])

    return transformed
