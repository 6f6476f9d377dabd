"""The transpose of a user's rule, which lets a rule for one mode serve the other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from tensorad._autodiff.arguments import Inputs
from tensorad._autodiff.forward import Rule
from tensorad._autodiff.graph import Graph
from tensorad._autodiff.rerun import is_same
from tensorad._core.level import Level
from tensorad._core.mode import no_grad
from tensorad._core.node import Node
from tensorad._core.op import Op
from tensorad._core.protocols import whole_batch
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import constant
from tensorad._ops.pointwise import Elementwise


class NotTransposable(TypeError):
    """A rule is not linear in its seeds, or hides how it is."""


class Seeds(Level):
    """Follows the seeds of a rule that is being transposed, and allows only linear steps."""

    def __init__(self, name: str, remedy: str) -> None:
        super().__init__()
        self._name, self._remedy = name, remedy

    def refuse(self, reason: str) -> NotTransposable:
        """Return the error for what the rule does."""
        return NotTransposable(
            f"{self._name}: its rule {reason}, so it cannot be transposed. {self._remedy}"
        )

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> Sequence[Any]:
        marked = [at for at, operand in enumerate(operands) if self.mark_of(operand)]
        is_step = isinstance(op, Elementwise) and any(map(op.is_flat_in, marked))
        if is_step or (not op.aliases and Rule(self, op, operands, params, results).varying):
            raise self.refuse(f"is not linear, since it uses {op.name}")
        return [True] * len(results)

    def passed_over(self, op: Op) -> None:
        if op.name != "stop_gradient":
            raise self.refuse(f"is not linear, since it uses {op.name}")

    def escaped(self, how: str) -> None:
        if self.running and how != "formatting":
            raise self.refuse(f"uses {how}")


def seeds_among(tensors: Sequence[Tensor]) -> Seeds | None:
    """Return the level of a transposition, if one of `tensors` comes from its seeds."""
    marks = [key for x in tensors for t in (x, whole_batch(x)) for key in t._marks or ()]
    return next((key for key in marks if isinstance(key, Seeds) and key.running), None)


def probe(like: Node) -> Tensor:
    """Return fixed values with no pattern, which no rule maps to zero by accident."""
    values = np.cos(np.arange(prod(like.shape))) * (like.dtype.kind in "fc")
    return constant(values.astype(like.dtype).reshape(like.shape), like.backend)


class Transpose:
    """Runs a linear `rule` on seeds like `models`. `results` is what it gave, less its Nones."""

    def __init__(
        self,
        name: str,
        rule: Callable[[list[Tensor]], Sequence[Tensor | None]],
        models: Sequence[Node],
        remedy: str,
    ) -> None:
        seeds = list(map(probe, models))
        floating = [at for at, seed in enumerate(seeds) if seed.dtype.kind in "fc"]
        self._count, self._floating, given = len(seeds), floating, list[int]()

        def linear(varied: list[Tensor]) -> list[Tensor]:
            with Seeds(name, remedy) as level:
                for at, tensor in zip(floating, varied):
                    seeds[at] = level.mark(tensor, True)
                parts = {at: part for at, part in enumerate(rule(seeds)) if part is not None}
            given.extend(parts)
            return list(parts.values())

        inputs = Inputs(name, {"seed": [seeds[at] for at in floating]}, kinds="fc")
        self._graph, self._given = Graph(name, linear, inputs, kinds="fc"), given
        self.results = self._graph.outputs
        # What is added to the seeds, or computed from them with no derivative, shows only by value.
        factor = -16 if any(like.dtype.itemsize == 2 for like in models) else -1024
        with no_grad():
            larger = [x * factor if x.dtype.kind in "fc" else x for x in map(probe, models)]
            scaled = [part for part in rule(larger) if part is not None]
            if not all(is_same(old * factor, new) for old, new in zip(self.results, scaled)):
                raise Seeds(name, remedy).refuse("is not linear")

    def __call__(self, seeds: Sequence[Tensor]) -> list[Tensor | None]:
        """Apply the transpose to one seed for each of the rule's results."""
        parts = dict(zip(self._floating, self._graph.pull([seeds[at] for at in self._given])))
        return [parts.get(at) for at in range(self._count)]
