"""A compiled function whose results are differentiated afterwards, against the eager graph."""

import gc
import warnings

import numpy as np
import pytest

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn
from tensorad._compiler.segment import Segment
from tensorad._core.dispatch import apply
from tensorad._core.mode import Reader, switch
from tensorad._core.node import ancestors
from tensorad._core.op import Op
from tests.compiler.support import assert_all_close, batches, counts, state_of, trainer
from tests.ops.record import assert_matches, quietly
from tests.ops.table import RECORDS

compile = ta.compile(backend="replay")


def leaf(*shape, seed=0):
    return ta.tensor(np.random.default_rng(seed).normal(size=shape), requires_grad=True)


def assert_as_eager(run):
    """Compare `run(compile)` with `run` of plain functions, and require replays."""
    made = []
    ours, eager = run(lambda f: made.append(compile(f)) or made[-1]), run(lambda f: f)
    for mine, theirs in zip(ours, eager, strict=True):
        if isinstance(theirs, ta.Tensor):
            np.testing.assert_allclose(mine.numpy(), theirs.numpy(), rtol=1e-10, strict=True)
        else:
            assert mine == theirs
    assert all(f.stats.replays for f in made)


def test_a_compiled_model_trains_as_the_eager_one(backend, poisoned_pool):
    def train(wrap):
        model, opt, _ = trainer()
        forward = wrap(model)
        for x, y in batches(6):
            opt.zero_grad()
            F.cross_entropy(forward(x), y).backward()
            opt.step()
        with ta.no_grad():
            logits = [forward(x) for _ in range(2)]
        assert not logits[1].requires_grad
        return [*state_of(model, opt), logits[1].numpy()], forward

    ours, forward = train(ta.compile(backend=backend))
    assert_all_close(ours, train(lambda f: f)[0])
    assert counts(forward) == (2, 6, 0)


def test_a_compiled_model_trains_on_every_device(device):
    def train(wrap):
        model, opt, _ = trainer()
        forward = wrap(model)
        for x, y in batches(3):
            opt.zero_grad()
            F.cross_entropy(forward(x), y).backward()
            opt.step()
        return state_of(model, opt)

    assert_all_close(train(compile), train(lambda f: f))


def test_the_call_is_one_node_whose_pullback_is_a_plan(backend, monkeypatch):
    w, x = leaf(3, 3), np.ones((2, 3))
    f = ta.compile(lambda x: ta.tanh(ta.tanh(x @ w) @ w).sum(), backend=backend)
    for _ in range(2):
        f(x).backward()
    once = w.grad.numpy() / 2
    monkeypatch.delattr(Segment, "_through_ops")
    y = f(x)
    assert [node.op.name for node in ancestors([y._node])] == ["compiled call", "leaf"]
    y.backward()
    np.testing.assert_allclose(w.grad.numpy(), 3 * once)


def test_each_call_owns_its_saved_values(backend, poisoned_pool):
    w, x = leaf(3), np.zeros(3)
    f = ta.compile(lambda x: ta.sin(w * x), backend=backend)
    total, expected = 0, 0
    for k in range(5):
        x[:] = k  # the caller's array and the parameter both change before the backward pass
        total = total + f(x).sum()
        expected += k * np.cos(w.numpy() * k)
        w.data += 1
    total.backward()
    np.testing.assert_allclose(w.grad.numpy(), expected)
    assert counts(f) == (1, 4, 0)


def test_arguments_that_are_part_of_a_graph_extend_it(backend):
    def run(wrap):
        w, start, inputs = leaf(3, 3), leaf(3, seed=1), leaf(6, 3, seed=2)
        cell, h = wrap(lambda h, x: ta.tanh(h @ w + x)), start * 2
        for x in inputs:
            h = cell(h, x)
        h.sum().backward()
        return [t.grad.numpy() for t in (w, start, inputs)], cell

    ours, cell = run(ta.compile(backend=backend))
    assert_all_close(ours, run(lambda f: f)[0])
    assert counts(cell) == (1, 5, 0)


def test_two_arguments_may_share_a_node_in_some_calls_only():
    def run(wrap):
        f, grads = wrap(lambda a, b: (a * a * b).sum()), []
        for shared in (True, False, True, False):
            u, v = leaf(2), leaf(2, seed=1)
            a = u * 2
            f(a, a.copy() if shared else v * 3).backward()
            grads += [u.grad, v.grad]
        return grads

    assert_as_eager(run)


def test_retain_graph_and_a_second_backward():
    w = leaf(2)
    f = compile(lambda x: (ta.exp(w) * x).sum())
    for _ in range(3):
        w.grad, y = None, f(3.0)
        y.backward(retain_graph=True)
        y.backward()
        np.testing.assert_allclose(w.grad.numpy(), 6 * np.exp(w.numpy()))
        with pytest.raises(RuntimeError, match="retain_graph"):
            y.backward()
    assert counts(f) == (1, 2, 0)


