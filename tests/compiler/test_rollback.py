"""Undoing a refused recording takes back what the function did, and nothing that others did."""

import collections
import heapq
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorad as ta
from tensorad._compiler.recorder import Recorder
from tests.compiler.support import counts

pytestmark = pytest.mark.filterwarnings("ignore::tensorad.CompileWarning")


@pytest.fixture
def meanwhile(monkeypatch):
    """Have another thread act once, in the middle of the first call that reaches `ta.hidden`."""
    actions = []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        hidden = types.SimpleNamespace(run=lambda: actions and pool.submit(actions.pop()).result())
        monkeypatch.setattr(ta, "hidden", hidden, raising=False)  # guards do not look into `ta`
        yield actions.append


def test_another_threads_writes_survive(meanwhile):
    flags, nested, batches, buffer = {"stop": False}, {"a": {"b": 1}}, [0], np.ones(1)
    held, w, own, calls = types.SimpleNamespace(k=1), ta.ones(1), ta.zeros(1), []

    def f(x):
        y = w * x * len(batches) * (not flags["stop"]) * held.k * nested["a"]["b"] * buffer
        ta.hidden.run()
        own[...] += 1
        calls.append(None)
        return y

    def other():
        flags["stop"], nested["a"]["b"], held.k, held.late, buffer[0] = True, 2, 3, 4, 5
        batches.append(1)
        w[...] += 10

    meanwhile(other)
    ta.compile(f)(np.ones(1))
    assert (flags, nested, batches) == ({"stop": True}, {"a": {"b": 2}}, [0, 1])
    assert (held.k, held.late, buffer[0], w.item()) == (3, 4, 5, 11)
    assert (own.item(), calls) == (1, [None])


def test_another_threads_draws_are_neither_undone_nor_blamed(meanwhile):
    np.random.seed(0)  # noqa: NPY002
    drawn = []

    @ta.compile(backend="replay")
    def f(x):
        ta.hidden.run()
        return np.sin(x) + ta.random.normal()

    meanwhile(lambda: drawn.append(np.random.rand()))  # noqa: NPY002
    for _ in range(2):
        f(np.ones(1))
    assert [*drawn, np.random.rand()] == list(np.random.RandomState(0).rand(2))  # noqa: NPY002
    assert counts(f) == (1, 1, 0)


def test_the_functions_own_draws_are_seen_beside_other_threads(meanwhile):
    assert threading.active_count() > 1
    np.random.seed(0)  # noqa: NPY002
    f = ta.compile(lambda x: x * np.random.rand())  # noqa: NPY002
    assert [f(1.0) for _ in range(3)] == list(np.random.RandomState(0).rand(3))


def test_every_way_to_change_state_takes_effect_once():
    heap, rows, left, right = [], {"a": []}, [[]], [[]]
    grid, tally, late = np.zeros((2, 1)), collections.defaultdict(list), ta.zeros(1)

    @ta.compile
    def f(x):
        heapq.heappush(heap, 1)
        rows["a"].append(1)
        for row in left + right:
            row.append(1)
        view = grid[0]
        view += 1
        tally[len(tally)]
        x.item()
        late[...] += 1
        return x

    f(np.ones(1))
    assert (heap, rows, left, right) == ([1], {"a": [1]}, [[1]], [[1]])
    assert (grid[0, 0], len(tally), late.item()) == (1, 1, 1)


def test_a_new_attribute_of_a_class_or_module_is_changed_once():
    module = types.ModuleType("counted")

    class Base:
        calls = 0

    class Counted(Base):
        @ta.compile
        def f(self, x):
            type(self).calls += 1
            module.calls = getattr(module, "calls", 0) + 1
            return x * 2

    Counted().f(np.ones(1))
    assert (Counted.calls, module.calls) == (1, 1)


def test_a_write_that_is_interrupted_before_it_is_marked_is_undone(monkeypatch):
    w = ta.zeros(2)
    f = ta.compile(lambda: w.__setitem__(0, 1))
    read = Recorder.read

    def interrupted(self, op, *rest):
        if op.overwrites:
            raise KeyboardInterrupt
        read(self, op, *rest)

    monkeypatch.setattr(Recorder, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        f()
    assert w.tolist() == [0, 0]
