"""Attention as functions."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from tensorad._backend.layout import Shape
from tensorad._core.dispatch import common_backend
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor
from tensorad._ops.elementwise import select
from tensorad._ops.fused.attention import attend, attention_weights
from tensorad._ops.matmul import matmul_op
from tensorad._ops.pointwise import broadcast_shapes, cast
from tensorad._ops.views import expanded, reshaped
from tensorad.nn._arguments import checked_probability, floating_operands
from tensorad.nn._functions.dropout import dropout

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"


def additive_mask(name: str, argument: str, mask: Any, like: Tensor, hides: bool) -> Tensor:
    """Return what a mask adds to the scores of `like`. If boolean, it hides where it is `hides`."""
    mask = as_tensor(name, mask, like)
    common_backend(name, (like, mask))
    if mask.dtype.kind == "b":
        mask = select(mask, -np.inf, 0.0) if hides else select(mask, 0.0, -np.inf)
    elif mask.dtype.kind != "f":
        raise TypeError(
            f"{name}: {argument} has dtype {mask.dtype}, expected bool or floats. "
            "Convert with .astype(bool)."
        )
    with np.errstate(over="ignore"):  # a number too low for the dtype hides its key all the same
        return cast(mask, _working_dtype(like))


def _working_dtype(x: Tensor) -> Any:
    """Return the dtype of the scores, which would overflow float16."""
    return np.promote_types(x.dtype, np.float32)


def attended(
    operands: list[Tensor], factor: Any, causal: bool, dropout_p: float, need_weights: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Return the attention of a query, key, value and perhaps a mask, and on request its weights.

    The query has all the leading axes of the result, and the mask has as many axes.
    """
    dtype = operands[0].dtype
    q, k, v, *mask = [cast(x, _working_dtype(operands[0])) for x in operands]
    if isinstance(factor, Tensor):  # it may be learned, or change between replays
        q, factor = q * cast(factor, q.dtype), 1
    elif factor is None:
        factor = max(q.shape[-1], 1) ** -0.5
    params: dict[str, Any] = {"factor": float(factor), "causal": bool(causal)}
    if not (dropout_p or need_weights):
        return cast(attend(q, k, v, *mask, **params), dtype), None
    weights = attention_weights(q, k, *mask, **params)
    if dropout_p:
        weights = dropout(weights, dropout_p)
    result = cast(matmul_op(weights, v, transposed=False), dtype)
    return result, cast(weights, dtype) if need_weights else None


def _shared_heads(x: Tensor, heads: int) -> Tensor:
    """Return keys or values with each head repeated for its group of the query's `heads`."""
    *stack, own, length, width = x.shape
    if own in (1, heads):
        return x
    if not own or heads % own:
        raise ValueError(
            f"{_NAME}: got {heads} query heads and {own} key or value heads. With enable_gqa=True "
            "the first must be a multiple of the second."
        )
    x = reshaped(x, (*stack, own, 1, length, width))
    x = expanded(x, (*stack, own, heads // own, length, width))
    return reshaped(x, (*stack, heads, length, width))


def _fitted_mask(attn_mask: Any, q: Tensor, shape: Shape) -> Tensor:
    mask = additive_mask(_NAME, "attn_mask", attn_mask, q, hides=False)
    padded = (1,) * (len(shape) - mask.ndim) + mask.shape
    if len(padded) > len(shape) or any(m not in (1, n) for m, n in zip(padded, shape)):
        raise ValueError(
            f"{_NAME}: attn_mask has shape {mask.shape}, which does not broadcast to that of the "
            f"scores, (..., queries, keys) = {shape}."
        )
    return reshaped(mask, padded)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return `softmax(scale * query @ key.mT + attn_mask, dim=-1) @ value`, in the query's dtype.

    Parameters
    ----------
    query, key, value : array_like
        Of shapes (..., L, E), (..., S, E) and (..., S, V). The leading axes broadcast.
    attn_mask : array_like, optional
        Broadcasts to (..., L, S). Floats are added to the scores, and booleans are true where a
        query may see a key. A query that sees no key gives zeros.
    dropout_p : float
        The probability of dropping each weight. Pass 0 for evaluation.
    is_causal : bool
        Whether query i sees keys 0 to i only, besides what `attn_mask` hides.
    scale : float, optional
        By default `1 / sqrt(E)`.
    enable_gqa : bool
        Whether groups of adjacent query heads, along axis -3, share a head of key and value.

    Examples
    --------
    >>> x = np.zeros((3, 2))
    >>> F.scaled_dot_product_attention(x, x, [[2.0], [4.0], [9.0]], is_causal=True)
    tensor([[2.],
            [3.],
            [5.]])
    """
    dropout_p = checked_probability(_NAME, "dropout_p", dropout_p)
    if not (scale is None or isinstance(scale, Real) or getattr(scale, "shape", None) == ()):
        raise TypeError(f"{_NAME}: scale is {scale!r}, expected one number.")
    q, k, v = floating_operands(_NAME, query, key, value)
    fits = min(q.ndim, k.ndim, v.ndim) >= 2 + bool(enable_gqa)
    if not fits or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        lead = "..., heads" if enable_gqa else "..."
        raise ValueError(
            f"{_NAME}: got query, key and value of shapes {q.shape}, {k.shape} and {v.shape}, "
            f"expected ({lead}, L, E), ({lead}, S, E) and ({lead}, S, V)."
        )
    if enable_gqa:
        k, v = _shared_heads(k, q.shape[-3]), _shared_heads(v, q.shape[-3])
    try:
        stack = broadcast_shapes(_NAME, [x.shape[:-2] for x in (q, k, v)])
    except ValueError:
        raise ValueError(
            f"{_NAME}: the leading axes of {q.shape}, {k.shape} and {v.shape} do not broadcast. "
            "If query heads share keys in groups, pass enable_gqa=True."
        ) from None
    operands = [expanded(q, stack + q.shape[-2:]), k, v]
    if attn_mask is not None:
        operands.append(_fitted_mask(attn_mask, q, (*stack, q.shape[-2], k.shape[-2])))
    return attended(operands, scale, is_causal, dropout_p)[0]
