"""Runs a tape exactly as it is listed, optimised or not, so that a failure has a node to name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorad._backend.protocol import Array, Backend
from tensorad._compiler.interrupts import write_all
from tensorad._compiler.placement import Destination
from tensorad._compiler.tape import CONSTANT, INPUT, GuardFailed, Tape
from tensorad._core.node import PICK, Node, nbytes
from tensorad._ops.views import view


def _write(backend: Backend, target: Array, value: Array) -> None:
    with backend.activate():
        backend.xp.copyto(target, value)


class Interpreter:
    """Stands in for an executor, but raises where that would report a miss.

    `guard_error(node, value)` gives the error for an `expect` node that met another value.
    """

    def __init__(
        self,
        tape: Tape,
        destinations: Sequence[Destination],
        guard_error: Callable[[Node, np.ndarray], Exception],
    ) -> None:
        self._tape, self._destinations, self._guard_error = tape, destinations, guard_error
        self._last_reader = {source: node for node in tape.nodes for source in node.inputs}
        self._kept = set(tape.outputs)
        self._updated = {node.inputs[0] for node in tape.nodes if node.op.overwrites}

    def run(self, arrays: Sequence[Array]) -> bool:
        """Compute the outputs, and only then write them to the caller's arrays."""
        values: dict[Node, Any] = dict(zip(self._tape.inputs, arrays))
        with np.errstate(all="ignore"):
            for node in self._tape.nodes:
                if node.op is not INPUT:
                    values[node] = self._value(node, values)
                for done in (*node.inputs, node):
                    if self._last_reader.get(done, node) is node and done not in self._kept:
                        values.pop(done, None)
        # Copied first, since one may be a view of an array that another overwrites.
        write_all([
            partial(_write, node.backend, arrays[to.array], node.backend.copy(values[node]))
            for node, to in zip(self._tape.outputs, self._destinations)
        ])  # fmt: skip
        return True

    def _value(self, node: Node, values: dict[Node, Any]) -> Any:
        if node.op is CONSTANT:
            return node.backend.from_host(node.params["value"])
        if node.op is PICK:
            return values[node.inputs[0]][node.params["index"]]
        first = node.inputs[0] if node.inputs else node
        backend = first.backend
        is_spare = (
            node.op.overwrites
            and self._last_reader[first] is node
            and first not in self._kept
            and backend.is_exclusive(values[first])
        )
        operands = [values[source] for source in node.inputs]
        if node.op.overwrites and not is_spare:
            operands[0] = backend.copy(operands[0])
        try:
            with backend.activate():
                value = node.op.evaluate(backend, *operands, **node.params)
        except GuardFailed:
            raise self._guard_error(node, backend.to_host(operands[0])) from None
        # Left as a view, a small part would make the next update copy the whole.
        if node.op is view and first in self._updated and 2 * nbytes(node) <= nbytes(first):
            return backend.copy(value)
        return value
