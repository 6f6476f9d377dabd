"""Layers and losses as modules."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from tensorad import random
from tensorad._backend.device import DeviceLike
from tensorad._backend.dtypes import checked_dtype
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import zeros
from tensorad.nn import _functions
from tensorad.nn._module import Module, Parameter


class Linear(Module):
    """The map `x @ weight.T + bias`, over the last axis of `x`.

    Both start uniform within `1 / sqrt(in_features)` of zero. The layer holds float32 unless
    given `dtype`, and casts its input to that.

    Examples
    --------
    >>> nn.Linear(3, 2)(np.ones((5, 3))).shape
    (5, 2)
    """

    __module__ = "tensorad.nn"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features = operator.index(in_features)
        self.out_features = operator.index(out_features)
        if min(self.in_features, self.out_features) < 0:
            raise ValueError(
                f"Linear: got sizes {in_features} and {out_features}, but none may be negative."
            )
        dtype = checked_dtype("Linear", np.float32 if dtype is None else dtype)
        self.weight = Parameter(zeros((out_features, in_features), dtype, device=device))
        self.bias = Parameter(zeros(out_features, dtype, device=device)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias afresh."""
        bound = self.in_features**-0.5 if self.in_features else 0.0
        with self.weight.device:
            for parameter in (self.weight, self.bias):
                if parameter is not None:
                    parameter.data[...] = random.uniform(-bound, bound, parameter.shape)

    def forward(self, input: Any) -> Tensor:
        return _functions.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


class ReLU(Module):
    """The activation `max(x, 0)`."""

    __module__ = "tensorad.nn"

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Any) -> Tensor:
        return _functions.relu(input, self.inplace)


class Tanh(Module):
    """The activation `tanh(x)`."""

    __module__ = "tensorad.nn"

    def forward(self, input: Any) -> Tensor:
        return _functions.tanh(input)


class CrossEntropyLoss(Module):
    """`functional.cross_entropy` as a module."""

    __module__ = "tensorad.nn"

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        _functions.check_loss_options(
            "CrossEntropyLoss", weight, ignore_index, reduction, label_smoothing
        )
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> Tensor:
        return _functions.cross_entropy(input, target, reduction=self.reduction)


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

    __module__ = "tensorad.nn"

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
                input = _functions.activated_linear(input, layer.weight, layer.bias, activation)
            else:
                input = layer(input)
        return input
