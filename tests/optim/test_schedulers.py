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


@pytest.mark.parametrize("name", ["cycle", "subclass", "plateau"])
def test_a_profile_changes_no_value(name):
    run, twin = Run(name), Run(name)
    for metric in METRICS[:5]:
        with ta.profile():
            run.step(metric)
        twin.step(metric)
    assert_same(run.numbers(), twin.numbers())


def test_a_lambda_follows_what_it_closes_over():
    def history(wrap):
        run, settings = Run(), {"warm": 4}
        run.schedulers = [lr_scheduler.LambdaLR(run.opt, lambda n: min(1, n / settings["warm"]))]
        step = wrap(run.step)
        rows = run.history(step, range(3))
        settings["warm"] = 100
        return rows + run.history(step, range(3)), step

    ours, step = history(ta.compile(backend="replay"))
    assert_same(ours, history(lambda f: f)[0])
    assert counts(step) == (2, 4, 0)


class Stateful(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.calls, self.seen = 0, []
        super().__init__(optimizer)

    def get_lr(self):
        self.calls += 1
        self.seen.append(self.calls)
        return [0.1 / self.calls, 0.1 / len(self.seen)]


class FlooredCycle(lr_scheduler.OneCycleLR):
    def get_lr(self):
        return [max(rate, 0.1) for rate in super().get_lr()]


def counting(opt):
    seen = []
    return lr_scheduler.LambdaLR(opt, lambda n: (seen.append(n), 1 / len(seen))[1])


@pytest.mark.parametrize(
    "make",
    [
        Stateful,
        lambda opt: FlooredCycle(opt, 0.5, 20),
        counting,
        lambda opt: lr_scheduler.LambdaLR(opt, lambda n: 0.5 + opt.lr),
        lambda opt: lr_scheduler.LambdaLR(opt, ta.linspace(1, 0, 20).__getitem__),
    ],
    ids=["attribute", "momentum", "list", "rate", "tensor"],
)
def test_a_schedule_with_other_state_runs_eagerly(make):
    run, twin = Run(), Run()
    run.schedulers, twin.schedulers = [make(run.opt)], [make(twin.opt)]
    with pytest.warns(ta.CompileWarning):
        assert_same(run.history(ta.compile(run.step, backend="replay")), twin.history())


@pytest.mark.parametrize("base", ["StepLR", "OneCycleLR", "ReduceLROnPlateau"])
def test_a_subclass_is_guarded_like_its_base(base):
    arguments, change = {
        "StepLR": ((1, 0.5), {"gamma": 0.9}),
        "OneCycleLR": ((0.5, 20), {"_anneal_func_type": "linear"}),
        "ReduceLROnPlateau": (("max", 0.5, 0), {"factor": 0.9}),
    }[base]

    def history(wrap):
        run = Run()
        run.takes_metric = base == "ReduceLROnPlateau"
        run.schedulers = [type("Mine", (getattr(lr_scheduler, base),), {})(run.opt, *arguments)]
        step = wrap(run.step)
        rows = run.history(step, range(3))
        vars(run.schedulers[0]).update(change)
        return rows + run.history(step, range(3))

    assert_same(history(ta.compile(backend="replay")), history(lambda f: f))


def test_a_compiled_step_may_return_the_rate_and_give_its_loss_to_a_plateau(device):
    def history(wrap):
        run = Run("plateau of a maximum")

        @wrap
        def step():
            run.step((run.params[0] ** 2).sum() * -1)
            return run.schedulers[0].get_last_lr()

        return [step() for _ in range(6)]

    rates = history(ta.compile(backend="replay"))
    assert rates == history(lambda f: f) and rates[-1] != rates[0]
    assert type(rates[-1][0]) is float


@pytest.mark.parametrize(
    "wrap", [lambda f: f, ta.compile(backend="replay")], ids=["eager", "replay"]
)
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda opt: lr_scheduler.OneCycleLR(opt, 1, 4, anneal_strategy="linear"), "has 4 steps"),
        (lambda opt: lr_scheduler.LambdaLR(opt, lambda n: 1 - n / 4), "not negative"),
        (lambda opt: lr_scheduler.LambdaLR(opt, lambda n: 1 if n < 5 else math.nan), "got nan"),
    ],
)
def test_a_step_that_fails_changes_nothing(make, message, wrap):
    run = Run()
    run.schedulers = [make(run.opt)]
    advance = wrap(run.advance)
    for _ in range(4):
        advance()
    before = run.numbers()
    with pytest.raises(ValueError, match=message):
        advance()
    assert run.numbers() == before and run.opt.lr >= 0


