"""Layers and losses as modules, one module a family."""
