"""NumPy's `out=` for every function, and the other keywords and the methods of its ufuncs."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorad._backend.dtypes import PYTHON_SCALARS
from tensorad._core.protocols import escape, refuse_lost_derivative
from tensorad._core.registry import FUNCTIONS
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops.creation import as_tensor, convert
from tensorad._ops.elementwise import where as select
from tensorad._ops.indexing import add_at, write_result
from tensorad._ops.shape import concatenate, moveaxis, one_axis, stack

_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}
_SCANS = {"add": "cumsum", "multiply": "cumprod"}
_ASSOCIATIVE = ("maximum", "minimum", "fmax", "fmin", "logaddexp")


def unsupported(name: str) -> TypeError:
    """Return the error for a NumPy function or argument that tensors lack."""
    return TypeError(
        f"{name} is not supported on tensors. Write it with ta functions, or call .numpy() "
        "first if no derivative is needed."
    )


def store(name: str, result: Any, out: Any, casting: Any = "same_kind") -> Any:
    """Write `result` to `out`, a tensor or a NumPy array or a tuple of them, and return `out`."""
    if isinstance(out, tuple):
        parts = result if isinstance(result, tuple) else (result,)
        if len(out) != len(parts):
            raise ValueError(f"{name}: out= holds {len(out)} arrays, expected {len(parts)}.")
        stored = tuple([store(name, *pair, casting) for pair in zip(parts, out)])
        return stored if isinstance(result, tuple) else stored[0]
    if out is None:
        return result
    if not isinstance(out, Tensor | np.ndarray):
        raise TypeError(f"{name}: out= is a {type(out).__name__}, expected a tensor or an array.")
    result = as_tensor(name, result, out)
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(
            f"{name}: the result has dtype {result.dtype}, which out= of dtype {out.dtype} cannot "
            "hold. Convert one of them with .astype()."
        )
    if isinstance(out, Tensor):
        return write_result(name, out, result.astype(out.dtype, copy=False))
    refuse_lost_derivative(result, f"{name} into a NumPy array", "a tensor as out=, or .numpy()")
    np.copyto(out, escape(result, "a write to a NumPy array", copy=False), casting)
    return out


def _with_out(function: Callable[..., Any], model: Any) -> Callable[..., Any]:
    name, operands = function.__name__, getattr(model, "nin", None)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if len(args) - 1 == operands:  # a ufunc such as matmul takes it by position too
            args, kwargs["out"] = args[:-1], args[-1]
        if not kwargs or (out := kwargs.pop("out", None)) is None:
            return function(*args, **kwargs)
        result = function(*args, **kwargs)
        if np.shape(out) != result.shape:
            raise ValueError(f"{name}: out= has shape {np.shape(out)}, expected {result.shape}.")
        return store(name, result, out)

    wrapper.__module__ = "tensorad"  # where pickle finds it
    return wrapper


class Ufunc:
    """An elementwise function, with the keywords and methods of the NumPy ufunc of its name."""

    def __init__(self, function: Callable[..., Any], model: np.ufunc) -> None:
        functools.update_wrapper(self, function)
        self._function, self._name = function, model.__name__
        self.nin, self.nout, self.identity = model.nin, model.nout, model.identity

    def __repr__(self) -> str:
        return f"<tensorad ufunc {self._name!r}>"

    def __reduce__(self) -> str:
        return self._name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) <= self.nin:
            return self._function(*args)
        if len(args) > self.nin:
            return self._call(args[: self.nin], out=args[self.nin :], **kwargs)
        return self._call(args, **kwargs)

    def _call(
        self,
        operands: Any,
        out: Any = None,
        where: Any = True,
        dtype: Any = None,
        casting: Any = "same_kind",
        **others: Any,
    ) -> Any:
        name = self._name
        if others.get("order") in ("C", "K"):  # which is how every result is ordered
            del others["order"]
        if others or (where is not True and self.nout > 1):
            raise unsupported(f"{name} with {next(iter(others), 'where')}=")
        if dtype is not None:
            operands = [self._converted(x, operands, dtype, casting) for x in operands]
        if where is True:
            result = self._function(*operands)
        else:
            with np.errstate(all="ignore"):  # the elements that are masked out may be invalid
                result = self._function(*operands)
            old = out[0] if isinstance(out, tuple) else out
            kept = result.dtype.type(0) if old is None else old
            result = select(
                where, result if old is None else self._like(result, old, casting), kept
            )
        if dtype is not None and self.nout == 1 and result.dtype != dtype:
            raise TypeError(f"{name}: has no form whose result is of dtype {np.dtype(dtype)}.")
        return store(name, result, out, casting)

    def _like(self, result: Tensor, out: Any, casting: Any) -> Tensor:
        return result.astype(out.dtype) if np.can_cast(result.dtype, out.dtype, casting) else result

    def _converted(self, operand: Any, operands: Any, dtype: Any, casting: Any) -> Tensor:
        tensor = as_tensor(self._name, operand, *operands)
        source = np.result_type(operand, dtype) if type(operand) in PYTHON_SCALARS else tensor.dtype
        if not np.can_cast(source, dtype, casting):
            raise TypeError(f"{self._name}: cannot cast {tensor.dtype} to dtype={np.dtype(dtype)}.")
        return convert(self._name, tensor, dtype, None)

    def _rows(self, method: str, array: Any, axis: Any, dtype: Any) -> tuple[Tensor, int]:
        """Return the array with `axis` first, and that axis counted from the front."""
        name = f"{self._name}.{method}"
        if self.nin != 2 or self.nout != 1:
            raise ValueError(f"{name}: exists only for functions of two operands.")
        array = convert(name, array, dtype, None)
        axis = one_axis(name, axis, array.ndim)
        return moveaxis(array, axis, 0), axis

    def reduce(
        self, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None, **options: Any
    ) -> Any:
        """Fold `array` along `axis` with this function."""
        if self._name in _REDUCTIONS:
            if dtype is not None and self._name in _SCANS:
                options["dtype"] = dtype
            array = convert(self._name, array, dtype, None)
            return FUNCTIONS[_REDUCTIONS[self._name]](array, axis, out=out, **options)
        if options:
            raise unsupported(f"{self._name}.reduce with {next(iter(options))}=")
        if axis is None:
            array, axis = as_tensor(self._name, array).ravel(), 0
        rows, _ = self._rows("reduce", array, axis, dtype)
        if not len(rows):
            raise unsupported(f"{self._name}.reduce over no elements")
        return store(self._name, snapshot(functools.reduce(self._function, rows)), out)

    def accumulate(self, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        """Return every partial fold of `array` along `axis`."""
        if self._name in _SCANS:
            return FUNCTIONS[_SCANS[self._name]](array, axis=axis, dtype=dtype, out=out)
        rows, axis = self._rows("accumulate", array, axis, dtype)
        if self._name in _ASSOCIATIVE and (rows.dtype.kind == "f" or self._name != "logaddexp"):
            for shift in [1 << bit for bit in range(max(len(rows) - 1, 0).bit_length())]:
                rows = concatenate([rows[:shift], self._function(rows[:-shift], rows[shift:])])
        elif len(rows):
            rows = stack(list(itertools.accumulate(rows, self._function)))
        return store(self._name, moveaxis(rows, 0, axis).copy(), out)

    def outer(self, first: Any, second: Any, /, **options: Any) -> Any:
        """Apply this function to every pair of an element of `first` and one of `second`."""
        first, second = as_tensor(self._name, first, second), as_tensor(self._name, second, first)
        return self(first.reshape(first.shape + (1,) * second.ndim), second, **options)

    def at(self, array: Any, indices: Any, values: Any = None, /) -> None:
        """Add to or subtract from `array[indices]` in place, once each time an index occurs."""
        name = f"{self._name}.at"
        if not isinstance(array, Tensor):
            if isinstance(values, Tensor):
                refuse_lost_derivative(values, f"{name} into a NumPy array", ".numpy()")
            key = tuple(map(_on_host, indices)) if isinstance(indices, tuple) else _on_host(indices)
            getattr(np, self._name).at(array, key, *([] if values is None else [_on_host(values)]))
        elif self._name not in ("add", "subtract") or array.dtype.kind == "b":
            raise unsupported(name)
        elif values is None:
            raise ValueError(f"{name}: needs the values as its third argument.")
        else:
            add_at(name, array, indices, values, subtract=self._name == "subtract")


def _on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value


def _takes_out(model: Any) -> bool:
    if model in (np.concatenate, np.dot) or isinstance(model, np.ufunc):
        return True  # these are written in C
    code = getattr(inspect.unwrap(model), "__code__", None)  # far quicker than a signature
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    return "out" in arguments


def extend(namespace: dict[str, Any]) -> None:
    """Give each function that stands for one of NumPy's its keywords, there and in the registry."""
    wrapped: dict[Any, Any] = {}
    for name, function in FUNCTIONS.items():
        model = vars(np).get(name)
        if function not in wrapped and isinstance(model, np.ufunc) and model.signature is None:
            wrapped[function] = Ufunc(function, model)
        elif function not in wrapped and (name == "einsum" or _takes_out(model)):
            wrapped[function] = _with_out(function, model)
    for table in (FUNCTIONS, namespace):
        table.update(
            {name: wrapped[f] for name, f in table.items() if callable(f) and f in wrapped}
        )
