"""Rows of a table, picked by a vector of ids that are known to be in range, and the adjoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.cuda_launch import WARP
from tensorad._backend.layout import contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import overwrite
from tensorad._core.node import Node
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import zeros
from tensorad._ops.fused import grids
from tensorad._ops.fused.base import Fused
from tensorad._ops.gather import gather, scatter_add

_WARPS = grids.THREADS // WARP  # in a block


def _embedding(table: Tensor, ids: Tensor) -> Any:
    return gather(table, ids, layout=contiguous(table.shape))


def _embedding_numpy(table: Array, ids: Array) -> Array:
    return gather.evaluate(CPU, table, ids, layout=contiguous(table.shape))


def _embedding_cuda(backend: Backend, out: Array, table: Array, ids: Array) -> None:
    (count,), (rows, columns) = ids.shape, table.shape
    grids.require("embedding", (count, columns), out)
    width = grids.pack_width(columns, out, table)
    if count:
        grid = grids.by_columns(count, columns // width, 1)
        arguments = out, table, ids, count, rows, columns, width
        grids.launch(backend, "embedding.cu", "embedding", table.dtype, *grid, *arguments)


def _adjoint(g: Tensor, ids: Tensor, rows: int) -> Any:
    sums = zeros((rows, g.shape[1]), g.dtype, device=g.device)
    overwrite(scatter_add, sums, g, ids, layout=contiguous(sums.shape))
    return sums


def _adjoint_numpy(g: Array, ids: Array, rows: int) -> Array:
    """`add.at` is several times quicker on single elements than on rows."""
    sums, columns = CPU.empty((rows, g.shape[1]), g.dtype), g.shape[1]
    sums.fill(0)
    places = np.add(ids[:, None] * columns, np.arange(columns), CPU.empty(g.shape, ids.dtype))
    np.add.at(sums.ravel(), places.ravel(), CPU.contiguous(g).ravel())
    return sums


def _adjoint_cuda(backend: Backend, out: Array, g: Array, ids: Array, rows: int) -> None:
    name, (count, columns) = "embedding_adjoint", g.shape
    grids.require(name, (count,), ids)
    grids.require(name, (rows, columns), out)
    if not out.size:
        return
    most = grids.BLOCKS * _WARPS // 4
    # The partial tables together are no larger than `g`.
    slices = min(max(count // max(rows, WARP), 1), most)
    owners = grids.power_of_two(min(rows, most // slices), 1, 1 << most.bit_length())
    grid, block = (grids.pieces(slices * owners, _WARPS),), (WARP, _WARPS)
    sizes = count, rows, columns, grids.pieces(count, slices), slices, owners
    with grids.partial_sums(backend, slices, out) as (sums,):
        arguments = sums, g, ids, *sizes, grids.pack_width(columns, sums, g)
        grids.launch(backend, "embedding.cu", name, g.dtype, grid, block, *arguments)


class _Embedding(Fused):
    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (1,)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [embedding_adjoint(g, saved[1], rows=inputs[0].shape[0])]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return self(tangents[0], saved[1])


embedding = _Embedding(
    "embedding",
    _embedding,
    lambda table, ids: ((*ids.shape, table.shape[1]), table.dtype),
    _embedding_numpy,
    _embedding_cuda,
)
embedding_adjoint = Fused(
    "embedding_adjoint",
    _adjoint,
    lambda g, ids, rows: ((rows, g.shape[1]), g.dtype),
    _adjoint_numpy,
    _adjoint_cuda,
)
