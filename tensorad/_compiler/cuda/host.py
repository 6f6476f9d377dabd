"""Runs the CPU's share of a step ahead of the device's, so that it does not cut the graph.

That share is typically the random state and a scheduler's arithmetic. What the device needs of it
goes up in one buffer, without a wait.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Array, Backend
from tensorad._compiler.interrupts import held_interrupt
from tensorad._compiler.placement import Destination
from tensorad._compiler.replay import Runner
from tensorad._compiler.tape import CONSTANT, INPUT, Builder, Tape
from tensorad._core.node import Node, nbytes
from tensorad._ops.creation import transfer

Build = Callable[[Tape, list[Destination], Collection[int]], Runner]
_ALIGNMENT = 16


def runs_ahead(tape: Tape, backend: Backend) -> bool:
    """Whether the CPU has work, and all that crosses between devices goes from it to `backend`.

    An exchange with other processes must keep its place among the device's guards and exchanges.
    """
    crossing = [n for n in tape.nodes if any(s.backend is not n.backend for s in n.inputs)]
    return (
        all(node.backend in (CPU, backend) for node in tape.nodes)
        and not any(node.op.communicates and node.backend is CPU for node in tape.nodes)
        and all(node.op is transfer and node.backend is backend for node in crossing)
        and bool(crossing or any(node.backend is CPU and node.inputs for node in tape.nodes))
    )


def _parts(tape: Tape) -> tuple[Tape, Tape]:
    """Return the CPU's tape, and the device's, whose last inputs are the former's last outputs."""
    host, device = Builder(), Builder()
    new: dict[Node, Node] = {}
    uploads: dict[Node, Node] = {}
    for node in tape.nodes:
        inputs = tuple([new[source] for source in node.inputs])
        if node.op is not transfer or inputs[0].backend is node.backend:
            new[node] = (host if node.backend is CPU else device).keep(node, inputs)
        elif inputs[0].op is CONSTANT:
            new[node] = device.keep(inputs[0], (), node.backend)
        else:
            if inputs[0] not in uploads:
                uploads[inputs[0]] = device.add(INPUT, (), {}, node.shape, node.dtype, node.backend)
            new[node] = uploads[inputs[0]]

    def share(nodes: Sequence[Node], on_cpu: bool) -> list[Node]:
        return [new[node] for node in nodes if (node.backend is CPU) == on_cpu]

    return (
        Tape(host.nodes, share(tape.inputs, True), [*share(tape.outputs, True), *uploads]),
        Tape(
            device.nodes,
            [*share(tape.inputs, False), *uploads.values()],
            share(tape.outputs, False),
        ),
    )


class HostFirst:
    """Stands in for an executor. The CPU's results are held back until the device's guards pass."""

    def __init__(
        self,
        tape: Tape,
        destinations: Sequence[Destination],
        resident: Collection[int],
        backend: Backend,
        build: Build,
    ) -> None:
        host, device = _parts(tape)
        outputs = list(zip(tape.outputs, destinations))
        self._backend = backend
        self._host_inputs = [at for at, node in enumerate(tape.inputs) if node.backend is CPU]
        self._held = [(to.array, n.shape, n.dtype) for n, to in outputs if n.backend is CPU]
        self._uploads, self._bytes = [], 0
        for node in host.outputs[len(self._held) :]:
            self._uploads.append((node.shape, node.dtype, self._bytes))
            self._bytes += -(-nbytes(node) // _ALIGNMENT) * _ALIGNMENT
        fresh = [Destination(len(host.inputs) + n, False) for n in range(len(host.outputs))]
        self._host = build(host, fresh, ())

        targets = [to for node, to in outputs if node.backend is not CPU]
        self._inputs = [at for at, node in enumerate(tape.inputs) if node.backend is not CPU]
        self._results = [to.array for to in targets if to.array >= len(tape.inputs)]
        numbers = {at: n for n, at in enumerate(self._inputs)}
        numbers |= {at: n for n, at in enumerate(self._results, len(device.inputs))}
        self._device = build(
            device,
            [to._replace(array=numbers[to.array]) for to in targets],
            [numbers[at] for at in resident if at in numbers],
        )

    def run(self, arrays: Sequence[Array]) -> bool:
        """Run on the caller's C-ordered arrays. Return False, with state untouched, on a miss."""
        backend, packed = self._backend, np.zeros(self._bytes, np.uint8)
        held = [np.empty(shape, dtype) for _, shape, dtype in self._held]
        uploads = [np.ndarray(shape, dtype, packed, at) for shape, dtype, at in self._uploads]
        if not self._host.run([*[arrays[at] for at in self._host_inputs], *held, *uploads]):
            return False
        start = backend.from_host(packed).data
        uploads = [
            backend.xp.ndarray(shape, dtype, start + at) for shape, dtype, at in self._uploads
        ]
        inputs, results = ([arrays[at] for at in some] for some in (self._inputs, self._results))
        with held_interrupt() if held else nullcontext():
            if not self._device.run([*inputs, *uploads, *results]):
                return False
            for (at, _, _), value in zip(self._held, held):
                arrays[at][...] = value
        return True
