"""Reductions, and the statistics composed from them."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import BOOL, FLOAT64, INDEX, DType, checked_dtype
from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import apply
from tensorad._core.node import Node
from tensorad._core.op import OPS, OUTPUT, Spec
from tensorad._core.registry import FUNCTIONS, numpy_function
from tensorad._core.tensor import Tensor, is_scalar, snapshot
from tensorad._ops.creation import as_tensor, convert
from tensorad._ops.elementwise import maximum, select, sqrt, square
from tensorad._ops.families import Linear, Stacked
from tensorad._ops.pointwise import broadcast_shapes, cast, copy, imag_part, real_part, scale
from tensorad._ops.shape import Axes, one_axis, refuse_out, several_axes
from tensorad._ops.views import expanded, permuted, reshaped, view

__all__ = ["all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"]


@lru_cache(maxsize=1024)
def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    """Return what is left of `shape` when `axes` are reduced."""
    if keepdims:
        return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])


@lru_cache(maxsize=1024)
def spread(shape: Shape, axes: Shape) -> Layout:
    """Return the layout that repeats a reduction's result along the reduced axes of `shape`."""
    return contiguous(reduced_shape(shape, axes, True)).broadcast(shape)


class Reduction(Stacked):
    """Folds the sorted `axes` of the operand with the elementwise op `fold`, keeping its dtype."""

    def __init__(self, name: str, fold: np.ufunc) -> None:
        super().__init__(name)
        self.fold = fold

    def infer(self, x: Array, axes: Shape, keepdims: bool) -> Spec:
        return reduced_shape(x.shape, axes, keepdims), x.dtype

    def compute(self, backend: Backend, out: Array, x: Array, axes: Shape, keepdims: bool) -> None:
        if backend is CPU:
            self.fold.reduce(x, axes, out.dtype, out, keepdims=keepdims)
        else:
            getattr(backend.xp, self.name)(x, axis=axes, out=out, keepdims=keepdims)

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        (x,) = operands
        if x.size < backend.small:
            return np.asarray(
                self.fold.reduce(x, params["axes"], x.dtype, keepdims=params["keepdims"])
            )
        return super().evaluate(backend, x, **params)


class _Sum(Reduction, Linear):
    def compute(self, backend: Backend, out: Array, x: Array, axes: Shape, keepdims: bool) -> None:
        # Rows are added in the same order either way, but `einsum` starts each much sooner.
        is_by_rows = backend is CPU and axes and axes[-1] == len(axes) - 1 and x.flags.c_contiguous
        if is_by_rows and x.dtype.char in "fd" and x.size >= CPU.small and 1 < out.size <= 256:
            np.einsum("ij->j", x.reshape(-1, out.size), out=out.reshape(-1))
        else:
            super().compute(backend, out, x, axes, keepdims)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [view(g, layout=spread(inputs[0].shape, node.params["axes"]))]


class _Mean(Linear, Stacked):
    """The sum over `axes`, divided by `count`. As one op it halves the cost of most losses."""

    def infer(self, x: Array, axes: Shape, keepdims: bool, count: int) -> Spec:
        return sum_op.infer(x, axes, keepdims)

    def compute(self, backend: Backend, out: Array, x: Array, count: int, **how: Any) -> None:
        sum_op.compute(backend, out, x, **how)
        backend.xp.divide(out, count, out=out)

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        (x,) = operands
        if x.size < backend.small:
            total = np.add.reduce(x, params["axes"], keepdims=params["keepdims"])
            return np.asarray(total / params["count"])
        return super().evaluate(backend, x, **params)

    def composite(self, x: Tensor, count: int, **how: Any) -> Tensor:
        return sum_op(x, **how) / count

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        share = g * (1 / builtins.max(node.params["count"], 1))
        return [view(share, layout=spread(inputs[0].shape, node.params["axes"]))]


class _Extreme(Reduction):
    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return 0, OUTPUT

    @staticmethod
    def _shares(node: Node, saved: Any) -> Any:
        """Return how much of the extreme each element is."""
        axes = node.params["axes"]
        kept = reduced_shape(saved[0].shape, axes, True)
        ties = cast(saved[0] == reshaped(saved[OUTPUT], kept), node.dtype)
        return ties / sum_op(ties, axes=axes, keepdims=True)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        kept = reduced_shape(inputs[0].shape, node.params["axes"], True)
        return [scale(reshaped(g, kept), self._shares(node, saved))]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return sum_op(scale(tangents[0], self._shares(node, saved)), **node.params)


