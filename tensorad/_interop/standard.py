"""The array API standard's functions about dtypes, and its way to ask what a library can do."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorad._backend import cuda
from tensorad._backend.device import Device, DeviceLike, current_device
from tensorad._core.handle import WEAK
from tensorad._core.registry import FUNCTIONS, hook, numpy_function
from tensorad._core.tensor import Tensor
from tensorad._ops.views import root_of

__all__ = ["can_cast", "finfo", "iinfo", "isdtype", "result_type"]

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")


def _dtype_of(value: Any) -> Any:
    return value.dtype if isinstance(value, Tensor | np.ndarray) else value


@numpy_function
def result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    """Return the dtype that NumPy's promotion gives for tensors, dtypes and Python numbers.

    Examples
    --------
    >>> ta.result_type(ta.zeros(1, ta.float32), 1.0)
    dtype('float32')
    """
    is_weak = [isinstance(value, Tensor) and value._kind == WEAK for value in arrays_and_dtypes]
    return np.result_type(
        *[0.0 if weak else _dtype_of(v) for v, weak in zip(arrays_and_dtypes, is_weak)]
    )


@numpy_function
def can_cast(from_: Any, to: Any, /, casting: Any = "safe") -> bool:
    """Return whether a tensor or dtype converts to the dtype `to` under the rule `casting`."""
    return np.can_cast(_dtype_of(from_), to, casting)


def finfo(type: Any, /) -> Any:
    """Return the limits of a floating dtype, or of a tensor's."""
    return np.finfo(_dtype_of(type))


def iinfo(type: Any, /) -> Any:
    """Return the limits of an integer dtype, or of a tensor's."""
    return np.iinfo(_dtype_of(type))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Return whether `dtype` is of a kind such as "real floating", or of one in a tuple."""
    return np.isdtype(dtype, kind)


def _may_share_memory(first: Any, second: Any, /, max_work: Any = None) -> bool:
    both = isinstance(first, Tensor) and isinstance(second, Tensor)
    return both and root_of(first) is root_of(second)


FUNCTIONS.update(
    iscomplexobj=lambda x: x.dtype.kind == "c",
    isrealobj=lambda x: x.dtype.kind != "c",
    may_share_memory=_may_share_memory,
)


@hook
def array_namespace(version: str | None) -> Any:
    """Implement `Tensor.__array_namespace__`."""
    if version is not None and version not in VERSIONS:
        raise ValueError(
            f"__array_namespace__: got version {version!r}, expected one of {VERSIONS}."
        )
    return sys.modules["tensorad"]


class NamespaceInfo:
    """What `ta.__array_namespace_info__()` returns."""

    def capabilities(self) -> dict[str, Any]:
        """Return the optional parts of the standard that tensorad has."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        """Return the device on which this thread makes new tensors."""
        return current_device()

    def devices(self) -> list[Device]:
        """Return the CPU and every usable CUDA device."""
        return [Device("cpu"), *[Device(f"cuda:{n}") for n in range(cuda.device_count())]]

    def default_dtypes(self, *, device: DeviceLike | None = None) -> dict[str, Any]:
        """Return the dtypes that creation and indexing use. Every device has the same."""
        return dict(np.__array_namespace_info__().default_dtypes())

    def dtypes(self, *, device: DeviceLike | None = None, kind: Any = None) -> dict[str, Any]:
        """Return the standard's dtypes of a kind, by name. Every device has the same."""
        return dict(np.__array_namespace_info__().dtypes(kind=kind))
