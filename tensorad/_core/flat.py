"""`Tensor.flat`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorad._core.tensor import Tensor


class Flat:
    """A tensor's elements in C order, to be read, written and gone over as if it had one axis."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __len__(self) -> int:
        return self._tensor.size

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._tensor.reshape(-1))

    def __getitem__(self, key: Any) -> Tensor:
        part = self._tensor.reshape(-1)[key]
        return part.copy() if part.shape else part

    def __setitem__(self, key: Any, value: Any) -> None:
        elements = self._tensor.reshape(-1)
        elements[key] = value
        if elements._view is None:  # the reshape had to copy
            self._tensor[...] = elements.reshape(self._tensor.shape)
