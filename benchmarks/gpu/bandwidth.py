"""Checks and times one entry of the bandwidth table, in a process of its own.

Each pass runs once through the public functions, while the ops that launch hand-written kernels
are noted with their operands. Those ops are then timed alone, so a figure includes no argument
check and no matrix product. An op's bytes are those of its operands and results, counted once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
from engines import exact_pytorch
from processes import received, serve

import tensorad as ta
from gpu.entries import ENTRIES, RANDOM, Library
from tensorad._backend import cuda
from tensorad._backend.cpu import CPU
from tensorad._backend.cuda_launch import Kernel
from tensorad._backend.protocol import Backend
from tensorad._core.op import Op
from tensorad._core.tensor import wrap
from tensorad._ops.fused.base import Fused

TOLERANCE = 1e-3
WARM_UPS, REPEATS = 2, 9
COPIES_AHEAD = 16


class Call:
    """An op that launches hand-written kernels, with operands and results of its own.

    With `in_place` it overwrites the operands that it may, as it does in a compiled step.
    """

    def __init__(self, op: Op, operands: Sequence, params: dict, in_place: bool) -> None:
        self.op, self._params, self._backend = op, params, cuda.backend(0)
        with self._backend.activate():
            prepared = self._backend.copy if in_place else self._backend.contiguous
            self.operands = [prepared(array) for array in operands]
        specs = self._listed(op.infer(*self.operands, **params))
        self.results = [self._backend.empty(*spec) for spec in specs]
        if in_place:
            self.results[: len(op.shares)] = [self.operands[position] for position in op.shares]
        self.kernels = self._check()

    def _listed(self, results: Any) -> list:
        return [results] if self.op.outputs == 1 else list(results)

    def run(self) -> None:
        out = self.results[0] if self.op.outputs == 1 else self.results
        with self._backend.activate():
            self.op.compute(self._backend, out, *self.operands, **self._params)

    def run_composite(self) -> list:
        """Return the results of the definition, and of those of the fused ops that it calls."""
        with patch.object(Fused, "evaluate", _by_composite):
            return self._listed(
                _by_composite(self.op, self._backend, *self.operands, **self._params)
            )

    def _check(self) -> list[str]:
        """Compare with the composite, or failing that with the CPU. Return the kernels' names."""
        to_host = self._backend.to_host
        if self.op.composite:
            expected = [to_host(array) for array in self.run_composite()]
        else:
            operands = map(to_host, self.operands)
            expected = self._listed(self.op.evaluate(CPU, *operands, **self._params))
        for array in self.results:
            if array.dtype.kind == "f" and not any(array is other for other in self.operands):
                array.fill(np.nan)  # or an element that is never written might be right by luck
        with _noting_launches() as kernels:
            self.run()
        results = [to_host(array) for array in self.results]
        require_close(f"{self.op.name}, against its definition", results, expected, np.inf)
        return kernels


def _by_composite(op: Op, backend: Backend, *operands, **params):
    results = op.composite(*[wrap(array, backend) for array in operands], **params)
    return results._value() if op.outputs == 1 else [result._value() for result in results]


@contextmanager
def _noting_launches() -> Iterator[list[str]]:
    names, launch = [], Kernel.launch

    def noted(kernel, *arguments):
        names.append(kernel.name)
        launch(kernel, *arguments)

    with patch.object(Kernel, "launch", noted):
        yield names


@contextmanager
def _noting_ops() -> Iterator[list[tuple]]:
    """Note each op that launches a hand-written kernel, with its operands and parameters."""
    found, evaluate = [], Op.evaluate

    def noted(op, backend, *operands, **params):
        with _noting_launches() as names:
            results = evaluate(op, backend, *operands, **params)
        if names:
            found.append((op, operands, params))
        return results

    with patch.object(Op, "evaluate", noted):
        yield found


