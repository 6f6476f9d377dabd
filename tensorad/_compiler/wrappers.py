"""What a compiled function looks like when it is a module, or a method of an instance."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, wraps
from operator import attrgetter
from types import MethodType
from typing import Any


class CompiledMethod(partial[Any]):
    """A compiled function and an instance. Unlike a bound method, it binds `tape` and `source`."""

    __slots__ = ()
    __func__ = property(attrgetter("func"))

    @property
    def __self__(self) -> Any:
        return self.args[0]

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.func, name)
        return partial(value, *self.args) if name in ("tape", "source") else value

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, CompiledMethod) and self.func is other.func
        return is_alike and self.__self__ is getattr(other, "__self__", None)

    def __hash__(self) -> int:
        return hash((id(self.func), id(self.__self__)))


class CompiledModule:
    """A compiled module. It passes for the module, so a parent finds its parameters and state.

    It holds no attribute of its own that a module might have: all are read and written there.
    """

    __slots__ = ("__call__", "__dict__", "__weakref__")  # a call then costs no frame of Python
    __call__: Any
    __wrapped__: Any

    def __init__(self, compiled: Any) -> None:
        object.__setattr__(self, "__call__", compiled)
        object.__setattr__(self, "__wrapped__", compiled.__wrapped__)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.__wrapped__.__class__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        module = self.__wrapped__
        if name in ("stats", "tape", "source") and not hasattr(module, name):
            return getattr(self.__call__, name)
        value = getattr(module, name)
        if not isinstance(value, MethodType) or value.__self__ is not module:
            return value

        @wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = value(*args, **kwargs)
            return self if result is module else result  # as `eval` and `to` do

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> set[str]:
        return {*dir(self.__wrapped__), "stats", "tape", "source"}

    def __reduce__(self) -> Any:
        return type(self), (self.__call__,)

    def __repr__(self) -> str:
        return repr(self.__call__)

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)

    def __contains__(self, key: Any) -> bool:
        return key in self.__wrapped__

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__wrapped__[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.__wrapped__[key]
