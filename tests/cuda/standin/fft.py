"""`cupy.fft`."""

__all__ = []
