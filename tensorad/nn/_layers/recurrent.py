"""Recurrent networks as modules."""

__all__: list[str] = []
