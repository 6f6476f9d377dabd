"""The optimizers' steps, each one op over any number of parameters.

The operands are a row for each parameter (the parameter, then its state), then the gradients,
then the rate and any momentum. The results are the new rows. The rate, the momentum and the step
counts are 0-d float64 arrays, so that they live on the device and a replay reads them anew.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.cuda_launch import TABLE
from tensorad._backend.protocol import Array, Backend
from tensorad._core.tensor import Tensor
from tensorad._ops.elementwise import maximum, select, sqrt
from tensorad._ops.fused import grids
from tensorad._ops.fused.base import Fused, empty_like
from tensorad._ops.pointwise import cast

Rows = Sequence[Sequence[Any]]


def rows_of(values: Sequence[Any], count: int, width: int) -> Rows:
    """Return the first `count` runs of `width` values."""
    return [values[start : start + width] for start in range(0, count * width, width)]


def _update_op(
    name: str,
    count: int,
    width: int,
    composite: Callable[..., list[Tensor]],
    numpy: Callable[..., list[Array]],
    cuda: Callable[..., None],
) -> Fused:
    """Return an op on `count` rows, from forms that take the rows, the gradients and the rest."""
    size = count * width

    def flat(form: Callable[..., Any]) -> Callable[..., Any]:
        def call(*operands: Any, **params: Any) -> Any:
            grads, numbers = operands[size : size + count], operands[size + count :]
            results = form(rows_of(operands, count, width), grads, *numbers, **params)
            return results if size > 1 else results[0]

        return call

    def infer(rows: Rows, *rest: Any, **params: Any) -> list[Any]:
        return [(value.shape, value.dtype) for row in rows for value in row]

    def launch(backend: Backend, out: Any, *operands: Array, **params: Any) -> None:
        grads, numbers = operands[size : size + count], operands[size + count :]
        grids.require(name, (), *numbers)
        new = rows_of(out if size > 1 else [out], count, width)
        cuda(backend, new, rows_of(operands, count, width), grads, *numbers, **params)

    return Fused(name, flat(composite), flat(infer), flat(numpy), launch, size, tuple(range(size)))


def _fresh(like: Array) -> Array | None:
    """Return an `out` for a ufunc. NumPy makes small ones, but gives a scalar for 0-d."""
    return empty_like(like) if like.size >= CPU.small or not like.ndim else None


def _slope_numpy(param: Array, grad: Array, maximize: bool, weight_decay: float) -> Array:
    if maximize:
        grad = np.negative(grad, _fresh(param))
    if not weight_decay:
        return grad
    decayed = np.multiply(param, weight_decay, _fresh(param))
    return np.add(grad, decayed, decayed)


def slope(param: Any, grad: Any, maximize: bool, weight_decay: float) -> Any:
    """Return the gradient of what is minimised, with the penalty of `weight_decay`."""
    grad = -grad if maximize else grad
    return grad + weight_decay * param if weight_decay else grad


# On CUDA


def _block_ends(sizes: Sequence[int]) -> list[int]:
    """Return where each array's blocks end. Every block gets about the same number of elements."""
    share = max(grids.pieces(sum(sizes), grids.BLOCKS), 4 * grids.THREADS)
    return list(accumulate(max(grids.pieces(size, share), 1) for size in sizes))


def _launches(
    name: str, new: Rows, old: Rows, grads: Sequence[Array], is_counted: bool, most: int = TABLE
) -> Iterator[tuple[Rows, Rows, Sequence[Array]]]:
    """Check the rows, and yield the new and old columns and the gradients for each launch."""
    for row, before, grad in zip(new, old, grads):
        arrays = len(row) - is_counted
        grids.require(name, before[0].shape, grad, *row[:arrays], *before[:arrays])
        grids.require(name, (), *row[arrays:], *before[arrays:])
    for start in range(0, len(grads), most):
        part = slice(start, start + most)
        yield list(zip(*new[part])), list(zip(*old[part])), grads[part]


