"""The schedule that follows a metric."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorad.nn._arguments import checked_size, refuse_unsupported
from tensorad.optim._groups import checked_rate
from tensorad.optim._numbers import Count, Number, operand, pick, traced
from tensorad.optim._optimizer import Optimizer
from tensorad.optim._scheduler import LRScheduler, per_group


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has not improved for over `patience` epochs.

    An improvement must beat the best value by `threshold`, relative ("rel") or absolute ("abs").
    The `cooldown` epochs after a reduction are not counted. A rate never falls below `min_lr`, and
    never changes by `eps` or less.

    Examples
    --------
    >>> opt = optim.SGD([ta.ones(2).requires_grad_()], lr=1.0)
    >>> scheduler = optim.lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=1)
    >>> [(scheduler.step(loss), opt.lr)[1] for loss in (3, 2, 2, 2, 1)]
    [1.0, 1.0, 1.0, 0.5, 0.5]
    """

    __module__ = "tensorad.optim.lr_scheduler"

    best = Number()
    num_bad_epochs = Count()
    cooldown_counter = Count()
    _follows_epochs = False

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        name = "ReduceLROnPlateau"
        self._attach(optimizer)
        if mode not in ("min", "max"):
            raise ValueError(f'{name}: mode is {mode!r}, expected "min" or "max".')
        if threshold_mode not in ("rel", "abs"):
            raise ValueError(
                f'{name}: threshold_mode is {threshold_mode!r}, expected "rel" or "abs".'
            )
        if not 0 <= factor < 1:
            raise ValueError(f"{name}: factor is {factor}, expected a number from 0 up to 1.")
        self.mode, self.threshold_mode = mode, threshold_mode
        self.factor, self.threshold, self.eps = float(factor), float(threshold), float(eps)
        self.patience = checked_size(name, "patience", patience)
        self.cooldown = checked_size(name, "cooldown", cooldown)
        self.min_lrs = list(map(checked_rate, per_group(name, "min_lr", min_lr, optimizer)))
        self.default_min_lr = None if isinstance(min_lr, list | tuple) else self.min_lrs[0]
        self.best = self.mode_worse = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._rates()

    @property
    def in_cooldown(self) -> bool:
        """Whether the next epoch will not be counted."""
        return self.cooldown_counter > 0

    def _improves(self, value: Any, best: Any) -> Any:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        return value < bar if self.mode == "min" else value > bar

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        """Take one epoch's metric, a number or a tensor, and lower the rates if it is time."""
        name = "ReduceLROnPlateau.step"
        refuse_unsupported(name, epoch=(epoch, None))
        value, rates, floors = operand(name, metrics), self._rates(), self.min_lrs
        if len(floors) != len(rates):  # a group has been added
            given = floors if self.default_min_lr is None else self.default_min_lr
            floors = self.min_lrs = per_group(name, "min_lr", given, self.optimizer)
        names = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
        best, bad, cooling, last = [traced(vars(self)[key]) for key in names]

        is_better, is_cooling = self._improves(value, best), cooling > 0
        bad = pick(is_better | is_cooling, 0.0, bad + 1)
        is_due = bad > self.patience
        for index, (rate, floor) in enumerate(zip(rates, floors)):
            lower = pick(rate * self.factor < floor, floor, rate * self.factor)
            rates[index] = pick(is_due & (rate - lower > self.eps), lower, rate)
        self._set_rates(rates)
        self.best, self.num_bad_epochs = pick(is_better, value, best), pick(is_due, 0.0, bad)
        cooling = pick(is_cooling, cooling - 1, cooling)
        self.cooldown_counter = pick(is_due, float(self.cooldown), cooling)
        self.last_epoch = last + 1
