"""The launches of the norms' kernels. `norms.py` says what the operands are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import isqrt, prod

from tensorad._backend.cuda_launch import WARP, Dimensions
from tensorad._backend.protocol import Array, Backend
from tensorad._ops.fused import grids
from tensorad._ops.fused.grids import BATCH, THREADS, pack_width, pieces, power_of_two, require


def _launcher(
    backend: Backend, name: str, x: Array, alike: Sequence[Array], moments: Sequence[Array]
) -> Callable[..., None]:
    """Check the shapes that every norm shares, and return `launch(kernel, grid, block, ...)`."""
    if not x.size:
        raise ValueError(f"{name}: got an array of shape {x.shape}, but needs some elements.")
    require(name, x.shape, *alike)
    require(name, x.shape[-2:-1], *moments)
    file = "layer_norm.cu" if x.ndim == 2 else "batch_norm.cu"
    return lambda kernel, *arguments: grids.launch(backend, file, kernel, x.dtype, *arguments)


def _optional(name: str, x: Array, affine: Sequence[Array]) -> list[Array]:
    """Return the weight and the bias, with None for one that is not there."""
    require(name, x.shape[1:2], *affine)
    return [*affine, None, None][:2]


def _by_rows(x: Array, width: int) -> tuple[Dimensions, Dimensions]:
    rows, columns = x.shape
    return grids.by_held_rows(rows, grids.threads_to_hold(columns // width, width * x.itemsize))


def layer_norm(
    backend: Backend, out: Sequence[Array], x: Array, *affine: Array, eps: float, centred: bool
) -> None:
    """Write the result, and the mean and the variance of each row."""
    name = "layer_norm"
    launch = _launcher(backend, name, x, out[:1], out[1:])
    width = pack_width(x.shape[1], x, out[0], *affine)
    plan = _by_rows(x, width)
    launch(name, *plan, *out, x, *_optional(name, x, affine), *x.shape, eps, int(centred), width)


def layer_norm_adjoint(
    backend: Backend, out: Sequence[Array], *operands: Array, eps: float, centred: bool
) -> None:
    """Write the cotangents of `x` and, if there is a weight, of that and of the bias."""
    name, (d_x, *d_affine), (g, x, mean, variance, *affine) = "layer_norm_adjoint", out, operands
    launch = _launcher(backend, name, x, (g, d_x), (mean, variance))
    weight, _ = _optional(name, x, affine)
    width = pack_width(x.shape[1], x, g, d_x, weight)
    (blocks,), block = _by_rows(x, width)
    arguments = *operands[:4], weight, *x.shape, eps, int(centred), width
    if not affine:
        launch(name, (blocks,), block, d_x, None, None, *arguments)
        return
    require(name, x.shape[1:], *d_affine)
    # Each block leaves sums, and its threads are so heavy that a quarter as many fill a device.
    blocks = min(blocks, pieces(grids.BLOCKS * THREADS // 4, prod(block)))
    with grids.partial_sums(backend, blocks, *d_affine) as sums:
        launch(name, (blocks,), block, d_x, *sums, *arguments)


def by_channels(samples: int, channels: int, run: int) -> tuple[Dimensions, Dimensions]:
    """Return the grid and the block for a batch whose channels lie in runs of `run` accesses.

    Threads along x take as many channels as a warp needs to cover adjacent addresses. Every block
    reads the partial results of all that share its channels, so their number stays below the root
    of the work, where that reading would outweigh a block's own share.
    """
    width, items = power_of_two(min(channels, pieces(WARP, run)), 1, WARP), samples * run
    height = power_of_two(items, WARP // width, THREADS // width)
    across = pieces(channels, width)
    depth = BATCH if items <= height * BATCH else 2  # with two launches anyway, spread the work
    down = min(pieces(items, height * depth), isqrt(items), grids.BLOCKS // across)
    return (across, max(down, 1)), (width, height)


def _channel_launcher(
    backend: Backend, name: str, x: Array, alike: Sequence[Array], moments: Sequence[Array]
) -> tuple[Callable[..., None], Callable[[int], Array]]:
    """Return `launch(kernel, ...)`, and `scratch(count)` for that many partial results a block.

    Where one block covers a channel, there is no scratch and no first stage.
    """
    launch, (samples, channels, positions) = _launcher(backend, name, x, alike, moments), x.shape
    width = pack_width(positions, x, *alike)
    grid, block = by_channels(samples, channels, positions // width)
    return (
        lambda kernel, *arguments: launch(kernel, grid, block, *arguments, *x.shape, width),
        lambda count: backend.empty((grid[1], channels, count), x.dtype) if grid[1] > 1 else None,
    )


def batch_norm(
    backend: Backend, out: Sequence[Array], x: Array, *affine: Array, eps: float
) -> None:
    """Write the result, and the mean and the variance of each channel."""
    name = "batch_norm"
    launch, scratch = _channel_launcher(backend, name, x, out[:1], out[1:])
    weight, bias = _optional(name, x, affine)
    if (parts := scratch(3)) is not None:
        launch("batch_norm_moments", parts, x)
    launch(name, *out, parts, x, weight, bias, eps)


def frozen_batch_norm(backend: Backend, out: Array, x: Array, *rest: Array, eps: float) -> None:
    """Write the result for a given mean and variance."""
    name = "frozen_batch_norm"
    launch, _ = _channel_launcher(backend, name, x, (out,), rest[:2])
    launch(name, out, x, *rest[:2], *_optional(name, x, rest[2:]), eps)


def batch_norm_adjoint(
    backend: Backend, out: Sequence[Array], *operands: Array, eps: float, frozen: bool = False
) -> None:
    """Write the cotangents of `x`, the weight and the bias."""
    name, (g, x, mean, variance, *affine) = "batch_norm_adjoint", operands
    launch, scratch = _channel_launcher(backend, name, x, (g, out[0]), (mean, variance, *out[1:]))
    weight, _ = _optional(name, x, affine)
    if (parts := scratch(2)) is not None:
        launch("batch_norm_sums", parts, *operands[:4], eps)
    launch(name, *out, parts, *operands[:4], weight, eps, int(frozen))
