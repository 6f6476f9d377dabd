"""`cupy.linalg`, and the parts of `cupyx` that go with it."""

__all__ = []
IN_SCIPY = []
IN_CUPYX = []
