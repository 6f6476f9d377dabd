"""Numbers that change from step to step, such as a rate or an epoch.

Each is held in a 0-d float64 tensor on the host, so that a compiled step reads and writes it anew
on every call, and so that looking at it never waits for a device. Formulas are written once: they
get floats in eager code, and tensors while they are recorded.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import FLOAT64
from tensorad._compiler.errors import Unreplayable
from tensorad._core.handle import WEAK
from tensorad._core.mode import current_mode
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops import elementwise
from tensorad._ops.creation import constant, convert

if TYPE_CHECKING:
    from tensorad._compiler.recorder import Recorder


def recorder() -> Recorder | None:
    """Return the compiler's recorder, if one is at work."""
    for reader in current_mode().readers:
        from tensorad._compiler.recorder import Recorder  # too slow for `import tensorad`

        if isinstance(reader, Recorder):
            return reader
    return None


def refuse_recording(reason: str) -> None:
    """Have a function that is being recorded undone, and called again eagerly."""
    if reader := recorder():
        reader.refusal = None
        reader.refuse(reason)
        raise Unreplayable


def held(value: Any = 0.0) -> Tensor:
    """Return a new tensor that holds a number."""
    tensor = constant(np.zeros(()), CPU)
    assign(tensor, value)
    return tensor


def operand(name: str, value: Any) -> Any:
    """Return one real number that a user gave as a float, or as a tensor while it is recorded."""
    if type(value) is float:
        return value
    if not isinstance(value, Tensor):
        value = np.asarray(value)
    if value.size != 1 or value.dtype.kind not in "fiu":
        raise TypeError(f"{name}: got {value!r}, expected one real number.")
    if isinstance(value, Tensor) and current_mode().readers:
        return snapshot(value.detach().reshape(())).astype(FLOAT64).to(CPU.name)
    return float(value.item())


def traced(tensor: Tensor) -> Any:
    """Return a held number for a formula."""
    return snapshot(tensor) if current_mode().readers else tensor._array.item()


def shown(tensor: Tensor) -> Any:
    """Return a held number as a user's float. A real one would be frozen into a recording."""
    if not (readers := current_mode().readers):
        return tensor._array.item()
    number = snapshot(tensor, WEAK)
    for reader in readers:
        reader.float_arithmetic(number)
    return number


def assign(tensor: Tensor, value: Any) -> None:
    """Give a held number, or its copy on a device, the result of a formula."""
    backend = tensor._backend
    if isinstance(value, Tensor) or current_mode().readers:
        tensor._rebind(convert("assign", value, FLOAT64, backend).to(backend.name))
        return
    # As a replay writes it: the buffer and the version stay, so a plan has nothing to check anew.
    if not backend.is_exclusive(tensor._array):
        tensor._own()
    if backend is CPU:
        tensor._array[()] = value
    else:
        with backend.activate():
            tensor._array.fill(value)


def whole(number: float) -> Any:
    """Return a float as an integer, if it is one."""
    return int(number) if number.is_integer() else number


def pick(condition: Any, chosen: Any, other: Any) -> Any:
    """Return `chosen if condition else other`, without a branch in a recording."""
    if isinstance(condition, Tensor):
        return elementwise.select(condition, chosen, other)
    return chosen if condition else other


def cos(angle: Any) -> Any:
    """Return the cosine of a float or a tensor."""
    return elementwise.cos(angle) if isinstance(angle, Tensor) else math.cos(angle)


def divides(period: float, count: Any) -> Any:
    """Whether the whole number `count` is a multiple of `period`."""
    floor = elementwise.floor if isinstance(count, Tensor) else math.floor
    return floor(count / period) * period == count


class Number:
    """An attribute that reads as a float, and is held in a tensor under its own name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if self._name not in vars(instance):
            raise AttributeError(f"{type(instance).__name__}: {self._name} has not been set.")
        return self._read(vars(instance)[self._name])

    def __set__(self, instance: Any, value: Any) -> None:
        members, name = instance.__dict__, self._name
        members[name] = self._written(members.get(name), value)

    def _read(self, kept: Any) -> Any:
        return shown(kept) if isinstance(kept, Tensor) else kept

    def _written(self, kept: Any, value: Any) -> Any:
        if type(value) is not float:
            value = operand(self._name, value)
        if not isinstance(kept, Tensor):
            return held(value)
        assign(kept, value)
        return kept


class Count(Number):
    """A `Number` that reads as an integer. A recording that reads it relies on its value."""

    def _read(self, kept: Any) -> Any:
        return whole(float(super()._read(kept)))


class Numbers(Number):
    """A list of them."""

    def _read(self, kept: Any) -> Any:
        return list(map(super()._read, kept))

    def _written(self, kept: Any, value: Any) -> Any:
        if kept is None or len(kept) != len(value):
            kept = [None] * len(value)
        kept[:] = map(super()._written, kept, value)
        return kept
