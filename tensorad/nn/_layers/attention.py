"""Attention as modules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorad._backend.device import DeviceLike
from tensorad._backend.layout import Shape, contiguous
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor
from tensorad._ops.families import filled, total
from tensorad._ops.shape import concatenate
from tensorad._ops.views import expanded, permuted, reshaped, view
from tensorad.nn import init
from tensorad.nn._arguments import (
    checked_probability,
    checked_size,
    floating_operands,
)
from tensorad.nn._functions.attention import additive_mask, attended
from tensorad.nn._functions.linear import linear
from tensorad.nn._layers.linear import Linear
from tensorad.nn._module import Module, Parameter, new_parameter

__all__ = ["MultiheadAttention"]

_NAME = "MultiheadAttention"


def _hiding(argument: str, mask: Any, q: Tensor, shapes: Mapping[Any, Shape]) -> Tensor | None:
    """Return what a mask adds to the scores. `shapes` gives four axes for each allowed shape."""
    if mask is None:
        return None
    added = additive_mask(_NAME, argument, mask, q, hides=True)
    if added.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"{_NAME}: {argument} has shape {added.shape}, expected {expected}.")
    return reshaped(added, shapes[added.shape])


class MultiheadAttention(Module):
    """Attention in `num_heads` heads, between learned projections of its inputs and of its result.

    Parameters
    ----------
    embed_dim, num_heads : int
        The width of a query and of the result, and the number of equal heads that share it.
    dropout : float
        The probability of dropping each attention weight in training.
    bias : bool
        Whether the projections have biases.
    add_bias_kv, add_zero_attn : bool
        Whether every query also sees a learned key and value, and a key and value of zeros.
    kdim, vdim : int, optional
        The widths of a key and a value, by default `embed_dim`.
    batch_first : bool
        Whether inputs and result are (batch, length, width) rather than (length, batch, width).

    Examples
    --------
    >>> x = np.ones((2, 5, 8))
    >>> result, weights = nn.MultiheadAttention(8, 4, batch_first=True)(x, x, x)
    >>> result.shape, weights.shape
    ((2, 5, 8), (2, 5, 5))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.embed_dim = width = checked_size(_NAME, "embed_dim", embed_dim, 1)
        self.num_heads = checked_size(_NAME, "num_heads", num_heads, 1)
        if width % self.num_heads:
            raise ValueError(
                f"{_NAME}: embed_dim is {width}, but must be a multiple of num_heads, {num_heads}."
            )
        self.head_dim = width // self.num_heads
        self.kdim = width if kdim is None else checked_size(_NAME, "kdim", kdim)
        self.vdim = width if vdim is None else checked_size(_NAME, "vdim", vdim)
        self.dropout = checked_probability(_NAME, "dropout", dropout)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first

        def parameter(is_wanted: bool, *shape: int) -> Parameter | None:
            return new_parameter(_NAME, shape, device, dtype) if is_wanted else None

        is_packed = self.kdim == self.vdim == width
        self.in_proj_weight = parameter(is_packed, 3 * width, width)
        self.q_proj_weight = parameter(not is_packed, width, width)
        self.k_proj_weight = parameter(not is_packed, width, self.kdim)
        self.v_proj_weight = parameter(not is_packed, width, self.vdim)
        self.in_proj_bias = parameter(bias, 3 * width)
        self.bias_k = parameter(add_bias_kv, 1, 1, width)
        self.bias_v = parameter(add_bias_kv, 1, 1, width)
        self.out_proj = Linear(width, width, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        weights = self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        for fill, parameters in (
            (init.xavier_uniform_, weights),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
        ):
            for parameter in parameters:
                if parameter is not None:
                    fill(parameter)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the result and the attention weights, for N sequences of L queries and S keys.

        Inputs with two axes are one sequence, and N is then left out of every shape. A floating
        mask is added to the scores, and a boolean one is true where a key is *hidden*. A query
        that sees no key has weights of zero.

        Parameters
        ----------
        key_padding_mask : array_like, optional
            Of shape (N, S).
        need_weights : bool
            If false, the weights are None and the layer runs faster.
        attn_mask : array_like, optional
            Of shape (L, S) or (N * num_heads, L, S).
        average_attn_weights : bool
            Whether the weights are the heads' mean, (N, L, S), rather than (N, num_heads, L, S).
        is_causal : bool
            With no `attn_mask`, whether query i sees keys 0 to i only. A mask is used as it is.
        """
        inputs = self._checked_inputs(query, key, value)
        is_batched = inputs[0].ndim == 3
        q, k, v = self._projected(inputs, key is value, query is key is value)
        (batch, heads, queries, _), keys = q.shape, k.shape[2]

        extra = (self.bias_k is not None) + bool(self.add_zero_attn)
        if is_causal and attn_mask is None and extra:  # those keys are hidden from no query
            attn_mask = ~np.tri(queries, keys, dtype=bool)
        pairs = queries, keys
        shapes = {pairs: (1, 1, *pairs), (batch * heads, *pairs): (batch, heads, *pairs)}
        padded = {(batch, keys) if is_batched else (keys,): (batch, 1, 1, keys)}
        mask = total(
            _hiding("attn_mask", attn_mask, q, shapes),
            _hiding("key_padding_mask", key_padding_mask, q, padded),
        )
        if extra:
            k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
            if mask is not None:
                mask = concatenate([mask, filled(0, (*mask.shape[:3], extra), mask)], axis=3)

        operands = [q, k, v] if mask is None else [q, k, v, mask]
        causal, dropout = is_causal and attn_mask is None, self.dropout if self.training else 0
        result, weights = attended(operands, None, causal, dropout, need_weights)
        result = permuted(result, (0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))
        result = self.out_proj(reshaped(result, inputs[0].shape))
        if weights is None:
            return result, None
        if average_attn_weights:
            weights = weights.mean(axis=1)
        return result, weights if is_batched else reshaped(weights, weights.shape[1:])

    def _checked_inputs(self, *given: Any) -> list[Tensor]:
        """Return the query, key and value in the layer's dtype, each converted only once."""
        weight = self.q_proj_weight if self.in_proj_weight is None else self.in_proj_weight
        tensors: dict[int, Tensor] = {}
        for x in given:
            if id(x) not in tensors:
                tensors[id(x)] = floating_operands(_NAME, weight, as_tensor(_NAME, x, weight))[1]
        q, k, v = inputs = [tensors[id(x)] for x in given]
        widths, axis = (self.embed_dim, self.kdim, self.vdim), 0 if self.batch_first else 1
        if not (
            q.ndim == k.ndim == v.ndim in (2, 3)
            and tuple([x.shape[-1] for x in inputs]) == widths
            and k.shape[:-1] == v.shape[:-1]
            and (q.ndim == 2 or q.shape[axis] == k.shape[axis])
        ):
            form = "(N, {}, {})" if self.batch_first else "({}, N, {})"
            expected = [form.format(*sizes) for sizes in zip("LSS", widths)]
            raise ValueError(
                f"{_NAME}: got query, key and value of shapes {q.shape}, {k.shape} and {v.shape}. "
                f"With batch_first={self.batch_first} it expects {', '.join(expected)}, or all "
                "three without the batch axis N."
            )
        return inputs

    def _projected(self, inputs: list[Tensor], is_pair: bool, is_self: bool) -> list[Tensor]:
        """Return the heads of query, key and value. Those of one input come from one product."""
        separate: list[Any] = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        packed, bias, width = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        if packed is not None and is_self:
            return self._heads(linear(inputs[0], packed, bias))
        is_pair = is_pair and packed is not None
        heads = []
        for first, end in [(0, 1), (1, 3)] if is_pair else [(0, 1), (1, 2), (2, 3)]:
            rows = slice(first * width, end * width)
            weight = separate[first] if packed is None else packed[rows]
            heads += self._heads(
                linear(inputs[first], weight, None if bias is None else bias[rows])
            )
        return heads

    def _heads(self, x: Tensor) -> list[Tensor]:
        """Return each of the projections that lie side by side as (N, heads, length, head_dim)."""
        *lead, width = x.shape
        order = (0, 3, 1, 4) if self.batch_first or x.ndim == 2 else (1, 3, 0, 4)
        shape = (*[1] * (3 - x.ndim), *lead, width // self.embed_dim, self.num_heads, self.head_dim)
        layout = contiguous(shape).permuted(order)
        return [
            view(x, layout=layout._replace(offset=at)) for at in range(0, width, self.embed_dim)
        ]

    def _extended(self, heads: Tensor, learned: Tensor | None) -> Tensor:
        """Return keys or values followed by the learned one and the one of zeros, if wanted."""
        parts, shape = [heads], (len(heads), self.num_heads, 1, self.head_dim)
        if learned is not None:
            parts.append(expanded(reshaped(learned, shape[1:]), shape))
        if self.add_zero_attn:
            parts.append(filled(0, shape, heads))
        return concatenate(parts, axis=2)
