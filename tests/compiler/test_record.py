"""`ta.record` and the public tape: reading it, and replaying it."""

import copy
import inspect
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorad as ta
from tensorad._backend.layout import Layout
from tensorad._compiler.notation import constant_text, view_text
from tests.compiler.support import assert_all_close, batches, state_of, trainer

X = np.linspace(0.5, 2, 12).reshape(3, 4)


@pytest.fixture(params=["recorded", "optimised", "compiled"])
def record(request):
    """Each way to get a tape."""
    return {
        "recorded": ta.record,
        "optimised": lambda f, *args, **kwargs: ta.record(f, *args, **kwargs).optimize(),
        "compiled": lambda f, *args, **kwargs: ta.compile(f).tape(*args, **kwargs),
    }[request.param]


def names(tape):
    return [node.op.name for node in tape]


def test_nodes_form_the_graph_of_the_call(record):
    tape = record(lambda x, w: (x @ w > 2).sum(axis=0), X, np.ones((4, 5)))
    assert isinstance(tape, ta.Tape)
    product, greater, *_, total = tape
    assert len(tape) == len(list(tape))
    assert (product.op.name, product.shape, product.dtype) == ("matmul", (3, 5), np.float64)
    assert [(n.op.name, n.shape) for n in product.inputs] == [("input", (3, 4)), ("input", (4, 5))]
    assert greater.inputs[0] is product
    assert (greater.inputs[1].op.name, greater.dtype) == ("constant", np.bool_)
    assert (total.op.name, total.shape, total.dtype) == ("sum", (5,), np.int64)


def test_a_tape_shows_no_internals_and_cannot_be_changed():
    tape = ta.record(ta.exp, X)
    (node,) = tape

    def public(value):
        return {name for name in dir(value) if not name.startswith("_")}

    assert public(tape) == {"optimize", "to_dot", "buffer_plan"}
    assert public(node) == {"op", "inputs", "shape", "dtype"}
    assert public(node.op) == {"name"}
    with pytest.raises(AttributeError):
        node.shape = ()
    with pytest.raises(TypeError, match=r"ta\.record"):
        ta.Tape()
    with pytest.raises(TypeError, match="record again"):
        copy.deepcopy(tape)
    with pytest.raises(TypeError, match="expected a function"):
        ta.record(X)


def test_importing_tensorad_loads_no_pass_or_recorder():
    code = "import sys, tensorad as ta; ta.Tape, ta.record, ta.profile; print(*sys.modules)"
    root = Path(__file__).parents[2]
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split()
    ours = {name.rpartition(".")[2] for name in loaded if name.startswith("tensorad._compiler.")}
    assert ours <= {"entry", "errors", "graph", "interrupts", "journal", "profiling", "stats"}


def test_optimize_gives_a_new_tape_and_each_replays_its_own_operations():
    def f(x):
        ta.sin(x)
        return ta.exp(x) + ta.exp(x)

    tape = ta.record(f, X)
    tape(X)
    optimised = tape.optimize()
    assert names(tape) == ["sin", "exp", "exp", "add"]
    assert names(optimised) == names(optimised.optimize()) == ["exp", "add"]
    for each in (tape, optimised):
        with ta.profile() as p:
            np.testing.assert_array_equal(each(X + 1).numpy(), 2 * np.exp(X + 1))
        assert {row.name: row.calls for row in p.rows} == Counter(names(each))


def test_the_listing_reads_like_the_function():
    total = ta.zeros(2)

    def f(x, v0):
        y = x[1:, ::-2].T * 0.5
        y[0] = v0
        q, r = ta.linalg.qr(y)
        total[...] += q.sum(axis=0)
        return r.T, None

    tape = ta.record(f, X, np.ones(2))
    lines = str(tape).splitlines()
    assert lines[:3] == ["input x: float64[3, 4]", "input v0_: float64[2]", "input c0: float64[2]"]
    assert lines[3:-2] == list(map(repr, tape))
    assert re.fullmatch(r"c0\[\.\.\.\] = v\d+", lines[-2])
    assert re.fullmatch(r"return v\d+\[1\]\.T, None", lines[-1])
    for call in [
        r"float64\[2, 2\] = view\(x\[1:, ::-2\]\.T\)",
        r"multiply\(v\d+, 0\.5\)",
        r"put_view\(v\d+\[0\], v0_\)",
        r"\(float64\[2, 2\], float64\[2, 2\]\) = qr\(v\d+\)",
        r"sum\(v\d+\[0\], axes=\(0,\)\)",
    ]:
        assert re.search(call, str(tape)), call


