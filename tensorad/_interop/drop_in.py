"""Builds `tensorad.numpy`: NumPy's names, taking and giving tensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import PYTHON_SCALARS, SUPPORTED
from tensorad._core.handle import ARRAY
from tensorad._core.protocols import would_lose_derivative
from tensorad._core.registry import FUNCTIONS
from tensorad._core.tensor import Tensor, snapshot
from tensorad._interop.dispatch import WITHOUT_DERIVATIVE, array_function
from tensorad._interop.dlpack import from_dlpack
from tensorad._interop.keywords import unsupported
from tensorad._ops.creation import arange, asarray, convert, full
from tensorad._ops.shape import concatenate
from tensorad._ops.views import layout_of

_FILES = {"save", "savez", "savez_compressed", "savetxt", "array2string", "array_str", "array_repr"}
_UFUNC_METHODS = ("reduce", "accumulate", "reduceat", "outer", "at")


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return nested lists, tuples and dicts with `function` applied to every array and tensor."""
    if isinstance(tree, Tensor | np.ndarray):
        return function(tree)
    if type(tree) is dict:
        return {key: _mapped(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple) and any(
        issubclass(kind, Tensor | np.ndarray | list | tuple | dict) for kind in set(map(type, tree))
    ):
        return getattr(tree, "_make", type(tree))([_mapped(function, item) for item in tree])
    return tree


def _through_numpy(name: str, function: Callable[..., Any], call: Any, given: list[Any]) -> Any:
    """Call NumPy on the values of the tensors, and return its new arrays as tensors."""
    tensors = {id(value): value for value in given if isinstance(value, Tensor)}
    for tensor in tensors.values():
        if would_lose_derivative(tensor):
            raise unsupported(f"A derivative through {name}")
        if tensor._backend is not CPU and function.__name__ not in _FILES:
            raise unsupported(f"{name} on {tensor._backend.name}")
    arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
    args, kwargs = _mapped(lambda value: arrays.get(id(value), value), call) if arrays else call
    result = function(*args, **kwargs)

    for key, tensor in tensors.items():  # it may have worked in place
        if arrays[key].tobytes() != tensor.numpy().tobytes():
            tensor[...] = arrays[key]
    originals = {id(arrays[key]): tensor for key, tensor in tensors.items()}

    def as_result(array: Any) -> Any:
        if id(array) in originals:
            return originals[id(array)]
        if any(np.may_share_memory(array, other) for other in arrays.values()):
            array.flags.writeable = False  # a write to it could not reach the tensor that it views
            return array
        is_view = any(type(v) is np.ndarray and np.may_share_memory(array, v) for v in given)
        if is_view or type(array) is not np.ndarray or array.dtype not in SUPPORTED:
            return array
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            return convert(name, array.T, None, None).T
        return convert(name, array, None, None)

    return _mapped(as_result, result)


def _adapted(name: str, function: Callable[..., Any], ours: Callable[..., Any] | None) -> Any:
    """Return `function`, as `ours` when it gets a tensor, and with tensors for results anyway."""

    def adapted(*args: Any, **kwargs: Any) -> Any:
        if ours is not None and args and isinstance(args[0], Tensor):
            return ours(*args, **kwargs)
        given: list[Any] = []
        _mapped(given.append, (args, kwargs))
        if ours is not None and any(isinstance(value, Tensor) for value in given):
            return ours(*args, **kwargs)
        return _through_numpy(name, function, (args, kwargs), given)

    return functools.update_wrapper(adapted, function, updated=())


def _array(
    object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0, order: str = "K"
) -> Tensor:
    result = _as_array(object, dtype, order, copy=copy)
    return result if result.ndim >= ndmin else result[(None,) * (ndmin - result.ndim)]


def _as_array(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None
) -> Tensor:
    if order == "F":
        result = asarray(a, dtype, device=device, copy=copy)
        return result if layout_of(result.T).is_contiguous else result.T.copy().T
    if isinstance(a, Tensor) and a.shape and not copy and device is None:
        return convert("asarray", a, dtype, None)  # the array itself, even for a stand-in
    return asarray(a, dtype, device=device, copy=copy)


def _is_scalar(element: Any) -> bool:
    return isinstance(element, Tensor) and not element.shape and element._kind != ARRAY


def _as_contiguous(a: Any, dtype: Any = None) -> Tensor:
    result = _array(a, dtype, copy=None, ndmin=1)
    is_strided = result._view is not None and not result._view.layout.is_contiguous
    return snapshot(result, ARRAY) if is_strided else result


def _ours(name: str, function: Any) -> Callable[..., Any] | None:
    """Return what stands for a NumPy function on tensors, if anything does."""
    special: dict[str, Any] = {
        "array": _array,
        "asarray": _as_array,
        "asanyarray": _as_array,
        "ascontiguousarray": _as_contiguous,
        "isscalar": _is_scalar,
        "iterable": lambda value: not isinstance(value, Tensor) or value.ndim > 0,
        "arange": arange,
        "full": full,
        "from_dlpack": from_dlpack,
    }
    if isinstance(function, np.ufunc):
        return FUNCTIONS.get(function.__name__)
    known = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    if known in FUNCTIONS or known in WITHOUT_DERIVATIVE:
        return lambda *args, **kwargs: array_function(function, args, kwargs)
    return special.get(name.removeprefix("numpy."))


def fill(module: ModuleType, source: ModuleType) -> None:
    """Give `module` the public names of `source`. Functions are adapted; the rest is NumPy's."""
    names = [name for name in source.__all__ if name in vars(source)]
    for name in names:
        value, label = vars(source)[name], f"{source.__name__}.{name}"
        if callable(value) and not isinstance(value, type) and hasattr(value, "__name__"):
            ours = _ours(label, value)
            model, value = value, _adapted(label, value, ours)
            if isinstance(model, np.ufunc):
                for method in _UFUNC_METHODS:
                    adapted = _adapted(
                        f"{label}.{method}", getattr(model, method), getattr(ours, method, None)
                    )
                    setattr(value, method, adapted)
                value.nin, value.nout, value.identity = model.nin, model.nout, model.identity
        vars(module).setdefault(name, value)
    vars(module)["__all__"] = names


def submodule(parent: str, source: ModuleType) -> ModuleType:
    """Return an importable module beneath `parent` that stands for `source`."""
    module = ModuleType(f"{parent}.{source.__name__.rpartition('.')[2]}", source.__doc__)
    fill(module, source)
    sys.modules[module.__name__] = module
    return module


def _generator_class(base: Any) -> Any:
    """Return a subclass of one of NumPy's generators whose methods take and give tensors."""
    names = [name for name in vars(base) if name[0] != "_" and callable(getattr(base, name))]
    draws = [name for name in names if name not in ("get_state", "set_state", "seed", "spawn")]
    methods = {n: _adapted(f"{base.__name__}.{n}", getattr(base, n), None) for n in draws}
    return type(base.__name__, (base,), {**methods, "__module__": base.__module__})


def random_module(parent: str) -> ModuleType:
    """Return the module that stands for `numpy.random`, generators included."""
    module, generator = submodule(parent, np.random), _generator_class(np.random.Generator)

    @functools.wraps(np.random.default_rng, updated=())
    def default_rng(seed: Any = None) -> Any:
        seed = _mapped(np.asarray, seed)
        is_ours = isinstance(seed, generator)
        return seed if is_ours else generator(np.random.default_rng(seed).bit_generator)

    vars(module).update(
        default_rng=default_rng, RandomState=_generator_class(np.random.RandomState)
    )
    return module


class _EitherArray(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, np.ndarray | Tensor)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, np.ndarray | Tensor)


