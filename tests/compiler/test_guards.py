"""A replay is never stale: what a function reads is an input, or a guard, or forces eager calls."""

import collections
import dataclasses
import functools
import importlib
import logging
import math
import operator
import os
import random
import secrets
import sys
import threading
import time
import types
import warnings
from concurrent import futures

import numpy as np
import pytest

import tensorad as ta
from tensorad import nn
from tests.compiler.support import counts

FACTOR = 2.0
compile = functools.partial(ta.compile, backend="replay")


def test_each_branch_gets_its_own_plan(backend):
    f = ta.compile(lambda x: x * x if x > 0 else -4 * x, backend=backend)
    assert [f(ta.tensor(x)).item() for x in (3.0, -2.0, 4.0, -1.0)] == [9, 8, 16, 4]
    assert counts(f) == (2, 2, 0)


def test_loops_and_integers_are_guarded(backend):
    @ta.compile(backend=backend)
    def f(x, n):
        while x.sum() < 10:
            x = x * 2
        return x[: int(n)]

    for start, n, expected in [(1, 2, [4, 4]), (1.5, 2.5, [6, 6]), (2, 2, [4, 4]), (1, 1, [4])]:
        assert f(ta.full(3, float(start)), ta.tensor(float(n))).tolist() == expected
    assert counts(f) == (3, 1, 0)


def test_a_masks_count_is_guarded(backend):
    f = ta.compile(ta.grad(lambda x: (x[x > 1] ** 2).sum()), backend=backend)
    for x in np.array([[2.0, 0, 3], [0, 4, 5], [0, 0, 6], [0, 0, 0], [7, 0, 0]]):
        assert f(x).tolist() == (2 * x).tolist()
    assert counts(f) == (3, 2, 0)


class Plain:
    shared = 2.0

    def __init__(self):
        self.k, self.unrelated = 2.0, []

    @property
    def twice(self):
        return self.k

    def __call__(self, x):
        return x * self.k


class Slotted:
    __slots__ = ("k",)


@dataclasses.dataclass
class Config:
    k: float = 2.0


def attribute(make, name="k", read=lambda held: held.k):
    def case():
        held = make()
        setattr(held, name, 2.0)
        return (lambda x: x * read(held)), lambda: setattr(held, name, 10.0)

    return case


def item(make, key):
    def case():
        held = make()
        return (lambda x: x * held[key]), lambda: held.__setitem__(key, 10.0)

    return case


def closure():
    k = 2.0

    def change():
        nonlocal k
        k = 10.0

    return (lambda x: x * k), change


def global_through_a_helper():
    module = types.ModuleType("helpers")
    exec("K = 2.0\ndef scaled(x):\n    return x * K", vars(module))
    return (lambda x: module.scaled(x)), lambda: setattr(module, "K", 10.0)


def replaced_helper():
    held = types.SimpleNamespace(f=lambda x: 2 * x)
    return (lambda x: held.f(x)), lambda: setattr(held, "f", lambda x: 10 * x)


def class_attribute():
    kind = type("Kind", (Plain,), {})
    held = kind()
    return (lambda x: x * held.shared), lambda: setattr(kind, "shared", 10.0)


def shadowed_class_attribute():
    held = Plain()
    return (lambda x: x * held.shared), lambda: setattr(held, "shared", 10.0)


def callable_object():
    held = Plain()
    return held, lambda: setattr(held, "k", 10.0)


def partial_and_default():
    held = [2.0]
    f = functools.partial(lambda x, options, zero=(0,): x * options[zero[0]], options=held)
    return f, lambda: held.insert(0, 10.0)


def hidden_array():
    array = np.full((), 4.0)
    return (lambda x: x * (array / 2)), lambda: array.fill(20)


def rebound_tensor():
    held = {"t": ta.tensor(2.0)}
    return (lambda x: x * held["t"]), lambda: held.update(t=ta.tensor(10.0))


def decorated():
    held = Config()
    return ta.no_grad()(functools.wraps(abs)(lambda x: x * held.k)), lambda: setattr(
        held, "k", 10.0
    )


def training_flag():
    class Switch(nn.Module):
        def forward(self, x):
            return x * (2 if self.training else 10)

    model = nn.Sequential(Switch())
    return model, model.eval


