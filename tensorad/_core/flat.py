"""`Tensor.flat`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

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

    def _unravelled(self, position: Any) -> tuple[Any, ...]:
        """Return the index of one element, which spares a strided view the copy of a reshape."""
        if not -len(self) <= position < len(self):
            raise IndexError(f"flat: {position} is out of bounds for {len(self)} elements.")
        return np.unravel_index(position % len(self), self._tensor.shape)

    def __getitem__(self, key: Any) -> Tensor:
        if isinstance(key, int | np.integer):
            return self._tensor[self._unravelled(key)]
        part = self._tensor.reshape(-1)[key]
        return part.copy() if part.shape else part

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, int | np.integer):
            self._tensor[self._unravelled(key)] = value
            return
        elements = self._tensor.reshape(-1)
        elements[key] = value
        if elements._view is None:  # the reshape had to copy
            self._tensor[...] = elements.reshape(self._tensor.shape)