def layout_of(view, base):
    offset = int(view.flat[0]) if view.size else 0
    return Layout(view.shape, tuple(s // base.itemsize for s in view.strides), offset)


@pytest.mark.parametrize(
    "text",
    [
        "x[1]", "x[:, 1:]", "x[1, 2, 3]", "x[:, :, ::2]", "x[::-1, 0, 1:3]", "x[0].T", "x.mT",
        "x[:, None]", "x[:1]", "x.transpose(1, 0, 2)", "x.reshape(12, 5)", "x.reshape(5, 12).T",
        "x[1].reshape(2, 10)", "x.ravel()[7:29]", "broadcast_to(x[0, 0], (2, 5))",
    ],
)  # fmt: skip
def test_a_view_is_written_as_it_was_taken(text):
    x = np.arange(60).reshape(3, 4, 5)
    view = eval(text, {"x": x, "broadcast_to": np.broadcast_to})
    assert view_text("x", x.shape, layout_of(view, x)) == text


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 5), max_size=3), st.data())
def test_the_text_of_any_view_selects_its_elements(shape, data):
    view = x = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    for move in data.draw(st.lists(st.sampled_from("iitrbd"), max_size=4)):
        if move == "i":
            parts = [
                st.slices(n) | st.integers(0, n - 1) if n else st.slices(0) for n in view.shape
            ]
            view = view[(*map(data.draw, parts), ...)]
            view = np.expand_dims(view, 0) if data.draw(st.booleans()) else view
        elif move == "t":
            view = view.transpose(data.draw(st.permutations(range(view.ndim))))
        elif move == "r":
            new = view.reshape(
                data.draw(st.sampled_from([(-1,), (1, -1), (2 - view.size % 2, -1)]))
            )
            view = new if np.shares_memory(new, x) else view
        elif move == "b":
            view = np.broadcast_to(view, (2, *[3 if n == 1 else n for n in view.shape]))
        elif view.ndim >= 2:
            view = view.diagonal()

    def strided(array, shape, strides, offset):
        steps = [stride * array.itemsize for stride in strides]
        return np.ndarray(shape, array.dtype, array, offset * array.itemsize, steps)

    text = view_text("x", x.shape, layout_of(view, x))
    shown = eval(text, {"x": x, "broadcast_to": np.broadcast_to, "strided": strided})
    np.testing.assert_array_equal(shown, view, strict=True, err_msg=text)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.array(0.1, np.float32), "0.1"),
        (np.array([[-0.0], [np.nan]]), "[[-0.0], [nan]]"),
        (np.ones((5, 5), bool), "full((5, 5), True)"),
        (np.array([0.0] * 9 + [-0.0]), "constant(float64[10])"),
    ],
)
def test_a_constant_is_written_inline(value, text):
    assert constant_text(value) == text


