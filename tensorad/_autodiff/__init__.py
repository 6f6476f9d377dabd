"""Reverse mode, forward mode, batching and Taylor mode, and the transforms made of them."""