@every_schedule
@pytest.mark.parametrize("order", ["optimizer first", "scheduler first", "built after loading"])
def test_a_saved_schedule_goes_on_bit_for_bit(name, order, tmp_path):
    run, resumed = Run(name), Run(None if order == "built after loading" else name)
    run.history(steps=range(5))
    ta.save([part.state_dict() for part in (run.opt, *run.schedulers)], tmp_path / "state")
    optimizer, *schedulers = ta.load(tmp_path / "state")
    if order != "scheduler first":
        resumed.opt.load_state_dict(optimizer)
    if order == "built after loading":
        resumed.schedulers = SCHEDULES[name](lr_scheduler, resumed.opt)
        resumed.takes_metric = run.takes_metric
    for scheduler, state in reversed(list(zip(resumed.schedulers, schedulers, strict=True))):
        assert not any(isinstance(leaf, ta.Tensor) for leaf in flatten(state)[0])
        scheduler.load_state_dict(state)
    if order == "scheduler first":
        resumed.opt.load_state_dict(optimizer)
    for param, value in zip(resumed.params, run.params):
        param.data = value
    assert resumed.history(steps=range(5, STEPS)) == run.history(steps=range(5, STEPS))


@every_schedule
def test_pytorchs_state_loads(name):
    ours, theirs = Run(name), Run(name, installed_torch())
    theirs.history(steps=range(5))
    for own, peer in zip((ours.opt, *ours.schedulers), (theirs.opt, *theirs.schedulers)):
        own.load_state_dict(peer.state_dict())
    for param, value in zip(ours.params, theirs.params):
        param.data = value.detach().numpy()
    assert_same(ours.history(steps=range(5, STEPS)), theirs.history(steps=range(5, STEPS)))


@pytest.mark.parametrize("kind", ["StepLR", "ExponentialLR", "LinearLR", "CosineAnnealingLR"])
def test_last_epoch_resumes_as_in_pytorch(kind):
    def history(library):
        run, argument = Run(library=library), 0.5 if kind[0] in "EL" else 9
        make = getattr(library.optim.lr_scheduler, kind)
        with pytest.raises(KeyError, match="initial_lr"):
            make(run.opt, argument, last_epoch=2)
        run.schedulers = [make(run.opt, argument)]
        run.history(steps=range(3))
        run.schedulers = [make(run.opt, argument, last_epoch=2)]
        return run.history()

    assert_same(history(ta), history(installed_torch()))


@pytest.mark.parametrize("name", ["cycle", "lambda", "sequence", "plateau"])
def test_loading_records_nothing_anew(name):
    run = Run(name)
    step = ta.compile(run.step, backend="replay")
    step(1.0)
    states = [(part, part.state_dict()) for part in (run.opt, *run.schedulers)]
    for _ in range(3):
        step(1.0)
        for part, state in states:
            part.load_state_dict(state)
    assert counts(step) == (1, 3, 0) and run.schedulers[0].last_epoch == 1


def test_a_failed_load_lists_every_fault_and_changes_nothing():
    run = Run("step")
    (scheduler,) = run.schedulers
    state = scheduler.state_dict()
    before = run.history()[-1]
    state.update(other=state.pop("gamma"), base_lrs=[1] * 3, last_epoch="x", _last_lr=[1, -1])
    with pytest.raises(ValueError) as raised:
        scheduler.load_state_dict(state)
    for fault in ("gamma is missing", "other is unex", "base_lrs has 3", "last_epoch", "_last_lr"):
        assert fault in str(raised.value)
    assert run.numbers() == before


def add_group(run):
    run.opt.add_param_group({"params": [ta.ones(1).requires_grad_()], "lr": 0.3})


def test_a_group_that_is_added_later_follows_a_sequence_on_replay():
    eager, compiled = Run("sequence"), Run("sequence")
    add_group(eager), add_group(compiled)
    step = ta.compile(compiled.step, backend="replay")
    assert_same(compiled.history(step, range(7))[1:], eager.history(steps=range(7))[1:])
    assert compiled.opt.param_groups[2]["lr"] != 0.3