def test_the_drawing_has_an_edge_for_each_use():
    def f(x, **others):
        y = ta.exp(x)
        return y * ta.sin(y) + next(iter(others.values()))

    dot = ta.record(f, X, **{'a"\\b': X + 1}).to_dot()
    labels = dict(re.findall(r'^ +(n\d+) \[label="((?:[^"\\]|\\.)*)"[^"]*\];$', dot, re.MULTILINE))
    word = {n: re.match(r"(?:.*\\n)?(\w+)", label)[1] for n, label in labels.items()}
    assert dot.startswith("digraph") and dot.endswith("}")
    assert sorted((word[a], word[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", dot)) == [
        ("a", "add"), ("add", "return"), ("exp", "multiply"), ("exp", "sin"),
        ("multiply", "add"), ("sin", "multiply"), ("x", "exp"),
    ]  # fmt: skip


def test_the_buffer_plan_shows_reuse_and_where_results_go():
    w = ta.tensor(np.eye(8), requires_grad=True)

    def chain(x):
        for _ in range(6):
            x = x @ x
        return x

    def step(x):
        w.grad = None
        (x @ w).sum().backward()
        x[0] = 0

    *rows, arena = ta.record(chain, np.eye(8)).buffer_plan().splitlines()[1:]
    places = [row.split()[-1] for row in rows]
    assert places[-1] == "result"
    assert places[:5] == [*places[:2], *places[:2], places[0]]  # two buffers take turns
    assert arena == f"arena: {2 * np.eye(8).nbytes} bytes on cpu"
    plan = ta.record(step, np.eye(8)).buffer_plan()
    assert "c0.grad" in plan
    assert "in place" in plan
    assert "v0 v1" in ta.compile(lambda x: ta.exp(x) + 1).tape(X).buffer_plan()
    assert "v0 v1" not in ta.compile(lambda x: ta.exp(x) + 1, "replay").tape(X).buffer_plan()


def test_recording_changes_nothing_and_replaying_trains(record, device):
    (*eager, eager_step), (*ours, step) = trainer(), trainer()
    data = batches(3)
    tape = record(step, *data[0])
    assert_all_close(state_of(*ours), state_of(*eager))
    for x, y in data:
        assert tape(x, y).item() == pytest.approx(eager_step(x, y).item(), rel=1e-5)
    assert_all_close(state_of(*ours), state_of(*eager))


def test_a_replay_writes_arguments_and_draws_afresh(record):
    def f(x, y, scale):
        old = x.copy()
        x[...] = y
        y[...] = old
        x[1:] += x[:-1] * scale
        return {"noise": ta.random.normal(size=2), "old": old}

    tape = record(f, X.copy(), X.copy(), scale=2.0)
    outcomes = []
    for function in (f, tape):
        ta.random.seed(1)
        x, y = X.copy(), -X
        results = [function(x, y, scale=scale) for scale in (3.0, -1.0)]
        outcomes.append([x, y, *[np.asarray(v) for r in results for v in r.values()]])
    np.testing.assert_equal(*outcomes)


def test_a_loop_of_writes_and_its_gradient_replay_without_copying_the_array(record, monkeypatch):
    def f(x):
        y = x.copy()
        for i in range(1, 40):
            y[i : i + 1] = ta.sin(y[i - 1 : i]) * y[i]
        return y.sum()

    x = np.linspace(1, 2, 200)
    tape, expected = record(ta.grad(f), x), ta.grad(f)(x + 1).numpy()
    backend, copied = ta.zeros(1)._backend, []
    monkeypatch.setattr(backend, "copy", lambda a: copied.append(a.size) or np.array(a))
    np.testing.assert_allclose(tape(x + 1).numpy(), expected)
    assert copied.count(x.size) < 10


def test_a_failed_branch_is_named_with_its_line_and_writes_nothing(record):
    count = ta.zeros(())

    def f(x):
        count[...] += 1
        return x * x if x.sum() > 0 else -x

    tape = record(f, X)
    line = inspect.getsourcelines(f)[1] + 2
    with pytest.raises(ValueError) as caught:
        tape(-X)
    pattern = rf"the guard (v\d+) at .*test_record.py:{line} failed: greater\(sum\(x.* was True and"
    assert f"{re.search(pattern, str(caught.value))[1]}: bool[] = expect(" in str(tape)
    assert count.item() == 0
    np.testing.assert_array_equal(tape(2 * X).numpy(), 4 * X * X)
    assert count.item() == 1


def test_a_replay_raises_the_error_that_eager_code_raises(record):
    tape = record(lambda x, i: ta.linalg.inv(x[i]), ta.eye(2), np.array([0, 1]))
    with pytest.raises(IndexError, match="5"):
        tape(ta.eye(2), np.array([0, 5]))
    with pytest.raises(np.linalg.LinAlgError):
        tape(ta.eye(2), np.array([0, 0]))


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ((X[:2], X, 2), r"argument x .* float64\[3, 4\] array and is now a float64\[2, 4\]"),
        ((X, X.astype("f"), 2), r"argument y .* now a float32\[3, 4\]"),
        ((X, -X, 3), "argument n failed: it was 2 and is now 3"),
        ((ta.tensor(X, requires_grad=True), X, 2), "argument x .* requires a gradient"),
        ((X, X, 2), "two are one object"),
        ((X, -X), r"not passed and nested as \(x, y, n\)"),
    ],
)
def test_a_failed_guard_on_the_arguments_is_named(args, complaint):
    tape = ta.record(lambda x, y, n: x * n + y, X, -X, 2)
    with pytest.raises(ValueError, match=complaint):
        tape(*args)


