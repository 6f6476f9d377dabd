"""Device names, and the device on which new tensors are made."""

from __future__ import annotations

import re
from contextvars import ContextVar
from typing import Any, TypeAlias

from tensorad._backend import cuda
from tensorad._backend.cpu import CPU
from tensorad._backend.errors import UnknownDeviceError
from tensorad._backend.protocol import Backend

DeviceLike: TypeAlias = "str | Device"

_entered: ContextVar[tuple[Backend, ...]] = ContextVar("tensorad.devices", default=())
_default: Backend = CPU


class Device:
    """A place where tensors live. Get one from `device` or `Tensor.device`.

    It prints as, and equals, its name. As a context manager it sets where new tensors are made.
    """

    __module__ = "tensorad"
    __slots__ = ("_backend",)

    def __init__(self, name: DeviceLike) -> None:
        self._backend: Backend = find_backend(name)

    @property
    def type(self) -> str:
        """Either "cpu" or "cuda"."""
        return self._backend.name.partition(":")[0]

    def __enter__(self) -> Device:
        _entered.set((*_entered.get(), self._backend))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str | Device) and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)

    def __str__(self) -> str:
        return self._backend.name

    def __repr__(self) -> str:
        return f"device({str(self)!r})"


def current_backend() -> Backend:
    """Return the backend on which new tensors are made."""
    entered = _entered.get()
    return entered[-1] if entered else _default


def find_backend(name: DeviceLike | None) -> Backend:
    """Return the backend of a device, or the current one for None."""
    if name is None:
        return current_backend()
    if isinstance(name, Device):
        return name._backend
    expected = 'Expected "cpu", "cuda", "cuda:N" or "auto".'
    if not isinstance(name, str):
        raise TypeError(f"device: got {name!r}, which is not a name. {expected}")
    if name == "cpu":
        return CPU
    if name == "auto":
        return cuda.own_backend() if cuda.device_count() else CPU
    if match := re.fullmatch("cuda(?::([0-9]+))?", name):
        return cuda.backend(int(match[1])) if match[1] else cuda.own_backend()
    raise UnknownDeviceError(f"device: there is no device called {name!r}. {expected}")


def device(name: DeviceLike) -> Device:
    """Return a device. Inside `with`, this thread makes its new tensors there.

    Parameters
    ----------
    name : str or Device
        "cpu", "cuda", "cuda:N", or "auto" for CUDA where it is usable. "cuda" is "cuda:0", or
        after `ta.distributed.init()` the rank's own GPU.

    Raises
    ------
    DeviceError
        If the name is unknown or the device cannot be used.

    Examples
    --------
    >>> with ta.device("cpu"):
    ...     print(ta.zeros(3).device)
    cpu
    """
    return Device(name)


def current_device() -> Device:
    """Return the device on which this thread makes new tensors.

    Examples
    --------
    >>> ta.current_device()
    device('cpu')
    """
    return Device(current_backend().name)


def set_default_device(name: DeviceLike) -> None:
    """Set the device that every thread uses outside any `with ta.device(...)` block.

    Examples
    --------
    >>> ta.set_default_device("cpu")
    """
    global _default
    _default = find_backend(name)
