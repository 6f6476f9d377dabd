"""Scaled dot-product attention on stacks of matrices.

`attend` runs it as two products around the masked softmax, whose weights are kept for the
backward pass. For a plan on the CPU, and for short sequences on CUDA, it runs the fused op instead,
in which the weights never reach memory and the adjoint computes them again.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from tensorad._backend.cpu import CPU
from tensorad._backend.cuda_launch import WARP, Dimensions
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT
from tensorad._core.tensor import Tensor
from tensorad._ops.families import total
from tensorad._ops.fused import grids
from tensorad._ops.fused.base import Fused, is_for_cpu_plan
from tensorad._ops.fused.grids import launch, pack_width, pieces, power_of_two, require
from tensorad._ops.fused.softmax import mask_arguments, masked_softmax, softmax_adjoint
from tensorad._ops.matmul import matmul_op
from tensorad._ops.pointwise import fit, spread_over
from tensorad._ops.views import expanded

LONGEST = 256  # queries or keys. Beyond this, cuBLAS is expected to repay the scores' traffic.
WIDEST = 128  # features of a key or a value. In float64 such a row takes half a warp.
_SLICE_BYTES = 64  # of a row, in each thread's registers: SLICE in attention.cu
_THREADS = 128  # in a block. They need so many registers that larger blocks would run singly.


def attention_weights(q: Any, k: Any, *mask: Any, factor: float, causal: bool) -> Any:
    """Return how much each query takes of each value. A mask has as many axes as the result."""
    return masked_softmax(matmul_op(q * factor, k, transposed=True), *mask, causal=causal)


def _attention(q: Tensor, k: Tensor, v: Tensor, *mask: Tensor, **params: Any) -> Any:
    return matmul_op(attention_weights(q, k, *mask, **params), v, transposed=False)


def _cotangents(g: Any, out: Any, q: Any, k: Any, v: Any, *mask: Any, **params: Any) -> list[Any]:
    """Return the cotangents of the queries, the keys, the values and the scores."""
    weights = attention_weights(q, k, *mask, **params)
    d_scores = softmax_adjoint(matmul_op(g, v, transposed=True), weights, axes=(out.ndim - 1,))
    d_q = matmul_op(d_scores, k, transposed=False) * params["factor"]
    d_k = matmul_op(d_scores.mT, q, transposed=False) * params["factor"]
    return [d_q, d_k, matmul_op(weights.mT, g, transposed=False), d_scores]


def _is_short(q: Any, v: Any) -> bool:
    return max(q.shape[-2], v.shape[-2]) <= LONGEST and max(q.shape[-1], v.shape[-1]) <= WIDEST


def _division(q: Array, v: Array, rows: int) -> tuple[Dimensions, Dimensions]:
    """Return the grid and the block in which the threads along x share one of `rows` rows."""
    lanes = power_of_two(pieces(max(q.shape[-1], v.shape[-1]) * q.itemsize, _SLICE_BYTES), 1, WARP)
    height = power_of_two(rows, WARP // lanes, _THREADS // lanes)
    return (min(prod(q.shape[:-2]) * pieces(rows, height), grids.BLOCKS),), (lanes, height)


def _problem(
    name: str, backend: Backend, operands: Sequence[Array], others: Sequence[Array], **params: Any
) -> tuple[Any, ...]:
    """Return the arguments that all kernels of attention.cu end in."""
    q, k, v, *mask = operands
    *stack, queries, width = q.shape
    keys, value_width = v.shape[-2:]
    require(name, (*stack, keys, width), k)
    require(name, (*stack, keys, value_width), v)
    if not _is_short(q, v):
        raise ValueError(
            f"{name}: got queries of shape {q.shape} and values of shape {v.shape}, but takes at "
            f"most {LONGEST} rows of {WIDEST} features."
        )
    pack = min(pack_width(x.shape[-1], x) for x in (q, k, v, *others))
    sizes = prod(stack), queries, keys, width, value_width, pack
    masking = mask_arguments(name, backend, (*stack, queries, keys), *mask)
    return q, k, v, *sizes, params["factor"], params["causal"], *masking


def _attention_cuda(backend: Backend, out: Array, *operands: Array, **params: Any) -> None:
    name, (q, _, v) = "attention", operands[:3]
    require(name, (*q.shape[:-1], v.shape[-1]), out)
    problem = _problem(name, backend, operands, [out], **params)
    launch(backend, "attention.cu", name, q.dtype, *_division(q, v, q.shape[-2]), out, *problem)


def _attention_adjoint_cuda(
    backend: Backend, out: Sequence[Array], g: Array, result: Array, *operands: Array, **params: Any
) -> None:
    name, (q, k, v), (d_q, d_k, d_v) = "attention_adjoint", operands[:3], out
    require(name, (*q.shape[:-1], v.shape[-1]), g, result)
    for cotangent, primal in zip(out, operands):
        require(name, primal.shape, cotangent)
    problem = _problem(name, backend, operands, [*out, g, result], **params)
    summaries = backend.empty((*q.shape[:-1], 3), q.dtype)
    for kernel, rows, arrays in (
        ("attention_to_queries", q.shape[-2], (d_q, summaries, g, result)),
        ("attention_to_keys", k.shape[-2], (d_k, d_v, summaries, g)),
    ):
        launch(backend, "attention.cu", kernel, q.dtype, *_division(q, v, rows), *arrays, *problem)


class _Attention(Fused):
    """Queries, keys and values with the same leading axes, and perhaps a mask to add."""

    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (OUTPUT, *range(len(tracked)))

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        values = [saved[position] for position in self.saves(tuple(inputs))]
        if not any(inputs[3:]):
            return [*attention_adjoint(g, *values, **node.params), None][: len(inputs)]
        *parts, d_scores = _cotangents(g, *values, **node.params)
        return [*parts, fit(d_scores, inputs[3])]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        q, k, v, *mask = [saved[position] for position in range(len(tangents))]
        of_q, of_k, of_v, *of_mask = tangents
        weights, factor = attention_weights(q, k, *mask, **node.params), node.params["factor"]
        of_scores = total(
            None if of_q is None else matmul_op(of_q * factor, k, transposed=True),
            None if of_k is None else matmul_op(q * factor, of_k, transposed=True),
            *of_mask,
        )
        tangent = None if of_v is None else matmul_op(weights, of_v, transposed=False)
        if of_scores is None:
            return tangent
        of_scores, axes = spread_over(of_scores, weights), (weights.ndim - 1,)
        of_weights = softmax_adjoint(of_scores, weights, axes=axes)
        return total(tangent, matmul_op(of_weights, v, transposed=False))


attention = _Attention(
    "attention",
    _attention,
    lambda q, k, v, *mask, **params: ((*q.shape[:-1], v.shape[-1]), q.dtype),
    None,
    _attention_cuda,
)
attention_adjoint = Fused(
    "attention_adjoint",
    lambda *operands, **params: _cotangents(*operands, **params)[:3],
    lambda g, out, *operands, **params: [(x.shape, x.dtype) for x in operands[:3]],
    None,
    _attention_adjoint_cuda,
    outputs=3,
)


def attend(q: Tensor, k: Tensor, v: Tensor, *mask: Tensor, factor: float, causal: bool) -> Tensor:
    """Return the attention of `q`, to whose leading axes those of the other operands broadcast."""
    if not (is_for_cpu_plan(q) if q._backend is CPU else _is_short(q, v)):
        return _attention(q, k, v, *mask, factor=factor, causal=causal)
    k, v = [expanded(x, q.shape[:-2] + x.shape[-2:]) for x in (k, v)]
    return attention(q, k, v, *mask, factor=factor, causal=causal)