def inner_compiled():
    held = Config()
    inner = compile(lambda x: x * held.k)
    return (lambda x: inner(x)), lambda: setattr(held, "k", 10.0)


def reclassed():
    held = type("Old", (), {"k": 2.0})()
    return (lambda x: x * held.k), lambda: setattr(held, "__class__", type("New", (), {"k": 10.0}))


def new_dict():
    held = Plain()
    return held, lambda: setattr(held, "__dict__", {"k": 10.0})


def metaclass_attribute():
    meta = type("Meta", (type,), {"k": 2.0})
    kind = meta("Kind", (), {})
    return (lambda x: x * kind.k), lambda: setattr(meta, "k", 10.0)


def python_ufunc():
    held = Config()
    factor = np.frompyfunc(lambda number: held.k, 1, 1)
    return (lambda x: x * factor(0)), lambda: setattr(held, "k", 10.0)


STATE = {
    "partial subclass": attribute(lambda: type("Bound", (functools.partial,), {})(abs)),
    "attrgetter": attribute(Plain, "far", operator.attrgetter("far")),
    "array subclass": attribute(lambda: np.ones(1).view(type("Tagged", (np.ndarray,), {}))),
    "namespace": attribute(types.SimpleNamespace),
    "instance": attribute(Plain),
    "slots": attribute(Slotted),
    "dataclass": attribute(Config),
    "property": attribute(Plain, read=lambda held: held.twice),
    "getattr": attribute(Plain, "a b", lambda held: getattr(held, "a" + " b"[:])),
    "asdict": attribute(Config, read=lambda held: sum(dataclasses.asdict(held).values())),
    "dict": item(lambda: {"lr": 2.0}, "lr"),
    "list": item(lambda: [0, 2.0], 1),
    "deque": item(lambda: collections.deque([2.0]), 0),
    "chain map": item(lambda: collections.ChainMap({"k": 2.0}), "k"),
    "array": item(lambda: np.array([2.0]), 0),
    "tensor": item(lambda: ta.tensor([2.0]), 0),
    "view": item(lambda: ta.tensor([1.0, 2.0])[1:], 0),
    **{
        case.__name__: case
        for case in (
            closure, global_through_a_helper, replaced_helper, class_attribute, callable_object,
            shadowed_class_attribute, partial_and_default, hidden_array, rebound_tensor, decorated,
            training_flag, inner_compiled, reclassed, new_dict, metaclass_attribute, python_ufunc,
        )
    },
}  # fmt: skip


@pytest.mark.parametrize("case", STATE.values(), ids=STATE)
def test_captured_state_is_followed(case):
    f, change = case()
    f, x = compile(f), ta.tensor(3.0)
    assert [f(x).item() for _ in range(3)] == [6, 6, 6]
    change()
    assert [f(x).item(), f(x).item()] == [30, 30]
    assert f.stats.replays >= 2


def test_a_global_is_followed(monkeypatch):
    f = compile(lambda x: x * FACTOR)
    assert f(ta.tensor(3.0)).item() == 6
    monkeypatch.setitem(globals(), "FACTOR", 10.0)
    assert f(ta.tensor(3.0)).item() == 30


def test_state_that_is_not_read_or_is_equal_costs_no_recording():
    held = Plain()
    f = compile(held)
    for number in range(3):
        held.unrelated.append(number)
        held.k = float("2")
        assert f(ta.tensor(3.0)).item() == 6
    assert counts(f) == (1, 2, 0)


def test_equal_values_of_other_bits_or_types_are_told_apart():
    held = [0.0]
    f = compile(lambda x: x * held[0])
    results = []
    for held[0] in (0.0, -0.0, 1, True, 1.0):
        results.append(f(ta.tensor(True)).numpy())
    assert [bool(np.signbit(r)) for r in results[:2]] == [False, True]
    assert [r.dtype for r in results[2:]] == [np.int64, np.bool_, np.float64]


def test_the_shape_of_a_tensor_that_is_never_an_operand_is_guarded():
    held = ta.zeros(2, ta.float32)
    f = compile(lambda x: x.astype(held.dtype))
    assert f(ta.ones(1)).dtype == np.float32
    held.data = ta.zeros(2, ta.float16)
    assert f(ta.ones(1)).dtype == np.float16


