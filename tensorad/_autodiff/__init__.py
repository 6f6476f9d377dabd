"""Reverse mode, and the transforms made of it."""
