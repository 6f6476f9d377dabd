"""What all optimizers share: parameter groups, and state that is saved and loaded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from tensorad._compiler.interrupts import held_interrupt
from tensorad._core.node import can_differentiate
from tensorad._core.tensor import Tensor
from tensorad._core.tree import flatten, unflatten
from tensorad._ops.creation import convert
from tensorad.nn._module import clear_gradients
from tensorad.optim._groups import ParamGroup

State = dict[str, Any]

_RECENT = ("maximize", "decoupled_weight_decay")  # options that older PyTorch states lack


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a tree of new containers, with `function` applied to its tensors and arrays."""
    leaves, structure = flatten(tree)
    leaves = [leaf.item() if isinstance(leaf, np.generic) else leaf for leaf in leaves]
    return unflatten(structure, [function(x) if hasattr(x, "shape") else x for x in leaves])


def copied(tree: Any) -> Any:
    """Return a snapshot of a tree."""
    return mapped(lambda value: value.detach() if isinstance(value, Tensor) else copy(value), tree)


def is_built_in(instance: object) -> bool:
    """Whether an optimizer or a scheduler is ours, so that all of its state is known."""
    return type(instance).__module__.startswith("tensorad.optim")


def check_mapping(state_dict: Any) -> None:
    """Raise unless what is to be loaded is a mapping."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"load_state_dict: got a {type(state_dict).__name__}, expected the dict that "
            "state_dict() returns."
        )


def refuse_faults(faults: list[str]) -> None:
    """Raise one error that lists all that is wrong with a saved state."""
    if faults:
        raise ValueError("\n  ".join(["load_state_dict: the state does not fit:", *faults]))


class Optimizer:
    """The base of the optimizers. A subclass passes its `defaults`, and defines `step`.

    Attributes
    ----------
    param_groups : list of dict
        Each group's "params" and options. A changed option holds from the next step.
    state : defaultdict
        Each parameter's state, such as its moments, by name.

    Examples
    --------
    >>> class Sign(optim.Optimizer):
    ...     def __init__(self, params, lr):
    ...         super().__init__(params, {"lr": lr})
    ...
    ...     @ta.no_grad()
    ...     def step(self):
    ...         for group in self.param_groups:
    ...             for p in group["params"]:
    ...                 p -= group["lr"] * ta.sign(p.grad)
    >>> Sign([ta.ones(2).requires_grad_()], lr=0.5)
    Sign (
    Parameter Group 0
        lr: 0.5
    )
    """

    __module__ = "tensorad.optim"
    _Group: type[ParamGroup] = ParamGroup

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        name = type(self).__name__
        if isinstance(params, Tensor | set | Mapping) or not isinstance(params, Iterable):
            raise TypeError(
                f"{name}: got a {type(params).__name__}, expected tensors in a fixed order, such "
                "as model.parameters(), or a list of groups."
            )
        groups = list(params)
        if not groups:
            raise ValueError(f"{name}: got no parameters to optimize.")
        self.defaults = defaults
        self.param_groups: list[MutableMapping[str, Any]] = []
        self.state: dict[Tensor, State] = defaultdict(dict)
        for group in groups if isinstance(groups[0], Mapping) else [{"params": groups}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add parameters, as a dict of "params" and of any options that differ for them.

        Parameters may come with their names, as from `named_parameters()`.
        """
        name = type(self).__name__
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError(f'{name}: a group must be a dict that has "params".')
        listed = _listed(name, param_group["params"])
        params = [*self._params(), *listed["params"]]
        if len(set(map(id, params))) < len(params):
            raise ValueError(f"{name}: a parameter appears more than once.")
        group = self._Group({"params": None, **self.defaults, **param_group, **listed})
        if len({"param_names" in g for g in (*self.param_groups, group) if g["params"]}) > 1:
            raise ValueError(f"{name}: only some groups have names. Name all parameters or none.")
        self._check(group._options)
        self.param_groups.append(group)
        self._prepare(group)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets every group's."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = rate

    def __setstate__(self, members: dict[str, Any]) -> None:
        for name, value in members.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines += [""] * bool(number) + [f"Parameter Group {number}"]
            lines += [f"    {key}: {group[key]}" for key in sorted(group) if key != "params"]
        return "\n".join([*lines, ")"])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradient of every parameter."""
        clear_gradients((p for group in self.param_groups for p in group["params"]), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters."""
        raise NotImplementedError(f"{type(self).__name__}: defines no update. Override step().")

    def state_dict(self) -> dict[str, Any]:
        """Return a snapshot of the state and the options, in PyTorch's layout."""
        states: dict[int, State] = {}
        groups, start = [], 0
        for group in self.param_groups:
            numbers = list(range(start, start + len(group["params"])))
            start += len(numbers)
            groups.append({**group, "params": numbers})
            for number, param in zip(numbers, group["params"]):
                if state := self._saved(param, group):
                    states[number] = state
        return copied({"state": states, "param_groups": groups})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned, here or in PyTorch: all of it, or nothing."""
        check_mapping(state_dict)
        refuse_faults(
            [f"it lacks {key!r}" for key in ("state", "param_groups") if key not in state_dict]
        )
        saved_groups, saved = state_dict["param_groups"], dict(state_dict["state"])
        sizes = [len(group["params"]) for group in self.param_groups]
        if (saved_sizes := [len(group.get("params", ())) for group in saved_groups]) != sizes:
            refuse_faults([f"it has groups of {saved_sizes} parameters, expected {sizes}"])
        groups, states, faults = [], {}, []
        # These tell another optimizer's state, even if that has only a rate to give.
        required = [key for key in self.defaults if key not in _RECENT and is_built_in(self)]
        for index, (own, given) in enumerate(zip(self.param_groups, saved_groups)):
            faults += [f"group {index}: {key} is missing" for key in required if key not in given]
            options = mapped(lambda value: value.tolist(), dict(given))
            groups.append({**own, **options, "params": own["params"]})
            try:
                self._check(self._Group(groups[-1])._options)
            except (TypeError, ValueError) as error:
                faults.append(f"group {index}: {error}")
            for param, number in zip(own["params"], options["params"]):
                own_faults: list[str] = []
                states[param] = self._loaded(param, groups[-1], saved.pop(number, {}), own_faults)
                faults += [f"parameter {number}: {fault}" for fault in own_faults]
        refuse_faults(faults + [f"parameter {number!r} is in no group" for number in saved])
        with held_interrupt():
            for own, group in zip(self.param_groups, groups):
                own.update(group)
            self._adopt(states)

    def _check(self, options: Mapping[str, Any]) -> None:
        """Raise unless the options, other than those held in tensors, are valid."""

    def _prepare(self, group: Any) -> None:
        """Make what a group's steps will need, so that the first can be recorded."""

    def _saved(self, param: Tensor, group: Any) -> State:
        """Return what `state_dict` holds for a parameter."""
        return dict(self.state.get(param, {}))

    def _loaded(
        self, param: Tensor, options: Mapping[str, Any], saved: State, faults: list[str]
    ) -> State:
        """Return the state that `saved` stands for, and add what is wrong with it to `faults`."""

        def fitted(is_count: bool, value: Any) -> Tensor:
            tensor = convert("load_state_dict", value, None, param._backend).detach()
            if tensor.dtype.kind == "f" and not is_count:
                tensor = tensor.astype(param.dtype)
            return tensor.to(param.device)

        return {key: mapped(partial(fitted, key == "step"), tree) for key, tree in saved.items()}

    def _adopt(self, states: dict[Tensor, State]) -> None:
        """Replace the state by what has been loaded."""
        self.state.clear()
        self.state.update({param: state for param, state in states.items() if state})


def _listed(name: str, given: Any) -> dict[str, list[Any]]:
    """Return the "params" of a group, and its "param_names" if they come with names."""
    if isinstance(given, set):
        raise TypeError(f"{name}: got a set of parameters, whose order varies. Use a list.")
    params = [given] if isinstance(given, Tensor) else list(given)
    listed = {"params": params}
    if params and all(type(pair) is tuple and len(pair) == 2 for pair in params):
        listed = {"params": [p for _, p in params], "param_names": [word for word, _ in params]}
    for param in listed["params"]:
        if not isinstance(param, Tensor) or param.dtype.kind != "f":
            got = param.dtype if isinstance(param, Tensor) else type(param).__name__
            raise TypeError(f"{name}: a parameter must be a floating tensor, but got {got}.")
        if param._view is not None or (not param._is_leaf() and can_differentiate(param._node)):
            raise ValueError(
                f"{name}: a parameter was computed from another tensor, so backward() gives "
                "it no gradient. Make it with requires_grad=True or nn.Parameter."
            )
    return listed
