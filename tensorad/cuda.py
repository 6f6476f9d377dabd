"""Questions about CUDA. The first one imports CuPy."""

from tensorad._backend import cuda as _cuda

__all__ = ["device_count", "is_available", "synchronize"]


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
