"""Functions that run before and after a module's `forward`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self
from weakref import ref


@dataclass(eq=False)
class _Entry:
    function: Callable[..., Any]
    is_before: bool
    with_kwargs: bool


class Hook:
    """A hook on a module. `remove()` takes it off, and so does the end of a `with` block."""

    def __init__(self, module: Any, entry: _Entry) -> None:
        self._module, self._entry = ref(module), entry

    def remove(self) -> None:
        """Take the hook off its module."""
        if (module := self._module()) is not None:
            module._hooks = tuple([entry for entry in module._hooks if entry is not self._entry])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def add_hook(
    module: Any, function: Callable[..., Any], is_before: bool, prepend: bool, with_kwargs: bool
) -> Hook:
    """Put a hook on `module`, ahead of the others or after them."""
    if not callable(function):
        raise TypeError(f"hook: got a {type(function).__name__}, expected a function.")
    entry = _Entry(function, is_before, with_kwargs)
    module._hooks = (entry, *module._hooks) if prepend else (*module._hooks, entry)
    return Hook(module, entry)


def call_with_hooks(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return what `module.forward` gives, with the hooks around it."""
    hooks = module._hooks
    for hook in hooks:
        if hook.is_before and hook.with_kwargs:
            args, kwargs = hook.function(module, args, kwargs) or (args, kwargs)
        elif hook.is_before and (new := hook.function(module, args)) is not None:
            args = new if isinstance(new, tuple) else (new,)
    output = module.forward(*args, **kwargs)
    for hook in hooks:
        if not hook.is_before:
            new = hook.function(module, args, *[kwargs] * hook.with_kwargs, output)
            output = output if new is None else new
    return output
