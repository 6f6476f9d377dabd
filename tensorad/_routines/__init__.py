"""NumPy's routines, composed from ops. `__all__` has the names that stand directly in `ta`."""

__all__: list[str] = []