class _Product(Reduction):
    def composite(self, x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
        """Multiply in pairs. With no division, derivatives of every order are right at zeros."""
        shape = reduced_shape(x.shape, axes, keepdims)
        others = [axis for axis in range(x.ndim) if axis not in axes]
        count = math.prod([x.shape[axis] for axis in axes])
        if count == 0:
            return sum_op(x, axes=axes, keepdims=keepdims) + 1
        factors = reshaped(permuted(x, [*axes, *others]), (count, *shape))
        leftovers = []
        while (count := len(factors)) > 1:
            if count % 2:
                leftovers.append(factors[-1])
            factors = factors[: count // 2] * factors[count // 2 : count // 2 * 2]
        return snapshot(math.prod(leftovers, start=factors[0]))


class ArgExtreme(Stacked):
    """The first position of the extreme along `axis`, where `beats` compares two elements."""

    def __init__(self, name: str, beats: str) -> None:
        super().__init__(name)
        self.beats = beats

    def infer(self, x: Array, axis: int) -> Spec:
        return reduced_shape(x.shape, (axis,), False), INDEX

    def compute(self, backend: Backend, out: Array, x: Array, axis: int) -> None:
        getattr(x, self.name)(axis=axis, out=out)


sum_op = _Sum("sum", np.add)
mean_op = _Mean("mean")
prod_op = _Product("prod", np.multiply)
max_op = _Extreme("max", np.maximum)
min_op = _Extreme("min", np.minimum)
_argmax = ArgExtreme("argmax", ">")
_argmin = ArgExtreme("argmin", "<")


def _sorted_axes(name: str, x: Tensor, axis: Axes | None) -> Shape:
    if not x.shape and axis in (0, -1):  # NumPy allows this on a 0-d array
        return ()
    return tuple(sorted(several_axes(name, axis, x.ndim)))


def widened(name: str, x: Tensor, dtype: Any) -> Tensor:
    """Return `x` in the dtype that NumPy adds and multiplies it in, unless `dtype` names one."""
    if dtype is not None:
        return cast(x, checked_dtype(name, dtype))
    if x.dtype.kind in "biu":
        return cast(x, np.dtype(np.uint64) if x.dtype.kind == "u" else INDEX)
    return x


def _mask(name: str, x: Tensor, where: Any) -> Tensor:
    """Return a reduction's `where` in the shape of `x`."""
    mask = as_tensor(name, where, x)
    if mask.dtype != BOOL and hasattr(where, "dtype"):
        raise TypeError(f"{name}: where has dtype {mask.dtype}, expected bool. Use where != 0.")
    if broadcast_shapes(name, [x.shape, mask.shape]) != x.shape:
        raise ValueError(f"{name}: where has shape {mask.shape}, which does not fit {x.shape}.")
    return expanded(cast(mask, BOOL), x.shape)


def _initial(name: str, x: Tensor, initial: Any) -> Tensor:
    start = convert(name, initial, x.dtype, x._backend)
    if start.shape:
        raise ValueError(f"{name}: initial has shape {start.shape}, expected a scalar.")
    return start.to(x.device) if is_scalar(initial) else start


def _accumulate(
    op: Reduction, x: Any, axis: Axes | None, dtype: Any, out: None, keepdims: bool, initial: Any,
    where: Any,
) -> Tensor:  # fmt: skip
    if out is not None:
        refuse_out(op.name, out)
    x = widened(op.name, as_tensor(op.name, x), dtype)
    if where is not True:
        x = apply(select, _mask(op.name, x, where), x, bool(op.fold.identity))
    result: Tensor = apply(op, x, axes=_sorted_axes(op.name, x, axis), keepdims=bool(keepdims))
    if initial is None:
        return result
    return apply(OPS[op.fold.__name__], _initial(op.name, x, initial), result)


def _refuse_empty(name: str, x: Tensor, axes: Sequence[int]) -> None:
    if builtins.any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"{name}: shape {x.shape} has no elements along the reduced axes.")


def _extreme(
    op: Reduction, x: Any, axis: Axes | None, out: None, keepdims: bool, initial: Any, where: Any
) -> Tensor:
    refuse_out(op.name, out)
    x = as_tensor(op.name, x)
    axes = _sorted_axes(op.name, x, axis)
    if initial is None:
        if where is not True:
            raise ValueError(f"{op.name}: where may leave no elements, so it needs initial= too.")
        _refuse_empty(op.name, x, axes)
        return apply(op, x, axes=axes, keepdims=bool(keepdims))
    start = _initial(op.name, x, initial)
    if where is not True:
        x = apply(select, _mask(op.name, x, where), x, start)
    if not x.size:
        return copy(start, shape=reduced_shape(x.shape, axes, keepdims), dtype=x.dtype)
    return apply(OPS[op.fold.__name__], start, apply(op, x, axes=axes, keepdims=bool(keepdims)))


def _position(op: ArgExtreme, x: Any, axis: int | None, out: None, keepdims: bool) -> Tensor:
    refuse_out(op.name, out)
    x = as_tensor(op.name, x)
    axes = _sorted_axes(op.name, x, axis if axis is None else one_axis(op.name, axis, x.ndim or 1))
    _refuse_empty(op.name, x, axes)
    rows, along = (x, axes[0]) if len(axes) == 1 else (reshaped(x, (x.size,)), 0)
    return reshaped(apply(op, rows, axis=along), reduced_shape(x.shape, axes, keepdims))


@numpy_function
def sum(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Return the sum over `axis`, by default over all elements.

    Examples
    --------
    >>> ta.sum([[1, 2], [3, 4]], axis=0)
    tensor([4, 6])
    """
    return _accumulate(sum_op, x, axis, dtype, out, keepdims, initial, where)


@numpy_function
def prod(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Return the product over `axis`. Its derivatives are right where factors are zero.

    Examples
    --------
    >>> ta.grad(ta.prod)(np.array([2.0, 0.0, 5.0]))
    tensor([ 0., 10.,  0.])
    """
    return _accumulate(prod_op, x, axis, dtype, out, keepdims, initial, where)


@numpy_function
def max(
    x: Any,
    /,
    axis: Axes | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Return the largest element over `axis`. Ties share the gradient equally.

    Examples
    --------
    >>> ta.grad(ta.max)(np.array([3.0, 1.0, 3.0]))
    tensor([0.5, 0. , 0.5])
    """
    return _extreme(max_op, x, axis, out, keepdims, initial, where)


@numpy_function
def min(
    x: Any,
    /,
    axis: Axes | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Return the smallest element over `axis`. Ties share the gradient equally."""
    return _extreme(min_op, x, axis, out, keepdims, initial, where)


@numpy_function
def argmax(
    x: Any, /, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the first position of the largest element along `axis`, or in the flattened array."""
    return _position(_argmax, x, axis, out, keepdims)


@numpy_function
def argmin(
    x: Any, /, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the first position of the smallest element along `axis`, or in the flattened array."""
    return _position(_argmin, x, axis, out, keepdims)


@numpy_function
def any(
    x: Any,
    /,
    axis: Axes | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    """Return whether any element over `axis` is true."""
    refuse_out("any", out)
    return sum(cast(as_tensor("any", x), BOOL), axis, keepdims=keepdims, where=where) != 0


@numpy_function
def all(
    x: Any,
    /,
    axis: Axes | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    """Return whether every element over `axis` is true."""
    refuse_out("all", out)
    return sum(as_tensor("all", x) == 0, axis, keepdims=keepdims, where=where) == 0


def _for_statistics(name: str, x: Any, axis: Axes | None, dtype: Any) -> tuple[Tensor, int, DType]:
    """Return `x` in the dtype to accumulate in, the count over `axis`, and the result's dtype."""
    x = as_tensor(name, x)
    if dtype is None:
        dtype = x.dtype if x.dtype.kind in "fc" else FLOAT64
    count = math.prod([x.shape[position] for position in _sorted_axes(name, x, axis)])
    dtype = checked_dtype(name, dtype)
    return cast(x, np.dtype(np.float32) if dtype == np.float16 else dtype), count, dtype


@numpy_function
def mean(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    """Return the mean over `axis`, by default over all elements.

    Examples
    --------
    >>> ta.mean([1, 2, 6])
    tensor(3.)
    """
    x, count, dtype = _for_statistics("mean", x, axis, dtype)
    if out is not None:
        refuse_out("mean", out)
    if where is not True:
        mask = _mask("mean", x, where)
        total = sum(x, axis, keepdims=keepdims, where=mask)
        return cast(total / sum(mask, axis, keepdims=keepdims), dtype)
    if x.dtype.kind not in "fc":
        return cast(sum(x, axis, keepdims=keepdims) / count, dtype)
    axes = _sorted_axes("mean", x, axis)
    return cast(apply(mean_op, x, axes=axes, keepdims=bool(keepdims), count=count), dtype)


@numpy_function
def var(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: float = 0,
) -> Tensor:
    """Return the variance over `axis`, dividing by the count less `ddof` (or `correction`)."""
    if ddof and correction:
        raise ValueError("var: ddof and correction mean the same. Give only one.")
    x, count, dtype = _for_statistics("var", x, axis, dtype)
    refuse_out("var", out)
    deviation = x - mean(x, axis, keepdims=True, where=where)
    if dtype.kind == "c":
        # The square of `abs` would have no second derivative where a deviation is 0.
        squares = square(real_part(deviation)) + square(imag_part(deviation))
        dtype = np.finfo(dtype).dtype
    else:
        squares = square(deviation)
    freedom: Any
    if where is True:
        freedom = builtins.max(count - ddof - correction, 0)
    else:
        freedom = maximum(
            sum(_mask("var", x, where), axis, keepdims=keepdims) - ddof - correction, 0
        )
    return cast(sum(squares, axis, keepdims=keepdims, where=where) / freedom, dtype)


@numpy_function
def std(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: float = 0,
) -> Tensor:
    """Return the standard deviation over `axis`; see `var`. Its gradient is 0 where it is 0."""
    refuse_out("std", out)
    return sqrt(var(x, axis, dtype, None, ddof, keepdims, where=where, correction=correction))


FUNCTIONS.update(amax=max, amin=min)