def test_create_graph_gives_the_second_derivative(backend):
    f = ta.compile(lambda x: (ta.exp(x) * x.T).sum(), backend=backend)
    for k in (0.5, 1.0, 1.5):
        w = ta.tensor([[k]], requires_grad=True)
        f(2 * w).backward(create_graph=True)
        slope, w.grad = w.grad, None
        slope.sum().backward()
        assert slope.item() == pytest.approx(2 * np.exp(2 * k) * (2 * k + 1))
        assert w.grad.item() == pytest.approx(4 * np.exp(2 * k) * (2 * k + 2))
    assert counts(f) == (1, 2, 0)


def test_a_reader_sees_the_ops_of_the_backward_pass():
    class Names(Reader):
        def read(self, op, operands, params, results):
            seen.append(op.name)

        def ignore(self, *args, **kwargs):
            pass

        failed = created = touch = grad_accessed = branched = escaped = formatted = ignore
        float_arithmetic = ignore

    w, seen = leaf(2), []
    f = compile(lambda: ta.sin(w).sum())
    for _ in range(2):
        f().backward()
    w.grad, y = None, f()
    with switch(readers=(Names(),)):
        y.backward()
    assert "cos" in seen
    np.testing.assert_allclose(w.grad.numpy(), np.cos(w.numpy()))


@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 1), (1, 3), (0, 1, 2, 3, 4, 5)], ids=str)
@pytest.mark.parametrize("create_graph", [False, True])
def test_each_result_reaches_only_its_own_leaves(used, create_graph):
    def run(wrap):
        params = trunk, first, second, apart = [leaf(2, 2, seed=seed) for seed in range(4)]

        @wrap
        def f(x):
            values, vectors = ta.linalg.eigh(x @ trunk + (x @ trunk).T)
            # The second result would put NaN in the trunk if it were given a zero cotangent.
            wild = (vectors * vectors) @ (second * (1 if 1 in used else np.inf))
            return values @ first, wild, ta.exp(apart), values, values[1:], x.copy(), x > 0

        grads = []
        for seed in range(4):
            x = leaf(2, 2, seed=seed)
            results = f(x * 1)
            sum((results[at] ** 2).sum() for at in used).backward(create_graph=create_graph)
            grads += [p.grad for p in (*params, x)] + [r.requires_grad for r in results[5:]]
            for param in params:
                param.grad = None
        return grads

    with quietly():
        assert_as_eager(run)


def test_results_that_share_nothing_are_freed_apart():
    a, b = leaf(2), leaf(2, seed=1)
    f = compile(lambda: ((a * a).sum(), (b * b).sum()))
    for _ in range(3):
        a.grad = b.grad = None
        for result in f():
            result.backward()
        assert_all_close([a.grad.numpy(), b.grad.numpy()], [2 * a.numpy(), 2 * b.numpy()])
    assert counts(f) == (1, 2, 0)


def test_stopped_gradients_writes_state_and_draws_in_the_call():
    def run(wrap):
        ta.random.seed(0)
        w, mean = leaf(4), ta.zeros(4)
        tied = w[::-1]

        @wrap
        def f(x):
            y = x * w * mean + tied * w.detach()
            with ta.no_grad():
                mean[...] += y
                scale = w * 2
            y[1:] *= y[:-1] * (ta.random.uniform(size=3) > 0.3)
            return y * scale if x.sum() > 0 else y

        results = [f(ta.full(4, k)) for k in (1.0, -1.0, 0.5, -0.5, 0.25)]
        results[2] *= 3
        sum(results).sum().backward()
        return [*results, w.grad, mean]

    assert_as_eager(run)


def test_a_loss_made_of_a_compiled_derivative_trains():
    def run(wrap):
        w = leaf(3)
        slope = wrap(ta.grad(lambda x: ta.tanh(w * x).sum()))
        for k in (0.1, 0.2, 0.3):
            (slope(ta.full(3, k)) ** 2).sum().backward()
        return [w.grad]

    assert_as_eager(run)


def test_gradients_left_by_create_graph_inside_the_call_are_differentiable():
    w = ta.tensor(2.0, requires_grad=True)

    @compile
    def f():
        w.grad = None
        (w**3).backward(create_graph=True)

    for _ in range(3):
        f()
        slope, w.grad = w.grad, None
        slope.backward()
        assert (slope.item(), w.grad.item()) == (12, 12)
    assert counts(f) == (1, 2, 0)


def test_a_loss_that_the_call_has_differentiated_is_spent():
    w = leaf(2)
    step = compile(lambda: (loss := (w * w).sum(), loss.backward())[0])
    for _ in range(4):
        with pytest.raises(RuntimeError, match="retain_graph"):
            (step() * w).sum().backward()
    assert step.stats.replays == 2


@pytest.mark.parametrize("extra", [1.0, 1], ids=["with a stand-in", "without"])
def test_a_backward_through_an_outer_graph_runs_eagerly(extra):
    w = ta.tensor(3.0, requires_grad=True)
    f = compile(lambda x, k: (x * x * k).backward())
    with pytest.warns(ta.CompileWarning, match=r"graph begun outside it at .*test_backward.py"):
        for _ in range(3):
            f(w * w, extra)
    assert w.grad.item() == 3 * 4 * 27


