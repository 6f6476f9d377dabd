"""How a tensor meets Python and NumPy: conversions and text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.errors import DeviceError
from tensorad._core.handle import WEAK
from tensorad._core.mode import current_mode
from tensorad._core.node import can_differentiate
from tensorad._core.registry import FUNCTIONS

if TYPE_CHECKING:
    from tensorad._core.tensor import Tensor

_IMPLIED_DTYPES = ("bool", "int64", "float64", "complex128")


def _on_host(tensor: Tensor, copy: bool = False) -> np.ndarray:
    array = tensor._value()
    return tensor._backend.to_host(array) if copy or tensor._backend is not CPU else array


def escape(tensor: Tensor, how: str, copy: bool = True) -> np.ndarray:
    """Return the value as a NumPy array, which no reader can follow."""
    tensor._escape(how)
    for reader in current_mode().readers:
        reader.escaped(tensor, how)
    return _on_host(tensor, copy)


def decide(tensor: Tensor, kind: type) -> Any:
    """Return the one element as a `kind`, telling the readers that Python relies on it."""
    tensor._escape("a branch on it" if kind is bool else f"{kind.__name__}()")
    result = kind(_on_host(tensor).item())
    if readers := current_mode().readers:
        if kind is bool:
            tensor = tensor.astype(bool)
        elif kind is int and tensor.dtype.kind == "f":
            tensor = FUNCTIONS["trunc"](tensor)
        for reader in readers:
            reader.branched(tensor)
    return result


def for_text(tensor: Tensor) -> np.ndarray:
    """Return the value as a NumPy array, to be formatted."""
    tensor._escape("formatting")
    if tensor._kind == WEAK and not tensor._has_tangent():  # its text may serve as a key
        decide(tensor, float)
    for reader in current_mode().readers:
        reader.formatted(tensor)
    return _on_host(tensor)


def describe(tensor: Tensor) -> str:
    """Return the tensor's `repr`."""
    tensor._value()
    if tensor._batch():
        return f"tensor(<one for each example>, shape={tensor.shape}, dtype={tensor.dtype})"
    array = for_text(tensor)
    if tensor._kind == WEAK and not tensor._has_derivative():
        return repr(array.item())
    parts = [np.array2string(array, separator=", ", prefix="tensor(")]
    if (array.size == 0 and array.ndim > 1) or array.size > np.get_printoptions()["threshold"]:
        parts.append(f"shape={array.shape}")
    if array.dtype.name not in _IMPLIED_DTYPES:
        parts.append(f"dtype={array.dtype}")
    if tensor._backend is not CPU:
        parts.append(f"device={tensor._backend.name!r}")
    if tensor.requires_grad:
        parts.append("requires_grad=True")
    return f"tensor({', '.join(parts)})"


def would_lose_derivative(tensor: Tensor) -> bool:
    """Whether `tensor` has a derivative that could still be asked for."""
    tensor._value()
    return tensor._has_tangent() or can_differentiate(tensor._node)


def whole_batch(tensor: Tensor) -> Tensor:
    """Return the values that `tensor` has in all examples, with an axis for each `vmap`."""
    tensor._value()
    while level := tensor._batch():
        tensor = level.mark_of(tensor)
    return tensor


# NumPy converts what it is asked to store, so these two conversions are often not the user's own.
_ARRAY_REMEDY = (
    " To put it in an array, make that array with ta.zeros or ta.asarray, or change the file's "
    "import to `import tensorad.numpy as np`."
)


def refuse_lost_derivative(tensor: Tensor, how: str, remedy: str) -> None:
    """Raise if converting `tensor` would drop a derivative that could still be asked for."""
    tensor._escape(how)
    if tensor._has_derivative() and current_mode().grad and would_lose_derivative(tensor):
        raise TypeError(
            f"{how}: this tensor can still be differentiated, and converting it would silently "
            f"drop the derivative. Keep to tensors and ta functions, or use {remedy} to drop it "
            "on purpose." + (_ARRAY_REMEDY if how in ("float()", "np.asarray()") else "")
        )


def check_single(tensor: Tensor, name: str, error: type[Exception]) -> None:
    """Raise `error` unless the tensor has exactly one element."""
    if tensor._value().size != 1:
        raise error(
            f"{name}: got a tensor of shape {tensor.shape}, but needs exactly one element. "
            "Reduce it first, with .any(), .all() or .sum() for example."
        )


def check_like(name: str, value: Tensor, model: Tensor) -> None:
    """Raise unless `value` has the shape, dtype and device of `model`."""
    array, like = value._value(), model._value()
    if array.shape != like.shape:
        raise ValueError(f"{name}: got shape {array.shape}, expected {like.shape}.")
    if array.dtype != like.dtype:
        raise TypeError(f"{name}: got dtype {array.dtype}, expected {like.dtype}. Use .astype().")
    if value._backend is not model._backend:
        raise mixed_devices(name, value._backend.name, model._backend.name)


def mixed_devices(name: str, first: str, second: str) -> DeviceError:
    """Return the error for tensors on two devices."""
    target = first if second == "cpu" else second
    return DeviceError(
        f'{name}: one tensor is on {first} and one on {second}. Move one with .to("{target}").'
    )


def as_numpy(tensor: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    """Implement `np.asarray(tensor)`."""
    refuse_lost_derivative(tensor, "np.asarray()", ".numpy()")
    if copy is False:
        raise ValueError("np.asarray: a tensor never shares its memory. Leave out copy=False.")
    array = escape(tensor, "np.asarray()")
    # A caller that asked for no copy may write to this one, and expect the tensor to change.
    array.flags.writeable = bool(copy)
    return np.asarray(array, dtype)