class ndarray(np.ndarray, metaclass=_EitherArray):
    """`numpy.ndarray`, of which a tensor counts as an instance too."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not ndarray:
            return super().__new__(cls, *args, **kwargs)
        return _adapted("numpy.ndarray", np.ndarray, None)(*args, **kwargs)


class Bracketed:
    """`r_` or `c_`, which join what stands between the brackets, or `mgrid` or `ogrid`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, key: Any) -> Any:
        parts, model = key if isinstance(key, tuple) else (key,), getattr(np, self._name)
        given: list[Any] = []
        _mapped(given.append, parts)
        joins = self._name in ("r_", "c_") and not isinstance(parts[0], str)
        if not joins or not any(isinstance(value, Tensor) for value in given):
            return _through_numpy(f"numpy.{self._name}", model.__getitem__, ((key,), {}), given)
        values = [np.r_[part] if isinstance(part, slice) else part for part in parts]
        typed = [v if type(v) in PYTHON_SCALARS else asarray(v) for v in values]
        dtype = FUNCTIONS["result_type"](*typed)
        rows = [_array(part, dtype, copy=None, ndmin=1) for part in typed]
        if self._name == "r_":
            return concatenate(rows)
        return concatenate([row[:, None] if row.ndim == 1 else row for row in rows], -1)
