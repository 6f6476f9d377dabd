"""Makes a tensor answer the user's code as the array or float that it stands in for would.

`type(x)`, and any test of a value computed from a stand-in, cannot be answered so. Those are
looked for in the code beforehand.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache
from inspect import getattr_static
from types import FrameType
from typing import Any, cast

import numpy as np

from tensorad._compiler.environment import Environment
from tensorad._compiler.names import ANY_CLASS
from tensorad._core.mode import current_mode
from tensorad._core.protocols import for_text
from tensorad._core.tensor import Tensor


def _is_users(frame: FrameType | None) -> bool:
    name = frame.f_globals.get("__name__", "") if frame else ""
    return name.partition(".")[0] not in ("tensorad", "numpy")


class _Hidden:
    """An attribute of a tensor that the real value lacks. Only the library finds it."""

    def __init__(self, name: str) -> None:
        self._member = getattr_static(Tensor, name)

    def __get__(self, tensor: Tensor | None, owner: type) -> Any:
        if tensor is not None and _is_users(sys._getframe(1)):
            raise AttributeError
        return self._member.__get__(tensor, owner)

    def __set__(self, tensor: Tensor, value: Any) -> None:
        if _is_users(sys._getframe(1)):
            raise AttributeError("a NumPy array or a float has no such attribute")
        self._member.__set__(tensor, value)


class _Disguised(Tensor):
    __slots__ = ()
    _is_host = True
    _real: Any

    def _showed(self, how: str) -> None:
        for reader in current_mode().readers:
            reader.escaped(self, how)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """What `isinstance` asks for, unless the tensor's own type has satisfied it."""
        frame: FrameType | None = sys._getframe(1)
        if frame and frame.f_code.co_name == "__instancecheck__" and _is_users(frame.f_back):
            kind = frame.f_locals.get("cls")  # an abstract class goes on to ask the tensor's type
            if isinstance(kind, type) and issubclass(Tensor, kind) > issubclass(self._real, kind):
                self._showed("a test of the type of a float or array argument")
            return self._real
        is_asked = frame and frame.f_code.co_name != "__instancecheck__" and _is_users(frame)
        return self._real if is_asked else type(self)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(self._real, name):
            self._showed(f".{name} of a float or array argument")
        raise AttributeError(f"{self._real.__name__!r} argument has no attribute {name!r}")

    def _shown(self) -> Any:
        array = for_text(self)
        return array if self._real is np.ndarray else self._real(array)

    def __repr__(self) -> str:
        return repr(self._shown())

    def __str__(self) -> str:
        return str(self._shown())


@cache
def _class_for(real: type) -> type:
    lacking = [name for name in dir(Tensor) if name[0] != "_" and not hasattr(real, name)]
    members: dict[str, Any] = {name: _Hidden(name) for name in lacking}
    if real is float:  # these keep a Python float weakly typed
        members |= {"real": property(lambda self: self), "conjugate": lambda self: self}
        members["imag"] = 0.0
    return type("Tensor", (_Disguised,), {"__slots__": (), "_real": real, **members})


def disguised(tensor: Tensor, value: Any) -> Tensor:
    """Return `tensor`, the stand-in for an input, passing for that if it is no tensor."""
    if not isinstance(value, Tensor):
        tensor.__class__ = _class_for(cast(Any, type(value)))
    return tensor


def _tells_apart(test: type, real: type) -> bool:
    try:
        return issubclass(real, test) != issubclass(Tensor, test)
    except TypeError:  # a protocol with data members, which `isinstance` looks for on the value
        return False


def tests_types(inputs: Sequence[Any], environment: Environment) -> bool:
    """Whether the code may ask something of a float or an array that a tensor answers otherwise."""
    kinds = {type(value) for value in inputs if not isinstance(value, Tensor)}
    tested = environment.tested
    is_open = ANY_CLASS in tested
    classes = [
        other
        for label, other in environment.classes
        if is_open or label.replace(" ", ".").rpartition(".")[2] in tested
    ]
    if "float" in tested or (is_open and "float" in environment.names):  # no walk meets a builtin
        classes.append(float)
    telling = {"Tensor"} if kinds else set()
    for kind in kinds:
        if any(_tells_apart(other, kind) for other in classes):
            return True
        telling |= {"ndarray"} if kind is np.ndarray else {"float", "floating", "Real", "Number"}
        telling |= {name for name in tested if hasattr(kind, name) != hasattr(Tensor, name)}
    # These ask by other means, and NumPy's shuffle garbles the rows of what is no NumPy array.
    asks = not environment.names.isdisjoint(("isscalar", "AttributeError", "shuffle"))
    return bool(kinds and asks) or not telling.isdisjoint(tested)
