"""Launches the hand-written CUDA kernel of each fused op."""

from typing import Any


def _missing(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError


cross_entropy = cross_entropy_adjoint = bias_activation = bias_activation_adjoint = adam = _missing