@pytest.mark.parametrize("name", ["step", "cosine"])
def test_a_run_that_has_gained_a_group_resumes(name):
    first, second = Run(name), Run(name)
    add_group(first), add_group(second)
    first.advance()
    second.schedulers[0].load_state_dict(first.schedulers[0].state_dict())
    assert second.history() == first.history()
    with pytest.raises(ValueError, match="2 groups"):
        Run(name).schedulers[0].load_state_dict(first.schedulers[0].state_dict())


def test_a_cycle_refuses_a_group_that_is_added_later():
    run = Run("cycle")
    add_group(run)
    before = run.numbers()
    with pytest.raises(ValueError, match="Add all groups before"):
        run.advance()
    assert run.numbers() == before


class Decay:
    factor = 1.0

    def __call__(self, epoch):
        return self.factor**epoch


def test_a_callable_objects_attributes_are_saved():
    first, second = (lr_scheduler.LambdaLR(Run().opt, Decay()) for _ in range(2))
    first.lr_lambdas[0].factor = 0.5
    second.load_state_dict(first.state_dict())
    second.step()
    assert second.get_last_lr() == [0.05, 0.025]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("name", ["cycle", "sequence", "plateau"])
def test_a_clone_goes_on_by_itself(name, clone, device):
    run = Run(name)
    run.history(steps=range(2))
    assert clone(run).history(steps=range(2, 7)) == run.history(steps=range(2, 7))


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["cycle", "lambda", "cosine"])
def test_a_schedule_reads_nothing_from_the_device(name, emulated_cuda, monkeypatch):
    with ta.device("cuda"), monkeypatch.context() as patch:
        run = Run(name)
        run.descend()
        backend = run.params[0]._backend
        for method in ("to_host", "from_host"):
            patch.setattr(backend, method, lambda array: pytest.fail("a copy was made"))
        run.advance()
        run.opt.lr /= 2
        run.opt.step()
    (rate,) = run.opt.param_groups[0]._on(backend, ("lr",))
    assert (str(rate.device), rate.item()) == ("cuda:0", run.opt.lr)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda m, o: m.StepLR("opt", 1), TypeError),
        (lambda m, o: m.StepLR(o, 0), ValueError),
        (lambda m, o: m.StepLR(o, 2).step(3), NotImplementedError),
        (lambda m, o: m.ExponentialLR(o, -1), ValueError),
        (lambda m, o: m.LinearLR(o, 0), ValueError),
        (lambda m, o: m.CosineAnnealingLR(o, 0), ValueError),
        (lambda m, o: m.LambdaLR(o, 0.5), TypeError),
        (lambda m, o: m.LambdaLR(o, [abs]), ValueError),
        (lambda m, o: m.OneCycleLR(o, 1), ValueError),
        (lambda m, o: m.OneCycleLR(o, -1, 9), ValueError),
        (lambda m, o: m.OneCycleLR(o, 1, 9, max_momentum=1), ValueError),
        (lambda m, o: m.OneCycleLR(o, 1, 9, anneal_strategy="step"), ValueError),
        (lambda m, o: m.OneCycleLR(optim.LBFGS([ta.ones(1)]), 1, 9), ValueError),
        (lambda m, o: m.ReduceLROnPlateau(o, "up"), ValueError),
        (lambda m, o: m.ReduceLROnPlateau(o, factor=1), ValueError),
        (lambda m, o: m.ReduceLROnPlateau(o).step([1, 2]), TypeError),
        (lambda m, o: m.SequentialLR(o, [m.StepLR(o, 1)], [2]), ValueError),
        (lambda m, o: m.SequentialLR(o, [m.StepLR(Run().opt, 1)], []), ValueError),
        (lambda m, o: m.SequentialLR(o, [m.ReduceLROnPlateau(o)], []), TypeError),
        (lambda m, o: m.LRScheduler(o), NotImplementedError),
    ],
)
def test_bad_arguments_leave_the_rates_alone(make, error):
    run = Run()
    before = run.numbers()
    with pytest.raises(error, match=r"LR|lr|betas"):
        make(lr_scheduler, run.opt)
    assert run.numbers() == before
