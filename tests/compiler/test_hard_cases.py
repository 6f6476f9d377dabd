"""The cases in which record-and-replay tools have gone stale. Each value is a closed form."""

import types

import numpy as np
import pytest

import tensorad as ta
from tensorad import nn
from tests.compiler.support import counts, replayed


@pytest.fixture
def compile(backend):
    return ta.compile(backend=backend)


def thrice(f, *args):
    """Return the value of three equal calls: as a rule a recording, a replay and a shortcut."""
    first, *others = [f(*args).tolist() for _ in range(3)]
    assert others == [first] * 2
    return first


@pytest.mark.parametrize("kind", [float, np.array, ta.tensor])
def test_a_branch(kind, compile):
    def f(x):
        return ta.asarray(x * x if x > 0 else -4 * x)

    value, slope = compile(f), compile(ta.grad(f))
    assert [thrice(value, kind(x)) for x in (3.0, -2.0, 3.0)] == [9, 8, 9]
    assert [thrice(slope, kind(x)) for x in (3.0, -2.0, 3.0)] == [6, -4, 6]
    assert counts(value) == counts(slope) == (2, 7, 0)


def test_recursion(compile):
    @compile
    def halved(x):
        return x if x < 1 else halved(x / 2)

    assert [halved(ta.tensor(x)).item() for x in (6.0, 3.0, 5.0, 2.0)] == [0.75, 0.75, 0.625, 0.5]
    assert counts(halved) == (2, 2, 0)


def test_a_setting(device):
    cfg = types.SimpleNamespace(k=2)
    f = ta.compile(lambda x: cfg.k * x, "replay")
    assert thrice(f, ta.tensor(3.0)) == 6
    cfg.k = 10
    assert thrice(f, ta.tensor(3.0)) == 30


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_an_array_that_the_tape_cannot_see(step, compile):
    array = np.full(2 * step, 4.0)[::step]
    f = compile(lambda x: x * (array / 2))
    assert thrice(f, ta.tensor(3.0)) == [6, 6]
    array[1:] = 10
    assert thrice(f, ta.tensor(3.0)) == [6, 15]


def test_a_rate_in_a_dict(compile):
    opt = {"lr": 0.25}
    f = compile(lambda w: w - opt["lr"] * 2 * w)
    assert thrice(f, ta.tensor(8.0)) == 4
    opt["lr"] = 0.125
    assert thrice(f, ta.tensor(4.0)) == 3


def test_dropout_stops_after_eval(compile):
    class Dropout(nn.Module):
        def forward(self, x):
            return 2 * x * (ta.random.uniform(size=x.shape) < 0.5) if self.training else x

    model, x = nn.Sequential(Dropout()), ta.ones(64)
    f = compile(model)
    masks = [tuple(f(x).tolist()) for _ in range(3)]
    ta.random.seed(0)
    assert masks == [tuple(model(x).tolist()) for _ in range(3)]
    assert len(set(masks)) == 3
    model.eval()
    assert thrice(f, x) == [1] * 64
    assert counts(f) == (2, 4, 0)


@pytest.mark.parametrize("kind", [np.array, ta.tensor])
def test_a_mask_from_a_numpy_generator(kind, compile):
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    f = compile(lambda x: x * (rng.random(64) < 0.5))
    with pytest.warns(ta.CompileWarning, match="rng") as caught:
        masks = [f(kind(np.ones(64))).tolist() for _ in range(3)]
    assert masks == (twin.random((3, 64)) < 0.5).tolist()
    assert len(caught) == 1


def test_results_read_afterwards(compile, poisoned_pool):
    f = compile(lambda x: x * x)
    results = [f(np.full(2, x)) for x in (1.0, 2.0, 3.0, 4.0)]
    assert [result.tolist() for result in results] == [[1, 1], [4, 4], [9, 9], [16, 16]]


def test_one_method_on_two_instances(compile):
    class Counter:
        def __init__(self, stride):
            self.total, self.stride = ta.zeros(1), stride

        @compile
        def advance(self):
            self.total += self.stride
            return self.total.sum()

    first, second = Counter(1), Counter(10)
    assert [each.advance().item() for each in (first, second) * 3] == [1, 10, 2, 20, 3, 30]
    assert counts(Counter.advance) == (2, 4, 0)


def test_one_tensor_as_two_arguments(compile):
    slopes = compile(ta.grad(lambda a, b: a * b * b, (0, 1)))
    product = compile(lambda a, b: a * b * b)
    x, y = ta.tensor(2.0), ta.tensor(3.0)
    for _ in range(3):
        assert [[g.item() for g in slopes(*pair)] for pair in [(x, x), (x, y)]] == [[4, 8], [9, 12]]
        w = ta.tensor(2.0, requires_grad=True)
        product(w, w).backward()
        assert w.grad.item() == 12


def test_what_looks_alike_is_not_merged(backend):
    def f(x, flag):
        return ta.log(x), ta.log2(x), x * 0.0, x * -0.0, flag + 1, flag + True

    ours = replayed(f, ta.tensor(8.0), ta.tensor(True), backend=backend)
    assert [t.item() for t in ours[:2]] == pytest.approx([np.log(8), 3])
    assert [bool(np.signbit(t.item())) for t in ours[2:4]] == [False, True]
    assert [(t.item(), t.dtype) for t in ours[4:]] == [(2, np.int64), (True, np.bool_)]
