"""Where the core finds what the layers above it define.

`Tensor` offers operators and methods, but the core defines no operation. The upper layers put
their functions here under NumPy's names, and `Tensor` looks them up when called.
"""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""Functions with NumPy's name and meaning. NumPy's own functions dispatch to these."""

HOOKS: dict[str, Callable[..., Any]] = {}
"""The other functions that the core calls: indexing, `backward` and the like."""

LIBRARY_STATE: list[Any] = []
"""Tensors that the library owns for good, which any function may read without naming them."""

AFTER_BACKWARD: WeakKeyDictionary[Callable[[list[Any], bool], None], int] = WeakKeyDictionary()
"""What `backward` ends by calling, with its leaves and `create_graph`. A count suspends one."""


def due_after_backward() -> list[Callable[[list[Any], bool], None]]:
    """Return those that are not suspended."""
    return [action for action, pauses in AFTER_BACKWARD.items() if not pauses]


class Bookkeeping:
    """A base for state that changes often and decides no result, so no guard looks into it."""


def numpy_function(function: F) -> F:
    """Register a function that has the name and meaning of one in NumPy."""
    FUNCTIONS[function.__name__] = function
    return function


def export(prefix: str, *functions: Callable[..., Any]) -> None:
    """Register functions that have the names and meanings of those in `numpy.<prefix>`."""
    FUNCTIONS.update({f"{prefix}.{function.__name__}": function for function in functions})


def hook(function: F) -> F:
    """Register a function that the core calls by name."""
    HOOKS[function.__name__] = function
    return function
