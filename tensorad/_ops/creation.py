"""Making tensors, and converting them between dtypes and devices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._backend.device import DeviceLike, find_backend
from tensorad._backend.dtypes import FLOAT64, checked_dtype, host_array
from tensorad._backend.layout import Shape
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import apply, common_backend
from tensorad._core.handle import ARRAY, COMPUTED
from tensorad._core.mode import current_mode
from tensorad._core.node import Node
from tensorad._core.op import Spec
from tensorad._core.registry import FUNCTIONS, hook, numpy_function
from tensorad._core.tensor import Tensor, is_scalar, snapshot, wrap
from tensorad._core.tree import flatten_values, unflatten
from tensorad._ops.families import Linear, Stacked
from tensorad._ops.pointwise import Elementwise, broadcast_shapes, cast, copy

__all__ = [
    "arange", "asarray", "astype", "empty", "empty_like", "eye", "full", "full_like", "linspace",
    "ones", "ones_like", "stop_gradient", "tensor", "zeros", "zeros_like",
]  # fmt: skip


class Alias(Elementwise):
    """An op that only changes what is differentiated. Its result shares the operand's buffer."""

    def __init__(self, name: str, partials: Sequence[int]) -> None:
        super().__init__(name, {"fiub": "{x}"}, partials, _assign, like=lambda x: (x, x))

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        return operands[0]


def _assign(xp: Any, x: Array, out: Array) -> None:
    xp.copyto(out, x)


identity = Alias("identity", [1])
_stop_gradient = Alias("stop_gradient", [])

recall = Elementwise(
    "recall",  # a copy that the compiler merges with no other, since its `serial` differs
    {"fiub": "{x}"},
    function=lambda xp, x, out, serial: xp.copyto(out, x),
    like=lambda x: (x, x),
)


class _Transfer(Linear, Stacked):
    """The operand's value on the device `target`."""

    def infer(self, x: Array, target: Backend) -> Spec:
        return x.shape, x.dtype

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        return params["target"].from_host(backend.to_host(operands[0]))

    def compute(self, backend: Backend, out: Array, x: Array, target: Backend) -> None:
        with target.activate():
            target.xp.copyto(out, self.evaluate(backend, x, target=target))

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [self(g, target=inputs[0].backend)]


transfer = _Transfer("transfer")


def tensors_in(data: Any) -> list[Tensor]:
    """Return the tensors in a nested list, looking at the type of each item only once."""
    found: list[Tensor] = []
    pending = [data] if isinstance(data, list | tuple) else []
    while pending:
        items = pending.pop()
        kinds = set(map(type, items))
        if any(issubclass(kind, np.ndarray) and hasattr(kind, "filled") for kind in kinds):
            host_array("asarray", next(item for item in items if hasattr(item, "filled")))  # raises
        if any(issubclass(kind, Tensor | list | tuple) for kind in kinds):
            found += [item for item in items if isinstance(item, Tensor)]
            pending += [item for item in items if isinstance(item, list | tuple)]
    return found


@hook
def convert(name: str, data: Any, dtype: Any, backend: Backend | None) -> Tensor:
    """Return `data` as a tensor, on behalf of the op `name`.

    A tensor of the right dtype is returned as it is. Tensors stay on their device, and other
    data is copied to `backend`, or to the current device.
    """
    if isinstance(data, Tensor):
        return data if dtype is None else cast(data, checked_dtype(name, dtype))
    if inside := tensors_in(data):
        backend = common_backend(name, inside)
        rows = [convert(name, row, dtype, backend) for row in data]
        return FUNCTIONS["stack"](rows)
    return constant(host_array(name, data, dtype), backend or find_backend(None))


def constant(array: np.ndarray, backend: Backend) -> Tensor:
    """Return a copy of a NumPy array of a supported dtype as a tensor."""
    result = wrap(backend.from_host(array), backend, ARRAY)
    for reader in current_mode().readers:
        reader.created(result)
    return result


def as_tensor(name: str, data: Any, *others: Any) -> Tensor:
    """Return `data` as a tensor, on the device of the tensors among `others` if it is not one."""
    if isinstance(data, Tensor):
        return data
    return convert(name, data, None, common_backend(name, others))


def as_shape(name: str, shape: Any) -> Shape:
    """Return an integer or a sequence of integers as a tuple."""
    try:
        if isinstance(shape, tuple | list) or getattr(shape, "ndim", 0) > 0:
            return tuple(map(operator.index, shape))
        return (operator.index(shape),)
    except TypeError:
        raise TypeError(
            f"{name}: got the shape {shape!r}, expected an integer or a tuple of integers."
        ) from None


