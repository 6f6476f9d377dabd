"""Embeddings as functions."""

from __future__ import annotations

import operator
from typing import Any

from tensorad._backend.dtypes import INDEX
from tensorad._core.dispatch import apply, common_backend
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor, stop_gradient
from tensorad._ops.elementwise import where
from tensorad._ops.fused.embedding import embedding as embedding_op
from tensorad._ops.gather import checked_index
from tensorad._ops.pointwise import cast
from tensorad._ops.views import reshaped
from tensorad.nn._arguments import floating_operands, refuse_unsupported

__all__ = ["embedding"]

_BAD_ID = "embedding: id {index} is out of range for {size} embeddings, which are 0 to {last}."


def checked_options(
    name: str, rows: int, padding_idx: Any, max_norm: Any, scale_grad_by_freq: bool, sparse: bool
) -> int | None:
    """Refuse what is not supported, and return the padding row counted from the front."""
    refuse_unsupported(
        name,
        max_norm=(max_norm, None),
        scale_grad_by_freq=(scale_grad_by_freq, False),
        sparse=(sparse, False),
    )
    if padding_idx is None:
        return None
    if not -rows <= operator.index(padding_idx) < rows:
        raise ValueError(f"{name}: padding_idx is {padding_idx}, but there are {rows} embeddings.")
    return operator.index(padding_idx) % rows


def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Return the rows of `weight` that the integers in `input` name.

    An id that is negative or too large is an IndexError. The row `padding_idx` gets no gradient.
    `max_norm`, `scale_grad_by_freq` and `sparse` are not supported.

    Examples
    --------
    >>> F.embedding([1, 1, 0], ta.tensor([[1.0, 2.0], [3.0, 4.0]]))
    tensor([[3., 4.],
            [3., 4.],
            [1., 2.]])
    """
    name = "embedding"
    (table,) = floating_operands(name, as_tensor(name, weight, input))
    ids = as_tensor(name, input, table)
    common_backend(name, (ids, table))
    if table.ndim != 2:
        raise ValueError(f"{name}: got a weight of shape {table.shape}, expected a matrix.")
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{name}: got {ids.dtype} ids, expected integers. Convert with .astype().")
    rows, columns = table.shape
    padding = checked_options(name, rows, padding_idx, max_norm, scale_grad_by_freq, sparse)
    flat = apply(checked_index, reshaped(cast(ids, INDEX), (ids.size,)), 0, rows, complaint=_BAD_ID)
    found = apply(embedding_op, table, flat)
    if padding is not None:
        found = where(reshaped(flat, (ids.size, 1)) == padding, stop_gradient(found), found)
    return reshaped(found, (*ids.shape, columns))
