"""Containers as modules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Self

from tensorad.nn._functions.linear import activated_linear
from tensorad.nn._layers.activations import ReLU, Tanh
from tensorad.nn._layers.linear import Linear
from tensorad.nn._module import Module

__all__ = ["Sequential"]


_FUSED_ACTIVATIONS: dict[type, str] = {ReLU: "relu", Tanh: "tanh"}
_STOCK_FORWARD: dict[type, Any] = {layer: layer.forward for layer in (Linear, ReLU, Tanh)}


def _is_stock(layer: Module) -> bool:
    """Whether `layer` is one of ours whose `forward` nobody has replaced."""
    return getattr(layer.forward, "__func__", layer) is _STOCK_FORWARD.get(type(layer))


class Sequential(Module):
    """Modules applied one after another, given in order or as a dict of names.

    A `Linear` directly followed by `ReLU` or `Tanh` runs its bias and activation as one op.

    Examples
    --------
    >>> nn.Sequential(nn.Linear(4, 2), nn.ReLU())
    Sequential(
      (0): Linear(in_features=4, out_features=2, bias=True)
      (1): ReLU()
    )
    """

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        only = modules[0] if len(modules) == 1 else None
        for name, module in only.items() if isinstance(only, Mapping) else enumerate(modules):
            if not isinstance(module, Module):
                raise TypeError(
                    f"Sequential: got a {type(module).__name__}, expected a Module. Pass the "
                    "layers as separate arguments, as in Sequential(*layers)."
                )
            self.add_module(str(name), module)

    def append(self, module: Module) -> Self:
        """Add a module at the end."""
        names = [int(name) for name, _ in self._attributes(Module) if name.isdecimal()]
        self.add_module(str(max(len(self), max(names, default=-1) + 1)), module)
        return self

    def __len__(self) -> int:
        return len(self._attributes(Module))

    def __iter__(self) -> Iterator[Module]:
        return iter([module for _, module in self._attributes(Module)])

    def __getitem__(self, index: int | slice) -> Any:
        layers = self._attributes(Module)
        return Sequential(dict(layers[index])) if isinstance(index, slice) else layers[index][1]

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._attributes(Module)[index][0], module)

    def forward(self, input: Any) -> Any:
        layers: list[Any] = list(self)[::-1]
        while layers:
            layer = layers.pop()
            activation = _FUSED_ACTIVATIONS.get(type(layers[-1])) if layers else None
            if activation and type(layer) is Linear and _is_stock(layer) and _is_stock(layers[-1]):
                layers.pop()
                input = activated_linear(input, layer.weight, layer.bias, activation)
            else:
                input = layer(input)
        return input
