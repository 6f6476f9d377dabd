"""The schedulers that run other code: a function, or other schedulers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from tensorad._autodiff.primitive import primitive
from tensorad._core.tensor import Tensor
from tensorad.optim._numbers import pick, traced, whole
from tensorad.optim._optimizer import Optimizer, copied
from tensorad.optim._scheduler import LRScheduler, per_group


class LambdaLR(LRScheduler):
    """Sets each group's rate to its first rate times `lr_lambda(epoch)`.

    `lr_lambda` is any Python function of an integer, or a list with one for each group. A function
    is not saved by `state_dict`, but the attributes of a callable object are.

    Examples
    --------
    >>> opt = optim.SGD([ta.ones(2).requires_grad_()], lr=1.0)
    >>> warm_up = optim.lr_scheduler.LambdaLR(opt, lambda step: min(1, (step + 1) / 4))
    >>> warm_up.step()
    >>> opt.lr
    0.5
    """

    __module__ = "tensorad.optim.lr_scheduler"
    _UNSAVED = ("optimizer", "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self.lr_lambdas = per_group("LambdaLR", "lr_lambda", lr_lambda, optimizer)
        if not all(map(callable, self.lr_lambdas)):
            raise TypeError(f"LambdaLR: lr_lambda is {lr_lambda!r}, expected a function.")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Return each group's rate at `last_epoch`."""
        return self._at(self.last_epoch)

    def _at(self, epoch: int) -> list[float]:
        return [rate * factor(epoch) for rate, factor in zip(self.base_lrs, self.lr_lambdas)]

    def _recorded_rates(self, epoch: Tensor, count: Tensor) -> list[Any]:
        if type(self).get_lr is not LambdaLR.get_lr:
            return super()._recorded_rates(epoch, count)

        def lr_lambda(epoch: np.ndarray) -> np.ndarray:  # it needs no twin, which is quicker
            return np.array(self._checked(self._at(whole(epoch.item()))))

        return list(primitive(lr_lambda)(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return a snapshot of the attributes, and of the groups' rates and momenta."""
        attributes = [
            None if isinstance(f, FunctionType | MethodType) else getattr(f, "__dict__", None)
            for f in self.lr_lambdas
        ]
        return {**super().state_dict(), "lr_lambdas": copied(attributes)}

    def _load(self, state: dict[str, Any]) -> None:
        super()._load(state)
        for function, attributes in zip(self.lr_lambdas, state["lr_lambdas"]):
            if attributes:
                vars(function).update(attributes)


class SequentialLR(LRScheduler):
    """Runs one scheduler after another. Each starts from its epoch 0, at a milestone.

    A compiled step that calls it records once for each of the schedulers.

    Examples
    --------
    >>> from tensorad.optim.lr_scheduler import ExponentialLR, LinearLR, SequentialLR
    >>> opt = optim.SGD([ta.ones(2).requires_grad_()], lr=1.0)
    >>> parts = [LinearLR(opt, 0.5, total_iters=2), ExponentialLR(opt, 0.25)]
    >>> scheduler = SequentialLR(opt, parts, milestones=[2])
    >>> [(opt.lr, scheduler.step())[0] for _ in range(4)]
    [0.5, 0.75, 1.0, 0.25]
    """

    __module__ = "tensorad.optim.lr_scheduler"
    _UNSAVED = ("optimizer", "_schedulers")

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self._schedulers, self._milestones = list(schedulers), list(map(int, milestones))
        for part in self._schedulers:
            if not isinstance(part, LRScheduler) or not part._follows_epochs:
                raise TypeError(
                    f"SequentialLR: got a {type(part).__name__}, expected schedulers that go by "
                    "the epoch alone."
                )
            if part.optimizer is not optimizer:
                raise ValueError(f"SequentialLR: its {type(part).__name__} has another optimizer.")
        if len(self._milestones) != len(self._schedulers) - 1 or not _rises(self._milestones):
            raise ValueError(
                f"SequentialLR: got milestones {self._milestones} for {len(self._schedulers)} "
                "schedulers, expected a rising list with one between each two."
            )
        self.last_epoch = last_epoch + 1
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"]
        self._rewind()
        self._start()

    def _rewind(self) -> None:
        for part in self._schedulers:
            part._rewind()

    def _start(self) -> None:
        self._schedulers[self._milestones.count(0)]._start()
        self._last_lr = self._rates()

    def _advance(self, restart: Any) -> None:
        epoch = pick(restart, 0.0, traced(vars(self)["last_epoch"]) + 1)
        passed = [milestone for milestone in self._milestones if epoch >= milestone]
        part, is_first = self._schedulers[len(passed)], epoch == (passed[-1] if passed else 0)
        if type(part).step is LRScheduler.step or is_first:
            part._advance(is_first)
        else:
            part.step()
        self.last_epoch, self._last_lr = epoch, self._rates()

    def state_dict(self) -> dict[str, Any]:
        """Return a snapshot of the attributes, the schedulers, and the rates and momenta."""
        return {**super().state_dict(), "_schedulers": [s.state_dict() for s in self._schedulers]}

    def _faults(self, state: Mapping[str, Any]) -> list[str]:
        faults, saved = super()._faults(state), state.get("_schedulers", ())
        if len(saved) != len(self._schedulers):
            return [*faults, f"it has {len(saved)} schedulers, expected {len(self._schedulers)}"]
        for index, (part, own) in enumerate(zip(self._schedulers, saved)):
            faults += [f"scheduler {index}: {fault}" for fault in part._faults(own)]
        return faults

    def _load(self, state: dict[str, Any]) -> None:
        for part, own in zip(self._schedulers, state["_schedulers"]):
            part.load_state_dict(own)
        super()._load(state)


def _rises(numbers: list[int]) -> bool:
    return numbers == sorted(numbers) and min(numbers, default=0) >= 0
