"""The CUDA executor: turns each step into launches, and leaves running them to a `Binding`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.cuda_arrays import CuPyBackend
from tensorad._backend.cuda_launch import gated
from tensorad._backend.protocol import Array
from tensorad._compiler.cuda.binding import Binding, Kind, Unit
from tensorad._compiler.cuda.listing import Listing
from tensorad._compiler.cuda.service import BLOCK, Service, load
from tensorad._compiler.cuda.steps import can_be_captured, has_guard
from tensorad._compiler.cuda.stretch import Capturing, Queue, Workshop
from tensorad._compiler.listing import starts
from tensorad._compiler.passes import has_own_kernel
from tensorad._compiler.placement import ARENA, CONSTANTS, Program
from tensorad._compiler.replay import Arenas, Call, Executor, Stage
from tensorad._compiler.schedule import Step
from tensorad._compiler.tape import CONSTANT
from tensorad._core.node import nbytes
from tensorad._ops.matmul import matmul_op
from tensorad._ops.views import view

_BYTE = np.dtype(np.uint8)


class CudaExecutor(Executor):
    """Runs a program on `backend` as a graph. Raises ToolchainError if it cannot be built.

    `resident` are those of the caller's arrays that are expected to be the same at every call.
    """

    def __init__(self, program: Program, backend: CuPyBackend, resident: Collection[int]) -> None:
        super().__init__(program)
        backend.on_shortage(self)
        self._backend, self._resident = backend, resident
        self._capturing, self._listing = Capturing(), Listing(program)
        names = [f"k{number}" for number in range(len(self._listing))]
        self._kernels = load(backend, self._listing.source(), names) if names else []
        self._service = Service(backend)
        packed = np.zeros(program.constant_bytes, _BYTE)
        constants = [(n, at) for n, (_, at) in program.places.items() if n.op is CONSTANT]
        for node, at in constants:
            packed.data[at : at + nbytes(node)] = node.params["value"].tobytes()
        self._packed = backend.from_host(packed)
        for node, at in constants:
            if node.backend is backend and nbytes(node):
                self._constants[node] = self._packed[at : at + nbytes(node)].view(node.dtype)

    def _workshop(self, arenas: Arenas) -> Workshop:
        backend = self._backend
        flag = backend.from_host(np.zeros(1, np.int32))
        arena = arenas.get(backend, self._packed)
        return Workshop(backend, arena, flag, backend.new_scratch(), self._capturing)

    def _bind(self, arenas: Arenas) -> Stage:
        shop, steps, backend = self._workshop(arenas), self.program.steps, self._backend
        cut = len(steps) - len(list(takewhile(self._only_commits, reversed(steps))))
        units = [
            Unit([step], Kind.QUEUED, self._queue(step, arenas, shop))
            if can_be_captured(backend, step)
            else Unit([step], Kind.FALLIBLE, self._library_calls([step], arenas))
            for step in steps[:cut]
        ]
        if here := [step for step in steps[cut:] if step.nodes[0].backend is backend]:
            units.append(Unit(here, Kind.QUEUED, self._commit(here, shop)))
        if others := [step for step in steps[cut:] if step.nodes[0].backend is not backend]:
            units.append(Unit(others, Kind.COMMIT, self._library_calls(others, arenas)))
        return Binding(self.program, units, shop, self._service, self._resident)

    def _bind_steps(self, arenas: Arenas) -> list[tuple[str, Stage]]:
        shop = self._workshop(arenas)

        def alone(step: Step) -> tuple[str, Stage]:
            if not step.is_native:
                code, call = self._library_step(step, arenas)
                if (node := step.nodes[0]).backend is not CPU:
                    code = "cublas" if node.op is matmul_op else code
                    code = "kernel" if has_own_kernel(node) else code
                return code, call
            queue, guards = self._generated(step, shop), has_guard(step)

            def stage(arrays: Sequence[Array]) -> bool:
                with shop.backend.activate():
                    if guards:
                        shop.flag.fill(0)
                    queue(arrays)
                    return not (guards and shop.has_failed())

            texts = [launch.text for launch in self._listing.steps[step].launches if launch.text]
            names = [f"k{self._listing.variants[text].kernel}" for text in texts]
            return "+".join(names) or "nothing", stage

        return list(map(alone, self.program.steps))

    def _only_commits(self, step: Step) -> bool:
        """Whether `step` moves the bytes of one finished value to the caller, and no more."""
        node = step.nodes[0]
        return (
            len(step.nodes) == 1
            and all(source.op is not view and source.shape == node.shape for source in node.inputs)
            and self._commits(step)
        )

    def _commit(self, steps: Sequence[Step], shop: Workshop) -> Queue:
        places, service, start = self.program.places, self._service, shop.arena.data.ptr
        copies = [
            (places[node].array, start + places[node.inputs[0]].offset, nbytes(node))
            for (node,) in [step.nodes for step in steps]
        ]
        gate = shop.flag if self._listing.has_guards else None
        return lambda arrays: service.copy(
            [(arrays[at].data.ptr, source, size) for at, source, size in copies], gate
        )

    def _queue(self, step: Step, arenas: Arenas, shop: Workshop) -> Queue:
        if step.is_native:
            return self._generated(step, shop)
        call = Call(step, partial(self._locate, arenas))
        if not self._listing.is_gated(step):
            return call

        def queue(arrays: Sequence[Array]) -> None:
            with gated(shop.flag):
                call(arrays)

        return queue

    def _generated(self, step: Step, shop: Workshop) -> Queue:
        """Return what launches a native step. Its arguments follow `Listing.kernels`."""
        backend, (launches, scratch) = self._backend, self._listing.steps[step]
        own = {ARENA: shop.arena.data.ptr, CONSTANTS: self._packed.data.ptr}
        operands = starts(step, self.program.places)
        calls: list[tuple[Any, ...]] = []
        for text, pointers, grid, sizes in launches:
            if text is None:
                calls.append((self._service.merge, grid, (), pointers, tuple(map(np.int64, sizes))))
            else:
                number, open_sizes = self._listing.variants[text]
                first = tuple(map(np.int64, open_sizes))
                calls.append((self._kernels[number], grid, first, pointers, (shop.flag,)))

        def queue(arrays: Sequence[Array]) -> None:
            buffers = [backend.empty((size,), _BYTE) for size in scratch]
            addresses = [(own[at] if at < 0 else arrays[at].data.ptr) + o for at, o in operands]
            addresses += [buffer.data.ptr for buffer in buffers]
            for kernel, grid, first, pointers, last in calls:
                kernel(grid, BLOCK, (*first, *[np.uint64(addresses[n]) for n in pointers], *last))

        return queue
