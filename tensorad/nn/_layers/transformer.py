"""Transformer layers, their stacks, and the whole encoder-decoder model."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from tensorad._backend.device import DeviceLike
from tensorad._backend.dtypes import checked_dtype
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import tensor
from tensorad.nn import init
from tensorad.nn._arguments import checked_size, floating_operands
from tensorad.nn._functions.activations import gelu, relu
from tensorad.nn._functions.linear import activated_linear
from tensorad.nn._layers.attention import MultiheadAttention
from tensorad.nn._layers.containers import ModuleList
from tensorad.nn._layers.dropout import Dropout
from tensorad.nn._layers.linear import Linear, is_plain_linear
from tensorad.nn._layers.norms import LayerNorm
from tensorad.nn._module import Module

__all__ = [
    "Transformer", "TransformerDecoder", "TransformerDecoderLayer", "TransformerEncoder",
    "TransformerEncoderLayer",
]  # fmt: skip

Activation = str | Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": relu, "gelu": gelu}


class _Layer(Module):
    """Attention blocks and then a feed-forward block, each with a norm, dropout and a residual."""

    _attentions: tuple[str, ...]
    self_attn: MultiheadAttention
    norm1: Module
    norm2: Module
    dropout1: Module
    dropout2: Module

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        function = _ACTIVATIONS.get(activation) if isinstance(activation, str) else activation
        if not callable(function) or isinstance(function, type):
            raise ValueError(
                f'{name}: activation is {activation!r}, expected "relu", "gelu", a function, or a '
                "module such as nn.SiLU()."
            )
        hidden = checked_size(name, "dim_feedforward", dim_feedforward)
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for attribute in self._attentions:
            layer = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **shared)
            setattr(self, attribute, layer)
        self.linear1 = Linear(d_model, hidden, **shared)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(hidden, d_model, **shared)
        self.norm_first = norm_first
        blocks = range(1, len(self._attentions) + 2)
        for number in blocks:
            setattr(self, f"norm{number}", LayerNorm(d_model, layer_norm_eps, **shared))
        for number in blocks:
            setattr(self, f"dropout{number}", Dropout(dropout))
        self.activation = function

    def _input(self, x: Any) -> Tensor:
        """Return `x` in the layer's dtype, or the residuals would promote the result."""
        return floating_operands(type(self).__name__, getattr(self.linear2, "weight", None), x)[1]

    def _block(self, x: Tensor, block: Callable[[Tensor], Any], norm: Module, drop: Module) -> Any:
        return x + drop(block(norm(x))) if self.norm_first else norm(x + drop(block(x)))

    def _attend_self(self, x: Tensor, mask: Any, padding: Any, is_causal: bool) -> Tensor:
        def block(y: Tensor) -> Any:
            return _attend(self.self_attn, y, y, mask, padding, is_causal)

        return self._block(x, block, self.norm1, self.dropout1)

    def _feed_forward(self, x: Tensor) -> Any:
        first = self.linear1
        name = next((name for name, f in _ACTIVATIONS.items() if f is self.activation), None)
        if name and is_plain_linear(first):
            hidden = activated_linear(x, first.weight, first.bias, name)
        else:
            hidden = self.activation(first(x))
        return self.linear2(self.dropout(hidden))


def _attend(layer: Module, x: Any, memory: Any, mask: Any, padding: Any, is_causal: bool) -> Any:
    masking = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": is_causal}
    return layer(x, memory, memory, need_weights=False, **masking)[0]


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward network, each with a layer norm and a residual connection.

    Parameters
    ----------
    d_model, nhead, dim_feedforward : int
        The width of the input, the number of heads, and the width of the hidden layer.
    dropout : float
        For the attention weights, the hidden layer and each block's result.
    activation : "relu", "gelu" or callable
    batch_first : bool
        Whether the input is (batch, length, width) rather than (length, batch, width).
    norm_first : bool
        Whether each norm comes before its block rather than after the residual sum.
    bias : bool
        Whether the linear maps and the norms have biases.

    Examples
    --------
    >>> layer = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True, norm_first=True)
    >>> layer(np.ones((3, 5, 8)), is_causal=True).shape
    (3, 5, 8)
    """

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Any,
        src_mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Apply the layer. The masks and `is_causal` are those of `MultiheadAttention`."""
        x = self._attend_self(self._input(src), src_mask, src_key_padding_mask, is_causal)
        return self._block(x, self._feed_forward, self.norm2, self.dropout2)


