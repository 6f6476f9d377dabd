"""Runs a NumPy or SciPy function that met a tensor as our function of the same name."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from inspect import Parameter, signature
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._core.registry import FUNCTIONS, hook
from tensorad._core.tensor import Tensor
from tensorad._core.tree import flatten, unflatten
from tensorad._interop.keywords import store, unsupported

# Their results are integers or booleans, so NumPy can give them with no derivative lost.
_OF_SHAPES = {"diag_indices_from", "tril_indices_from", "triu_indices_from"}
WITHOUT_DERIVATIVE = _OF_SHAPES | {
    "array_equiv",
    "digitize",
    "lexsort",
    "ravel_multi_index",
    "unravel_index",
}


def _in_numpy(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    def on_host(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if function.__name__ in _OF_SHAPES:
            return np.broadcast_to(0, value.shape)
        if value._backend is not CPU:
            raise unsupported(f"numpy.{function.__name__} on {value._backend.name}")
        return value.numpy()

    leaves, structure = flatten((args, kwargs))
    args, kwargs = unflatten(structure, map(on_host, leaves))
    return function(*args, **kwargs)


@hook
def array_ufunc(ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Implement `Tensor.__array_ufunc__`."""
    name = ufunc.__name__
    is_numpys = vars(np).get(name) is ufunc
    label = f"numpy.{name}" if is_numpys else f"the ufunc {name}"
    ours = FUNCTIONS.get(name if is_numpys else f"special.{name}")
    if ours is None:
        raise unsupported(label)
    if method != "__call__" and not hasattr(ours, method):
        raise unsupported(f"{label}.{method}")
    if len(kwargs.get("out", ())) == 1:
        (kwargs["out"],) = kwargs["out"]
    if is_numpys:
        return _call(label, getattr(ours, method) if method != "__call__" else ours, args, kwargs)
    out = kwargs.pop("out", None)
    return store(name, _call(label, ours, args, kwargs), out)


@hook
def array_function(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Implement `Tensor.__array_function__`."""
    label = f"{function.__module__}.{function.__name__}"
    ours = FUNCTIONS.get(label.removeprefix("numpy."))
    if ours is None and function.__name__ in WITHOUT_DERIVATIVE:
        return _in_numpy(function, args, kwargs)
    if ours is None:
        raise unsupported(label)
    if function is np.where and len(args) == 1:
        ours = FUNCTIONS["nonzero"]
    if kwargs:
        args, kwargs = _in_our_terms(function, list(args), dict(kwargs))
    return _call(label, ours, args, kwargs)


@lru_cache(maxsize=512)
def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(signature(function).parameters.values())
    except ValueError:
        return []


def _in_our_terms(model: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Pass by position the leading arguments that NumPy names differently, and drop defaults."""
    parameters = _parameters(model)
    for parameter in parameters[len(args) :]:
        is_leading = parameter.default is Parameter.empty or not args
        if (
            not is_leading
            or parameter.kind is parameter.KEYWORD_ONLY
            or parameter.name not in kwargs
        ):
            break
        args.append(kwargs.pop(parameter.name))
    if kwargs.get("order") == "C":
        del kwargs["order"]
    for parameter in parameters:
        is_default = kwargs.get(parameter.name, parameter) is parameter.default
        if is_default and parameter.name in (
            "subok",
            "order",
            "casting",
            "like",
            "overwrite_input",
        ):
            del kwargs[parameter.name]
    return args, kwargs


def _call(label: str, ours: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return ours(*args, **kwargs)
    except TypeError as error:
        if any(text in str(error) for text in ("() got ", "() takes ", "() missing ")):
            raise unsupported(f"{label} with these arguments ({error})") from None
        raise