def test_an_object_argument_is_followed_and_methods_keep_instances_apart():
    class Scaler:
        def __init__(self, k):
            self.k = k

        @compile
        def apply(self, x):
            return x * self.k

    first, second, x = Scaler(2), Scaler(5), ta.tensor(3.0)
    assert [each.apply(x).item() for each in (first, second) * 2] == [6, 15] * 2
    first.k = 7
    assert first.apply(x).item() == 21
    assert counts(Scaler.apply) == (3, 2, 0)


def test_draws_are_fresh_and_equal_to_eager_ones(backend):
    rng = ta.random.default_rng(5)

    def f(x):
        noise = ta.random.normal(size=3) - ta.random.normal(size=3)
        return x + noise + rng.uniform(size=3)[ta.random.permutation(3)]

    def three_calls(f):
        ta.random.seed(1)
        rng.seed(2)
        return np.array([f(ta.ones(3)).numpy() for _ in range(3)])

    compiled = ta.compile(f, backend=backend)
    ours = three_calls(compiled)
    np.testing.assert_array_equal(ours, three_calls(f))
    assert len(np.unique(ours)) == 9
    assert counts(compiled) == (1, 2, 0)


def numpy_generator():
    rng = np.random.default_rng(0)
    return lambda x: x * rng.random()


def counter():
    calls = []
    return lambda x: (calls.append(None), x * len(calls))[1]


def iterator():
    numbers = iter(range(10))
    return lambda x: x * next(numbers)


def stateful_module():
    class Running(nn.Module):
        total = 0

        def forward(self, x):
            self.total += 1
            return x * self.total

    return Running()


def in_a_pool(x):
    with futures.ThreadPoolExecutor(1) as pool:
        return x * pool.submit(x.item).result()


def in_a_thread(x, worker=threading.Thread):
    y = x.copy()
    thread = worker(target=y.fill, args=(x * 2,))
    thread.start()
    thread.join()
    return y


UNREPLAYABLE = {
    "pool": (lambda: in_a_pool, r"ThreadPoolExecutor at .*test_guards.py:\d+"),
    "thread": (lambda: in_a_thread, "another thread"),
    "import_module": (lambda: lambda x: x * importlib.import_module("math").pi, "import_module"),
    "sys.modules": (lambda: lambda x: x * sys.modules["math"].pi, "sys.modules"),
    "item": (lambda: lambda x: x * x.item(), r"item\(\) at .*test_guards.py:\d+"),
    "numpy": (lambda: lambda x: ta.tensor(x.numpy() + 1), r"numpy\(\)"),
    "math": (lambda: lambda x: x * math.sin(x), r"float\(\)"),
    "text": (lambda: lambda x: f"{x:.1f}", r"text.* at .*test_guards.py:\d+"),
    "parsed text": (lambda: lambda x: x * float(f"{x:.1f}"), "text"),
    "tested text": (lambda: lambda x: x + ("3" in str(x)), "text"),
    "object": (lambda: lambda x: {1, 2}, "returns a set"),
    "generator": (numpy_generator, r"random generator rng at .*test_guards.py:\d+"),
    "np.random": (lambda: lambda x: x * np.random.rand(), "np.random"),  # noqa: NPY002
    "random": (lambda: lambda x: x * random.random(), "random generator"),
    "counter": (counter, "changes Python state: calls"),
    "module": (stateful_module, r"changes Python state: .*total at .*test_guards.py:\d+"),
    "iterator": (iterator, r"iterator numbers at .*test_guards.py:\d+"),
}


@pytest.mark.parametrize(("make", "reason"), UNREPLAYABLE.values(), ids=UNREPLAYABLE)
def test_what_cannot_be_replayed_runs_eagerly_after_one_warning(make, reason):
    def four_calls(f):
        np.random.seed(0)  # noqa: NPY002
        random.seed(0)
        return [repr(f(ta.tensor(float(x)))) for x in range(1, 5)]

    compiled = compile(make())
    with pytest.warns(ta.CompileWarning, match=reason) as caught:
        ours = four_calls(compiled)
    assert ours == four_calls(make())
    assert [warning.filename for warning in caught] == [__file__]
    assert counts(compiled) == (0, 0, 4)
    assert len(compiled.stats.reasons) == 1


@pytest.mark.parametrize("library", [np, ta], ids=["numpy", "tensorad"])
def test_a_generator_seeded_from_the_system_is_not_frozen(library):
    f = compile(lambda x: x + library.random.default_rng().normal())
    with pytest.warns(ta.CompileWarning):
        assert len({f(ta.zeros(())).item() for _ in range(3)}) == 3


