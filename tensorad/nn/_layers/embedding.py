"""Embeddings as modules."""

from __future__ import annotations

from typing import Any, Self

from tensorad._backend.device import DeviceLike
from tensorad._core.tensor import Tensor
from tensorad.nn import init
from tensorad.nn._arguments import checked_size, floating_operands
from tensorad.nn._functions.embedding import checked_options, embedding
from tensorad.nn._module import Module, Parameter, new_parameter

__all__ = ["Embedding"]


class Embedding(Module):
    """A table of `num_embeddings` trainable vectors, looked up by `functional.embedding`.

    They start standard normal, but for the row `padding_idx`, which starts and stays zero.

    Examples
    --------
    >>> nn.Embedding(10, 3)([[1, 2], [9, 0]]).shape
    (2, 2, 3)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Any = None,
        _freeze: bool = False,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        name = "Embedding"
        self.num_embeddings = checked_size(name, "num_embeddings", num_embeddings)
        self.embedding_dim = checked_size(name, "embedding_dim", embedding_dim)
        shape = self.num_embeddings, self.embedding_dim
        self.padding_idx = checked_options(
            name, shape[0], padding_idx, max_norm, scale_grad_by_freq, sparse
        )
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        if _weight is None:
            self.weight = new_parameter(name, shape, device, dtype)
            self.reset_parameters()
        else:
            self.weight = Parameter(*floating_operands(name, _weight))
            if self.weight.shape != shape:
                raise ValueError(f"{name}: got a weight of {self.weight.shape}, expected {shape}.")
        self.weight.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """Return a layer that holds a copy of the matrix `embeddings`, in its dtype."""
        (table,) = floating_operands("from_pretrained", embeddings)
        if table.ndim != 2:
            raise ValueError(f"from_pretrained: got shape {table.shape}, expected a matrix.")
        rows, columns = table.shape
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        return cls(rows, columns, *options, table, freeze)

    def reset_parameters(self) -> None:
        """Draw the vectors afresh."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.data[self.padding_idx] = 0

    def forward(self, input: Any) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return embedding(input, self.weight, self.padding_idx, *options)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"
