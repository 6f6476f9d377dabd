"""Transformer blocks as modules."""

__all__: list[str] = []