def test_a_secret_is_not_frozen():
    f = compile(lambda x: x + secrets.randbelow(2**50))
    with pytest.warns(ta.CompileWarning, match="randbelow"):
        assert len({f(ta.zeros(())).item() for _ in range(3)}) == 3


def test_state_that_is_set_up_on_first_use_costs_one_eager_call():
    cache = {}
    f = compile(lambda x: x * cache.setdefault("k", ta.tensor(2.0)))
    assert [f(ta.tensor(float(x))).item() for x in range(4)] == [0, 2, 4, 6]
    assert counts(f) == (1, 2, 1)


def test_recordings_are_bounded_and_the_plans_made_still_serve():
    f = compile(lambda x: x.sum(), max_recordings=2)
    with pytest.warns(ta.CompileWarning, match="max_recordings=2") as caught:
        assert [f(ta.ones(n)).item() for n in (1, 2, 3, 4, 1)] == [1, 2, 3, 4, 1]
    assert len(caught) == 1
    assert counts(f) == (2, 1, 2)


def test_logging_a_tensor_is_no_obstacle(caplog):
    logger = logging.getLogger(__name__)

    @compile
    def f(x):
        logger.warning("%s and %s", x, ", ".join([f"{part:.0f}" for part in x]))
        return x + 1

    assert [f(ta.tensor([x])).item() for x in (1.0, 2.0)] == [2, 3]
    assert (caplog.messages, counts(f)) == (["tensor([1.]) and 1"], (1, 1, 0))


def test_printing_happens_only_while_recording(capsys):
    f = compile(lambda x: print(f"{x:.0f}") or x + 1)
    assert [f(ta.tensor(x)).item() for x in (1.0, 2.0)] == [2, 3]
    assert capsys.readouterr().out == "1\n"


@pytest.mark.parametrize(
    "ending",
    [lambda y, log: y.sum().item(), lambda y, log: log.append(y), lambda y, log: y.tobytes()],
    ids=["a read", "changed state", "no stand-in will do"],
)
@pytest.mark.filterwarnings("ignore::tensorad.CompileWarning")
def test_a_refused_recording_prints_once(ending, capsys):
    log, stream = [], sys.stdout

    @compile
    def f(x):
        print("before", len(x), sep="\n", end="..")
        ending(x * 2, log)
        print("after")

    for _ in range(3):
        f(np.ones(2))
    assert capsys.readouterr().out == "before\n2..after\n" * 3
    assert sys.stdout is stream
    assert all(type(kept) is np.ndarray for kept in log)


def test_a_step_that_reads_its_loss_is_not_run_twice(caplog):
    w, logger = ta.tensor(2.0, requires_grad=True), logging.getLogger(__name__)

    @compile
    def step(batch):
        loss = (w * batch["x"]).sum()
        loss.backward()
        logger.warning("%s", loss.item())
        return loss

    with pytest.warns(ta.CompileWarning, match="item"):
        step({"x": np.ones(3)})
    assert (caplog.messages, w.grad.item()) == (["6.0"], 3)


def test_a_recursive_function_that_is_refused_records_once():
    @compile
    def f(x, depth):
        return x.item() * x if depth == 0 else f(x + 1, depth - 1)

    with pytest.warns(ta.CompileWarning, match="item") as caught:
        assert f(np.ones(1), 20).tolist() == [21 * 21]
    assert (len(caught), len(f.stats.reasons)) == (1, 1)


def test_under_a_transform_a_compiled_function_runs_inline():
    cube = compile(lambda x: x**3)
    assert [cube(ta.tensor(2.0)).item() for _ in range(2)] == [8, 8]
    assert ta.grad(cube)(ta.tensor(2.0)).item() == 12
    assert ta.grad(lambda y: compile(lambda x: x * y)(ta.tensor(5.0)))(1.0).item() == 5
    second = compile(ta.grad(ta.grad(cube)))
    assert [second(x).item() for x in (2.0, 5.0)] == [12, 30]
    assert counts(second) == (1, 1, 0)


