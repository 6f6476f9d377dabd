"""Arguments and results: what is an input, what is written back, and who owns what."""

import collections
import dataclasses
import math

import numpy as np
import pytest

import tensorad as ta
from tests.compiler.support import counts

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    value: object
    power: int


def test_a_new_shape_or_dtype_records_and_a_new_float_does_not(backend):
    f = ta.compile(lambda x, rate: (x * (1 - rate / 2), rate * 2), backend=backend)
    for x, rate in [(np.ones(2, "f"), 0.5), (np.ones(2, "f"), 1.0), (np.ones(3), 0.25)]:
        scaled, doubled = f(x, rate)
        assert (scaled.dtype, scaled.tolist()) == (x.dtype, (x * (1 - rate / 2)).tolist())
        assert (type(doubled), doubled) == (float, rate * 2)
    assert counts(f) == (2, 1, 0)


def test_a_numpy_float_is_strongly_typed():
    f = ta.compile(lambda x, k: x * k, backend="replay")
    results = [f(ta.ones(1, ta.float32), np.float64(k)) for k in (2, 3)]
    assert [(r.dtype, r.item()) for r in results] == [(np.float64, 2), (np.float64, 3)]
    assert counts(f) == (1, 1, 0)


def test_a_float_that_python_reads_is_guarded_by_value(backend):
    f = ta.compile(lambda x, a: x * math.copysign(math.cos(a), a), backend=backend)
    angles = [0.0, -0.0, 1.0, 0.0]
    assert [f(ta.ones(()), a).item() for a in angles] == [1, -1, math.cos(1), 1]
    assert counts(f) == (3, 1, 0)


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_python_arithmetic_raises_as_it_does_eagerly(backend):
    f = ta.compile(lambda x, a: x * (1 / a), backend=backend)
    assert f(ta.ones(()), 4.0).item() == 0.25
    with pytest.raises(ZeroDivisionError):
        f(ta.ones(()), 0.0)
    assert f(ta.ones(()), 2.0).item() == 0.5


def test_containers_and_keywords(backend):
    @ta.compile(backend=backend)
    def f(pair, *, box):
        return {"sum": [pair.left + pair.right["r"], None], "box": Box(box.value**box.power, 1)}

    for k in (2.0, 3.0):
        result = f(Pair(ta.tensor(k), {"r": np.array(1.0)}), box=Box(ta.tensor(k), 2))
        assert (result["sum"][0].item(), result["sum"][1]) == (k + 1, None)
        assert (result["box"].value.item(), result["box"].power) == (k * k, 1)
    assert (
        f(Pair(ta.tensor(2.0), {"r": np.array(1.0)}), box=Box(ta.tensor(2.0), 3))["box"].value == 8
    )
    assert counts(f) == (2, 1, 0)


@pytest.mark.parametrize(
    "make",
    [np.asfortranarray, lambda a: a[::-1].copy()[::-1], lambda a: np.broadcast_to(a, a.shape),
     lambda a: ta.tensor(a.T).T, lambda a: ta.tensor(a.T).T * 1],
    ids=["fortran", "reversed", "read-only", "view", "transposed buffer"],
)  # fmt: skip
def test_memory_order_does_not_matter(make, backend):
    f = ta.compile(lambda x: x[1] * x.sum(0), backend=backend)
    for shift in range(3):
        x = np.arange(6.0).reshape(2, 3) + shift
        np.testing.assert_array_equal(f(make(x)).numpy(), x[1] * x.sum(0))
    assert counts(f) == (1, 2, 0)


@pytest.mark.parametrize("kind", [np.array, ta.tensor])
def test_a_written_argument_is_written_back(kind, backend):
    @ta.compile(backend=backend)
    def f(x):
        x[1:] += x[:-1]
        return x

    whole, expected = kind(np.arange(12.0).reshape(3, 4)), np.arange(12.0).reshape(3, 4)
    for row in (0, 1, 2, 0):
        part = whole[row]
        assert f(part) is part
        expected[row, 1:] += expected[row, :-1]
    for _ in range(2):
        assert f(whole) is whole
        expected[1:] += expected[:-1]
    np.testing.assert_array_equal(np.asarray(whole), expected)
    assert counts(f) == (2, 4, 0)


def add_then_read(a, b):
    a += 1
    return b * 1


@pytest.mark.parametrize("kind", [np.array, ta.tensor])
def test_one_object_passed_twice(kind, backend):
    f = ta.compile(add_then_read, backend=backend)
    a, b = kind([0.0]), kind([10.0])
    assert [f(*pair).item() for pair in [(a, b), (a, a), (a, b), (b, b)]] == [10, 2, 10, 11]
    assert counts(f) == (2, 2, 0)


@pytest.mark.parametrize("kind", [np.array, ta.tensor])
def test_overlapping_arguments_that_are_written_run_eagerly(kind):
    f = ta.compile(add_then_read, backend="replay")
    a, b = kind([0.0, 0.0, 0.0]), kind([0.0, 0.0, 0.0])
    assert f(a[:2], b[1:]).tolist() == [0, 0]
    with pytest.warns(ta.CompileWarning, match="shares memory"):
        assert f(b[:2], b[1:]).tolist() == [1, 0]
    assert b.tolist() == [1, 1, 0]


