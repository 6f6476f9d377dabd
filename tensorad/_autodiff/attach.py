"""The op that gives values a derivative rule written in Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from tensorad._autodiff.batching import together
from tensorad._autodiff.graph import spec_of
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import apply
from tensorad._core.mode import current_mode
from tensorad._core.node import Node
from tensorad._core.op import Op
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops.families import filled, repeated
from tensorad._ops.pointwise import summed

Rule = Callable[[list[Tensor], list[Tensor], list[Tensor]], Sequence[Tensor | None]]
"""`rule(arguments, residuals, seeds)`. It gets every seed, with zeros where there is none."""


class Rules(NamedTuple):
    """From the cotangents of the results to those of the arguments, and the other way round."""

    pull: Rule
    push: Rule
    is_reverse_only: bool = False
    """Whether `push` is only the transpose of `pull`, which need not have one."""


class Attach(Op):
    """Gives its first operands as results. The arguments follow them, and then the residuals."""

    differentiable = aliases = True

    def __init__(self, name: str, rules: Rules, results: Sequence[Tensor], arguments: int) -> None:
        self.name, self.outputs, self._rules = name, len(results), rules
        self._results = list(map(spec_of, results))
        self.prefers_reverse = rules.is_reverse_only
        self._end = len(results) + arguments

    def infer(self, *operands: Any) -> Any:
        specs = [(spec.shape, spec.dtype) for spec in self._results]
        return specs[0] if self.outputs == 1 else specs

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        return operands[0] if self.outputs == 1 else operands[: self.outputs]

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return range(self.outputs, len(tracked))

    def _split(self, saved: dict[int, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        values, count = list(saved.values()), self._end - self.outputs
        return values[:count], values[count:]

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        given = {0: g} if self.outputs == 1 else g
        seeds = [given.get(at) for at in range(self.outputs)]
        parts = self._rules.pull(*self._split(saved), _or_zeros(seeds, self._results))
        return [*[None] * self.outputs, *parts]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        arguments, residuals = self._split(saved)
        seeds = _or_zeros(tangents[self.outputs : self._end], list(map(spec_of, arguments)))
        pushed = self._rules.push(arguments, residuals, seeds)
        return pushed[0] if self.outputs == 1 else pushed

    def batch(self, size: int, operands: Sequence[Any], batched: Sequence[bool]) -> Any:
        count, end = self.outputs, self._end
        flags, own, rules = batched[count:], batched[count:end], self._rules
        varies_draws = bool(current_mode().batches)

        def each(rule: Rule, given: tuple[list[Tensor], ...], of_seeds: Sequence[bool]) -> Any:
            def of_one(values: Sequence[Tensor]) -> Sequence[Tensor | None]:
                cuts = [0, len(own), len(flags), len(values)]
                return rule(*[list(values[a:b]) for a, b in pairwise(cuts)])

            values = [x for part in given for x in part]
            return together(size, of_one, values, [*flags, *of_seeds], varies_draws)

        def pull(*given: list[Tensor]) -> list[Tensor | None]:
            parts = each(rules.pull, given, [True] * count)
            return [
                part if part is None or is_own else summed(part, (0,), keepdims=False)
                for part, is_own in zip(parts, own)
            ]

        results = [x if flag else repeated(x, size) for x, flag in zip(operands[:count], batched)]
        mapped = rules._replace(pull=pull, push=lambda *given: each(rules.push, given, own))
        made = attach(self.name, mapped, results, operands[count:end], operands[end:])
        return made[0] if count == 1 else made


def _or_zeros(seeds: Sequence[Tensor | None], specs: Sequence[Node]) -> list[Tensor]:
    return [filled(0, n.shape, n) if seed is None else seed for seed, n in zip(seeds, specs)]


def attach(
    name: str,
    rules: Rules,
    results: Sequence[Tensor],
    arguments: Sequence[Tensor],
    residuals: Sequence[Tensor],
) -> list[Tensor]:
    """Return `results`, which have no derivative, with the one in `arguments` that `rules` give."""
    if not results:
        return []
    op = Attach(name, rules, results, len(arguments))
    made = apply(op, *[snapshot(x) for x in (*results, *arguments, *residuals)])
    return [made] if op.outputs == 1 else made