def _launch(
    backend: Backend,
    name: str,
    grads: Sequence[Array],
    new_steps: Sequence[Array],
    steps: Sequence[Array],
    *arguments: Any,
) -> None:
    """Queue an update, and have it advance the step counts unless that would be a race."""
    sizes, real = [grad.size for grad in grads], grads[0].dtype
    ends, block = _block_ends(sizes), (grids.THREADS,)
    is_in_place = any(new.data.ptr == old.data.ptr for new, old in zip(new_steps, steps))
    shared = (grads, sizes, ends, () if is_in_place else new_steps, steps)
    grids.launch(
        backend, "updates.cu", name, real, (ends[-1],), block, *shared, *arguments, len(grads)
    )
    if is_in_place:
        counts = (new_steps, steps, len(steps))
        grids.launch(backend, "updates.cu", "count_steps", real, (1,), block, *counts)


# SGD. A row is a parameter; with momentum, also its velocity; with dampening, also its step count.


def _sgd(
    rows: Rows,
    grads: Sequence[Tensor],
    rate: Tensor,
    momentum: Any = None,
    *,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> list[Tensor]:
    results, dtype = [], grads[0].dtype
    stride, keep = cast(rate, dtype), None if momentum is None else cast(momentum, dtype)
    for (param, *state), grad in zip(rows, grads):
        grad = slope(param, grad, maximize, weight_decay)
        if state:
            fresh = grad
            if len(state) > 1:  # PyTorch does not damp the first step
                fresh = select(state[1] == 0, grad, (1 - dampening) * grad)
                state[1] = state[1] + 1
            state[0] = keep * state[0] + fresh
            grad = grad + keep * state[0] if nesterov else state[0]
        results += [param - stride * grad, *state]
    return results


def _sgd_numpy(
    rows: Rows,
    grads: Sequence[Array],
    rate: Array,
    momentum: Array = None,
    *,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> list[Array]:
    results, dtype = [], grads[0].dtype
    stride, keep = rate.astype(dtype), 0 if momentum is None else momentum.astype(dtype)
    for (param, *state), grad in zip(rows, grads):
        grad, work = _slope_numpy(param, grad, maximize, weight_decay), _fresh(param)
        if state:
            state[0] = velocity = np.multiply(state[0], keep, _fresh(param))
            is_damped = len(state) > 1 and state[1] != 0
            velocity += np.multiply(grad, 1 - dampening, work) if is_damped else grad
            if len(state) > 1:
                state[1] = np.array(float(state[1]) + 1)
            grad = np.add(grad, np.multiply(velocity, keep, work), work) if nesterov else velocity
        work = np.multiply(grad, stride, work)
        results += [np.subtract(param, work, work), *state]
    return results


def _sgd_cuda(
    backend: Backend,
    new_rows: Rows,
    rows: Rows,
    all_grads: Sequence[Array],
    rate: Array,
    momentum: Array = None,
    *,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> None:
    absent = [()] * (3 - len(rows[0]))
    for new, old, grads in _launches("sgd", new_rows, rows, all_grads, not absent):
        new, old = [*new, *absent], [*old, *absent]
        tables = (*new[:2], *old[:2])
        options = (1 - dampening, weight_decay, nesterov, maximize)
        _launch(backend, "sgd", grads, new[2], old[2], *tables, rate, momentum, *options)


@lru_cache(maxsize=256)
def sgd(count: int, width: int) -> Fused:
    """Return the op for one step of SGD on `count` rows of 1, 2 or 3 values."""
    return _update_op("sgd", count, width, _sgd, _sgd_numpy, _sgd_cuda)


# Adam. A row is a parameter, both moments, for AMSGrad the second one's peak, and the step count.

_SWEEP = 16  # steps; the NumPy form clears negligible moments only this often, as that takes passes


@lru_cache(maxsize=64)
def _negligible(dtype: np.dtype, eps: float) -> tuple[float, float]:
    """Return the sizes below which the first and the second moment become 0, or else zeros.

    Where a gradient stays 0, its moments decay into the subnormals, on which a CPU is slow, and
    stick there. The limits are so far below `eps` that no step changes.
    """
    if dtype.char not in "fd":
        return 0.0, 0.0
    tiny = float(np.finfo(dtype).tiny)
    return min(tiny * 2**16, eps * 2**-40), min(2 * tiny, eps * eps * 2**-40)


def _adam(
    rows: Rows,
    grads: Sequence[Tensor],
    rate: Tensor,
    beta1: Tensor,
    *,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
) -> list[Tensor]:
    results, dtype = [], grads[0].dtype
    keep, take = cast(beta1, dtype), cast(1 - beta1, dtype)
    least_mean, least_square = _negligible(dtype, eps)
    shrink = cast(1 - rate * weight_decay, dtype) if decoupled and weight_decay else None
    for (param, mean, square, *peak, step), grad in zip(rows, grads):
        step = step + 1
        grad = slope(param, grad, maximize, 0 if decoupled else weight_decay)
        mean = keep * mean + take * grad
        square = beta2 * square + (1 - beta2) * grad * grad
        if least_mean:
            mean = select(abs(mean) < least_mean, 0, mean)
            square = select(abs(square) < least_square, 0, square)
        peak = [maximum(old, square) for old in peak]
        stride = cast(rate / (1 - beta1**step), dtype)
        unbias = cast(1 / sqrt(1 - beta2**step), dtype)
        move = stride * (mean / (sqrt(peak[0] if peak else square) * unbias + eps))
        results += [(param if shrink is None else param * shrink) - move, mean, square, *peak, step]
    return results


@lru_cache(maxsize=64)
def _factors(dtype: np.dtype, *numbers: float) -> list[np.ndarray]:
    """Return numbers as 0-d arrays, which a ufunc takes in two thirds of the time."""
    return [np.array(number, dtype) for number in numbers]


def _adam_numpy(
    rows: Rows,
    grads: Sequence[Array],
    rate: Any,
    beta1: Any,
    *,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
) -> list[Array]:
    results, dtype, rate, beta1, count = [], grads[0].dtype, float(rate), float(beta1), 0.0
    keep1, take1, keep2, take2, floor = _factors(dtype, beta1, 1 - beta1, beta2, 1 - beta2, eps)
    for (param, mean, square, *peak, step), grad in zip(rows, grads):
        if float(step) + 1 != count:  # most often, all rows have one count
            count = float(step) + 1
            unbias = np.array(1 / math.sqrt(1 - beta2**count), dtype)
            stride = np.array(rate / (1 - beta1**count), dtype)
        if maximize or weight_decay:
            grad = _slope_numpy(param, grad, maximize, 0 if decoupled else weight_decay)
        new_mean = new_square = None
        if (work := _fresh(param)) is not None:
            new_mean, new_square = empty_like(param), empty_like(param)
        work = np.multiply(grad, take1, work)
        new_mean = np.multiply(mean, keep1, new_mean)
        new_mean += work
        np.multiply(grad, take2, work)
        work *= grad
        new_square = np.multiply(square, keep2, new_square)
        new_square += work
        if not count % _SWEEP:
            for moment, least in zip((new_mean, new_square), _negligible(dtype, eps)):
                np.copyto(moment, 0, where=np.abs(moment, work).real < least)
        if peak:
            peak[0] = np.maximum(peak[0], new_square, out=_fresh(param))
        np.sqrt(peak[0] if peak else new_square, work)
        work *= unbias
        work += floor
        np.divide(new_mean, work, work)
        work *= stride
        if decoupled and weight_decay:
            param = np.multiply(param, 1 - rate * weight_decay, _fresh(param))
        results += [np.subtract(param, work, work), new_mean, new_square, *peak, np.array(count)]
    return results


def _adam_cuda(
    backend: Backend,
    new_rows: Rows,
    rows: Rows,
    all_grads: Sequence[Array],
    rate: Array,
    beta1: Array,
    *,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
) -> None:
    # Two more tables would not fit a launch, so the peaks follow the squares in theirs.
    amsgrad = len(rows[0]) == 5
    most = TABLE // 2 if amsgrad else TABLE
    options = (beta2, 1 - beta2, eps, weight_decay, decoupled, maximize, amsgrad)
    for new, old, grads in _launches("adam", new_rows, rows, all_grads, True, most):
        tables = [
            table
            for params, means, *squares, _ in (new, old)
            for table in (params, means, [array for column in squares for array in column])
        ]
        _launch(backend, "adam", grads, new[-1], old[-1], *tables, rate, beta1, *options)


@lru_cache(maxsize=256)
def adam(count: int, width: int) -> Fused:
    """Return the op for one step of Adam on `count` rows of 4 values, or of 5 for AMSGrad."""
    return _update_op("adam", count, width, _adam, _adam_numpy, _adam_cuda)
