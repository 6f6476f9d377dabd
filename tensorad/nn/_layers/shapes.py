"""Changes of shape as modules."""

__all__: list[str] = []
