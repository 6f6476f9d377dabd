"""DLPack, in and out.

Both ways copy. A tensor's value must never change behind its back, or a saved value would spoil a
gradient, and DLPack cannot stop the other side from writing.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.device import DeviceLike, find_backend
from tensorad._backend.dtypes import checked_dtype
from tensorad._core.handle import ARRAY
from tensorad._core.mode import current_mode
from tensorad._core.protocols import refuse_lost_derivative
from tensorad._core.registry import hook
from tensorad._core.tensor import Tensor, wrap
from tensorad._ops.creation import asarray, convert

__all__ = ["from_dlpack"]

_CPU, _CUDA, _PINNED = 1, 2, 3  # DLPack's numbers for kinds of device


@hook
def dlpack_device(tensor: Tensor) -> tuple[int, int]:
    """Implement `Tensor.__dlpack_device__`."""
    kind, _, index = str(tensor.device).partition(":")
    return (_CPU, 0) if kind == "cpu" else (_CUDA, int(index))


@hook
def to_dlpack(
    tensor: Tensor, stream: Any, max_version: Any, dl_device: Any, copy: bool | None
) -> Any:
    """Implement `Tensor.__dlpack__`."""
    refuse_lost_derivative(tensor, "DLPack export", ".detach()")
    if copy is False:
        raise BufferError("DLPack export: a tensor never shares its memory. Leave out copy=False.")
    for reader in current_mode().readers:
        reader.escaped(tensor, "a DLPack export")
    backend, array = tensor._backend, tensor._value()
    if backend is not CPU and dl_device is not None and tuple(dl_device) == (_CPU, 0):
        return backend.to_host(array).__dlpack__(max_version=max_version)
    with backend.activate():
        return backend.copy(array).__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device
        )


def from_dlpack(x: Any, /, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """Return a copy of an array from NumPy, PyTorch, CuPy or any library with DLPack.

    The result is on the array's own device, unless `device` is given.

    Examples
    --------
    >>> ta.from_dlpack(np.arange(3))
    tensor([0, 1, 2])
    """
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(
            f"from_dlpack: a {type(x).__name__} has no __dlpack__. Use ta.asarray."
        )
    if copy is False:
        raise ValueError("from_dlpack: a tensor never shares its memory. Leave out copy=False.")
    kind, index = x.__dlpack_device__()
    if isinstance(x, np.ndarray) or kind in (_CPU, _PINNED):
        result = convert(
            "from_dlpack", x if isinstance(x, np.ndarray) else np.from_dlpack(x), None, CPU
        )
    elif kind == _CUDA:
        backend = find_backend(f"cuda:{index}")
        with backend.activate():
            array = backend.xp.from_dlpack(x)
        checked_dtype("from_dlpack", array.dtype)
        result = wrap(backend.copy(array), backend, ARRAY)
    else:
        raise BufferError(f"from_dlpack: DLPack device type {kind} is neither the CPU nor CUDA.")
    for reader in current_mode().readers:
        reader.escaped(result, "a DLPack import")
    return result if device is None else result.to(device)
