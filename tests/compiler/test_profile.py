"""`ta.profile`. A clock that only the tests move stands in for the real one."""

import re
import signal
import threading
from collections import Counter

import numpy as np
import pytest

import tensorad as ta
from tensorad._backend.cpu import CPU
from tensorad._compiler import profiling, replay
from tensorad._core.op import Op
from tests.compiler.support import batches, counts, state_of, trainer

X = np.linspace(0.5, 2, 12).reshape(3, 4)


def table(p, kind="op"):
    return {row.name: (row.calls, row.bytes) for row in p.rows if row.kind == kind}


class Wait(Op):
    """Copies its operand, which takes 2 s on its clock; its rule takes 5 s and runs it again."""

    differentiable = True

    def __init__(self):
        self.name, self.now = "wait", 0.0

    def infer(self, x):
        return x.shape, x.dtype

    def compute(self, backend, out, x):
        self.now += 2
        out[...] = x

    def pullback(self, node, g, inputs, saved):
        self.now += 5
        return [self(g)]


@pytest.fixture
def wait(monkeypatch):
    op = Wait()
    monkeypatch.setattr(profiling, "perf_counter", lambda: op.now)
    return op


def test_eager_ops_and_their_rules_are_counted_with_their_bytes(device):
    x = ta.tensor(X, requires_grad=True)
    with ta.profile() as p:
        y = ta.tanh(ta.tanh(x))
        y[0] = y[1]
        (y @ x.T).sum().backward()
    ops, rules = table(p), table(p, "backward")
    assert ops["tanh"] == rules["tanh"] == (2, 2 * X.nbytes)
    assert (ops["matmul"], rules["matmul"]) == ((1, (X @ X.T).nbytes), (1, 2 * X.nbytes))
    assert ops["view"][1] == 0
    assert ops["put_view"] == (2, 2 * X[0].nbytes)  # once more to clear that row's cotangent


def test_the_profile_sees_every_op_that_a_tape_does():
    def f(x, i):
        q, _ = ta.linalg.qr(ta.sort(x)[i].T.astype(ta.float32))
        return ta.concat([q, q]).cumsum(0).max() + ta.fft.rfft(x).real.mean()

    x, i = ta.tensor(X), ta.tensor([0, 2])
    with ta.profile() as p:
        f(x, i)
    calls = {name: count for name, (count, _) in table(p).items()}
    recorded = Counter(node.op.name for node in ta.record(f, x, i))
    del calls["copy"], recorded["copy"]  # a tape spells promotions out
    assert calls == recorded


def test_no_time_is_lost_or_counted_twice(wait):
    x = ta.tensor(X, requires_grad=True)
    with ta.profile() as p:
        wait(wait(x)).sum().backward()
        wait.now += 1
    assert [(row.kind, row.seconds) for row in p.rows if row.seconds] == [
        ("backward", 14),
        ("op", 4),
    ]
    assert (p.seconds, p.compile_seconds) == (19, 0)
    assert re.search(r"14000\.000 +73\.7% +2 +192 +backward wait\n", str(p))
    assert re.search(r" 1000\.000 +5\.3% +other", str(p))


def test_compile_time_is_apart_from_the_kernels(backend, wait):
    f = ta.compile(lambda x: wait(x + 1) * 2, backend=backend)
    with ta.profile() as p:
        results = [f(X) for _ in range(4)]
    np.testing.assert_array_equal(results[-1].numpy(), (X + 1) * 2)
    assert counts(f) == (1, 3, 0)
    # The first call runs the function and then its plan, and both count as compiling.
    assert (p.compile_seconds, p.rows[0].seconds, p.seconds) == (4, 6, 10)
    assert p.rows[0].name == "numpy: wait -> float64[3, 4]"
    assert [(row.kind, row.calls, row.bytes) for row in p.rows] == [("kernel", 3, 3 * X.nbytes)] * 3
    assert str(p).endswith("6000.000 ms running, and 4000.000 ms compiling")


def test_a_kernel_has_the_name_that_it_has_in_the_source(c_compiler):
    f = ta.compile(lambda x: ta.exp(x @ x.T) + 1)
    f(X), f(X), f(X)  # so that the fastest path is ready before the profile starts
    with ta.profile() as p:
        f(X)
    kernels = {row.name.split()[1]: row.name.partition(":")[0] for row in p.rows}
    bodies = dict(re.findall(r"\b(k\d+)\((.*?)\n}", f.source(X), re.DOTALL))
    assert "ta_matmul" in bodies[kernels["matmul"]]
    assert "ta_exp" in bodies[kernels["exp"]]
    assert (len(p.rows), p.compile_seconds) == (2, 0)


