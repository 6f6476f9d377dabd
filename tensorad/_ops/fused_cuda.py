"""Launches the hand-written CUDA kernel of each fused op.

The launcher checks types. What it cannot know is settled here: that the shapes agree, so that no
kernel leaves its buffers, and how the work is divided. The division depends on the shapes alone,
never on the device, so that sums repeat bit for bit.
"""

from collections.abc import Sequence

from tensorad._backend.cuda_launch import MAX_THREADS, WARP, Dimensions, hand_written
from tensorad._backend.layout import Shape
from tensorad._backend.protocol import Array, Backend

_THREADS = 256  # in a block
_BLOCKS = 2048  # enough to fill the largest GPU; beyond that, threads loop
_BATCH = 8  # the elements that a thread takes before more threads are worth another reduction

_ACTIVATIONS = {"relu": 0, "tanh": 1}  # `Activation` in bias_activation.cu


def _pieces(size: int, piece: int) -> int:
    return -(-size // piece)


def _power_of_two(size: int, lowest: int, highest: int) -> int:
    """Return the first power of two that reaches `size`, kept within two such powers."""
    return min(max(1 << max(size - 1, 0).bit_length(), lowest), highest)


def _require(name: str, shape: Shape, *arrays: Array) -> None:
    for array in arrays:
        if array.shape != shape:
            raise ValueError(f"{name}: got an array of shape {array.shape}, expected {shape}.")


def _by_rows(name: str, rows: int, columns: int) -> tuple[Dimensions, Dimensions]:
    """Return the grid and the block in which the threads along x share a row."""
    if not columns:
        raise ValueError(f"{name}: got no classes, but needs at least one.")
    width = _power_of_two(columns, 1, WARP)
    if columns > WARP * _BATCH:
        width = _power_of_two(_pieces(columns, _BATCH), WARP, MAX_THREADS)
    height = 1 if width > WARP else _power_of_two(rows, WARP // width, _THREADS // width)
    return (min(_pieces(rows, height), _BLOCKS),), (width, height)


def _by_columns(rows: int, columns: int, depth: int) -> tuple[Dimensions, Dimensions]:
    """Return the grid and the block in which a thread takes `depth` or more rows of a column."""
    width = _power_of_two(columns, 1, WARP)
    height = _power_of_two(rows, WARP // width, _THREADS // width)
    across = _pieces(columns, width)
    down = min(_pieces(rows, height * depth), _BLOCKS // max(across, 1))
    return (across, max(down, 1)), (width, height)


def cross_entropy(backend: Backend, out: Array, logits: Array, labels: Array) -> None:
    """Write the loss of each row of `logits`."""
    name, (rows, columns) = "cross_entropy", logits.shape
    _require(name, (rows,), out, labels)
    hand_written("cross_entropy.cu", name, logits.dtype).launch(
        backend, *_by_rows(name, rows, columns), out, logits, labels, rows, columns
    )


def cross_entropy_adjoint(
    backend: Backend, out: Array, logits: Array, labels: Array, g: Array
) -> None:
    """Write the cotangent of `logits`, given that of each row's loss."""
    name, (rows, columns) = "cross_entropy_adjoint", logits.shape
    _require(name, logits.shape, out)
    _require(name, (rows,), labels, g)
    hand_written("cross_entropy.cu", name, logits.dtype).launch(
        backend, *_by_rows(name, rows, columns), out, logits, labels, g, rows, columns
    )


def bias_activation(backend: Backend, out: Array, x: Array, bias: Array, activation: str) -> None:
    """Write the activation of `x + bias`."""
    name, (rows, columns) = "bias_activation", x.shape
    _require(name, x.shape, out)
    _require(name, (columns,), bias)
    if rows:
        grid, block = _by_columns(rows, columns, 1)
        hand_written("bias_activation.cu", name, x.dtype).launch(
            backend, grid, block, out, x, bias, rows, columns, _ACTIVATIONS[activation]
        )


def bias_activation_adjoint(
    backend: Backend, out: Sequence[Array], g: Array, result: Array, activation: str
) -> None:
    """Write the cotangents of `x` and of the bias. With no rows, the latter is zero."""
    name, (rows, columns), (d_x, d_bias) = "bias_activation_adjoint", g.shape, out
    _require(name, g.shape, d_x, result)
    _require(name, (columns,), d_bias)
    grid, block = _by_columns(rows, columns, _BATCH)
    across, down = grid
    sums = d_bias if down == 1 else backend.empty((down, columns), g.dtype)
    hand_written("bias_activation.cu", name, g.dtype).launch(
        backend, grid, block, d_x, sums, g, result, rows, columns, _ACTIVATIONS[activation]
    )
    if down > 1:
        hand_written("bias_activation.cu", "column_sums", g.dtype).launch(
            backend, (across,), block, d_bias, sums, down, columns
        )


def adam(
    backend: Backend,
    out: Sequence[Array],
    param: Array,
    grad: Array,
    mean: Array,
    square: Array,
    step: Array,
    rate: Array,
    *,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    """Write the new parameter and both new moments."""
    arrays = (*out, param, grad, mean, square)
    _require("adam", param.shape, *arrays)
    _require("adam", (), step, rate)
    grid = (min(_pieces(param.size, _THREADS), _BLOCKS),)
    hand_written("adam.cu", "adam", param.dtype).launch(
        backend, grid, (_THREADS,), *arrays, step, rate, param.size, beta1, beta2, eps, weight_decay
    )