@hook
def to_device(x: Tensor, device: DeviceLike) -> Tensor:
    """Implement `Tensor.to`."""
    if isinstance(device, np.dtype | type):
        raise TypeError(f"to: got {device!r}, expected a device. Use .astype() for a dtype.")
    target = find_backend(device)
    x._value()
    return x if x._backend is target else apply(transfer, x, target=target)


def _placed(name: str, data: Any, dtype: Any, device: DeviceLike | None) -> Tensor:
    result = convert(name, data, dtype, find_backend(device))
    return result if device is None else to_device(result, device)


@hook
def tensor(
    data: Any, dtype: Any = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """Return a new tensor with a copy of `data`.

    Parameters
    ----------
    data : array_like
        An array, a number, a pandas object (by position), a tensor or nested lists of these.
        Derivatives flow back to the tensors in it, unless `requires_grad` makes a new leaf.
    dtype : dtype, optional
        By default, what NumPy would choose.
    device : str or Device, optional
        By default, the device of the tensors in `data`, else the current one.
    requires_grad : bool
        Whether `backward` accumulates a gradient into the result's `grad`.

    Examples
    --------
    >>> ta.tensor([[1, 2], [3, 4]], dtype=ta.float32)
    tensor([[1., 2.],
            [3., 4.]], dtype=float32)
    """
    result = _placed("tensor", data, dtype, device)
    if requires_grad:
        return stop_gradient(result).requires_grad_()
    return snapshot(result, ARRAY)


def asarray(
    data: Any, dtype: Any = None, *, device: DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """Return `data` itself if it is a tensor of that dtype and device, else a copy as a tensor.

    Examples
    --------
    >>> x = ta.asarray([1.0, 2.0])
    >>> ta.asarray(x) is x
    True
    """
    result = _placed("asarray", data, dtype, device)
    if copy is False and result is not data:
        raise ValueError("asarray: this conversion needs a copy. Leave out copy=False.")
    is_array = result is data and (data.shape or data._kind == ARRAY)
    if is_array and not copy and not data._stands_for_host_data():
        return result
    return snapshot(result, ARRAY)


@hook
def stop_gradient(x: Any) -> Any:
    """Return the value of `x` as an independent tensor through which no derivative flows.

    A container of tensors or arrays gives a container, as in JAX.

    Examples
    --------
    >>> ta.grad(lambda x: x * ta.stop_gradient(x))(3.0)
    tensor(3.)
    """
    if not isinstance(x, Tensor):
        leaves, structure = flatten_values(x)
        is_tree = not isinstance(x, list | tuple) or any(hasattr(v, "shape") for v in leaves)
        if structure is not None and is_tree:
            return unflatten(structure, map(stop_gradient, leaves))
        x = as_tensor("stop_gradient", x)
    result: Tensor = apply(_stop_gradient, x)
    result._array, result._kind = x._unpinned(), x._kind
    return result


@numpy_function
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: DeviceLike | None = None) -> Tensor:
    """Return `x` converted to `dtype`: an independent tensor, unless `copy` is false.

    Examples
    --------
    >>> ta.astype(ta.tensor([1.5, 2.5]), ta.int64)
    tensor([1, 2])
    """
    result = _placed("astype", x, dtype, device)
    if result is x and not copy:
        return result
    return snapshot(result, ARRAY if getattr(x, "_kind", ARRAY) == ARRAY else COMPUTED)


def copy_of(x: Any, order: str = "K") -> Tensor:
    """Return an independent tensor of the same value. The buffer is copied on the first write."""
    if order not in ("K", "A", "C"):
        raise NotImplementedError(f"copy: order={order!r} is not supported: tensors are C-ordered.")
    return snapshot(as_tensor("copy", x), ARRAY)


FUNCTIONS["copy"] = copy_of


def _filled(name: str, shape: Any, value: Any, dtype: Any, device: DeviceLike | None) -> Tensor:
    shape = as_shape(name, shape)
    if shape and min(shape) < 0:
        raise ValueError(f"{name}: got the shape {shape}, but sizes cannot be negative.")
    value = _placed(name, value, dtype, device)
    if broadcast_shapes(name, [shape, value.shape]) != shape:
        raise ValueError(f"{name}: a value of shape {value.shape} cannot fill the shape {shape}.")
    result: Tensor = apply(copy, value, shape=shape, dtype=value.dtype)
    result._kind = ARRAY
    return result


def full(
    shape: Any, fill_value: Any, dtype: Any = None, *, device: DeviceLike | None = None
) -> Tensor:
    """Return a tensor of `shape` filled with `fill_value`.

    Examples
    --------
    >>> ta.full(2, 7.0)
    tensor([7., 7.])
    """
    return _filled("full", shape, fill_value, dtype, device)


def zeros(shape: Any, dtype: Any = None, *, device: DeviceLike | None = None) -> Tensor:
    """Return a tensor of zeros, float64 by default.

    Examples
    --------
    >>> ta.zeros(2)
    tensor([0., 0.])
    """
    return _filled("zeros", shape, 0, FLOAT64 if dtype is None else dtype, device)


def ones(shape: Any, dtype: Any = None, *, device: DeviceLike | None = None) -> Tensor:
    """Return a tensor of ones, float64 by default.

    Examples
    --------
    >>> ta.ones(2, dtype=ta.int64)
    tensor([1, 1])
    """
    return _filled("ones", shape, 1, FLOAT64 if dtype is None else dtype, device)


def empty(shape: Any, dtype: Any = None, *, device: DeviceLike | None = None) -> Tensor:
    """Return a tensor to be filled in. It holds zeros, so that every executor agrees on it.

    Examples
    --------
    >>> ta.empty((2, 3)).shape
    (2, 3)
    """
    return zeros(shape, dtype, device=device)


@numpy_function
def full_like(
    x: Any,
    /,
    fill_value: Any,
    dtype: Any = None,
    *,
    shape: Any = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """Return `fill_value` in the shape of `x`, and by default in its dtype and on its device.

    Examples
    --------
    >>> ta.full_like(ta.tensor([1, 2]), 5)
    tensor([5, 5])
    """
    x = as_tensor("full_like", x)
    dtype = x.dtype if dtype is None else dtype
    return _filled(
        "full_like",
        x.shape if shape is None else shape,
        fill_value,
        dtype,
        x.device if device is None else device,
    )


@numpy_function
def zeros_like(
    x: Any, /, dtype: Any = None, *, shape: Any = None, device: DeviceLike | None = None
) -> Tensor:
    """Return zeros like `x`; see `full_like`."""
    return full_like(x, 0, dtype, shape=shape, device=device)


@numpy_function
def ones_like(
    x: Any, /, dtype: Any = None, *, shape: Any = None, device: DeviceLike | None = None
) -> Tensor:
    """Return ones like `x`; see `full_like`."""
    return full_like(x, 1, dtype, shape=shape, device=device)


@numpy_function
def empty_like(
    x: Any, /, dtype: Any = None, *, shape: Any = None, device: DeviceLike | None = None
) -> Tensor:
    """Return a tensor like `x` to be filled in; see `empty`."""
    return full_like(x, 0, dtype, shape=shape, device=device)


def _number(value: Any) -> Any:
    if isinstance(value, Tensor):
        return float(value) if value.dtype.kind == "f" else int(value)
    return value


def arange(
    start: Any,
    /,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """Return the values from `start` up to, but not including, `stop`.

    Examples
    --------
    >>> ta.arange(3)
    tensor([0, 1, 2])
    """
    values = np.arange(*map(_number, (start, stop, step)), dtype=dtype)
    return _placed("arange", values, None, device)


@numpy_function
def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    *,
    device: DeviceLike | None = None,
) -> Any:
    """Return `num` evenly spaced values. They are differentiable in `start` and `stop`.

    Examples
    --------
    >>> ta.linspace(0, 1, 3)
    tensor([0. , 0.5, 1. ])
    """
    if retstep:
        gaps = num - bool(endpoint)
        step = FUNCTIONS["subtract"](stop, start) / gaps if gaps > 0 else np.nan
        return linspace(start, stop, num, endpoint, dtype=dtype, device=device), step
    if not isinstance(start, Tensor) and not isinstance(stop, Tensor):
        return _placed(
            "linspace", np.linspace(start, stop, num, endpoint, dtype=dtype), None, device
        )
    start, stop = (
        end if is_scalar(end) else as_tensor("linspace", end, start, stop) for end in (start, stop)
    )
    kinds = [1.0 if is_scalar(end) else end.dtype for end in (start, stop)]
    floating = np.result_type(*kinds, 1.0)
    span = np.ones((), floating) * stop - start  # in floats, since integers might wrap around
    ramp = np.linspace(0, 1, num, endpoint, dtype=floating)
    values = ramp.reshape(-1, *[1] * span.ndim) * span + start
    if endpoint and num > 1:
        values[-1] = stop
    if dtype is not None and np.dtype(dtype).kind in "iu":
        values = FUNCTIONS["floor"](values)
    return _placed("linspace", values, dtype, device)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: Any = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """Return a matrix with ones on the `k`-th diagonal and zeros elsewhere.

    Examples
    --------
    >>> ta.eye(2)
    tensor([[1., 0.],
            [0., 1.]])
    """
    return _placed(
        "eye", np.eye(n_rows, n_cols, k, FLOAT64 if dtype is None else dtype), None, device
    )
