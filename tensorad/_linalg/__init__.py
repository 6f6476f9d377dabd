"""Linear algebra and contractions. `__all__` has the names that stand directly in `ta`."""

__all__: list[str] = []