def test_a_step_may_detach_an_argument_that_is_part_of_a_graph():
    w, v = ta.tensor(3.0, requires_grad=True), ta.tensor(1.0, requires_grad=True)
    f = compile(lambda x: (x.detach() * v).backward())
    for _ in range(4):
        f(x := w * w)
        x.backward()
    assert (v.grad.item(), w.grad.item(), counts(f)) == (36, 24, (2, 2, 0))


def test_a_write_to_an_argument_that_is_part_of_a_graph_runs_eagerly():
    def square(x):
        x *= x

    w, f = leaf(2), compile(square)
    with pytest.warns(ta.CompileWarning, match="differentiated"):
        for _ in range(3):
            f(y := w * 1)
            y.sum().backward()
    np.testing.assert_allclose(w.grad.numpy(), 6 * w.numpy())


def test_a_result_in_a_leaf_that_the_call_makes_runs_eagerly():
    w = leaf(2)
    f = compile(lambda x: (x := x.detach().requires_grad_(), (x * w).sum()))
    with pytest.warns(ta.CompileWarning, match="leaf that it makes"):
        for _ in range(2):
            x, y = f(ta.ones(2))
            y.backward()
            assert x.grad.tolist() == w.tolist()


def test_a_rule_that_is_not_the_librarys_is_never_frozen():
    class Scaled(Op):
        differentiable = True

        def __init__(self):
            self.name = "scaled"

        def infer(self, x):
            return x.shape, x.dtype

        def compute(self, backend, out, x):
            out[...] = x

        def pullback(self, node, g, inputs, saved):
            return [g * factor]

    w, op = ta.tensor(1.0, requires_grad=True), Scaled()
    f = compile(lambda: apply(op, w))
    with pytest.warns(ta.CompileWarning, match="through scaled"):
        for factor in (1.0, 2.0, 4.0):  # noqa: B007
            f().backward()
    assert w.grad.item() == 7


def test_a_plan_recorded_on_a_spent_graph_extends_a_live_one():
    w, f = leaf(2), compile(lambda x: x * 3)
    spent = w * w + 1
    spent.sum().backward()
    f(spent)
    w.grad = None
    f(w * w + 1).sum().backward()
    np.testing.assert_allclose(w.grad.numpy(), 6 * w.numpy())
    assert counts(f) == (1, 1, 0)


def test_backward_frees_the_saved_values_and_no_collector_is_needed(poisoned_pool):
    w = leaf(100)
    f = compile(lambda x: ta.sin(ta.sin(ta.sin(w * x))))
    for _ in range(3):
        f(2.0).sum().backward()
    gc.collect()
    gc.disable()
    try:
        before = ta.memory.stats().bytes_in_use
        y = f(2.0)
        assert ta.memory.stats().bytes_in_use - before >= 4 * y.nbytes
        y.sum().backward()
        assert ta.memory.stats().bytes_in_use - before < 2 * y.nbytes
    finally:
        gc.enable()


def test_a_compiled_layer_belongs_to_its_parent():
    def train(wrap):
        model, opt, _ = trainer()
        model = nn.Sequential(wrap(model[0]), wrap(nn.Sequential(model[1], model[2])))
        for x, y in batches(3):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            opt.step()
        model.eval()
        return list(model.state_dict()), model[1][1].training, state_of(model, opt)

    ours, eager = train(compile), train(lambda f: f)
    assert ours[:2] == eager[:2]
    assert_all_close(ours[2], eager[2])


@pytest.mark.parametrize(
    "record", [r for r in RECORDS if next(r.smooth_samples(), None)], ids=lambda r: r.name
)
def test_every_op_has_its_eager_derivatives_after_a_replay(record):
    ours, args = record.ours, max(record.smooth_samples(), key=lambda args: args[0].size)

    def derivatives(f, args, create_graph):
        leaves = [ta.tensor(arg, requires_grad=True) for arg in args]
        (ta.sin(f(*leaves)).sum() + sum(x.sum() for x in leaves)).backward(
            None, False, create_graph
        )
        grads = [x.grad for x in leaves]
        if not create_graph:
            return grads
        for x in leaves:
            x.grad = None
        sum((g * x).sum() for g, x in zip(grads, leaves)).backward()
        return [x.grad for x in leaves]

    compiled = compile(lambda *xs: ours(*xs))
    with quietly(), warnings.catch_warnings():
        warnings.simplefilter("error", ta.CompileWarning)
        for _ in range(2):  # other values first, so that a frozen one would show
            derivatives(compiled, [arg * 0.99 for arg in args], False)
        derivatives(compiled, args, False)
        replays = compiled.stats.replays
        for second in (False, True):
            pairs = zip(derivatives(compiled, args, second), derivatives(ours, args, second))
            for mine, eager in pairs:
                assert_matches(mine, eager.numpy(), record.name)
    assert compiled.stats.replays == replays + 2
