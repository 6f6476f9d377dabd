"""Batches of training data."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorad import distributed, random
from tensorad._backend.device import Device, current_backend
from tensorad._backend.dtypes import host_array
from tensorad._core.registry import Bookkeeping
from tensorad._core.tensor import Tensor
from tensorad._core.tree import flatten, unflatten
from tensorad._ops.creation import asarray, constant

__all__ = ["DataLoader", "TensorDataset"]

Position = tuple[np.ndarray, int]
"""The order of an epoch's examples, and how many of its batches have been given out."""


class _Progress(Bookkeeping):
    """Where the loop that gave the latest batch stands, or None if it has run to its end."""

    position: Position | None = None


class TensorDataset:
    """Tensors or arrays of equal length, as a data set whose items are tuples of their rows.

    Examples
    --------
    >>> ta.data.TensorDataset(ta.eye(2), ta.arange(2))[1]
    (tensor([0., 1.]), tensor(1))
    """

    def __init__(self, *tensors: Any) -> None:
        self.tensors = tuple([_column("TensorDataset", values) for values in tensors])
        _check_lengths("TensorDataset", self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple([values[index] for values in self.tensors])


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
        Whether to give only this rank's share. The ranks take turns at the examples, in one order,
        so their batches together are those of one process with a batch that many times as large.
        All get batches of the same number and sizes, for which the epoch's first examples may come
        again at its end. With `shuffle`, every rank must begin each loop.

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
        if operator.index(batch_size) < 1:
            raise ValueError(f"DataLoader: batch_size is {batch_size}, but must be at least 1.")
        self.dataset = source = arrays_or_dataset
        self.batch_size, self.shuffle, self.drop_last = batch_size, shuffle, drop_last
        self.shard = shard
        self._rank, self._ranks = (
            (distributed.rank(), distributed.world_size()) if shard else (0, 1)
        )
        self._columns: list[Any] | None = None
        self._progress = _Progress()
        self._resumed: Position | None = None  # where the next loop starts
        if type(source) is TensorDataset:
            self._read_columns(source.tensors)
        elif isinstance(source, tuple | dict) or _is_array(source):
            self._read_columns(source)
        elif not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
            raise TypeError(
                f"DataLoader: got a {type(source).__name__}, expected arrays, or a data set with "
                "len() and integer indexing."
            )

    def _read_columns(self, source: Any) -> None:
        if isinstance(source, dict):
            source = {key: _column("DataLoader", column) for key, column in source.items()}
        elif isinstance(source, tuple):
            source = getattr(source, "_make", tuple)([_column("DataLoader", c) for c in source])
        else:
            source = _column("DataLoader", source)
        self._columns, self._structure = flatten(source)
        _check_lengths("DataLoader", self._columns)

    def _count(self) -> int:
        return len(self.dataset if self._columns is None else self._columns[0])

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""
        whole, rest = divmod(self._count(), self.batch_size * self._ranks)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        progress, size = self._progress, self.batch_size
        order, done = progress.position = self._resumed or (self._new_order(), 0)
        self._resumed = None
        share = np.resize(order, len(order) + -len(order) % self._ranks)[self._rank :: self._ranks]
        for number in range(done, len(self)):
            batch = self._batch(share[number * size : (number + 1) * size])
            progress.position = order, number + 1
            yield batch
        progress.position = None

    def _new_order(self) -> np.ndarray:
        if not self.shuffle:
            return np.arange(self._count())
        with Device("cpu"):
            order = random.permutation(self._count()).numpy()
        return distributed.broadcast(order) if self._ranks > 1 else order

    def _batch(self, rows: np.ndarray) -> Any:
        if self._columns is not None:
            return unflatten(self._structure, [_rows(column, rows) for column in self._columns])
        examples, structures = zip(*[flatten(self.dataset[row]) for row in rows.tolist()])
        if len(set(structures)) > 1:
            raise ValueError(f"DataLoader: the items at {rows.tolist()} differ in structure.")
        return unflatten(structures[0], [asarray(column) for column in zip(*examples)])

    def _settings(self) -> dict[str, Any]:
        return ({"world_size": self._ranks} if self._ranks > 1 else {}) | {
            "examples": self._count(),
            "batch_size": operator.index(self.batch_size),
            "shuffle": bool(self.shuffle),
            "drop_last": bool(self.drop_last),
        }

    def state_dict(self) -> dict[str, Any]:
        """Return where the loop that gave the latest batch stands, for `load_state_dict`.

        `"batches_done"` counts the batches that it has given. It is None between epochs: before
        the first loop, and once a loop has run to its end. Later epochs draw their order from
        `ta.random`, so save `ta.random.get_state()` too.

        Examples
        --------
        >>> first, second = ta.data.DataLoader(np.arange(3)), ta.data.DataLoader(np.arange(3))
        >>> next(iter(first))
        tensor([0])
        >>> second.load_state_dict(first.state_dict())
        >>> list(second)
        [tensor([1]), tensor([2])]
        """
        order, done = self._resumed or self._progress.position or (None, None)
        order = order.copy() if self.shuffle and order is not None else None
        return {**self._settings(), "batches_done": done, "order": order}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next loop give the rest of the epoch in which `state_dict` was called.

        That is nothing, if it was called at an epoch's last batch. A state from a loader of
        another length or with other settings raises ValueError, and changes nothing.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict: got a {type(state_dict).__name__}, expected the dict that "
                "DataLoader.state_dict() returns."
            )
        if faults := self._faults(state_dict):
            raise ValueError(f"load_state_dict: nothing was loaded, because {'; '.join(faults)}.")
        self._progress.position = self._resumed = None
        if (done := state_dict["batches_done"]) is not None:
            order = state_dict["order"] if self.shuffle else np.arange(self._count())
            self._resumed = np.array(order, np.int64), done

    def _faults(self, state: Mapping[str, Any]) -> list[str]:
        """Return every way in which `state` does not fit this loader."""
        settings, state = {"world_size": 1} | self._settings(), {"world_size": 1, **state}
        keys = [*settings, "batches_done", "order"]
        faults = [f"{key} is missing" for key in keys if key not in state]
        faults += [f"{key} is not part of a loader's state" for key in state if key not in keys]
        faults += [
            f"{key} is {state[key]!r} in the state, but {value} in this loader"
            for key, value in settings.items()
            if not np.array_equal(state.get(key, value), value)
        ]
        if faults or (done := state["batches_done"]) is None:
            return faults
        if not isinstance(done, int | np.integer) or not 0 <= done <= len(self):
            faults.append(f"batches_done is {done!r}, expected None or 0 to {len(self)}")
        if self.shuffle and not _is_permutation(np.asarray(state["order"]), self._count()):
            faults.append(f"order is not a permutation of {self._count()} examples")
        return faults


def _is_permutation(order: np.ndarray, count: int) -> bool:
    is_index = order.shape == (count,) and order.dtype.kind in "iu"
    return is_index and np.array_equal(np.sort(order), np.arange(count))


def _column(name: str, values: Any) -> Any:
    return values if isinstance(values, Tensor) else host_array(name, values)


def _check_lengths(name: str, columns: Sequence[Any]) -> None:
    shapes = [column.shape for column in columns]
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(
            f"{name}: got arrays of shapes {shapes}, but needs one or more arrays whose first axes "
            "have the same length."
        )


def _rows(column: Any, rows: np.ndarray) -> Tensor:
    if isinstance(column, Tensor):
        return asarray(column[rows])
    return constant(column[rows], current_backend())
