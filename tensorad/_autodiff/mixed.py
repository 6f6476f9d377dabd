"""`forward`: mixed mode, in which an elementwise function is one node of a reverse-mode graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorad._autodiff.arguments import Inputs, check_callable, shielded
from tensorad._autodiff.attach import Rules, attach
from tensorad._autodiff.batching import Batch
from tensorad._autodiff.forward import Tangents, carry
from tensorad._autodiff.graph import spec_of
from tensorad._autodiff.holder import Holder, has_derivative, stopped, tensors_of
from tensorad._autodiff.rerun import Captured, with_derivative
from tensorad._backend.layout import contiguous
from tensorad._core.op import Op
from tensorad._core.protocols import would_lose_derivative
from tensorad._core.tensor import Tensor, snapshot
from tensorad._core.tree import unflatten
from tensorad._ops.creation import convert
from tensorad._ops.families import filled, total
from tensorad._ops.pointwise import Elementwise, fit, scale, spread_over
from tensorad._ops.views import expanded, view


class _Elementwise(Tangents):
    """Tangents that stay with their element. In place of any other, the name of the op is kept.

    That is an error only if it reaches a result, so a loop may test `abs(step).max()`.
    """

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> Sequence[Any]:
        names = [mark for mark in map(self.mark_of, operands) if isinstance(mark, str)]
        if not (isinstance(op, Elementwise) or op.aliases or _broadcasts(op, operands[0], params)):
            names.append(op.name)
        return names[:1] * len(results) or super().read(op, operands, params, results)


def _broadcasts(op: Op, x: Tensor, params: dict[str, Any]) -> bool:
    if op is not view or len(shape := params["layout"].shape) < x.ndim:
        return False
    fits = all(size in (1, wanted) for size, wanted in zip(x.shape[::-1], shape[::-1]))
    return fits and params["layout"] == contiguous(x.shape).broadcast(shape)


class _Call:
    """One call. Its residuals are the partial derivatives, result by result."""

    def __init__(self, f: Callable[..., Any], given: Any) -> None:
        self._f, self._given, self._captured = f, Holder(given), Captured(f)
        self._varied = [at for at, t in enumerate(tensors_of(given)) if t._node is not None]

    def expand(self, arguments: list[Tensor]) -> tuple[Any, list[Tensor], list[Tensor]]:
        """Return the structure and the leaves of the result, and their partial derivatives."""
        count = len(self._varied)
        self._captured.check("forward")

        def of_varied(varied: list[Tensor]) -> Any:
            changed = dict(zip(self._varied, varied))
            args, kwargs = self._given.tree([changed.get(at, x) for at, x in enumerate(arguments)])
            return self._f(*args, **kwargs)

        inputs = Inputs("forward", {"argument": [arguments[at] for at in self._varied]})
        with Batch(count) as directions:  # one for each argument
            marks = [
                expanded(
                    directions.example_of(convert("forward", row, x.dtype, x._backend)), x.shape
                )
                for row, x in zip(np.eye(count), inputs.tensors)
            ]
            carried = carry("forward", _Elementwise(), of_varied, inputs, marks, kinds="fciub")
            for name in [mark for mark in carried.marks if isinstance(mark, str)]:
                raise ValueError(
                    f"forward: the function must work element by element, but it uses {name} on a "
                    "value that is being differentiated. Use ta.where in place of masks, or do "
                    "that step outside the function."
                )
            batches = [
                filled(0, (count, *value.shape), value)
                if mark is None
                else directions.batch_of(mark)
                for value, mark in zip(carried.values, carried.marks)
            ]
        return carried.structure, carried.values, [snapshot(row) for b in batches for row in b]

    def _partials(self, arguments: list[Tensor], residuals: list[Tensor]) -> list[list[Tensor]]:
        residuals = with_derivative("forward", residuals, arguments, lambda xs: self.expand(xs)[2])
        count = len(self._varied)
        return [residuals[start : start + count] for start in range(0, len(residuals), count)]

    def pull(self, arguments: list[Tensor], residuals: list[Tensor], seeds: list[Tensor]) -> Any:
        parts: list[Tensor | None] = [None] * len(arguments)
        for g, partials in zip(seeds, self._partials(arguments, residuals)):
            for at, partial in zip(self._varied, partials if g.dtype.kind in "fc" else ()):
                if _is_within(arguments[at], g):
                    parts[at] = total(parts[at], fit(scale(g, partial), spec_of(arguments[at])))
        return parts

    def push(self, arguments: list[Tensor], residuals: list[Tensor], seeds: list[Tensor]) -> Any:
        tangents = []
        for partials in self._partials(arguments, residuals):
            pairs = [
                (seeds[at], p) for at, p in zip(self._varied, partials) if p.dtype.kind in "fc"
            ]
            tangent = total(*[scale(*pair) for pair in pairs if _is_within(*pair)])
            tangents.append(None if tangent is None else spread_over(tangent, spec_of(partials[0])))
        return tangents


def _is_within(argument: Tensor, result: Tensor) -> bool:
    """Whether `argument` broadcasts to `result`. Otherwise the result cannot depend on it."""
    sizes = zip(argument.shape[::-1], result.shape[::-1])
    return argument.ndim <= result.ndim and all(size in (1, wanted) for size, wanted in sizes)


def forward(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return the elementwise function `f` as one node, differentiated in forward mode.

    Reverse mode then saves the arguments and one partial derivative for each, however many steps
    `f` takes. A result that mixes elements, by a sum or an index for example, raises. `f` gets
    copies of its arguments, and must have no side effects: it is run again for a higher derivative,
    and as a plain function if it turns out to capture a tensor that is being differentiated.

    Examples
    --------
    >>> @ta.forward
    ... def root(a):
    ...     x = a
    ...     for _ in range(30):
    ...         x = (x + a / x) / 2
    ...     return x
    >>> ta.grad(lambda a: root(a).sum())(np.array([4.0, 16.0]))
    tensor([0.25 , 0.125])
    """
    check_callable("forward", f)

    @functools.wraps(f, updated=())
    def mixed(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = shielded(args), {key: shielded(value) for key, value in kwargs.items()}
        arguments = tensors_of((args, kwargs))
        # Forward mode saves nothing anyway, and a complex argument has two partial derivatives.
        is_plain = any(x._has_tangent() or x.dtype.kind == "c" for x in arguments)
        if not has_derivative(arguments) or is_plain:
            return f(*args, **kwargs)
        call = _Call(f, (args, kwargs))
        structure, results, partials = call.expand(stopped(arguments))
        if any(map(would_lose_derivative, results)):
            return f(*args, **kwargs)
        rules = Rules(call.pull, call.push)
        return unflatten(structure, attach("forward", rules, results, arguments, partials))

    return mixed
