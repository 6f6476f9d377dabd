"""The recorder for a user's function, with the checks that a composite op does not need."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorad._compiler.environment import Environment
from tensorad._compiler.output import is_output
from tensorad._compiler.reach import environment_of
from tensorad._compiler.recorder import Recorder
from tensorad._core.handle import WEAK
from tensorad._core.node import Node
from tensorad._core.op import OPS, Op
from tensorad._core.tensor import Tensor
from tensorad._ops.pointwise import copy

DISTURBED = "another thread changes a tensor that it uses"


class WaryRecorder(Recorder):
    """A recorder for a user's function, beside which other threads may run."""

    stand_in_showed = False
    """Whether a stand-in has done what its array or float would not, such as give out a copy."""

    def __init__(self, known: Iterable[Tensor]) -> None:
        super().__init__(known)
        self._closures: dict[tuple[int, ...], tuple[Op, Environment]] = {}

    def check_closures(self) -> None:
        """Refuse if what a primitive reads has changed since it ran, as a replay would see that."""
        for op, environment in self._closures.values():
            self._check_closure(op, environment)

    def _check_closure(self, op: Op, environment: Environment) -> None:
        if self.refusal is None and (changed := environment.change()):
            self.refusal = f"it changes {changed} after {op.name} has read it; pass it an array"

    def node_of(self, tensor: Tensor) -> Node | None:
        node = super().node_of(tensor)
        if node is None and self.refusal is None:  # it has lost its mark, by a write we did not see
            self.refusal = DISTURBED
        return node

    def escaped(self, tensor: Tensor, how: str) -> None:
        super().escaped(tensor, how)
        self.stand_in_showed |= tensor._stands_for_host_data()

    def formatted(self, tensor: Tensor) -> None:
        super().formatted(tensor)
        # Eager code may have an array here, whose text is another.
        self.stand_in_showed |= tensor._node is None and not is_output()

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> None:
        super().read(op, operands, params, results)
        if op.closure is not None and self.refusal is None:
            function, others = op.closure
            if (key := tuple(map(id, (function, *others)))) in self._closures:
                self._check_closure(*self._closures[key])
            else:
                self._closures[key] = op, environment_of(function, others)
        if op is copy and results[0].dtype.kind in "iu":
            (source,) = operands
            if isinstance(source, Tensor) and source._kind == WEAK:
                self._fits(source, np.iinfo(results[0].dtype))

    def _fits(self, number: Tensor, limits: np.iinfo[Any]) -> None:
        """Guard that a Python float fits an integer dtype, since NumPy raises if it does not."""
        bounds = {"greater": float(limits.min - 1), "less": float(limits.max + 1)}
        if not bounds["greater"] < number._backend.to_host(number._array) < bounds["less"]:
            self.refuse(f"it converts a float argument that does not fit {limits.dtype}")
            self.stand_in_showed = True
        elif self.refusal is None and (node := self.node_of(number)) is not None:
            for name, bound in bounds.items():
                limit = self.builder.constant(np.array(bound), node.backend)
                self._expect(self.builder.derive(OPS[name], node, limit), np.array(True))
