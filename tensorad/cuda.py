"""Questions about CUDA. The first one imports CuPy."""

from tensorad._backend import cublas as _cublas
from tensorad._backend import cuda as _cuda

__all__ = ["allow_tf32", "device_count", "is_available", "synchronize"]


def is_available() -> bool:
    """Return whether tensors can live on "cuda". If not, `ta.device("cuda")` says why.

    Examples
    --------
    >>> ta.cuda.is_available() == (ta.device("auto").type == "cuda")
    True
    """
    return device_count() > 0


def device_count() -> int:
    """Return the number of CUDA devices, or 0 where CUDA cannot be used.

    Examples
    --------
    >>> names = [f"cuda:{index}" for index in range(ta.cuda.device_count())]
    >>> all(ta.zeros(1, device=name).device == name for name in names)
    True
    """
    return _cuda.device_count()


def allow_tf32(allowed: bool) -> bool:
    """Say whether float32 matrix products on CUDA may use TF32, and return the previous setting.

    TF32 rounds the factors to 10 bits and runs on tensor cores. It is off at first. The setting
    holds for the whole process, compiled functions included.

    Examples
    --------
    >>> previous = ta.cuda.allow_tf32(True)
    >>> ta.cuda.allow_tf32(previous)
    True
    """
    if not isinstance(allowed, bool):
        raise TypeError(f"allow_tf32: got {allowed!r}, expected True or False.")
    previous, _cublas.allows_tf32 = _cublas.allows_tf32, allowed
    return previous


def synchronize() -> None:
    """Wait until every CUDA device in use has finished its work. With none, do nothing.

    An op returns as soon as its work is queued, so call this before reading a clock.

    Examples
    --------
    >>> with ta.device("auto"):
    ...     product = ta.ones((8, 8)) @ ta.ones((8, 8))
    >>> ta.cuda.synchronize()
    """
    for backend in _cuda.open_backends():
        backend.synchronize()
