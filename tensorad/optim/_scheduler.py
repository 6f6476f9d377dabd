"""The base of the schedulers.

All that a step changes is held in tensors, so a compiled step advances the schedule on replay.
Our own schedules are formulas, which are recorded like any other ops. A `get_lr` in plain Python
is one primitive, which a replay calls again.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from tensorad._autodiff.primitive import primitive
from tensorad._compiler.interrupts import held_interrupt
from tensorad._core.tensor import Tensor
from tensorad.nn._arguments import refuse_unsupported
from tensorad.optim._groups import SCHEDULED, checked_rate
from tensorad.optim._numbers import (
    Count,
    Number,
    Numbers,
    operand,
    pick,
    recorder,
    refuse_recording,
    traced,
)
from tensorad.optim._optimizer import Optimizer, check_mapping, copied, is_built_in, refuse_faults

_SETTINGS = "_group_settings"


class Impure(Exception):
    """`get_lr` has changed the scheduler or a group, which a primitive may not."""


def _twin(original: Any, **changes: Any) -> Any:
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **changes)
    return twin


def per_group(name: str, argument: str, value: Any, optimizer: Optimizer) -> list[Any]:
    """Return an argument that is given once, or for each group, as a list."""
    count = len(optimizer.param_groups)
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"{name}: {argument} has {len(value)} entries, expected one for each of the "
            f"optimizer's {count} groups."
        )
    return list(value)


class LRScheduler:
    """The base of the schedulers. Call `step()` after the optimizer's.

    A subclass defines `get_lr()`, which returns each group's rate at `self.last_epoch`. It may be
    any Python code; a compiled step calls it again on each replay.

    Examples
    --------
    >>> class Harmonic(optim.lr_scheduler.LRScheduler):
    ...     def get_lr(self):
    ...         return [rate / (1 + self.last_epoch) for rate in self.base_lrs]
    >>> scheduler = Harmonic(optim.SGD([ta.ones(2).requires_grad_()], lr=0.5))
    >>> scheduler.step()
    >>> scheduler.get_last_lr()
    [0.25]
    """

    __module__ = "tensorad.optim.lr_scheduler"

    last_epoch = Count()
    _step_count = Count()
    _last_lr = Numbers()
    _is_initial = False
    _follows_epochs = True
    _get_lr_called_within_step = True  # a `get_lr` that was written for PyTorch may ask
    _UNSAVED: ClassVar[tuple[str, ...]] = ("optimizer",)

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError(
                    f'{type(self).__name__}: last_epoch= needs "initial_lr" in group {index}. '
                    "Load the optimizer's state first, or use load_state_dict on the scheduler."
                )
        self.base_lrs = [g.setdefault("initial_lr", g["lr"]) for g in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._start()

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"{type(self).__name__}: got a {type(optimizer).__name__}, expected an optimizer."
            )
        self.optimizer = optimizer

    def _start(self) -> None:
        self._step_count, self._is_initial = 0, True
        try:
            self.step()
        finally:
            del self._is_initial

    def _rewind(self) -> None:
        """Undo the epoch that the constructor took."""
        self.last_epoch -= 1

    def get_lr(self) -> list[float]:
        """Return each group's rate at `last_epoch`. Only `step` should call it."""
        raise NotImplementedError(f"{type(self).__name__}: defines no rates. Override get_lr().")

    def get_last_lr(self) -> list[float]:
        """Return the rate that the last step gave each group."""
        return self._last_lr

    def step(self, epoch: int | None = None) -> None:
        """Advance by one epoch, and set the rates. If that fails, nothing changes."""
        if epoch is not None:
            refuse_unsupported(f"{type(self).__name__}.step", epoch=(epoch, None))
        self._advance(False)

    def _rates(self) -> list[Any]:
        groups: list[Any] = self.optimizer.param_groups
        return [traced(group._held("lr")) for group in groups]

    def _counts(self, restart: Any) -> tuple[Any, Any]:
        """Return the next `last_epoch` and `_step_count`."""
        epoch, count = traced(vars(self)["last_epoch"]), traced(vars(self)["_step_count"])
        return pick(restart, 0.0, epoch + 1), pick(restart, count, count + 1)

    def _advance(self, restart: Any) -> None:
        """Go on to the next epoch, or to epoch 0 where `restart` holds."""
        epoch, count = self._counts(restart)
        if recorder():
            rates = self._recorded_rates(epoch, count)
            self.last_epoch, self._step_count = epoch, count
        else:
            before = traced(vars(self)["last_epoch"]), traced(vars(self)["_step_count"])
            self.last_epoch, self._step_count = epoch, count
            try:
                rates = self._checked(self.get_lr())
            except BaseException:
                self.last_epoch, self._step_count = before
                raise
        self._set_rates(rates)

    def _checked(self, rates: Any) -> list[Any]:
        name = type(self).__name__
        return list(map(checked_rate, per_group(name, "get_lr()", list(rates), self.optimizer)))

    def _set_rates(self, rates: list[Any]) -> None:
        groups: list[Any] = self.optimizer.param_groups
        for group, rate in zip(groups, rates):
            group._hold("lr", rate)
        self._last_lr = rates

    def _recorded_rates(self, epoch: Tensor, count: Tensor) -> list[Any]:
        """Run `get_lr` as a primitive."""
        groups: list[Any] = self.optimizer.param_groups
        numbers = [
            {key: number for key in SCHEDULED if (number := group._held(key)) is not None}
            for group in groups
        ]
        last = vars(self).get("_last_lr", [])
        try:
            return list(primitive(self._rates_from)(epoch, count, last, numbers))
        except Impure:
            refuse_recording(f"{type(self).__name__}.get_lr changes Python state")
            raise

    def _rates_from(self, epoch: Any, count: Any, last: Any, numbers: Any) -> np.ndarray:
        """Return what `get_lr` gives on a twin, which has these arrays in place of our tensors."""
        groups: list[Any] = self.optimizer.param_groups
        groups = [dict(group._options) for group in groups]
        for group, arrays in zip(groups, numbers):
            for key, array in arrays.items():
                group[key] = (float(array), *group[key][1:]) if key == "betas" else float(array)
        twin = _twin(
            self,
            optimizer=_twin(self.optimizer, param_groups=groups),
            last_epoch=float(epoch),
            _step_count=float(count),
            _last_lr=list(map(float, last)),
        )
        watched = [vars(twin), vars(twin.optimizer), *groups]
        before = list(map(dict, watched))
        rates = self._checked(twin.get_lr())
        for old, new in zip(before, watched):
            if old.keys() != new.keys() or any(old[key] is not new[key] for key in old):
                raise Impure
        return np.array(rates, float)

    def state_dict(self) -> dict[str, Any]:
        """Return a snapshot of the attributes, and of the groups' rates and momenta."""
        state = {key: getattr(self, key) for key in vars(self) if key not in self._UNSAVED}
        groups = self.optimizer.param_groups
        state[_SETTINGS] = [{key: g[key] for key in SCHEDULED if key in g} for g in groups]
        return copied(state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned: all of it, or nothing.

        That includes the rates, so it does not matter whether the optimizer is loaded before or
        after the scheduler is made, though making one changes them.
        """
        check_mapping(state_dict)
        refuse_faults(self._faults(state_dict))
        with held_interrupt():
            self._load(copied(dict(state_dict)))

    def _faults(self, state: Mapping[str, Any]) -> list[str]:
        own, groups = self.state_dict(), self.optimizer.param_groups
        faults = [f"{key} is missing" for key in own if key not in state and key != _SETTINGS]
        if is_built_in(self):  # a subclass may gain attributes
            # PyTorch saves private ones that mean nothing here.
            faults += [f"{key} is unexpected" for key in state if key not in own and key[0] != "_"]
        for key, value in state.items():
            kind = getattr(type(self), key, None)
            try:
                if key in ("base_lrs", "_last_lr"):
                    # Either may date from before a group was added. The settings count them all.
                    fewest = 1 if _SETTINGS in state else len(own.get(key, groups))
                    if not fewest <= len(list(map(checked_rate, value))) <= len(groups):
                        faults.append(f"{key} has {len(value)} entries, expected {len(groups)}")
                elif key == _SETTINGS:
                    for settings in per_group("load_state_dict", key, value, self.optimizer):
                        self.optimizer._Group(settings)
                elif isinstance(kind, Number):
                    operand(key, value)
            except (TypeError, ValueError) as error:
                faults.append(f"{key}: {error}")
        return faults

    def _load(self, state: dict[str, Any]) -> None:
        for group, settings in zip(self.optimizer.param_groups, state.pop(_SETTINGS, ())):
            group.update(settings)
        is_ours = is_built_in(self)
        for key, value in state.items():
            if key in self._UNSAVED or (is_ours and key not in vars(self)):
                continue
            # An equal list is left in place, so that a compiled step need not record again.
            if not is_ours or getattr(self, key) != value:
                setattr(self, key, value)
