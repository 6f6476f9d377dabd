"""A group of parameters with its options."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Backend
from tensorad._core.tensor import Tensor
from tensorad.optim._numbers import assign, held, operand, shown

SCHEDULED = ("lr", "momentum", "betas")
"""The options that a scheduler may change on every step. Of the betas, that is the first."""


def checked_rate(value: Any) -> Any:
    """Return a learning rate as an operand."""
    rate = operand("lr", value)
    if not rate >= 0:
        raise ValueError(f"lr: got {value!r}, expected a number that is not negative.")
    return rate


class ParamGroup(MutableMapping[str, Any]):
    """A group's parameters and options. It behaves as a dict.

    The rate and the momentum read as floats but are held in tensors, so a compiled step follows
    changes to them. For parameters on a GPU, each has a copy there, which every change is sent to.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options: dict[str, Any] = {}
        self._copies: dict[str, Tensor] = {}
        self.update(options)

    def __getitem__(self, key: str) -> Any:
        value = self._options[key]
        if key not in SCHEDULED or (number := self._held(key)) is None:
            return value
        return (shown(number), *value[1:]) if key == "betas" else shown(number)

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self._hold(key, checked_rate(value))
        elif key == "momentum" and self._is_momentum(value):
            self._hold(key, self._checked_momentum(key, value))
        elif key == "betas" and isinstance(value, tuple | list | np.ndarray) and len(value):
            self._hold(key, self._checked_momentum(key, value[0]))
            self._options[key] = self._with_others(tuple(value[1:]))
        else:
            self._options[key] = value
            self._copies.pop(key, None)

    def __delitem__(self, key: str) -> None:
        del self._options[key]
        self._copies.pop(key, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __contains__(self, key: object) -> bool:
        return key in self._options

    def __repr__(self) -> str:
        return repr(dict(self))

    def copy(self) -> dict[str, Any]:
        """Return the items as a plain dict."""
        return dict(self)

    __copy__ = copy  # the default would share the options

    def _is_momentum(self, value: Any) -> bool:
        """Whether a value of "momentum" is meant as one. To a user's rule it may be a switch."""
        return type(value) is not bool and isinstance(value, float | int | np.number | Tensor)

    @staticmethod
    def _checked_momentum(key: str, value: Any) -> Any:
        return operand(key, value)

    def _with_others(self, others: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the held betas with these after the first: the same tuple if nothing is new."""
        betas = self._options["betas"]
        return betas if betas[1:] == others else (betas[0], *others)

    def _held(self, key: str) -> Tensor | None:
        """Return the tensor that holds an option, if one does."""
        value = self._options.get(key)
        if type(value) is tuple and value:
            value = value[0]
        return value if isinstance(value, Tensor) else None

    def _hold(self, key: str, value: Any) -> None:
        """Set a scheduled option to an operand that is known to be valid."""
        if key == "momentum" and value == 0:  # another rule, which has no velocity
            self._options[key] = 0
            self._copies.pop(key, None)
        elif (number := self._held(key)) is None:
            self._options[key] = (held(value),) if key == "betas" else held(value)
        else:
            assign(number, value)
            if key in self._copies:
                assign(self._copies[key], value)

    def _on(self, backend: Backend, keys: tuple[str, ...]) -> list[Tensor]:
        """Return the tensors of those options that are held, on a device.

        The copies follow the first parameter, which `Module.to` may have moved.
        """
        numbers = []
        for key in keys:
            if (number := self._held(key)) is None:
                continue
            if backend is not self._options["params"][0]._backend:
                number = number.to(backend.name)
            elif backend is not CPU:
                if key not in self._copies or self._copies[key]._backend is not backend:
                    self._copies[key] = number.to(backend.name)
                number = self._copies[key]
            elif self._copies:
                self._copies.clear()
            numbers.append(number)
        return numbers


class CheckedGroup(ParamGroup):
    """A group of one of our rules. A momentum is checked as it is set, since a replay does not."""

    def _is_momentum(self, value: Any) -> bool:
        return True

    @staticmethod
    def _checked_momentum(key: str, value: Any) -> Any:
        number = operand(key, value)
        if key == "momentum" and not number >= 0:
            raise ValueError(f"momentum: got {value!r}, expected a number that is not negative.")
        if key == "betas" and not 0 <= number < 1:
            raise ValueError(f"betas: got {value!r} first, expected a number from 0 up to 1.")
        return number