@pytest.mark.parametrize("how", ["eager", "native", "replay"])
def test_a_profile_changes_no_bit_of_training(how, request):
    if how == "native":
        request.getfixturevalue("c_compiler")
    (*plain, plain_step), (*ours, step) = trainer(), trainer()
    if how != "eager":
        plain_step, step = ta.compile(plain_step, how), ta.compile(step, how)
    for x, y in batches(4):
        with ta.profile():
            loss = step(x, y)
        assert loss.item() == plain_step(x, y).item()
    np.testing.assert_equal(state_of(*ours), state_of(*plain))
    assert how == "eager" or counts(step) == (1, 3, 0)


def test_a_guard_still_misses_under_a_profile(backend):
    f = ta.compile(lambda x: x * x if x > 0 else -4 * x, backend=backend)
    with ta.profile():
        assert [f(ta.tensor(x)).item() for x in (3.0, -2.0, 5.0, -1.0)] == [9, 8, 25, 4]
    assert counts(f) == (2, 2, 0)


def test_a_profile_sees_only_its_own_thread(backend):
    f = ta.compile(ta.tanh, backend=backend)
    f(X)
    theirs = ta.profile()

    def other():
        ta.cos(f(X))
        with theirs:
            ta.exp(X)

    with ta.profile() as ours:
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        ta.sin(X)
    assert [[row.name for row in p.rows] for p in (ours, theirs)] == [["sin"], ["exp"]]


def test_profiles_nest_and_resume():
    with ta.profile() as outer:
        ta.sin(X)
        with ta.profile() as inner, pytest.raises(RuntimeError, match="already running"):
            ta.cos(X)
            outer.__enter__()
        ta.sin(X)
    ta.cos(X)
    with inner:
        ta.cos(X)
    assert table(outer) == {"sin": (2, 2 * X.nbytes), "cos": (1, X.nbytes)}
    assert table(inner) == {"cos": (2, 2 * X.nbytes)}


def test_nothing_of_a_profile_is_left_even_after_an_error():
    def methods():
        return [dict(vars(kind)) for kind in (Op, *Op.__subclasses__())]

    before = methods()
    with pytest.raises(KeyError), ta.profile() as p:
        assert methods() != before
        with pytest.raises(ValueError, match="broadcast"):
            ta.add(X, X.T)
        ta.sin(X)
        raise KeyError
    assert methods() == before
    assert table(p) == {"add": (1, 0), "sin": (1, X.nbytes)}


def interrupted_states(prepare, interrupt, monkeypatch):
    """Return the state after a step that `interrupt` broke into, and after a whole one."""
    states = []
    for interrupts in (True, False):
        model, _, step = trainer()
        x, y = batches(1)[0]
        step = prepare(step, x, y)
        step(x, y)
        if interrupts:
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                interrupt(patch, next(iter(model.parameters())))
                step(x, y)
        else:
            step(x, y)
        states.append([param.numpy() for param in model.parameters()])
    return states


def test_ctrl_c_under_a_profile_waits_for_the_step_to_end(backend, monkeypatch):
    def interrupt(patch, param):
        old = param.numpy()

        def measure(*args):
            if not np.array_equal(param._array, old):
                signal.raise_signal(signal.SIGINT)
            return profiling.measure(*args)

        patch.setattr(replay, "measure", measure)

    with ta.profile():
        states = interrupted_states(lambda f, *_: ta.compile(f, backend), interrupt, monkeypatch)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    np.testing.assert_equal(*states)


@pytest.mark.parametrize("prepare", [ta.record, lambda f, *args: ta.compile(f, "replay")])
def test_ctrl_c_between_two_writes_of_state_lets_the_rest_follow(prepare, monkeypatch):
    def interrupt(patch, param):
        def copyto(target, *args, real=CPU.xp.copyto, **kwargs):
            real(target, *args, **kwargs)
            if np.shares_memory(target, param._array):
                patch.undo()
                raise KeyboardInterrupt

        patch.setattr(CPU.xp, "copyto", copyto)

    np.testing.assert_equal(*interrupted_states(prepare, interrupt, monkeypatch))
