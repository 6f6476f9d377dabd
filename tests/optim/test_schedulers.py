"""The schedulers give PyTorch's values, eager and replayed, and resume exactly."""

import copy
import math
import pickle

import numpy as np
import pytest

import tensorad as ta
from tensorad import optim
from tensorad._core.tree import flatten
from tensorad.optim import lr_scheduler
from tests.compiler.support import counts
from tests.tools import installed_torch

STEPS = 12
METRICS = [5.0, 4.0, 4.0, 4.1, 3.99, math.nan, 4.2, 3.0, 3.1, 3.0, 3.2, 3.3, 3.4]


def noam(module):
    class Noam(module.LRScheduler):
        def __init__(self, optimizer, warm):
            self.warm = warm
            super().__init__(optimizer)

        def get_lr(self):
            factor = min(self._step_count**-0.5, (self.last_epoch + 1) * self.warm**-1.5)
            return [(group["lr"] + factor) / 2 for group in self.optimizer.param_groups]

    return Noam


def clipped(module):
    class Clipped(module.StepLR):
        def get_lr(self):
            return [max(rate, 0.02) for rate in super().get_lr()]

    return Clipped


def warm_cosine(step):
    return min(1, step / 3) if step < 4 else (1 + math.cos(step / 4)) / 2


# Each makes a list of schedulers, from our module or from PyTorch's.
SCHEDULES = {
    "step": lambda m, o: [m.StepLR(o, 3, 0.5)],
    "multi-step": lambda m, o: [m.MultiStepLR(o, [7, 2, 2, 0], 0.5)],
    "exponential": lambda m, o: [m.ExponentialLR(o, 0.9)],
    "constant": lambda m, o: [m.ConstantLR(o)],
    "linear": lambda m, o: [m.LinearLR(o, 0.25, 0.75, 4)],
    "linear to zero": lambda m, o: [m.LinearLR(o, 0.7, 0.0, 7)],
    "cosine": lambda m, o: [m.CosineAnnealingLR(o, 3, 0.001)],
    "cycle": lambda m, o: [m.OneCycleLR(o, [0.5, 0.2], STEPS)],
    "cycle in three lines": lambda m, o: [
        m.OneCycleLR(o, 0.5, None, 3, 5, 0.25, "linear", True, [0.5, 0.6], 0.8, 10, 100, True)
    ],
    "cycle without momentum": lambda m, o: [m.OneCycleLR(o, 0.5, 20, cycle_momentum=False)],
    "lambda": lambda m, o: [m.LambdaLR(o, [warm_cosine, lambda step: 0.9**step])],
    "subclass": lambda m, o: [noam(m)(o, 4)],
    "subclass of a formula": lambda m, o: [clipped(m)(o, 2, 0.5)],
    "chain": lambda m, o: [m.LinearLR(o), m.CosineAnnealingLR(o, 20), m.StepLR(o, 4, 0.5)],
    "sequence": lambda m, o: [
        m.SequentialLR(o, [m.LinearLR(o, 0.1, 1, 4), m.CosineAnnealingLR(o, 8)], [4])
    ],
    "sequence of three": lambda m, o: [
        m.SequentialLR(
            o, [m.ConstantLR(o), m.LambdaLR(o, warm_cosine), m.ExponentialLR(o, 0.5)], [2, 8]
        )
    ],
    "plateau": lambda m, o: [m.ReduceLROnPlateau(o, "min", 0.5, 1, 0.01, min_lr=[0.03, 0])],
    "plateau of a maximum": lambda m, o: [
        m.ReduceLROnPlateau(o, "max", 0.5, 0, 0.1, "abs", cooldown=2, eps=0.01)
    ],
}
every_schedule = pytest.mark.parametrize("name", SCHEDULES)


class Run:
    """Two groups under a schedule, here or in PyTorch."""

    def __init__(self, name=None, library=ta, rule="Adam", **options):
        self.params = [library.tensor(np.ones(2), requires_grad=True) for _ in "ab"]
        groups = [{"params": self.params[:1]}, {"params": self.params[1:], "lr": 0.05}]
        self.opt = getattr(library.optim, rule)(groups, lr=0.1, **options)
        self.schedulers = SCHEDULES[name](library.optim.lr_scheduler, self.opt) if name else []
        self.takes_metric = "plateau" in (name or "")

    def descend(self):
        self.opt.zero_grad()
        ((self.params[0] - 3 * self.params[1]) ** 2).sum().backward()
        self.opt.step()

    def step(self, metric=None):
        self.descend()
        self.advance(metric)

    def advance(self, metric=None):
        for scheduler in self.schedulers:
            scheduler.step(*[metric] * self.takes_metric)

    def numbers(self):
        groups = self.opt.param_groups
        numbers = [(g["lr"], g.get("betas"), g.get("momentum")) for g in groups]
        numbers += [(s.last_epoch, s.get_last_lr()) for s in self.schedulers]
        return [
            x for x in flatten([numbers, [p.tolist() for p in self.params]])[0] if x is not None
        ]

    def history(self, step=None, steps=range(STEPS)):
        rows = [self.numbers()]
        for number in steps:
            (step or self.step)(METRICS[number])
            rows.append(self.numbers())
        return rows


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, 1e-12, 1e-15, equal_nan=False)


@every_schedule
@pytest.mark.parametrize("rule", [{}, {"rule": "SGD", "momentum": 0.5}], ids=["Adam", "SGD"])
def test_values_are_pytorchs(name, rule):
    assert_same(Run(name, **rule).history(), Run(name, installed_torch(), **rule).history())


@every_schedule
def test_a_schedule_advances_on_replay(name, device):
    run = Run(name)
    step = ta.compile(run.step, backend="replay")
    with ta.device("cpu"):
        expected = Run(name).history()
    assert_same(run.history(step), expected)
    recordings = {"sequence": 2, "sequence of three": 3}.get(name, 1)
    assert counts(step) == (recordings, STEPS - recordings, 0)


@pytest.mark.parametrize("name", ["cycle", "chain", "plateau", "lambda"])
def test_a_schedule_compiles_to_c(name):
    run = Run(name, rule="SGD", momentum=0.5)
    step = ta.compile(run.step, backend="native")
    assert_same(run.history(step), Run(name, rule="SGD", momentum=0.5).history())
    ((plan,),) = step._plans.values()
    assert sum(not each.is_native for each in plan.executor.program.steps) == (name == "lambda")


@pytest.mark.parametrize("rule", ["Adam", "SGD", "RMSprop"])
def test_a_cycle_outside_the_compiled_step_records_nothing_anew(rule, device):
    run = Run("cycle", rule=rule)
    descend = ta.compile(run.descend, backend="replay")
    with ta.device("cpu"):
        expected = Run("cycle", rule=rule).history()
    assert_same(run.history(lambda _: (descend(), run.advance())), expected)
    assert counts(descend) == (1, STEPS - 1, 0)
