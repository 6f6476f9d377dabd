"""Variables that are given new tensors, and switches that a step sets: both replay."""

import collections
import sys
import threading
import types

import numpy as np
import pytest

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn
from tests.compiler.support import assert_all_close, batches, counts, state_of, trainer

compile = ta.compile(backend="replay")
STEPS = 12  # more than max_recordings
State = collections.namedtuple("State", "position speed")


def in_a_module(source, **members):
    module = types.ModuleType("script")
    vars(module).update(members, ta=ta)
    exec(source, vars(module))
    return module


def test_a_global_tensor_rebound_between_calls_is_an_input(backend):
    script = in_a_module("def loss(x): return ((w - x) ** 2).sum()", w=ta.zeros(2))
    slope, x = ta.compile(ta.grad(script.loss), backend=backend), np.array([1.0, 2.0])
    for _ in range(STEPS):
        script.w = script.w + 0.25 * slope(x)
    np.testing.assert_allclose(script.w.numpy(), x * (1 - 0.5**STEPS))
    assert counts(slope) == (2, STEPS - 2, 0)


def test_a_global_tensor_rebound_by_the_step_is_an_output(backend):
    source = "def step(x):\n global w\n old, w = w, w + (x - w) / 2\n return old"
    script, x = in_a_module(source, w=ta.zeros(2)), ta.tensor([1.0, 2.0])
    step = ta.compile(script.step, backend=backend)
    olds = [step(x) for _ in range(STEPS)]
    for number, w in enumerate([*olds, script.w]):
        np.testing.assert_allclose(w.numpy(), x.numpy() * (1 - 0.5**number))
    assert counts(step) == (1, STEPS - 2, 1)


def closure(wrap):
    total = ta.zeros(2)

    @wrap
    def f(x):
        nonlocal total
        total = total * 0.5 + x
        return total.sum()

    return f, lambda: total


