"""Modules that hold other modules, or parameters, in a list or a dict."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, ClassVar, Self

from tensorad._core.tensor import Tensor
from tensorad.nn._functions.linear import activated_linear
from tensorad.nn._layers.activations import fused_name
from tensorad.nn._layers.linear import is_plain_linear
from tensorad.nn._module import Module, Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    """Its items are its attributes of the type `_kind`, in the order of their adding."""

    _kind: ClassVar[type] = Module

    def _items(self) -> list[tuple[str, Any]]:
        return self._attributes(self._kind)

    def _checked(self, value: Any) -> Any:
        if self._kind is Parameter and type(value) is Tensor:
            return Parameter(value)
        if not isinstance(value, self._kind):
            name = type(self).__name__
            hint = " Pass layers one by one, as in Sequential(*layers)." * (name == "Sequential")
            raise TypeError(
                f"{name}: got a {type(value).__name__}, expected a {self._kind.__name__}.{hint}"
            )
        return value

    def _add(self, pairs: Iterable[tuple[str, Any]]) -> None:
        """Add or replace all of the named items, or none."""
        checked = {self._checked_name(key, self._kind): self._checked(item) for key, item in pairs}
        for name, item in checked.items():
            setattr(self, name, item)

    def __len__(self) -> int:
        return len(self._items())

    def extra_repr(self) -> str:
        if self._kind is not Parameter:
            return ""
        return "\n".join(f"({name}): {p.dtype} of shape {p.shape}" for name, p in self._items())


class _List(_Container):
    def _renumber(self, items: list[Any]) -> None:
        for name, _ in self._items():
            delattr(self, name)
        self._add((str(number), item) for number, item in enumerate(items))

    def _position(self, index: int) -> int:
        if not -len(self) <= (position := operator.index(index)) < len(self):
            raise IndexError(
                f"{type(self).__name__}: index {position} is out of range for {len(self)} items."
            )
        return position

    def _part(self, items: list[tuple[str, Any]]) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return iter([item for _, item in self._items()])

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._part(self._items()[index])
        return self._items()[self._position(index)][1]

    def __setitem__(self, index: int, item: Any) -> None:
        self._add([(self._items()[self._position(index)][0], item)])

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index if isinstance(index, slice) else self._position(index)]
        self._renumber(items)

    def __iadd__(self, items: Iterable[Any]) -> Self:
        return self.extend(items)

    def __add__(self, items: Iterable[Any]) -> Any:
        return self._part([(str(number), item) for number, item in enumerate([*self, *items])])

    def append(self, module: Any, /) -> Self:
        """Add an item at the end."""
        return self.extend([module])

    def extend(self, modules: Iterable[Any], /) -> Self:
        """Add items at the end."""
        after = [int(name) + 1 for name, _ in self._items() if name.isdecimal()]
        self._add((str(n), item) for n, item in enumerate(modules, max([len(self), *after])))
        return self

    def insert(self, index: int, module: Any) -> Self:
        """Add an item before `index`, and number all of them anew."""
        items = list(self)
        items.insert(index, self._checked(module))
        self._renumber(items)
        return self

    def pop(self, key: int | slice = -1) -> Any:
        """Remove and return an item, and number the others anew."""
        item = self[key]
        del self[key]
        return item


class _Dict(_Container):
    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, key: object) -> bool:
        return key in dict(self._items())

    def __getitem__(self, key: str) -> Any:
        return dict(self._items())[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._add([(key, item)])

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> Iterable[str]:
        """Return the names, in order."""
        return dict(self._items()).keys()

    def values(self) -> Iterable[Any]:
        """Return the items, in order."""
        return dict(self._items()).values()

    def items(self) -> Iterable[tuple[str, Any]]:
        """Return each name with its item, in order."""
        return dict(self._items()).items()

    def update(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]], /) -> None:
        """Add or replace the items of a dict or of a list of pairs."""
        self._add(dict(modules).items())

    def pop(self, key: str) -> Any:
        """Remove and return an item."""
        item = self[key]
        delattr(self, key)
        return item

    def clear(self) -> None:
        """Remove every item."""
        for key in self.keys():
            delattr(self, key)


class ModuleList(_List):
    """A list of modules. Those in a plain list would be neither trained nor saved.

    Examples
    --------
    >>> nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    ModuleList(
      (0-2): 3 x Linear(in_features=2, out_features=2, bias=True)
    )
    """

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _part(self, items: list[tuple[str, Any]]) -> Any:
        return ModuleList([item for _, item in items])

    def _child_lines(self) -> list[str]:
        lines = []
        for text, run in groupby(self._items(), lambda item: repr(item[1])):
            first, *rest = [name for name, _ in run]
            label = f"({first}-{rest[-1]}): {len(rest) + 1} x" if rest else f"({first}):"
            lines.append(f"{label} {text}")
        return lines


class ParameterList(_List):
    """A list of parameters. A tensor that is added becomes one."""

    _kind = Parameter

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)

    def _part(self, items: list[tuple[str, Any]]) -> Any:
        return ParameterList([item for _, item in items])


class ModuleDict(_Dict):
    """A dict of modules by name, in the order of their adding.

    Examples
    --------
    >>> list(nn.ModuleDict({"head": nn.Linear(2, 1)}).state_dict())
    ['head.weight', 'head.bias']
    """

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterDict(_Dict):
    """A dict of parameters by name. A tensor that is added becomes one."""

    _kind = Parameter

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)


class Sequential(_List):
    """Modules applied one after another, given in order or as a dict of names.

    A `Linear` directly followed by `ReLU`, `Tanh`, `GELU` or `SiLU` runs its bias and activation as
    one op.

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
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            self._add(modules[0].items())
        else:
            self.extend(modules)

    def _part(self, items: list[tuple[str, Any]]) -> Any:
        return Sequential(dict(items))

    def forward(self, input: Any) -> Any:
        layers: list[Any] = [*iter(self)][::-1]  # `list(self)` would go over them twice
        while layers:
            layer = layers.pop()
            if layers and is_plain_linear(layer) and (activation := fused_name(layers[-1])):
                layers.pop()
                input = activated_linear(input, layer.weight, layer.bias, activation)
            else:
                input = layer(input)
        return input