def test_check_finds_what_guards_cannot_see():
    w = ta.zeros(2)

    def add(x):
        w[...] += x
        return w.sum()

    honest = compile(add, check=True)
    assert [honest(ta.ones(2)).item() for _ in range(3)] == [2, 4, 6]
    assert counts(honest) == (1, 2, 0)
    clocked = compile(lambda x: x + (time.sleep(0.01) or time.perf_counter() - start), check=True)
    start = time.perf_counter()
    clocked(ta.zeros(()))
    with pytest.raises(AssertionError, match="differ in its result"):
        clocked(ta.zeros(()))


def test_a_warning_turned_into_an_error_still_leaves_no_mode_behind():
    with warnings.catch_warnings(), pytest.raises(ta.CompileWarning):
        warnings.simplefilter("error")
        compile(lambda x: x.item())(ta.ones(()))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: ta.compile(3), TypeError),
        (lambda: ta.compile(abs, backend="gcc"), ValueError),
        (lambda: ta.compile(abs, max_recordings=0), ValueError),
    ],
)
def test_bad_options_are_refused(call, error):
    with pytest.raises(error, match="compile: "):
        call()


def test_any_error_from_a_library_step_is_a_miss(backend):
    calls = ta.zeros(1)

    @ta.primitive
    def solve(a):
        if (a < 0).any():
            raise RuntimeError("no convergence")
        return a

    @ta.compile(backend=backend)
    def f(x):
        calls[...] += 1
        try:
            return solve(x)
        except RuntimeError:
            return x + 8

    assert [f(ta.tensor(x)).item() for x in (1.0, 2.0)] == [1, 2]
    with pytest.warns(ta.CompileWarning, match="catches an error"):
        assert (f(ta.tensor(-1.0)).item(), calls.item()) == (7, 3)


def test_an_errstate_that_raises_inside_the_function():
    @compile
    def f(x):
        with np.errstate(divide="raise"):
            try:
                return 1 / x
            except FloatingPointError:
                return x + 7

    with pytest.warns(ta.CompileWarning, match="errstate"):
        assert [f(ta.tensor(x)).item() for x in (2.0, 0.0)] == [0.5, 7]


def test_an_errstate_that_raises_around_a_call():
    f = compile(lambda x: 1 / x)
    assert [f(ta.tensor(2.0)).item() for _ in range(3)] == [0.5] * 3
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        f(ta.tensor(0.0))
    with np.errstate(divide="ignore"):
        assert f(ta.tensor(0.0)).item() == np.inf
    assert f.stats.replays == 3


def test_check_allows_for_a_gradient_that_is_all_rounding_error(backend):
    ta.random.seed(0)
    query, key = nn.Linear(8, 8), nn.Linear(8, 8)
    opt = ta.optim.Adam([*query.parameters(), *key.parameters()])

    def attend(x):  # a softmax does not depend on the key's bias
        opt.zero_grad()
        ((ta.special.softmax(query(x) @ key(x).T, axis=-1) @ x) ** 2).sum().backward()
        opt.step()

    for f in (attend, ta.grad(lambda x: ta.special.softmax(x).sum())):
        checked = ta.compile(f, backend=backend, check=True)
        for _ in range(5):
            checked(ta.random.normal(size=(16, 8), dtype=ta.float32))
        assert checked.stats.replays >= 3


def test_check_names_a_stale_tensor_however_small_it_is(monkeypatch):
    weight = ta.ones(2).requires_grad_()

    @compile(check=True)
    def f(x):
        weight.grad = None
        (weight * x * float(os.environ["GAIN"])).sum().backward()

    monkeypatch.setenv("GAIN", "1e-30")
    f(ta.ones(2))
    monkeypatch.setenv("GAIN", "3e-30")
    with pytest.raises(AssertionError, match=r"the grad of weight .* by up to 2e-30 among"):
        f(ta.ones(2))
    assert weight.grad.tolist() == [3e-30] * 2


def test_a_subclass_is_guarded_in_what_our_methods_read_in_nested_code():
    class Ours(nn.Module):
        __module__ = "tensorad.nn"  # so that its code is trusted, and not searched

        def forward(self, x):
            return sum(x * self.gain for _ in range(2))

    layer = type("Theirs", (Ours,), {"__module__": __name__})()
    layer.gain, f = 1.0, compile(lambda x: layer(x))
    assert f(1.0) == 2
    layer.gain = 3.0
    assert f(1.0) == 6