def attribute_that_starts_as_none(wrap):
    class Smooth(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = None

        def forward(self, x):
            self.mean = x if self.mean is None else (self.mean + x) / 2
            return x - self.mean

    model = Smooth()
    return wrap(model), lambda: model.mean


def items(wrap):
    params, moments = [ta.ones(2), ta.ones(2)], {"v": ta.zeros(2)}

    @wrap
    def f(x):
        moments["v"] = 0.9 * moments["v"] + x
        params[0], params[1] = params[1], params[0] - moments["v"]
        return params[1][:1]

    return f, lambda: ta.stack([*params, moments["v"]])


def whole_containers(wrap):
    held = types.SimpleNamespace(state=State(ta.ones(2), ta.zeros(2)), params=[ta.ones(2)])

    @wrap
    def f(x):
        position, speed = held.state
        held.state = State(position + speed, speed - position * held.params[0])
        held.params = [p + x for p in held.params]
        return speed

    return f, lambda: ta.stack([*held.state, *held.params])


def a_new_leaf_each_step(wrap):
    w = ta.tensor([1.0, 2.0], requires_grad=True)

    @wrap
    def f(x):
        nonlocal w
        loss = ((w - x) ** 2).sum()
        loss.backward()
        w = (w - 0.1 * w.grad).detach().requires_grad_()
        return loss

    return f, lambda: w


def a_hidden_state_that_carries_its_graph(wrap):
    w, held = ta.tensor([0.5, -0.5], requires_grad=True), types.SimpleNamespace(h=ta.zeros(2))

    @wrap
    def f(x):
        held.h = ta.tanh(held.h * w + x / 10)
        return held.h

    return f, lambda: (held.h.sum().backward(), w.grad)[1]


def a_slice_chosen_outside(wrap):
    data, held = ta.arange(2.0 * STEPS), types.SimpleNamespace()
    starts, inner = iter(range(0, 2 * STEPS, 2)), wrap(lambda x: held.batch * x)

    def f(x):
        held.batch = data[(start := next(starts)) : start + 2]
        return inner(x)

    return f, lambda: held.batch


def a_result_of_a_graph_computed_outside(wrap):
    w, held = ta.tensor([0.5, -0.5], requires_grad=True), {}
    inner = wrap(lambda x: (held["code"] * x).sum())

    def f(x):
        held["code"] = ta.sin(w * x)
        (y := inner(x)).backward()
        return y

    return f, lambda: w.grad


@pytest.mark.parametrize("check", [False, True], ids=["plain", "checked"])
@pytest.mark.parametrize(
    "case",
    [
        closure, attribute_that_starts_as_none, items, whole_containers, a_new_leaf_each_step,
        a_hidden_state_that_carries_its_graph, a_slice_chosen_outside,
        a_result_of_a_graph_computed_outside,
    ],
    ids=lambda case: case.__name__,
)  # fmt: skip
def test_rebound_tensors_replay_as_eager(case, check):
    def run(wrap):
        f, state = case(wrap)
        results = [f(ta.tensor([k, -2.0 * k])) for k in range(STEPS)]
        return [t.numpy() for t in (*results, state())]

    made = []
    ours = run(lambda f: made.append(ta.compile(f, "replay", check)) or made[0])
    assert_all_close(ours, run(lambda f: f))
    assert made[0].stats.replays >= STEPS - 4


def test_a_followed_variable_may_become_anything():
    held = types.SimpleNamespace(k=None)
    f, x = ta.compile(lambda x: x * held.k, "replay", max_recordings=12), ta.full(1, 3.0)
    values = [ta.full(1, 2.0), ta.full(1, 4.0), x, 5, 6.0, np.full(1, 7.0), ta.ones(2), 8.0]
    for held.k in values:
        kept = held.k
        assert [f(x).tolist() for _ in range(3)] == [(x * kept).tolist()] * 3
        assert held.k is kept
    del held.k
    with pytest.raises(AttributeError):
        f(x)


def test_a_miss_or_an_error_assigns_nothing(backend):
    held, table = types.SimpleNamespace(total=ta.zeros(1)), ta.arange(3.0)

    @ta.compile(backend=backend)
    def f(index):
        held.total = held.total + table[index]

    for index in (1, 2, 1, 2):
        f(ta.tensor([index]))
    before = held.total
    with pytest.raises(IndexError):
        f(ta.tensor([3]))
    assert (held.total is before, before.item(), f.stats.replays) == (True, 6, 2)
    f.source(ta.tensor([1]))
    assert held.total is before


class Noise(nn.Module):
    def forward(self, x):
        return x * (ta.random.uniform(size=x.shape, dtype=x.dtype) > 0.3) if self.training else x


@pytest.mark.parametrize("check", [False, True], ids=["plain", "checked"])
def test_train_and_eval_inside_the_steps(check):
    def train(wrap):
        model, opt, inner = trainer(activation=Noise)
        log = []

        @wrap
        def step(x, y):
            model.train()
            return inner(x, y)

        @wrap
        @ta.no_grad()
        def validate(x, y):
            model.eval()
            return F.cross_entropy(model(x), y)

        for batch in batches(STEPS):
            for f in (step, step, validate):
                log += [f(*batch).item(), *[module.training for module in model.modules()]]
        return [log, *state_of(model, opt)], step, validate

    ours, step, validate = train(ta.compile(backend="replay", check=check))
    assert_all_close(ours, train(lambda f: f)[0])
    assert (counts(step), counts(validate)) == ((2, 2 * STEPS - 2, 0), (1, STEPS - 1, 0))


def test_switches_of_every_kind_are_set_by_a_replay():
    script = in_a_module(
        "def f(x):\n global odd\n odd = not odd\n state['phase'] = 'up' if x > 0 else 'down'\n"
        " return x * odd",
        odd=False,
        state={"phase": None},
    )
    f = compile(script.f)
    for number, x in enumerate([1.0, -1.0] * 4, 1):
        assert f(ta.tensor(x)).item() == x * (number % 2)
        assert (script.odd, script.state["phase"]) == (number % 2 == 1, "up" if x > 0 else "down")
    assert counts(f) == (3, 5, 0)


def test_a_switch_that_another_thread_sets_while_recording_is_not_replayed(monkeypatch):
    held = types.SimpleNamespace(stop=False)

    def meanwhile():
        thread = threading.Thread(target=setattr, args=(held, "stop", True))
        thread.start()
        thread.join()

    f = compile(lambda x: (x * (not held.stop), sys.stdout.flush())[0])
    monkeypatch.setattr(sys, "stdout", types.SimpleNamespace(flush=meanwhile))
    f(ta.ones(()))
    monkeypatch.undo()
    held.stop = False
    assert [f(ta.ones(())).item() for _ in range(3)] == [1, 1, 1]
    assert not held.stop
