"""A replay's arguments against the recorded ones: made alike if they can be, or else told apart."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorad._backend.device import current_backend
from tensorad._compiler.arguments import Arguments
from tensorad._compiler.notation import argument_text
from tensorad._compiler.rehearsal import Rehearsal, structure_of
from tensorad._core.handle import ARRAY
from tensorad._core.mode import current_mode
from tensorad._core.tensor import Tensor, wrap
from tensorad._core.tree import unflatten
from tensorad._ops.views import root_of


def _spec(value: Any) -> tuple[Any, ...]:
    return getattr(value, "shape", ()), getattr(value, "dtype", np.dtype(float))


def _like(old: Any, new: Any) -> Any:
    """Return the data of `new` as the tensor, view, array or float that `old` is."""
    is_plain = isinstance(new, Tensor) and new._node is None and new._grad is None
    if not (is_plain or type(new) in (np.ndarray, float, np.float32, np.float64)):
        return new
    if not isinstance(old, Tensor | np.ndarray | float | np.floating):
        return new
    if _spec(new) != _spec(old):
        return new
    if not isinstance(old, Tensor):
        host = new.numpy() if is_plain else np.asarray(new)
        return host if isinstance(old, np.ndarray) else type(old)(host)
    if type(old) is not Tensor or old._node is not None:
        return new
    backend = new._backend if is_plain else old._backend
    array = new._value() if is_plain else backend.from_host(np.asarray(new))
    return (
        wrap(array, backend, old._kind) if old._view is None else wrap(array, backend, ARRAY)[...]
    )


def converted(rehearsal: Rehearsal, arguments: Arguments) -> Arguments:
    """Return the arguments as tensors, arrays and floats where the recorded ones were.

    That breaks their ties to the caller's memory, so it is only for a call that writes none.
    """
    old, effects = rehearsal.arguments, rehearsal.effects
    touched = [*effects.written, *dict(effects.grads_found), *dict(effects.grads_set)]
    structure = structure_of(arguments)
    if structure != rehearsal.structure or any(slot < len(old.inputs) for slot in touched):
        return arguments
    captured = rehearsal.recording.environment.tensors
    made: dict[int, Any] = {}
    leaves = []
    for before, leaf in zip(old.leaves, arguments.leaves):
        if isinstance(leaf, Tensor) and id(root_of(leaf)) in captured:
            leaves.append(leaf)
        elif isinstance(leaf, Tensor | np.ndarray):
            leaves.append(made.setdefault(id(leaf), _like(before, leaf)))
        else:
            leaves.append(_like(before, leaf))
    args, kwargs = unflatten(structure, leaves)
    return Arguments(args, kwargs, current_mode().grad, arguments.variables)


def difference(rehearsal: Rehearsal, arguments: Arguments) -> str:
    """Return which part of the key differs from the recorded one, and how."""
    old = rehearsal.arguments
    if (grad := current_mode().grad) != rehearsal.grad:
        return f"grad mode failed: it was recorded {'under' if grad else 'outside'} no_grad"
    if current_backend() is not rehearsal.backend:
        return f"the device failed: it was recorded with {rehearsal.backend.name} as current"
    if structure_of(arguments) != rehearsal.structure:
        names = ", ".join(rehearsal.leaf_names)
        return f"the arguments failed: they are not passed and nested as ({names}) were"
    for name, form, leaf in zip(rehearsal.leaf_names, rehearsal.forms, arguments.leaves):
        if argument_text(leaf) != form:
            return f"argument {name} failed: it was {form} and is now {argument_text(leaf)}"
    if arguments.needs_graph:
        return "the arguments failed: one is part of a derivative graph; pass its detach()"
    if len(arguments.inputs) != len(old.inputs):
        return "the arguments failed: two are one object in one call, but not in the other"
    return "the arguments failed: one is another object, or another kind of scalar"
