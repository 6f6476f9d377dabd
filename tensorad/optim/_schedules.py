"""The schedules that are formulas of the epoch.

As in PyTorch, all but the cycle work from a group's present rate, so they can be chained, and
they follow a rate that is set by hand.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tensorad.nn._arguments import checked_probability, checked_size
from tensorad.optim._groups import ParamGroup, checked_rate
from tensorad.optim._numbers import cos, divides, operand, pick, whole
from tensorad.optim._optimizer import Optimizer
from tensorad.optim._scheduler import Impure, LRScheduler, per_group


def _checked_factor(name: str, argument: str, value: Any) -> float:
    factor = float(operand(f"{name}: {argument}", value))
    if not 0 <= factor < math.inf:
        raise ValueError(f"{name}: {argument} is {value}, but must be finite and not negative.")
    return factor


class _Formula(LRScheduler):
    """A schedule that runs on floats and on tensors alike, and never branches on the epoch."""

    def _at(self, epoch: Any, rates: list[Any]) -> list[Any]:
        """Return the rates at `epoch`, given those before it."""
        factor = self._factor(epoch)
        return [rate * factor for rate in rates]

    def _factor(self, epoch: Any) -> Any:
        """Return what every rate is multiplied by on reaching `epoch`."""
        raise NotImplementedError

    def _bases(self, rates: list[Any]) -> list[Any]:
        """Return each group's first rate. For a group that was added later, its present one."""
        return [*self.base_lrs, *rates[len(self.base_lrs) :]]

    def _floored(self, epoch: Any, rates: list[Any]) -> list[Any]:
        # A schedule that ends at zero may round to below it.
        return [pick(rate < 0, 0.0, rate) for rate in self._at(epoch, rates)]

    def get_lr(self) -> list[float]:
        """Return each group's rate at `last_epoch`. Only `step` should call it."""
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return self._floored(self.last_epoch, rates)

    def _advance(self, restart: Any) -> None:
        if type(self).get_lr is not _Formula.get_lr:
            return super()._advance(restart)
        (epoch, count), rates = self._counts(restart), self._rates()
        if restart is not False:
            rates = [pick(restart, base, rate) for base, rate in zip(self._bases(rates), rates)]
        self._set_rates(self._floored(epoch, rates))
        self.last_epoch, self._step_count = epoch, count
        return None


