"""Running a module with parameters that are not its own."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, cast

from tensorad._core.handle import ARRAY
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops.creation import convert
from tensorad._ops.views import attach, root_of
from tensorad.nn._module import Module, Parameter

_swapping = threading.RLock()  # two threads must not run one module with each other's parameters


def functional_call(module: Module, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return `module(*args, **kwargs)`, computed with `params` in place of its own tensors.

    The module has them for the length of the call, so no other thread may call it directly then.

    Parameters
    ----------
    module : Module
    params : dict
        Tensors or arrays, by the names of `named_parameters` and `named_buffers`. What is left out
        keeps its value, and a tied weight needs only one of its names. A buffer that the call
        updates, as a batch norm's in training, is updated in `params` and not in the module, so it
        must be a tensor.

    Examples
    --------
    >>> layer = nn.Linear(2, 1)
    >>> loss = lambda params: ta.functional_call(layer, params, ta.tensor([3.0, 4.0])).sum()
    >>> ta.grad(loss)(layer.state_dict())["weight"]
    tensor([[3., 4.]], dtype=float32)
    """
    name = "functional_call"
    if not hasattr(module, "named_modules") or not isinstance(params, Mapping):
        raise TypeError(
            f"{name}: got a {type(module).__name__} and a {type(params).__name__}, expected a "
            "module and a dict of tensors by name."
        )
    if len(args) == 1 and type(args[0]) is tuple and len(args[0]) == 1:
        raise TypeError(f"{name}: got PyTorch's (x,). Pass the module's arguments one by one: x.")
    with _swapping:
        owners = list(next(module.modules())._walk())
        places = {
            prefix + key: tensor for prefix, owner in owners for key, tensor in _tensors_of(owner)
        }
        faults = [f"{key} is not in the module" for key in params if key not in places]
        new: dict[int, tuple[str, Tensor]] = {}
        for key in [key for key in params if key in places]:
            old = places[key]
            value = convert(f"{name}: {key}", params[key], None, old._backend)
            if value.shape != old.shape:
                faults.append(f"{key} has shape {value.shape}, expected {old.shape}")
            if params[other := new.setdefault(id(old), (key, value))[0]] is not params[key]:
                faults.append(
                    f"{key} is tied to {other}, so give only one, as named_parameters() does"
                )
        if faults:
            raise ValueError(f"{name}: {'; '.join(faults)}.")
        values = {key: value for key, (_, value) in new.items()}
        swapped = [
            (vars(owner), key, old, _in_place_of(old, values))
            for _, owner in owners
            for key, old in owner._attributes(Tensor)
            if id(old) in values or id(root_of(old)) in values
        ]
        lent = len(_lent)
        copies = [(k, v, v._version) for k, v in new.values() if v is not params[k]]
        try:
            for members, key, _, value in swapped:
                members[key] = value
                _lent.append(value)
            result = module(*args, **kwargs)
            if written := [key for key, copy, version in copies if copy._version != version]:
                raise TypeError(
                    f"{name}: the call updates {', '.join(written)}, which must therefore be given "
                    "as tensors. Convert them once with ta.tensor, or call .eval()."
                )
            for members, key, old, value in swapped:
                if members.get(key) is not value and id(old) in new:  # as by `self.n = self.n + 1`
                    cast("dict[str, Any]", params)[new[id(old)][0]] = members.get(key)
            return result
        finally:
            for members, key, old, _ in swapped:
                members[key] = old
            del _lent[lent:]


def _in_place_of(old: Tensor, values: dict[int, Tensor]) -> Tensor:
    """Return the new value of a tensor, or of a view of one, such as a stored `weight.T`."""
    if id(old) in values:
        return values[id(old)]
    assert old._view is not None
    base = values[id(old._view.root)]
    base = base if base._view is None else snapshot(base, ARRAY)
    return attach(old._view._replace(root=base))


_lent: list[Tensor] = []  # what stands in for a parameter just now, for a call inside the call


def _tensors_of(owner: Module) -> list[tuple[str, Tensor]]:
    lent = set(map(id, _lent))
    attributes = owner._attributes(Tensor)
    held = [(key, t) for key, t in attributes if isinstance(t, Parameter) or id(t) in lent]
    return held + owner._own_buffers()
