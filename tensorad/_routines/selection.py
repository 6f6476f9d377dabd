"""Reading and writing elements that indices or conditions name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorad._backend.dtypes import BOOL
from tensorad._core.dispatch import promotion_types
from tensorad._core.protocols import whole_batch
from tensorad._core.registry import FUNCTIONS, numpy_function
from tensorad._core.tensor import Tensor, is_scalar
from tensorad._ops.creation import as_tensor, copy_of
from tensorad._ops.elementwise import clip, where
from tensorad._ops.masks import flatnonzero
from tensorad._ops.pointwise import broadcast_shapes
from tensorad._ops.shape import one_axis, refuse_out, stack
from tensorad._ops.views import expanded, reshaped
from tensorad._routines.operands import (
    beside,
    counting,
    flat,
    integers,
    lined_up,
    one_of,
    resized,
    tensors,
    with_axis,
)

__all__ = [
    "choose", "compress", "copyto", "put", "put_along_axis", "select", "take", "take_along_axis",
]  # fmt: skip


def _in_range(name: str, indices: Tensor, size: int, mode: str) -> Tensor:
    one_of(name, "mode", mode, "raise", "wrap", "clip")
    if mode == "raise" or not size:
        return indices
    return indices % size if mode == "wrap" else clip(indices, 0, size - 1)


@numpy_function
def take(
    x: Any, indices: Any, /, axis: int | None = None, out: None = None, mode: str = "raise"
) -> Tensor:
    """Return a copy of the elements at `indices` along `axis`, or in the flattened array.

    Examples
    --------
    >>> ta.take([10, 20, 30], [2, 0])
    tensor([30, 10])
    """
    refuse_out("take", out)
    x = as_tensor("take", x, indices)
    # Indexing a view handle reaches its root directly, so the adjoint costs only what was taken.
    x, axis = with_axis("take", x.reshape(-1) if axis is None else x, axis)
    indices = _in_range("take", integers("take", x, indices), x.shape[axis], mode)
    taken = x[(slice(None),) * axis + (flat(indices),)]
    return reshaped(taken, resized(x.shape, axis, *indices.shape))


def _key_along(name: str, x: Tensor, indices: Any, axis: int) -> tuple[Tensor, ...]:
    indices, axis = beside(name, x, indices), one_axis(name, axis, x.ndim)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"{name}: the indices have dtype {indices.dtype}, expected integers.")
    if indices.ndim != x.ndim:
        raise ValueError(
            f"{name}: the indices have shape {indices.shape}, but need as many axes as the "
            f"array's shape {x.shape}."
        )
    return tuple(
        indices if other == axis else lined_up(counting(x, size), other, x.ndim)
        for other, size in enumerate(x.shape)
    )


@numpy_function
def take_along_axis(x: Any, /, indices: Any, axis: int | None = -1) -> Tensor:
    """Return the elements that `indices` picks from each line along `axis`.

    Examples
    --------
    >>> ta.take_along_axis(ta.tensor([[1, 2], [3, 4]]), ta.tensor([[1], [0]]), axis=1)
    tensor([[2],
            [3]])
    """
    x = as_tensor("take_along_axis", x, indices)
    if axis is None:
        x, axis = flat(x), 0
    return x[_key_along("take_along_axis", x, indices, axis)]


def _write_to_numpy(function: Callable[..., None], target: Any, *args: Any) -> None:
    """Leave the write to NumPy. Converting a tensor raises if it would lose a derivative."""
    function(target, *[np.asarray(arg) if isinstance(arg, Tensor) else arg for arg in args])


def _write_flat(x: Tensor, indices: Tensor, values: Any) -> None:
    """Write at positions in the flattened `x`, which may be a view that cannot be flattened."""
    if x.ndim <= 1:
        (x if x.shape else x[None])[indices] = values
        return
    key = []
    for size in x.shape[:0:-1]:
        key.append(indices % max(size, 1))
        indices = indices // max(size, 1)
    x[(indices, *key[::-1])] = values  # the first axis shows any index that is out of range


@numpy_function
def put_along_axis(x: Any, /, indices: Any, values: Any, axis: int | None) -> None:
    """Write `values` in place, at the elements that `take_along_axis` would read."""
    if not isinstance(x, Tensor):
        _write_to_numpy(np.put_along_axis, x, indices, values, axis)
    elif axis is None:
        _write_flat(x, _key_along("put_along_axis", flat(x), indices, 0)[0], values)
    else:
        x[_key_along("put_along_axis", x, indices, axis)] = values


@numpy_function
def put(x: Any, /, ind: Any, v: Any, mode: str = "raise") -> None:
    """Write `v`, repeated as needed, in place at the positions `ind` of the flattened array."""
    if not isinstance(x, Tensor):
        _write_to_numpy(np.put, x, ind, v, mode)
        return
    indices = _in_range("put", flat(integers("put", x, ind)), x.size, mode)
    values = flat(beside("put", x, v, x.dtype))
    if values.size:
        _write_flat(x, indices, values[np.arange(indices.size) % values.size])


@numpy_function
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    """Write `src` to `dst` in place, broadcast, wherever `where` holds."""
    if not isinstance(dst, Tensor):
        _write_to_numpy(np.copyto, dst, src, casting, where)
        return
    dtype = _common_dtype([dst, src]) if is_scalar(src) else beside("copyto", dst, src).dtype
    if not np.can_cast(dtype, dst.dtype, casting):
        raise TypeError(
            f"copyto: cannot convert {dtype} to {dst.dtype} with casting={casting!r}. "
            "Convert it with .astype()."
        )
    src = beside("copyto", dst, src, dst.dtype)
    if where is not True:
        src = FUNCTIONS["where"](_condition("copyto", dst, where), src, dst)
    dst[...] = src


def _common_dtype(values: Sequence[Any]) -> Any:
    kinds = promotion_types(values)
    return np.result_type(*[kind() if isinstance(kind, type) else kind for kind in kinds])


def _condition(name: str, x: Tensor, value: Any) -> Tensor:
    mask = beside(name, x, value)
    if mask.dtype != BOOL:
        raise TypeError(f"{name}: a condition has dtype {mask.dtype}, expected bool. Use != 0.")
    return mask


def _promoted(name: str, x: Tensor, values: Sequence[Any]) -> list[Tensor]:
    """Return the values in their common dtype, in which Python numbers have the least say."""
    values = [value if is_scalar(value) else beside(name, x, value) for value in values]
    dtype = _common_dtype(values)
    return [beside(name, x, value, dtype) for value in values]


@numpy_function
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    """Return, element by element, the choice of the first condition that holds, else `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(
            f"select: got {len(condlist)} conditions and {len(choicelist)} choices, but needs "
            "as many of each, and at least one."
        )
    first = as_tensor("select", condlist[0], *condlist, *choicelist, default)
    *choices, result = _promoted("select", first, [*choicelist, default])
    for condition, choice in reversed(list(zip(condlist, choices))):
        result = where(_condition("select", first, condition), choice, result)
    return copy_of(result)


@numpy_function
def choose(x: Any, /, choices: Any, out: None = None, mode: str = "raise") -> Tensor:
    """Return, element by element, the choice that `x` numbers."""
    refuse_out("choose", out)
    choices = list(choices)
    if not choices:
        raise ValueError("choose: got no choices, but needs at least one.")
    x = as_tensor("choose", x, *choices)
    x = _in_range("choose", integers("choose", x, x), len(choices), mode)
    if mode == "raise" and whole_batch((x < 0) | (x >= len(choices))).any():
        raise ValueError(f"choose: an entry is not from 0 to {len(choices) - 1}. See mode=.")
    choices = _promoted("choose", x, choices)
    shape = broadcast_shapes("choose", [x.shape, *[choice.shape for choice in choices]])
    table = stack([expanded(choice, shape) for choice in choices])
    return reshaped(take_along_axis(table, expanded(x, (1, *shape)), 0), shape)


@numpy_function
def compress(condition: Any, x: Any, /, axis: int | None = None, out: None = None) -> Tensor:
    """Return the slices along `axis` for which the vector `condition` holds."""
    refuse_out("compress", out)
    condition, x = tensors("compress", condition, x)
    if condition.ndim != 1:
        raise ValueError(f"compress: the condition has shape {condition.shape}, expected a vector.")
    return take(x, flatnonzero(condition), axis)
