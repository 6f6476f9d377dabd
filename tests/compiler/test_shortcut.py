"""The written-out form of a replay: which calls it serves, and that it hides no change."""

import collections
import dataclasses
import tracemalloc

import numpy as np
import pytest

import tensorad as ta
from tensorad._compiler.function import Compiled
from tests.compiler.support import counts

pytestmark = pytest.mark.filterwarnings("ignore::tensorad.CompileWarning")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    value: object
    power: int = 2


def warmed(f, *args, backend="replay", **kwargs):
    compiled = ta.compile(f, backend=backend)
    for _ in range(2):
        compiled(*args, **kwargs)
    return compiled


def test_gradients_go_straight_into_the_callers_arrays(c_compiler, monkeypatch):
    a, b, ga, gb = np.random.default_rng(0).normal(size=(4, 100, 100))
    g = warmed(ta.grad(lambda a, b: (a @ b).sum(), (0, 1)), a, b, out=(ga, gb), backend="native")
    monkeypatch.delattr(Compiled, "_dispatch")
    a += 1
    tracemalloc.start()
    result = g(a, b, out=(ga, gb))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < ga.nbytes / 10
    assert (result[0] is ga, result[1] is gb) == (True, True)
    np.testing.assert_allclose(ga, np.ones((100, 100)) @ b.T)
    np.testing.assert_allclose(gb, a.T @ np.ones((100, 100)))


def test_a_miss_leaves_the_callers_array_alone(backend):
    table = ta.arange(3.0)

    def f(index, *, out):
        value = table[index]
        out += value
        return table[index + 1]

    out = np.zeros(1)
    compiled = warmed(f, np.array([1]), out=out, backend=backend)
    with pytest.raises(IndexError):
        compiled(np.array([2]), out=out)
    assert out.tolist() == [1 + 1 + 2]  # the failing call adds once, as it does eagerly


def test_nested_and_keyword_arguments_and_each_branch_are_served(backend, monkeypatch):
    @ta.compile(backend=backend)
    def f(pair, many, *, box, name):
        pair.left[...] += 1
        total = pair.left[0] + pair.right["r"] * sum(many) + box.value**box.power
        return {name: Pair(total if total > 0 else -total, [pair.left[:1], box.value * 2])}

    def call(f, k):
        many = [np.array(k + at) for at in range(6)]
        pair = Pair(ta.full(2, k), {"r": np.float64(k)})
        return repr((f(pair, many, box=Box(k / 2), name="".join("ab")), pair))

    for k in (1.0, -1.0) * 2:
        call(f, k)
    monkeypatch.delattr(Compiled, "_dispatch")
    for k in (2.0, -2.0, -1.5, 3.0):
        assert call(f, k) == call(f.__wrapped__, k)
    assert counts(f) == (2, 6, 0)


def with_extra(box):
    box.extra = 100
    return box


def describe(*args, **kwargs):
    (tree,) = args
    parts = list(tree.values() if isinstance(tree, dict) else tree)
    scale = getattr(kwargs["box"], "extra", 1) * (kwargs["flag"] is True or 3)
    return type(tree).__name__, list(kwargs), parts[0] * 2 + parts[-1] * scale * kwargs["box"].power


X, Y = ta.tensor([1.0]), ta.tensor([10.0])
CHANGES = {
    "another container": ([X, Y], {}),
    "a subclass": (Pair(X, Y), {}),
    "longer": ((X, X, Y), {}),
    "aliased": ((Y, Y), {}),
    "a dict": ({"a": Y, "b": X}, {}),
    "an array": ((X, np.array([10.0])), {}),
    "a leaf": ((X, ta.tensor([10.0], requires_grad=True)), {}),
    "strided": ((X, ta.arange(4.0)[3::4]), {}),
    "another dtype": ((X, ta.tensor([10])), {}),
    "another keyword": ((X, Y), {"more": None}),
    "one for True": ((X, Y), {"flag": 1}),
    "another field": ((X, Y), {"box": Box(None, 3)}),
    "an attribute": ((X, Y), {"box": with_extra(Box(None))}),
}


@pytest.mark.parametrize(("tree", "changed"), CHANGES.values(), ids=CHANGES)
def test_a_change_among_the_arguments_is_noticed(tree, changed):
    usual = {"box": Box(None), "flag": True}
    f = warmed(describe, (X, Y), **usual)
    assert f.stats.replays == 1
    assert repr(f(tree, **usual | changed)) == repr(describe(tree, **usual | changed))
    assert f((X, Y), flag=True, box=Box(None))[1] == ["flag", "box"]


HELD = np.zeros(4)


def shifted(source, target):
    target += source
    target += source
    return ta.tensor(HELD) * 1


@pytest.mark.parametrize(
    "pick",
    [
        lambda a: (a[:4], a[1:5]),
        lambda a: (a[:4], a[4:]),
        lambda a: (same := a[:4].copy(), same),
        lambda a: (owner := a[:4].copy(), owner[:]),
        lambda a: (a[:4], a[::2]),
        lambda a: (a[:4], HELD),
    ],
    ids=["overlapping", "side by side", "the same", "a view and its base", "strided", "captured"],
)
def test_a_written_array_that_shares_memory_is_noticed(pick, backend):
    def run(f):
        HELD[:] = 0
        source, target = pick(np.arange(8.0))
        return f(source, target).tolist(), source.tolist(), target.tolist()

    HELD[:] = 0
    assert run(warmed(shifted, np.ones(4), np.ones(4), backend=backend)) == run(shifted)


def test_a_view_of_a_written_tensor_is_noticed(backend):
    f, whole = warmed(shifted, ta.ones(4)[:], ta.ones(4), backend=backend), ta.ones(4)
    f(whole[:], whole)
    assert whole.tolist() == [4] * 4


def test_a_read_only_array_is_read_but_not_written(monkeypatch):
    f, frozen = warmed(shifted, np.ones(4), np.ones(4)), np.ones(4)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        f(np.ones(4), frozen)
    monkeypatch.delattr(Compiled, "_dispatch")
    f(frozen, target := np.ones(4))
    assert target.tolist() == [3] * 4


def test_steps_that_read_gradients_are_served(backend, monkeypatch):
    w = ta.tensor([1.0, 2.0], requires_grad=True)
    accumulate = ta.compile(lambda k: (w * k).sum().backward(), backend=backend)
    for _ in range(2):
        w.grad = None
        accumulate(1.0), accumulate(1.0)
    monkeypatch.delattr(Compiled, "_dispatch")
    w.grad = None
    accumulate(1.0)
    earlier = w.grad.detach()
    accumulate(2.0), accumulate(4.0)
    assert (w.grad.tolist(), earlier.tolist()) == ([7, 7], [1, 1])


@pytest.mark.parametrize("sharing", ["two parameters", "an argument", "a view"])
def test_a_shared_gradient_is_noticed(sharing):
    def run(wrap):
        a, b = (ta.ones(2).requires_grad_() for _ in range(2))
        f = wrap(lambda x: ((a + 2 * b).sum().backward(), x * 1)[1])
        for _ in range(4):
            f(x := ta.ones(2)[:] if sharing == "a view" else ta.ones(2))
        if sharing == "two parameters":
            b.grad = a.grad
        else:
            x = a.grad[:] if sharing == "a view" else a.grad
        return f(x).tolist(), a.grad.tolist(), b.grad.tolist()

    assert run(ta.compile(backend="replay")) == run(lambda f: f)
