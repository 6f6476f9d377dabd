"""The op that gives values a derivative rule written in Python, and the transposes of rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from tensorad._autodiff.arguments import Inputs
from tensorad._autodiff.batching import together
from tensorad._autodiff.graph import Graph, spec_of
from tensorad._autodiff.reverse import zeros_for
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import apply
from tensorad._core.level import Level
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


class Attach(Op):
    """Gives its first operands as results. The arguments follow them, and then the residuals."""

    differentiable = aliases = True

    def __init__(self, name: str, rules: Rules, results: Sequence[Tensor], arguments: int) -> None:
        self.name, self.outputs, self._rules = name, len(results), rules
        self._results = list(map(spec_of, results))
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

        def each(rule: Rule, given: tuple[list[Tensor], ...], of_seeds: Sequence[bool]) -> Any:
            def of_one(values: Sequence[Tensor]) -> Sequence[Tensor | None]:
                cuts = [0, len(own), len(flags), len(values)]
                return rule(*[list(values[a:b]) for a, b in pairwise(cuts)])

            return together(size, of_one, [x for part in given for x in part], [*flags, *of_seeds])

        def pull(*given: list[Tensor]) -> list[Tensor | None]:
            parts = each(rules.pull, given, [True] * count)
            return [
                part if part is None or is_own else summed(part, (0,), keepdims=False)
                for part, is_own in zip(parts, own)
            ]

        results = [x if flag else repeated(x, size) for x, flag in zip(operands[:count], batched)]
        mapped = Rules(pull, lambda *given: each(rules.push, given, own))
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


class _Opaque(Level):
    """Follows the seeds of a rule that is being transposed, to refuse their being read out."""

    def __init__(self, complaint: str) -> None:
        super().__init__()
        self._complaint = complaint

    def read(self, op: Op, operands: Any, params: Any, results: Sequence[Tensor]) -> Sequence[Any]:
        return [True] * len(results)

    def escaped(self, how: str) -> None:
        if self.running:
            raise TypeError(self._complaint.format(how=how))


def transposed(
    name: str,
    rule: Callable[[list[Tensor]], Sequence[Tensor | None]],
    models: Sequence[Node],
    seeds: Sequence[Tensor],
    remedy: str,
) -> list[Tensor | None]:
    """Apply to `seeds` the transpose of a linear `rule`, whose own seeds are like `models`."""
    zeros = [zeros_for(m) for m in models]
    floating = [at for at, zero in enumerate(zeros) if zero.dtype.kind in "fc"]
    given: list[Tensor | None] = []

    def linear(varied: list[Tensor]) -> list[Tensor]:
        with _Opaque(
            f"{name}: its rule uses {{how}}, so it cannot be transposed. {remedy}"
        ) as level:
            for at, tensor in zip(floating, varied):
                zeros[at] = level.mark(tensor, True)
            parts = rule(zeros)
            given.extend([seed for part, seed in zip(parts, seeds) if part is not None])
            return [part for part in parts if part is not None]

    inputs = Inputs(name, {"seed": [zeros[at] for at in floating]}, kinds="fc")
    parts = dict(zip(floating, Graph(name, linear, inputs, kinds="fc").pull(given, is_last=True)))
    return [parts.get(at) for at in range(len(models))]
