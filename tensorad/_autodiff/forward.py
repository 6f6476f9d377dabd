"""Forward mode: each op's tangent is computed as the op runs, so nothing is saved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorad._autodiff.arguments import (
    Inputs,
    check_callable,
    deriving,
    outputs_of,
    split_aux,
    zeros_like,
)
from tensorad._autodiff.transforms import gradient_of
from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Shape
from tensorad._core.handle import ARRAY
from tensorad._core.level import Level
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT, Op
from tensorad._core.tensor import Tensor, lowered, snapshot
from tensorad._core.tree import Structure, flatten, unflatten
from tensorad._ops.creation import constant


class _Varying(NamedTuple):
    """What a rule may ask about an operand that has a tangent."""

    shape: Shape
    dtype: DType


class Rule:
    """The forward rule of an op that has just run, with the values that it reads, lowered."""

    def __init__(
        self,
        level: Level,
        op: Op,
        operands: Sequence[Any],
        params: dict[str, Any],
        results: Sequence[Tensor],
    ) -> None:
        varying = [
            None if level.mark_of(x) is None else _Varying(x.shape, x.dtype) for x in operands
        ]
        first = results[0]
        self.node = Node(op, tuple(varying), params, first.shape, first.dtype, first._backend)
        self.saved: dict[int, Any] = {}
        for at in op.saves(self.node.inputs):
            value: Any = results[OUTPUT - at] if at < 0 else operands[at]
            is_borrowed = isinstance(value, np.ndarray)
            self.saved[at] = (
                constant(value, first._backend) if is_borrowed else lowered(value, level)
            )
        self.varying = [at for at in self.saved if at < 0 or varying[at] is not None]
        """The positions of those values that vary too. The op is linear if there are none."""

    def push(self, tangents: Sequence[Any], saved: dict[int, Any] | None = None) -> list[Any]:
        """Return the tangent of each result. The first of `tangents` may be overwritten."""
        op = self.node.op
        if all(tangent is None for tangent in tangents):
            return [None] * op.outputs
        pushed = op.pushforward(self.node, tangents, self.saved if saved is None else saved)
        return [pushed] if op.outputs == 1 else list(pushed)

    def marked(self, level: Level, of_operands: Any, of_results: Any) -> dict[int, Any]:
        """Return the saved values, with these marks of `level` on those that vary."""
        saved = dict(self.saved)
        for at in self.varying:
            if (mark := of_results[OUTPUT - at] if at < 0 else of_operands[at]) is not None:
                saved[at] = level.mark(snapshot(saved[at]), mark)
        return saved


def own(tangent: Tensor | None) -> Tensor | None:
    """Return a handle to a tangent that may be overwritten without anyone else seeing it."""
    return None if tangent is None else snapshot(tangent)


class Tangents(Level):
    """Marks each value with its tangent."""

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> Sequence[Any]:
        rule = Rule(self, op, operands, params, results)
        tangents = list(map(self.mark_of, operands))
        if op.overwrites:
            tangents[0] = own(tangents[0])
            self.unmark(operands[0])
        return rule.push(tangents)


class Carried(NamedTuple):
    """What a function returned under a level."""

    values: list[Tensor]
    marks: list[Any]
    structure: Structure
    aux: Any

    def tree(self, leaves: Sequence[Tensor | None]) -> Any:
        """Return a derivative of the result, given that of each leaf or None for zero."""
        tensors = [
            zeros_like(value) if leaf is None else snapshot(leaf, ARRAY)
            for leaf, value in zip(leaves, self.values)
        ]
        return unflatten(self.structure, tensors)


def carry(
    name: str,
    level: Level,
    f: Callable[..., Any],
    inputs: Inputs,
    marks: Sequence[Any],
    has_aux: bool = False,
    kinds: str = "fiub",
) -> Carried:
    """Call `f` on `inputs` with these marks, for as long as `level` runs."""
    with level, deriving():
        for tensor, mark in zip(inputs.tensors, marks):
            if mark is not None:
                level.mark(tensor, mark)
        output, aux = split_aux(name, f(*inputs.trees(inputs.tensors)), has_aux)
        outputs, structure = outputs_of(name, output, kinds)
        extras, aux_structure = flatten(aux)
        found = list(map(level.mark_of, outputs))
        values = [lowered(value, level) for value in outputs + extras]
    values = [snapshot(value) if isinstance(value, Tensor) else value for value in values]
    aux = unflatten(aux_structure, values[len(outputs) :])
    return Carried(values[: len(outputs)], found, structure, aux)


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Return `f(*primals)` and its derivative along `tangents`, by forward mode.

    Nothing is saved, so memory does not grow with the length of a loop.

    Parameters
    ----------
    f : callable
        Returns tensors, or containers of them.
    primals, tangents : tuple or list
        The arguments of `f`, and a tangent with the structure and shapes of each.
    has_aux : bool
        Whether `f` returns `(result, extra)`. Then `extra` comes third.

    Examples
    --------
    >>> ta.jvp(lambda a, b: a * b, (2.0, 3.0), (1.0, 0.0))
    (tensor(6.), tensor(3.))
    """
    check_callable("jvp", f)
    for label, given in (("primals", primals), ("tangents", tangents)):
        if not isinstance(given, tuple | list):
            raise TypeError(
                f"jvp: {label} is a {type(given).__name__}, expected a tuple with one entry for "
                "each argument. For one argument, write (x,)."
            )
    if len(primals) != len(tangents):
        raise ValueError(f"jvp: got {len(primals)} primal(s), but {len(tangents)} tangent(s).")
    inputs = Inputs("jvp", {f"primal {at}": tree for at, tree in enumerate(primals)})
    marks = inputs.directions("jvp", {f"tangent {at}": tree for at, tree in enumerate(tangents)})
    carried = carry("jvp", Tangents(), f, inputs, marks, has_aux)
    both = unflatten(carried.structure, carried.values), carried.tree(carried.marks)
    return (*both, carried.aux) if has_aux else both


def hvp(f: Callable[..., Any], x: Any, v: Any) -> Any:
    """Return the Hessian of the scalar function `f` at `x`, times `v`, without forming it.

    `x` may be a container. `v` and the result have its structure.

    Examples
    --------
    >>> ta.hvp(lambda x: (x**3).sum(), np.array([1.0, 2.0]), np.array([1.0, 1.0]))
    tensor([ 6., 12.])
    """
    both, inputs = gradient_of("hvp", f), Inputs("hvp", {"x": x})
    marks = inputs.directions("hvp", {"v": v})
    carried = carry("hvp", Tangents(), lambda x: both(x)[1], inputs, marks)
    return carried.tree(carried.marks)
