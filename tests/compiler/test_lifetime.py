"""How many plans are kept and for how long; threads, forks, pickles, copies and interruptions."""

import copy
import gc
import os
import pickle
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorad as ta
from tensorad import nn
from tensorad._compiler import families
from tensorad._compiler.variable import Variable
from tensorad._core.handle import Handle
from tensorad._core.node import Node
from tests.compiler.support import assert_all_close, batches, counts, state_of, trainer

compile = ta.compile(backend="replay")


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def scaler():
    class Scaler:
        def __init__(self, k):
            self.k = ta.tensor(float(k))

        @compile
        def apply(self, x):
            return x * self.k

    return Scaler


def test_each_instance_has_its_own_allowance():
    kind = scaler()
    many = [kind(k) for k in range(20)]
    for x in (1.0, 2.0, 3.0):
        assert [each.apply(x).item() for each in many] == [k * x for k in range(20)]
    assert counts(kind.apply) == (20, 40, 0)


def test_plans_go_with_their_instance(no_collector):
    kind = scaler()
    for k in range(20):  # a new instance often takes the address of the last
        instance = kind(k)
        assert [instance.apply(2.0).item() for _ in range(3)] == [2 * k] * 3
        watchers = [weakref.ref(instance), weakref.ref(instance.k)]
        del instance
        assert [watcher() for watcher in watchers] == [None, None]
    assert (counts(kind.apply), kind.apply._plans) == ((20, 40, 0), {})


def test_instances_that_refer_to_themselves_are_let_go_in_turn(monkeypatch):
    monkeypatch.setattr(families, "MOST_FAMILIES", 3)
    kind, watchers = scaler(), []
    steady = kind(-1)
    for k in range(10):
        instance = kind(k)
        instance.itself = instance
        watchers.append(weakref.ref(instance))
        assert [each.apply(2.0).item() for each in (instance, steady) * 2] == [2 * k, -2] * 2
    gc.collect()
    # The last two still have plans, and whether a plan keeps one alive depends on the interpreter.
    assert [watcher() for watcher in watchers[:8]] == [None] * 8
    assert counts(kind.apply) == (11, 29, 0)


@pytest.mark.parametrize("kept", [False, True])
def test_objects_that_are_used_once_stop_being_recorded(kept, monkeypatch):
    monkeypatch.setattr(families, "MOST_FAMILIES", 8)
    kind, instances = scaler(), []
    with pytest.warns(ta.CompileWarning, match="new objects") as caught:
        for k in range(20):
            instances = [*instances, kind(k)] if kept else [kind(k)]
            assert instances[-1].apply(2.0).item() == 2 * k
    assert (len(caught), counts(kind.apply)) == (1, (8, 0, 12))


def test_dropping_a_compiled_function_frees_its_memory(backend, poisoned_pool, no_collector):
    w = ta.ones((50, 50)).requires_grad_()
    before = ta.memory.stats().bytes_in_use
    f = ta.compile(lambda x: ta.tanh(ta.tanh(x @ w) @ w).sum(), backend=backend)
    for _ in range(3):
        f(np.ones((50, 50))).backward()
    w.grad = None
    assert ta.memory.stats().bytes_in_use > before
    del f
    assert ta.memory.stats().bytes_in_use == before


def test_neither_a_plan_nor_a_result_keeps_the_recorded_tape():
    w = ta.tensor(1.0, requires_grad=True)

    def f(x):
        unused = x * 1
        for _ in range(500):
            unused = unused * 1
        return ta.sin(w * unused)

    def nodes():
        gc.collect()
        return sum(type(each) is Node for each in gc.get_objects())

    before, compiled = nodes(), compile(f)
    result = compiled(ta.ones(()))
    assert nodes() - before < 100
    assert result.item() == np.sin(1)


def in_threads(work, count=4):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda number: (barrier.wait(), work(number))[1], range(count)))


def test_threads_that_start_together_record_once(backend, eager_switching):
    w = ta.arange(3.0)
    f = ta.compile(lambda x: (w * x).sum(), backend=backend)
    results = in_threads(lambda number: [f(float(number)).item() for _ in range(20)])
    assert results == [[3 * number] * 20 for number in range(4)]
    assert counts(f) == (1, 79, 0)


def test_threads_lose_no_update_and_share_no_draw(backend, eager_switching):
    total = ta.zeros(20_000)

    def add():
        total[...] += 1
        return ta.random.normal()

    first, second = (ta.compile(add, backend=backend) for _ in range(2))
    draws = [first().item(), second().item()]
    for part in in_threads(lambda n: [(first, second)[n % 2]().item() for _ in range(100)]):
        draws += part
    assert set(total.tolist()) == {402}
    assert len(set(draws)) == 402


def test_threads_add_up_their_gradients_through_one_compiled_model(backend, eager_switching):
    w = ta.tensor([0.5, 1.0], requires_grad=True)
    f = ta.compile(lambda x: ta.sin(w * x).sum(), backend=backend)
    in_threads(lambda number: [f(float(number)).backward() for _ in range(25)])
    expected = sum(25 * k * np.cos(w.numpy() * k) for k in range(4))
    np.testing.assert_allclose(w.grad.numpy(), expected)


