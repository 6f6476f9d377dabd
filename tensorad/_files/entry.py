"""`ta.save` and `ta.load`. The rest of this package is imported when they are first called."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.device import DeviceLike, find_backend
from tensorad._core.protocols import escape
from tensorad._core.tensor import wrap
from tensorad._ops.creation import constant


@contextmanager
def _using(name: str, path: Any, usage: str) -> Iterator[str]:
    """Give the path as text, and make the system's errors name it and no temporary file."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name}: the path has type {type(path).__name__}. Call {usage}.")
    escape(wrap(np.array(False), CPU), f"ta.{name}")  # no replay can stand for the use of a file
    path = os.fsdecode(path)
    try:
        yield path
    except OSError as error:
        raise OSError(error.errno, f"{name}: {error.strerror}", path) from None


def save(tree: Any, path: str | os.PathLike[str]) -> None:
    """Write a tree of tensors and plain values to one safetensors file, atomically.

    If the save fails or is killed, a file that was there before stays whole. A flat dict of
    tensors makes an ordinary safetensors file, which PyTorch can load.

    Parameters
    ----------
    tree
        Nested dicts, lists and tuples of tensors, NumPy arrays and scalars, numbers, strings,
        bytes and None. Of a tensor, only the values are kept: no device, gradient or sharing.
    path : str or path-like

    Raises
    ------
    TypeError
        If the tree holds anything else. Nothing is written then.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ta.save({"weights": [ta.ones(2)], "epoch": 3}, f"{folder}/run.safetensors")
    ...     ta.load(f"{folder}/run.safetensors")
    {'weights': [tensor([1., 1.])], 'epoch': 3}
    """
    from tensorad._files.atomic import replace_file
    from tensorad._files.container import pack
    from tensorad._files.trees import encode

    with _using("save", path, "ta.save(tree, path) with a string or a Path") as name:
        replace_file(name, pack(*encode(tree)))


def load(path: str | os.PathLike[str], device: DeviceLike | None = None) -> Any:
    """Return the tree that `save` wrote, or any other safetensors file as a dict of tensors.

    Loading runs no code from the file. bfloat16 is widened to float32, exactly.

    Parameters
    ----------
    path : str or path-like
    device : str or Device, optional
        Where the tensors go. By default, the current device.

    Raises
    ------
    ValueError
        If the file is truncated, damaged, of another format or from a newer release.
    """
    from tensorad._files.container import BadFile, unpack
    from tensorad._files.trees import decode

    backend = find_backend(device)
    with _using("load", path, "ta.load(path) with a string or a Path") as name:
        try:
            with open(name, "rb") as file:
                arrays, metadata = unpack(file)
            return decode(arrays, metadata, lambda array: constant(array, backend))
        except BadFile as cause:
            raise ValueError(f"load: cannot read '{name}', because {cause}.") from None