def test_an_argument_that_is_also_captured(backend):
    total, other = ta.zeros(1), ta.zeros(1)

    @ta.compile(backend=backend)
    def f(x):
        total[...] += 1
        return x * 1

    assert [f(x).item() for x in (total, other, total, other)] == [1, 0, 3, 0]
    assert counts(f) == (2, 2, 0)
    assert f(other[:]).item() == 0
    with pytest.warns(ta.CompileWarning):
        assert f(total[:]).item() == 6


def test_a_read_only_array_is_not_written():
    f = ta.compile(add_then_read, backend="replay")
    f(np.zeros(1), 1.0)
    with pytest.raises(ValueError, match="read-only"):
        f(np.broadcast_to(0.0, 1), 1.0)


@pytest.mark.parametrize(
    "f",
    [lambda x, log: x.strides[0], lambda x, log: log.append(1) or x.sum(),
     lambda x, log: x.sum() if isinstance(x, np.ndarray) else 0],
    ids=["unsupported method", "changed container", "type test"],
)  # fmt: skip
def test_where_a_stand_in_would_differ_the_real_arguments_are_used(f):
    compiled, log, expected_log = ta.compile(f), [], []
    with pytest.warns(ta.CompileWarning):
        for x in (np.ones(3), np.arange(3.0) * 2):
            assert compiled(x, log) == f(x, expected_log)
    assert log == expected_log


def test_a_failed_trial_with_stand_ins_is_undone():
    total = ta.zeros(1)

    @ta.compile
    def f(x):
        total[...] += 1
        return x.tobytes()

    with pytest.warns(ta.CompileWarning, match="tobytes"):
        assert f(np.ones(1)) == np.ones(1).tobytes()
    assert total.tolist() == [1]


def test_results_belong_to_the_caller(backend):
    held = ta.tensor([5.0])
    f = ta.compile(lambda x: (x + 1, x + 1, ta.ones(1), held.copy(), x.copy()), backend=backend)
    results = [f(ta.tensor([k])) for k in (0.0, 1.0, 2.0)]
    for tensor in results[1]:
        tensor += 100
    assert [[t.item() for t in result] for result in (*results, f(ta.zeros(1)))] == [
        [1, 1, 1, 5, 0], [102, 102, 101, 105, 101], [3, 3, 1, 5, 2], [1, 1, 1, 5, 0],
    ]  # fmt: skip


def test_results_alias_as_they_do_eagerly(backend):
    held = ta.zeros(2)

    @ta.compile(backend=backend)
    def f(x):
        y = x * 2
        return y, y, y[1:], held, held[:1], x[::-1], y.sum()

    for _ in range(3):
        x = ta.tensor([1.0, 2.0])
        y, same, tail, state, head, flipped, total = f(x)
        tail += 1
        head += 1
        flipped[0] = 9
        kept = total
        total += 1
        assert (y is same, state is held) == (True, True)
        assert (y.tolist(), x.tolist(), kept.item()) == ([2, 5], [1, 9], 6)
    assert held.tolist() == [3, 0]
    assert counts(f) == (1, 2, 0)


def test_swapping_state_reads_both_before_writing_either(backend):
    a, b, square = ta.tensor([1.0, 2.0]), ta.tensor([3.0, 4.0]), ta.tensor([[1.0, 2.0], [3.0, 4.0]])

    @ta.compile(backend=backend)
    def f():
        old = a.copy()
        a[...] = b
        b[...] = old[::-1]
        square[...] = square.T * 2

    for _ in range(3):
        f()
    assert (a.tolist(), b.tolist()) == ([4, 3], [1, 2])
    assert square.tolist() == [[8, 24], [16, 32]]


def test_a_leaf_argument_gets_its_gradient(backend):
    f = ta.compile(lambda w: (w * w).sum().backward(), backend=backend)
    for k in (1.0, 2.0):
        w = ta.tensor([k], requires_grad=True)
        for calls in (1, 2, 3):
            f(w)
            assert w.grad.tolist() == [2 * k * calls]
    assert counts(f) == (2, 4, 0)


def test_grad_fills_the_callers_array(backend):
    f, out = ta.compile(ta.grad(lambda x: (x**3).sum()), backend=backend), np.zeros(2)
    for k in (1.0, 2.0):
        assert f(np.full(2, k), out=out) is out
        assert out.tolist() == [3 * k * k] * 2
    assert counts(f) == (1, 1, 0)


def test_tape_and_source_change_nothing():
    total, x = ta.zeros(2), np.ones(2)

    @ta.compile
    def f(x):
        x *= 2
        total[...] += ta.exp(x)

    assert [node.op.name for node in f.tape(x)] == ["multiply", "exp", "add"]
    assert "ta_exp(" in f.source(x)
    assert (total.tolist(), x.tolist(), counts(f)) == ([0, 0], [1, 1], (0, 0, 0))
