"""Activations as modules."""

from __future__ import annotations

from typing import Any

from tensorad._core.tensor import Tensor
from tensorad.nn._functions.activations import gelu, relu, tanh
from tensorad.nn._module import Module

__all__ = ["GELU", "ReLU", "Tanh"]


class ReLU(Module):
    """The activation `max(x, 0)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Any) -> Tensor:
        return relu(input, self.inplace)


class Tanh(Module):
    """The activation `tanh(x)`."""

    def forward(self, input: Any) -> Tensor:
        return tanh(input)


class GELU(Module):
    """`functional.gelu` as a module."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Any) -> Tensor:
        return gelu(input, self.approximate)


def fused_name(layer: Module) -> str | None:
    """Return the name under which `activated_linear` can run `layer`, or None if it cannot."""
    name, forward = _FUSED.get(type(layer), (None, None))
    return name if getattr(layer.forward, "__func__", layer) is forward else None


_FUSED: dict[type, tuple[str, Any]] = {ReLU: ("relu", ReLU.forward), Tanh: ("tanh", Tanh.forward)}
