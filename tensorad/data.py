"""Batches of training data."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorad import random
from tensorad._backend.device import Device
from tensorad._backend.dtypes import host_array
from tensorad._core.tensor import Tensor
from tensorad._core.tree import flatten, unflatten
from tensorad._ops.creation import asarray

__all__ = ["DataLoader"]


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


class DataLoader:
    """Goes through data in batches of tensors. Each `for` loop over it is one epoch.

    Parameters
    ----------
    arrays_or_dataset
        An array, or a tuple or dict of arrays of equal length, whose first axis counts examples.
        Or a data set: a list, or any object with `len` and integer indexing, whose items are
        numbers, arrays, or tuples or dicts of them.
    batch_size : int
        The number of examples in a batch.
    shuffle : bool
        Whether each epoch takes a new order, drawn from `ta.random`.
    drop_last : bool
        Whether to leave out a last batch that is smaller than the others.
    shard : bool
        Reserved for training in several processes. It must be false.

    Notes
    -----
    A batch is a copy. Tensors stay on their device; other data goes to the current device.

    Examples
    --------
    >>> for x, y in ta.data.DataLoader((np.eye(3), np.arange(3)), batch_size=2):
    ...     print(x.shape, y)
    (2, 3) tensor([0, 1])
    (1, 3) tensor([2])
    """

    def __init__(
        self,
        arrays_or_dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        shard: bool = False,
    ) -> None:
        if shard:
            raise NotImplementedError("DataLoader: shard=True is not supported.")
        if operator.index(batch_size) < 1:
            raise ValueError(f"DataLoader: batch_size is {batch_size}, but must be at least 1.")
        self.dataset = source = arrays_or_dataset
        self.batch_size, self.shuffle, self.drop_last = batch_size, shuffle, drop_last
        self._columns: list[Any] | None = None
        if isinstance(source, tuple | dict) or _is_array(source):
            self._read_columns(source)
        elif not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
            raise TypeError(
                f"DataLoader: got a {type(source).__name__}, expected arrays, or a data set with "
                "len() and integer indexing."
            )

    def _read_columns(self, source: Any) -> None:
        if isinstance(source, dict):
            source = {key: _column(column) for key, column in source.items()}
        elif isinstance(source, tuple):
            source = getattr(source, "_make", tuple)(map(_column, source))
        else:
            source = _column(source)
        self._columns, self._structure = flatten(source)
        shapes = [column.shape for column in self._columns]
        if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(
                f"DataLoader: got arrays of shapes {shapes}, but needs one or more arrays whose "
                "first axes have the same length."
            )

    def _count(self) -> int:
        return len(self.dataset if self._columns is None else self._columns[0])

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""
        whole, rest = divmod(self._count(), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        order = np.arange(self._count())
        if self.shuffle:
            with Device("cpu"):
                order = random.permutation(len(order)).numpy()
        for start in range(0, len(self) * self.batch_size, self.batch_size):
            yield self._batch(order[start : start + self.batch_size])

    def _batch(self, rows: np.ndarray) -> Any:
        if self._columns is not None:
            return unflatten(self._structure, [asarray(column[rows]) for column in self._columns])
        examples, structures = zip(*[flatten(self.dataset[row]) for row in rows.tolist()])
        if len(set(structures)) > 1:
            raise ValueError(f"DataLoader: the items at {rows.tolist()} differ in structure.")
        return unflatten(structures[0], [asarray(column) for column in zip(*examples)])


def _column(values: Any) -> Any:
    return values if isinstance(values, Tensor) else host_array("DataLoader", values)