def test_a_write_by_another_thread_spoils_only_that_recording(monkeypatch):
    w = ta.ones(())

    def meanwhile(_):
        w[...] = 5

    def f(x):
        y = x * w
        sys.stdout.flush()
        return y + w

    compiled = compile(f)
    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "flush", lambda: in_threads(meanwhile, 1))
        assert compiled(ta.ones(())).item() == 6
    assert [compiled(ta.ones(())).item() for _ in range(2)] == [10, 10]
    assert counts(compiled) == (1, 1, 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_replays_and_records_whatever_the_other_threads_held(backend):
    total = ta.zeros(1)

    @ta.compile(backend=backend)
    def add(x):
        total[...] += x.sum()

    add(ta.ones(1))
    ((plan,),) = add._plans.values()
    held, forked = threading.Event(), threading.Event()

    def hold():
        with plan.locks[0].current, add._recording.current:
            held.set()
            forked.wait()

    (thread := threading.Thread(target=hold)).start()
    held.wait()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            for size in (1, 2, 2):
                add(ta.ones(size))
            os._exit(0 if (total.item(), counts(add)) == (6, (2, 2, 0)) else 1)
        finally:
            os._exit(2)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
    assert total.item() == 1


@compile
def decorated(x):
    return x * 2


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = compile(nn.Linear(2, 1))
        self.twice = compile(self.doubled)

    @compile
    def forward(self, x):
        return self.layer(x)

    def doubled(self, x):
        return 2 * self.layer(x)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_copies_of_compiled_functions_methods_and_layers(duplicate):
    assert duplicate(decorated) is decorated
    model, x = Network(), np.ones(2, "f")
    expected = [model.layer.weight.numpy() @ x + model.layer.bias.numpy()] * 3
    for _ in range(3):
        model(x), model.twice(x)
    other, method = duplicate(model), duplicate(model.forward)
    model.layer.bias.data += 1
    for _ in range(3):
        assert_all_close(
            [other(x).numpy(), method(x).numpy(), other.twice(x).numpy() / 2], expected
        )
    assert counts(other.twice) == (1, 2, 0)


@pytest.mark.parametrize("kind", [np.asarray, ta.tensor])
def test_ctrl_c_while_recording_leaves_everything_as_it_was(kind, monkeypatch):
    (*eager, eager_step), (model, opt, inner) = trainer(), trainer()
    step = compile(lambda x, y: (model.train(), inner(x, y))[1])
    (x, y), rebind, calls = map(kind, batches(1)[0]), Handle._rebind, iter(range(5))
    model.eval()

    def interrupted(tensor, value):
        if next(calls, None) is None:  # in the middle of the optimizer's updates
            raise KeyboardInterrupt
        rebind(tensor, value)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Handle, "_rebind", interrupted)
        step(x, y)
    assert not model.training
    assert_all_close(state_of(model, opt), state_of(*eager))
    for _ in range(3):
        step(x, y), eager_step(x, y)
    assert_all_close(state_of(model, opt), state_of(*eager))
    assert counts(step) == (2, 1, 0)


@pytest.mark.parametrize("kind", [np.array, ta.tensor])
def test_an_error_while_recording_leaves_what_eager_code_leaves(kind):
    def run(wrap):
        total, x, w = ta.zeros(1), kind([1.0]), ta.tensor(1.0, requires_grad=True)

        @wrap
        def f(x, y):
            total[...] += 1
            x += 1
            raise LookupError("mine")

        for _ in range(10):
            with pytest.raises(LookupError, match="mine"):
                f(x, y := w * 2)
            y.backward()
        return total.item(), x.item(), w.grad.item(), total._marks

    assert run(compile) == run(lambda f: f)


@pytest.mark.parametrize("replays", [0, 1], ids=["first replay", "later replay"])
def test_ctrl_c_among_a_replays_assignments_completes_them(replays, monkeypatch):
    params, assign, countdown = [ta.zeros(()), ta.zeros(())], Variable.set, []

    def interrupted(variable, value):
        if countdown and countdown.pop():
            raise KeyboardInterrupt
        assign(variable, value)

    @compile
    def step():
        params[0], params[1] = params[0] + 1, params[1] + 1

    monkeypatch.setattr(Variable, "set", interrupted)
    for _ in range(2 + replays):
        step()
    countdown += [True, False]
    with pytest.raises(KeyboardInterrupt):
        step()
    assert [p.item() for p in params] == [3 + replays] * 2


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_a_signal_during_native_replays_leaves_whole_steps(c_compiler):
    state = [ta.zeros(5000) for _ in range(8)]

    @ta.compile(backend="native")
    def step():
        for tensor in state:
            tensor += 1

    step()
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for number in range(40):
            with pytest.raises(KeyboardInterrupt):
                # It repeats, as Python drops an exception raised in a callback of the collector.
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + number * 1e-5, 1)
                while True:
                    step()
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert len(np.unique(ta.stack(state).numpy())) == 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    last = state[0][0].item()
    in_threads(lambda _: step(), 1)  # no lock was left held
    assert (state[-1][0].item(), step.stats.recordings) == (last + 1, 1)