def require_close(what: str, results: list, expected: list, order: float) -> None:
    """Raise unless each array is within the tolerance, in a norm. NaN and infinity never are."""
    for number, (result, other) in enumerate(zip(results, expected, strict=True)):
        if result.shape != other.shape:
            raise AssertionError(f"{what}: result {number} is {result.shape}, not {other.shape}")
        if other.size:
            other = other.astype(np.float64).ravel()
            error, size = (np.linalg.norm(x, order) for x in (result.ravel() - other, other))
            if not error <= TOLERANCE * size < np.inf:
                raise AssertionError(f"{what}: result {number} is off by {error:.3g} in {size:.3g}")


class Stopwatch:
    """Times work on the device with events, on the default stream, which PyTorch uses too."""

    def __init__(self, size: int) -> None:
        self._backend = cuda.backend(0)
        numbers = np.random.default_rng(2).random(size, np.float32)
        self._source = self._backend.from_host(numbers)
        self._target = self._backend.empty(numbers.shape, numbers.dtype)

    def _copy(self) -> None:
        self._backend.xp.copyto(self._target, self._source)

    def seconds(self, work: Callable[[], Any]) -> float:
        cupy, times = self._backend.xp, []
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        for _ in range(WARM_UPS + REPEATS):
            # These keep the device busy until Python has queued the work, and empty its cache.
            for _ in range(COPIES_AHEAD):
                self._copy()
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(cupy.cuda.get_elapsed_time(start, end) / 1e3)
        return median(times[WARM_UPS:])

    def copy_rate(self) -> float:
        """Return the bytes that a copy reads and writes in a second."""
        return 2 * self._source.nbytes / self.seconds(self._copy)


class Trial:
    """An entry whose results have been checked. `peers_device` is None where PyTorch is missing."""

    def __init__(self, name: str, size: int, peers_device: str | None) -> None:
        self._torch = torch = peers_device and exact_pytorch()
        self._theirs = {}
        if torch:
            peer = Library(torch, lambda x: torch.tensor(x, device=peers_device), _generator())
            self._theirs = ENTRIES[name](peer, size)
        self.calls: dict[str, list[Call]] = {}
        for label, run in ENTRIES[name](Library(ta, ta.tensor, _generator()), size).items():
            with _noting_ops() as found:
                results = run()
            if torch and name not in RANDOM:
                # The libraries may round a sum apart, and so put a few elements across a kink.
                ours = [result.numpy() for result in results]
                expected = [result.detach().cpu().numpy() for result in self._theirs[label]()]
                require_close(f"{name} {label}, against PyTorch", ours, expected, 2)
            self.calls[label] = [Call(*each, in_place=label == "step") for each in found]
        if not any(self.calls.values()):
            raise AssertionError(f"{name} launched no hand-written kernel")
        self._stopwatch = Stopwatch(size)
        self._rest()

    def _rest(self) -> None:
        """Leave the device idle, and its memory to the other processes."""
        ta.cuda.synchronize()
        ta.memory.release()
        if self._torch:
            self._torch.cuda.empty_cache()

    def measure(self) -> dict:
        seconds, copy_rate, rows = self._stopwatch.seconds, self._stopwatch.copy_rate(), []
        for label, calls in self.calls.items():
            theirs = seconds(self._theirs[label]) if calls and self._torch else None
            for call in calls:
                moved = sum(array.nbytes for array in (*call.operands, *call.results))
                ours = seconds(call.run)
                composite = seconds(call.run_composite) if call.op.composite else None
                row = {"pass": label, "op": call.op.name, "kernels": call.kernels, "bytes": moved}
                row |= {"seconds": ours, "composite_seconds": composite, "pytorch_seconds": theirs}
                rows.append(row | {"shapes": [array.shape for array in call.operands]})
        self._rest()
        return {"copy_bytes_a_second": copy_rate, "rows": rows}


def _generator() -> np.random.Generator:
    return np.random.default_rng(0)


if __name__ == "__main__":
    name, size, peers_device = received()
    if peers_device:
        exact_pytorch()  # before CuPy, which then shares the CUDA libraries that it has loaded
    ta.set_default_device("cuda")
    ta.memory.set_cache_limit(1 << 50)  # or a composite would be timed with the driver's allocator
    serve({"checked": True}, Trial(name, size, peers_device).measure)