class StepLR(_Formula):
    """Multiplies the rate by `gamma` every `step_size` epochs.

    Examples
    --------
    >>> opt = optim.SGD([ta.ones(2).requires_grad_()], lr=1.0)
    >>> scheduler = optim.lr_scheduler.StepLR(opt, step_size=2, gamma=0.5)
    >>> [(opt.lr, scheduler.step())[0] for _ in range(5)]
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    __module__ = "tensorad.optim.lr_scheduler"

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size = checked_size("StepLR", "step_size", step_size, 1)
        self.gamma = _checked_factor("StepLR", "gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Any) -> Any:
        return pick(divides(self.step_size, epoch) & (epoch != 0), self.gamma, 1.0)


class MultiStepLR(_Formula):
    """Multiplies the rate by `gamma` at each of the epochs in `milestones`."""

    __module__ = "tensorad.optim.lr_scheduler"

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        epochs = [whole(operand("MultiStepLR: milestones", epoch)) for epoch in milestones]
        self.milestones = dict(Counter(epochs))
        self.gamma = _checked_factor("MultiStepLR", "gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Any) -> Any:
        factor = 1.0
        for milestone, times in self.milestones.items():
            factor = pick(epoch == milestone, self.gamma**times, factor)
        return factor


class ExponentialLR(_Formula):
    """Multiplies the rate by `gamma` every epoch."""

    __module__ = "tensorad.optim.lr_scheduler"

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = _checked_factor("ExponentialLR", "gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Any) -> Any:
        return 1.0 if self._is_initial else pick(epoch == 0, 1.0, self.gamma)


def _checked_start(name: str, argument: str, value: float) -> float:
    if not 0 < value <= 1:
        raise ValueError(f"{name}: {argument} is {value}, expected a number above 0, up to 1.")
    return float(value)


class ConstantLR(_Formula):
    """Scales the rate by `factor` for the first `total_iters` epochs."""

    __module__ = "tensorad.optim.lr_scheduler"

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.factor = _checked_start("ConstantLR", "factor", factor)
        self.total_iters = checked_size("ConstantLR", "total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Any) -> Any:
        return pick(epoch == 0, self.factor, pick(epoch == self.total_iters, 1 / self.factor, 1.0))


class LinearLR(_Formula):
    """Scales the rate by a factor that goes from `start_factor` to `end_factor` in a line."""

    __module__ = "tensorad.optim.lr_scheduler"

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor = _checked_start("LinearLR", "start_factor", start_factor)
        self.end_factor = checked_probability("LinearLR", "end_factor", end_factor)
        self.total_iters = checked_size("LinearLR", "total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Any) -> Any:
        rise = self.end_factor - self.start_factor
        is_moving = (epoch > 0) & (epoch <= self.total_iters) & (not self._is_initial)
        height = pick(is_moving, self.total_iters * self.start_factor + (epoch - 1) * rise, 1.0)
        return pick(is_moving, 1 + rise / height, pick(epoch == 0, self.start_factor, 1.0))


class CosineAnnealingLR(_Formula):
    """Lowers the rate to `eta_min` along half a cosine in `T_max` epochs. Then it rises again.

    Examples
    --------
    >>> opt = optim.SGD([ta.ones(2).requires_grad_()], lr=1.0)
    >>> scheduler = optim.lr_scheduler.CosineAnnealingLR(opt, T_max=3)
    >>> [(round(opt.lr, 6), scheduler.step())[0] for _ in range(4)]
    [1.0, 0.75, 0.25, 0.0]
    """

    __module__ = "tensorad.optim.lr_scheduler"

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if not 0 < (period := float(operand("CosineAnnealingLR: T_max", T_max))) < math.inf:
            raise ValueError(f"CosineAnnealingLR: T_max is {T_max}, but must be positive.")
        self.T_max = whole(period)
        self.eta_min = _checked_factor("CosineAnnealingLR", "eta_min", eta_min)
        super().__init__(optimizer, last_epoch)

    def _at(self, epoch: Any, rates: list[Any]) -> list[Any]:
        if self._is_initial:
            return rates
        period, floor = self.T_max, self.eta_min
        # At the bottom the rate has lost its scale, so the rise starts from the first rate.
        was_lowest = divides(2 * period, epoch - 1 - period)
        before = pick(was_lowest, 1.0, 1 + cos(math.pi * (epoch - 1) / period))
        ratio = (1 + cos(math.pi * epoch / period)) / before
        first_rise = (1 - math.cos(math.pi / period)) / 2
        results = []
        for base, rate in zip(self._bases(rates), rates):
            moved = ratio * (rate - floor) + floor
            moved = pick(was_lowest, rate + (base - floor) * first_rise, moved)
            results.append(pick(epoch == 0, rate, moved))
        return results


class OneCycleLR(_Formula):
    """Raises the rate to `max_lr` and lowers it far below where it began, in `total_steps` steps.

    Step it after every batch. With `cycle_momentum`, the momentum or the first beta moves the
    other way, between `max_momentum` and `base_momentum`. A step past the end raises `ValueError`.

    Examples
    --------
    >>> opt = optim.Adam([ta.ones(2).requires_grad_()])
    >>> cycle = optim.lr_scheduler.OneCycleLR(opt, max_lr=1.0, total_steps=10)
    >>> [(round(opt.lr, 2), cycle.step())[0] for _ in range(10)]
    [0.04, 0.52, 1.0, 0.95, 0.81, 0.61, 0.39, 0.19, 0.05, 0.0]
    """

    __module__ = "tensorad.optim.lr_scheduler"

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        name = "OneCycleLR"
        self._attach(optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError(f"{name}: give total_steps, or both epochs and steps_per_epoch.")
            total_steps = checked_size(name, "epochs", epochs, 1)
            total_steps *= checked_size(name, "steps_per_epoch", steps_per_epoch, 1)
        self.total_steps = checked_size(name, "total_steps", total_steps, 1)
        self._schedule_phases = _phases(
            self.total_steps, checked_probability(name, "pct_start", pct_start), three_phase
        )
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(
                f'{name}: anneal_strategy is {anneal_strategy!r}, expected "cos" or "linear".'
            )
        if not (div_factor > 0 and final_div_factor > 0):
            raise ValueError(f"{name}: div_factor and final_div_factor must be positive.")
        self._anneal_func_type, self.cycle_momentum = anneal_strategy, bool(cycle_momentum)

        peaks = list(map(checked_rate, per_group(name, "max_lr", max_lr, optimizer)))
        starts = [peak / div_factor for peak in peaks]
        ends = [start / final_div_factor for start in starts]
        levels = {"initial_lr": starts, "max_lr": peaks, "min_lr": ends}
        if cycle_momentum:
            self.use_beta1 = "betas" in optimizer.defaults
            if not self.use_beta1 and "momentum" not in optimizer.defaults:
                raise ValueError(
                    f"{name}: {type(optimizer).__name__} has no momentum or betas to cycle. Pass "
                    "cycle_momentum=False."
                )
            for key, given in (("max_momentum", max_momentum), ("base_momentum", base_momentum)):
                values = per_group(name, key, given, optimizer)
                levels[key] = [optimizer._Group._checked_momentum(self._cycled, v) for v in values]
        if last_epoch == -1:
            for group, own in zip(optimizer.param_groups, zip(*levels.values())):
                group.update(zip(levels, own))
        super().__init__(optimizer, last_epoch)
        for group in optimizer.param_groups:  # it may have had no momentum so far
            optimizer._prepare(group)

    @property
    def _cycled(self) -> str:
        return "betas" if self.use_beta1 else "momentum"

    def _level(self, epoch: Any, group: Any, kind: str) -> Any:
        """Return the group's "lr" or "momentum" at `epoch`."""
        phases = self._schedule_phases
        chosen: Sequence[Any] = ()
        for at in reversed(range(len(phases))):
            phase, start = phases[at], phases[at - 1]["end_step"] if at else 0.0
            end = phase["end_step"]
            if chosen and (is_due := epoch <= end) is False:
                continue
            start = start - 1 if start == end else start  # a phase of no length is at its end
            own = (start, end - start, group[phase[f"start_{kind}"]], group[phase[f"end_{kind}"]])
            chosen = [pick(is_due, *pair) for pair in zip(own, chosen)] if chosen else own
        start, length, first, last = chosen
        part = (epoch - start) / length
        if self._anneal_func_type == "linear":
            return (last - first) * part + first
        return last + (first - last) / 2 * (cos(math.pi * part) + 1)

    def _at(self, epoch: Any, rates: list[Any]) -> list[Any]:
        if epoch > self.total_steps:
            raise ValueError(
                f"OneCycleLR: got step {int(epoch)}, but the cycle has {self.total_steps} steps. "
                "Set total_steps to the number of batches in the whole run."
            )
        groups: list[Any] = self.optimizer.param_groups
        if any("max_lr" not in group for group in groups):
            raise ValueError(
                'OneCycleLR: a group has no "max_lr", so it has no part in the cycle. Add all '
                "groups before making the scheduler."
            )
        rates = [self._level(epoch, group, "lr") for group in groups]
        for group in groups if self.cycle_momentum else ():
            momentum = self._level(epoch, group, "momentum")
            if isinstance(group, ParamGroup):
                group._hold(self._cycled, momentum)
            else:  # a twin's, in a subclass's `get_lr`; a primitive cannot set the momentum
                raise Impure
        return rates


def _phases(total: int, rising: float, three_phase: bool) -> list[dict[str, Any]]:
    """Return each phase's last step, and the options of a group that it runs between."""
    ends: list[float] = [rising * total - 1, total - 1]
    rates = ["initial_lr", "max_lr", "min_lr"]
    momenta = ["max_momentum", "base_momentum", "max_momentum"]
    if three_phase:
        ends.insert(1, 2 * rising * total - 2)
        rates.insert(2, "initial_lr")
        momenta.append("max_momentum")
    return [
        {
            "end_step": end,
            "start_lr": rates[at],
            "end_lr": rates[at + 1],
            "start_momentum": momenta[at],
            "end_momentum": momenta[at + 1],
        }
        for at, end in enumerate(ends)
    ]
