"""What all optimizers share: parameter groups, state, and a step that is all or nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import FLOAT64
from tensorad._core.handle import WEAK
from tensorad._core.mode import GRAD, RAW, current_mode
from tensorad._core.node import can_differentiate
from tensorad._core.protocols import check_like
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops.creation import convert, zeros
from tensorad.nn._module import clear_gradients

State = dict[str, Tensor]
_Work = tuple[Tensor, Tensor, State, Tensor, Mapping[str, Any]]
"""A parameter, its gradient, its state, its rate and its options."""


class ParamGroup(MutableMapping[str, Any]):
    """A group's parameters and options. It behaves as a dict.

    The rate reads as a float but is held in a tensor, so a compiled step follows changes to it.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {**options, "lr": None}
        device = options["params"][0].device if options["params"] else "cpu"
        self._rate = zeros((), FLOAT64, device=device)
        self["lr"] = options["lr"]

    def __getitem__(self, key: str) -> Any:
        if key != "lr":
            return self._options[key]
        if not (readers := current_mode().readers):
            return self._rate.item()
        rate = snapshot(self._rate, WEAK)  # a float would freeze the rate into the recording
        for reader in readers:
            reader.float_arithmetic(rate)
        return rate

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "lr":
            self._options[key] = value
            return
        rate = convert("lr", value, FLOAT64, self._rate._backend).detach()
        if rate.shape or not (rate if isinstance(value, Tensor) else value) >= 0:
            raise ValueError(f"lr: got {value!r}, expected one number that is not negative.")
        self._rate[...] = rate.to(self._rate.device)

    def __delitem__(self, key: str) -> None:
        del self._options[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __repr__(self) -> str:
        return repr(dict(self))


class Optimizer:
    """The base of the optimizers.

    Attributes
    ----------
    param_groups : list of dict
        Each group's "params" and options. A changed option holds from the next step.
    state : dict
        Each parameter's state, such as its moments, by name.
    """

    __module__ = "tensorad.optim"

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
        self.state: dict[Tensor, State] = {}
        for group in groups if isinstance(groups[0], Mapping) else [{"params": groups}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add parameters, as a dict of "params" and of any options that differ for them."""
        name, given = type(self).__name__, param_group["params"]
        params = [given] if isinstance(given, Tensor) else list(given)
        for param in params:
            if not isinstance(param, Tensor) or param.dtype.kind != "f":
                got = param.dtype if isinstance(param, Tensor) else type(param).__name__
                raise TypeError(f"{name}: a parameter must be a floating tensor, but got {got}.")
            if param._view is not None or (not param._is_leaf() and can_differentiate(param._node)):
                raise ValueError(
                    f"{name}: a parameter was computed from another tensor, so backward() gives "
                    "it no gradient. Make it with requires_grad=True or nn.Parameter."
                )
        if len({*params, *self.state}) < len(params) + len(self.state):
            raise ValueError(f"{name}: a parameter appears more than once.")
        group = ParamGroup({**self.defaults, **param_group, "params": params})
        self._check(group)
        self.param_groups.append(group)
        # Made now, not in the first step, so that a compiled step changes nothing but tensors.
        self.state.update({param: self._initial_state(param, group) for param in params})

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets every group's."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = rate

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradient of every parameter."""
        clear_gradients((p for group in self.param_groups for p in group["params"]), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. If anything fails, nothing changes.

        `closure`, if given, computes the gradients first, and its result is returned.
        """
        loss = None
        if closure is not None:
            with GRAD[True]:
                loss = closure()
        with GRAD[False]:
            work = [item for group in self.param_groups for item in self._work(group)]
            if current_mode().readers or {item[0]._backend for item in work} != {CPU}:
                for tensor, value in self._changes(work, lambda tensor: tensor):
                    tensor._rebind(value)
            else:  # nothing records the rule, so it runs on raw arrays
                with RAW:
                    changes = self._changes(work, Tensor._value)
                for tensor, array in changes:
                    tensor._replace(np.asarray(array))
        return loss

    def _work(self, group: Any) -> list[_Work]:
        """Check a group, bring its state to its parameters, and return what is to be updated."""
        options, work = group._options, []
        self._check(options)
        for param in options["params"]:
            if (grad := param.grad) is None:
                continue
            check_like("step: gradient", grad, param)
            state = self.state.get(param) or {}
            if not state and (state := self._initial_state(param, options)):
                self.state[param] = state
            # `Module.to` may have changed the parameter's dtype or device.
            dtype, backend = param._array.dtype, param._backend
            for key, value in state.items():
                if value._backend is not backend or (key != "step" and value.dtype != dtype):
                    value.data = value.astype(FLOAT64 if key == "step" else dtype).to(backend.name)
            rate = group._rate
            if rate._backend is not backend:
                rate = rate.to(backend.name)
                if all(other._backend is backend for other in options["params"]):
                    group._rate.data = rate
            work.append((param, grad, state, rate, options))
        return work

    def _changes(
        self, work: list[_Work], value: Callable[[Tensor], Any]
    ) -> list[tuple[Tensor, Any]]:
        """Return each tensor that the step changes, with its new value."""
        changes = []
        for param, grad, state, rate, options in work:
            slope = -value(grad) if options["maximize"] else value(grad)
            old = dict(zip(state, map(value, state.values())))
            moved, new = self._update(value(param), slope, old, value(rate), options)
            changes.append((param, moved))
            changes += zip(map(state.__getitem__, new), new.values())
        return changes

    def state_dict(self) -> dict[str, Any]:
        """Return a snapshot of the state and the options, in PyTorch's layout."""
        params = [param for group in self.param_groups for param in group["params"]]
        numbers = {param: number for number, param in enumerate(params)}
        return {
            "state": {
                numbers[param]: {key: value.detach() for key, value in self.state[param].items()}
                for param in params
                if self.state.get(param)
            },
            "param_groups": [
                {**group, "params": [numbers[param] for param in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned: all of it, or nothing."""
        saved_groups = state_dict["param_groups"]
        sizes = [len(group["params"]) for group in self.param_groups]
        if (saved_sizes := [len(group["params"]) for group in saved_groups]) != sizes:
            raise ValueError(
                f"load_state_dict: got groups of {saved_sizes} parameters, expected {sizes}."
            )
        groups, states = [], {}
        for own, saved in zip(self.param_groups, saved_groups):
            groups.append(ParamGroup({**own, **saved, "params": own["params"]}))
            self._check(groups[-1])
            for param, number in zip(own["params"], saved["params"]):
                states[param] = self._initial_state(param, groups[-1])
                _load(states[param], state_dict["state"].get(number, {}), number)
        # Existing tensors take the values, so that a compiled step need not record again.
        for own, group in zip(self.param_groups, groups):
            own.update(group)
        for param, state in states.items():
            if self.state.get(param, {}).keys() != state.keys():
                self.state[param] = state
            for key, value in state.items():
                self.state[param][key]._rebind(value)

    def _check(self, group: Mapping[str, Any]) -> None:
        """Raise unless the group's options, other than the rate, are valid."""

    def _initial_state(self, param: Tensor, group: Mapping[str, Any]) -> State:
        """Return the state of `param` before its first step."""
        return {}

    def _update(
        self, param: Any, grad: Any, state: dict[str, Any], rate: Any, group: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Return the new value of `param` and of its state, changing nothing.

        Like a derivative rule, it runs on tensors and on raw arrays alike.
        """
        raise NotImplementedError(f"{type(self).__name__}: defines no update. Override step().")


def _load(state: State, saved: Mapping[str, Any], number: int) -> None:
    if missing := [key for key in state if saved and key not in saved and key != "step"]:
        raise ValueError(f"load_state_dict: the state of parameter {number} lacks {missing}.")
    for key, tensor in state.items():
        if saved:
            value = convert("load_state_dict", saved.get(key, 1), tensor.dtype, tensor._backend)
            if value.shape != tensor.shape:
                raise ValueError(
                    f"load_state_dict: {key} of parameter {number} has shape {value.shape}, "
                    f"expected {tensor.shape}."
                )
            tensor.data = value.to(tensor.device)
