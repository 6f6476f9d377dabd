"""`cupyx.scipy.special`."""

__all__ = []
