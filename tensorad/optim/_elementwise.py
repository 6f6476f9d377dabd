"""The base of the optimizers that update each element from its own gradient and state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import FLOAT64, DType
from tensorad._compiler.interrupts import write_all
from tensorad._core.mode import GRAD, RAW, current_mode
from tensorad._core.protocols import check_like
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import convert, zeros
from tensorad.optim._groups import CheckedGroup
from tensorad.optim._optimizer import Optimizer, State, is_built_in


class _Batch(NamedTuple):
    """The parameters of one group, dtype and device that have gradients."""

    rows: list[Tensor]
    """Each parameter, followed by its state."""
    grads: list[Tensor]
    numbers: list[Tensor]
    options: Mapping[str, Any]


def _spec(key: str, param: Tensor) -> tuple[tuple[int, ...], DType]:
    return ((), FLOAT64) if key == "step" else (param.shape, param.dtype)


def _rebind_all(changes: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, value in changes:
        tensor._rebind(value)


def _replace_all(changes: list[tuple[Tensor, Any]]) -> None:
    for tensor, array in changes:
        tensor._replace(np.asarray(array))


class ElementwiseOptimizer(Optimizer):
    """An optimizer whose step is all or nothing, and changes nothing but tensors.

    So the state is made with the group and not in the first step, as zeros. A "step" is a float64
    count, and all other state is like its parameter.
    """

    _Group = CheckedGroup
    _NUMBERS: ClassVar[tuple[str, ...]] = ("lr", "momentum")
    """The options that the rule takes as operands, if they are held in tensors."""
    _STATE: ClassVar[tuple[str, ...]]
    """The names of all the state that some options need."""

    def _needs(self, options: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the names of the state that these options need, in the order of a row."""
        raise NotImplementedError

    def _update(
        self, rows: Sequence[Any], grads: Sequence[Any], numbers: Sequence[Any], options: Any
    ) -> Any:
        """Return the new values of `rows`, or the only one, changing nothing.

        Like a derivative rule, it runs on tensors and on raw arrays alike.
        """
        raise NotImplementedError

    def _prepare(self, group: Any) -> None:
        for param in group["params"]:
            self._complete(param, self.state[param], self._needs(group._options))
        if group["params"]:
            group._on(group["params"][0]._backend, self._NUMBERS)

    def _complete(self, param: Tensor, state: State, needs: tuple[str, ...]) -> None:
        """Add the state that is needed and missing."""
        for key in needs:
            if key not in state:
                state[key] = zeros(*_spec(key, param), device=param.device)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. If anything fails, nothing changes.

        `closure`, if given, computes the gradients first, and its result is returned.
        """
        loss = None
        if closure is not None:
            with GRAD[True]:
                loss = closure()
        with GRAD[False]:
            batches = [batch for group in self.param_groups for batch in self._batches(group)]
            mode, backends = current_mode(), {batch.rows[0]._backend for batch in batches}
            if mode.readers or mode.in_transform or backends != {CPU}:
                write_all([_rebind_all], self._changes(batches, lambda tensors: tensors))
            else:  # nothing records or batches the rule, so it runs on raw arrays
                with RAW:
                    changes = self._changes(batches, lambda ts: list(map(Tensor._value, ts)))
                write_all([_replace_all], changes)
        return loss

    def _batches(self, group: Any) -> list[_Batch]:
        """Check a group, bring its state to its parameters, and return what is to be updated."""
        if type(group) is dict:
            raise TypeError(
                f"{type(self).__name__}: param_groups has been given a plain dict. Use "
                "add_param_group(), or update a group in place."
            )
        options = group._options
        self._check(options)
        needs = self._needs(options)
        batches: dict[Any, _Batch] = {}
        for param in options["params"]:
            if (grad := param.grad) is None:
                continue
            check_like("step: gradient", grad, param)
            dtype, backend = param._array.dtype, param._backend
            if (batch := batches.get((dtype, backend))) is None:
                numbers = group._on(backend, self._NUMBERS)
                batch = batches[dtype, backend] = _Batch([], [], numbers, options)
            if tuple(state := self.state[param]) != needs:
                self._complete(param, state, needs)
            rows = batch.rows
            rows.append(param)
            batch.grads.append(grad)
            for key in needs:
                rows.append(value := state[key])
                # `Module.to` may have changed the parameter's dtype or device.
                if value._backend is not backend or (key != "step" and value.dtype != dtype):
                    value.data = value.astype(_spec(key, param)[1]).to(backend.name)
        return list(batches.values())

    def _changes(
        self, batches: list[_Batch], values: Callable[[list[Tensor]], Sequence[Any]]
    ) -> list[tuple[Tensor, Any]]:
        """Return each tensor that the step changes, with its new value."""
        changes: list[tuple[Tensor, Any]] = []
        for rows, grads, numbers, options in batches:
            new = self._update(values(rows), values(grads), values(numbers), options)
            changes += zip(rows, new if isinstance(new, list) else [new])
        return changes

    def _saved(self, param: Tensor, group: Any) -> State:
        state = super()._saved(param, group)
        if all(key in self._STATE and not value.any() for key, value in reversed(state.items())):
            return {}  # as in PyTorch before the parameter's first step
        self._complete(param, state, self._needs(group._options))
        return state

    def _loaded(
        self, param: Tensor, options: Mapping[str, Any], saved: State, faults: list[str]
    ) -> State:
        saved = {key: value for key, value in saved.items() if value is not None}
        needs, others = self._needs(options), {k: saved[k] for k in saved if k not in self._STATE}
        if is_built_in(self):  # a subclass may have state of its own
            faults += [f"{key} is unexpected" for key in others]
            others = {}
        state = super()._loaded(param, options, others, faults)
        faults += [f"{key} is missing" for key in needs if saved and key not in saved]
        for key in [key for key in saved if key in self._STATE]:
            shape, dtype = _spec(key, param)
            try:
                value = convert(key, saved[key], None, param._backend).detach()
            except (TypeError, ValueError) as error:
                faults.append(str(error))
                continue
            if value.shape != shape:
                faults.append(f"{key} has shape {value.shape}, expected {shape}")
            elif value.dtype.kind not in "fiu":
                faults.append(f"{key} has dtype {value.dtype}, expected {dtype}")
            else:
                state[key] = value.astype(dtype).to(param.device)
        self._complete(param, state, needs)
        return {key: state[key] for key in (*needs, *state)}

    def _adopt(self, states: dict[Tensor, State]) -> None:
        # Existing tensors take the values, so that a compiled step need not record again.
        for param, state in states.items():
            if self.state[param].keys() != state.keys():
                self.state[param] = state
            for key, value in state.items():
                if key in self._STATE:
                    self.state[param][key]._rebind(value)
                else:
                    self.state[param][key] = value