def test_a_failed_guard_on_state_is_named(record):
    config, w = SimpleNamespace(k=2), ta.ones(4)
    tape = record(lambda x: config.k * x * w, X)
    w.data = ta.ones(4, dtype=ta.float32)  # before the first replay
    with pytest.raises(ValueError, match="guard on tensors"):
        tape(X)
    w.data = ta.full(4, 5.0)
    np.testing.assert_array_equal(tape(X).numpy(), 2 * X * 5)
    with ta.no_grad(), pytest.raises(ValueError, match="recorded outside no_grad"):
        tape(X)
    config.k = 3
    with pytest.raises(ValueError, match=r"config\.k has changed"):
        tape(X)


def test_tensors_views_arrays_and_floats_stand_for_each_other_unless_written():
    rows = [X[1], ta.tensor(X[1]), ta.tensor(X)[1]]
    scalars = [3.0, np.float64(3), ta.tensor(3.0), ta.ones(3).sum()]
    for kinds, expected in [(rows, X[1] ** 2), (scalars, 9)]:
        for old in kinds:
            tape = ta.record(lambda x: x * x, old)
            for new in kinds:
                np.testing.assert_array_equal(np.asarray(tape(new)), expected)
    with pytest.raises(ValueError, match=r"argument x .* tensor on cpu and is now .* array"):
        ta.record(lambda x: x.__setitem__(0, 0), ta.ones(3))(np.ones(3))


def test_a_model_has_a_tape_but_its_replay_refuses_backward(record):
    model, _, _ = trainer()
    (first, _), (second, _) = batches(2)
    tape = record(model, first)
    result = tape(second)
    np.testing.assert_allclose(result.numpy(), model(second).numpy(), rtol=1e-5)
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        (result.sum() + model(second).sum()).backward()
    assert all(param.grad is None for param in model.parameters())


def test_a_replay_refuses_a_transform():
    tape = ta.record(ta.sum, ta.tensor(X))
    with pytest.raises(RuntimeError, match="Pass the function itself"):
        ta.grad(tape)(X)


def test_what_cannot_be_recorded_says_why_and_changes_nothing(record):
    total = ta.zeros(())

    def reads(x):
        total[...] += 1
        return x.sum().item()

    def fails(x):
        total[...] += 1
        return x @ x

    with pytest.raises(RuntimeError, match=r"no tape, because it uses item\(\) at .*test_record"):
        record(reads, X)
    with pytest.raises(ValueError, match="matmul"):
        record(fails, X)
    assert total.item() == 0


def test_a_long_tape_is_read_and_replayed_without_recursion():
    def f(x):
        for _ in range(3000):
            x = x + 1
        return x

    tape = ta.record(f, ta.zeros(()))
    assert len(list(tape)) == len(str(tape).splitlines()) - 2 == tape.to_dot().count("->") - 1
    assert tape(ta.ones(())).item() == len(tape) + 1 == 3001


def test_a_tape_of_a_function_that_rebinds_a_tensor():
    state = {"total": ta.zeros(2)}

    def step(x):
        state["total"] = state["total"] + x
        return state["total"].sum()

    for tape in (ta.record(step, ta.ones(2)), ta.compile(step).tape(ta.ones(2))):
        state["total"] = ta.zeros(2)
        assert "state0 = v0" in str(tape) and [tape(ta.ones(2)).item() for _ in "abc"] == [2, 4, 6]
        assert state["total"].tolist() == [3, 3]


def test_an_empty_tape_is_true():
    tape = ta.record(lambda x: x, X)
    assert (len(tape), bool(tape)) == (0, True)
