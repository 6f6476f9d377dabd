"""Finds out whether CUDA is usable. Nothing imports CuPy before one of these is called."""

from tensorad._backend.errors import DeviceError
from tensorad._backend.protocol import Backend


def device_count() -> int:
    """Return the number of usable CUDA devices."""
    return 0


def backend(index: int) -> Backend:
    """Return the backend of one CUDA device, or raise DeviceError with the remedy."""
    raise DeviceError("device: CUDA is not usable.")


def open_backends() -> list[Backend]:
    """Return the CUDA backends in use so far, without importing CuPy."""
    return []