class TransformerDecoderLayer(_Layer):
    """A `TransformerEncoderLayer` with attention to the encoder's `memory` between its blocks."""

    _attentions = ("self_attn", "multihead_attn")
    multihead_attn: MultiheadAttention
    norm3: Module
    dropout3: Module

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Apply the layer. The masks and flags are those of `MultiheadAttention`."""

        def recall(y: Tensor) -> Any:
            masking = memory_mask, memory_key_padding_mask, memory_is_causal
            return _attend(self.multihead_attn, y, memory, *masking)

        x = self._attend_self(self._input(tgt), tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        x = self._block(x, recall, self.norm2, self.dropout2)
        return self._block(x, self._feed_forward, self.norm3, self.dropout3)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        super().__init__()
        name = type(self).__name__
        if not isinstance(layer, Module):
            raise TypeError(f"{name}: got a {type(layer).__name__}, expected a layer to copy.")
        self.num_layers = checked_size(name, "num_layers", num_layers)
        self.layers = ModuleList([deepcopy(layer) for _ in range(self.num_layers)])
        self.norm = norm

    def _through(self, x: Any, *arguments: Any, **keywords: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *arguments, **keywords)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """`num_layers` copies of a layer, which start with its weights, and then `norm` if given.

    `enable_nested_tensor` and `mask_check` choose a fast path in PyTorch, and do nothing here.

    Examples
    --------
    >>> encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 32), num_layers=3)
    >>> encoder(np.ones((5, 2, 8))).shape
    (5, 2, 8)
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Any,
        mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        """Apply each layer in turn, with the same masks."""
        return self._through(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_Stack):
    """`num_layers` copies of a decoder layer, and then `norm` if given."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Apply each layer in turn, with the same memory and masks."""
        return self._through(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder and a decoder that attends to its result, each ending in a layer norm.

    The options are those of `TransformerEncoderLayer`. Every matrix, a custom part's too, is drawn
    afresh by `init.xavier_uniform_`.

    Examples
    --------
    >>> model = nn.Transformer(8, 2, 1, 1, 32, batch_first=True)
    >>> mask = model.generate_square_subsequent_mask(3)
    >>> model(np.ones((2, 5, 8)), np.ones((2, 3, 8)), tgt_mask=mask).shape
    (2, 3, 8)
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()

        def stack(custom: Module | None, kind: Any, layer: type[_Layer], count: int) -> Module:
            if custom is not None:
                return custom
            sizes = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps
            first = layer(*sizes, batch_first, norm_first, bias, device, dtype)
            return kind(first, count, LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype))

        self.encoder = stack(
            custom_encoder, TransformerEncoder, TransformerEncoderLayer, num_encoder_layers
        )
        self.decoder = stack(
            custom_decoder, TransformerDecoder, TransformerDecoderLayer, num_decoder_layers
        )
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Any,
        tgt: Any,
        src_mask: Any = None,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        src_key_padding_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Encode `src`, and decode `tgt` with that as the memory."""
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: DeviceLike | None = None, dtype: Any = None
    ) -> Tensor:
        """Return the mask that hides later positions, in float32 unless given `dtype`.

        Examples
        --------
        >>> nn.Transformer.generate_square_subsequent_mask(2)
        tensor([[  0., -inf],
                [  0.,   0.]], dtype=float32)
        """
        name = "generate_square_subsequent_mask"
        dtype = checked_dtype(name, np.float32 if dtype is None else dtype)
        if dtype.kind not in "fb":
            raise TypeError(f"{name}: got dtype {dtype}, expected a floating one or bool.")
        is_seen = np.tri(checked_size(name, "sz", sz), dtype=bool)
        return tensor(np.where(is_seen, 0, -np.inf).astype(dtype), device=device)
