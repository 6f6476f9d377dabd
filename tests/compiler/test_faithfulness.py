"""Programs in which a stand-in or a rebuilt argument could show. Compiled, each is as eager."""

import collections.abc
import dataclasses
import functools
import queue
import types

import numpy as np
import pytest

import tensorad as ta
from tensorad import nn, optim
from tests.compiler.support import assert_all_close, batches, counts, state_of, trainer

pytestmark = pytest.mark.filterwarnings("ignore::tensorad.CompileWarning")
ONE = ta.tensor(1.0)
PROGRAMS = []


def program(run):
    PROGRAMS.append(run)


@program
def a_module_that_is_a_dataclass(compile):
    @dataclasses.dataclass(eq=False)
    class Switch(nn.Module):
        factor: float

        def forward(self, x):
            return x * self.factor if self.training else x

    model, f = Switch(3.0), compile(lambda model, x: model(x))
    return [f(model.train(mode), ONE) for mode in (True, False, False, True)]


@program
def a_write_to_a_dataclass_beyond_its_fields(compile):
    @dataclasses.dataclass
    class Counter:
        factor: float
        calls = 0

        @compile
        def apply(self, x):
            self.calls += 1
            return x * self.calls

    counter = Counter(2.0)
    return [counter.apply(ONE) for _ in range(4)], counter.calls


@program
def a_caught_error(compile):
    table = ta.arange(3.0)

    @compile
    def f(index):
        try:
            return table[index]
        except IndexError:
            return None

    return [f(ta.tensor([index])) for index in (7, 0, 1, 2)]


@program
def type_tests(compile):
    @functools.singledispatch
    def weight(value):
        return 1

    weight.register(float, lambda value: 10)

    def by_pattern(x, a):
        match a:
            case float():
                return x * a
        return x

    tests = [
        lambda x, a: x if isinstance(a, ta.Tensor) else x * a,
        lambda x, a: x * a if type(a) is float else x,
        lambda x, a: x if hasattr(a, "shape") else x * a,
        lambda x, a: x * weight(a),
        by_pattern,
    ]
    return [f(ONE, a) for f in map(compile, tests) for a in (2.0, 3.0, 4.0)]


@program
def floats_as_keys_and_in_comparisons(compile):
    table, names = {0.5: 10}, {"0.5": 2, "1.0": 3}
    uses = [
        lambda x, a: x * table.get(a, 1),
        lambda x, a: x * names[f"{a}"],
        lambda x, a: x * ((a > 0) + (a > 0.75)),
        lambda x, a: x * (0.5 * (a > 0)),
    ]
    return [f(ONE.astype("f"), a) for f in map(compile, uses) for a in (0.5, 1.0, 0.5, 1.0)]


@program
def conversions_that_copy_an_array(compile):
    w = ta.zeros(2).requires_grad_()

    def halve(h):
        h = ta.asarray(h)
        h *= 0.5
        return h

    def double(h):
        w.grad = h
        w.grad *= 2

    array = np.ones(2)
    return [f(array) for f in map(compile, (halve, double)) for _ in range(3)], array, w.grad


@program
def writes_that_a_stand_in_would_misdirect(compile):
    whole, captured = np.arange(6.0).reshape(2, 3), np.zeros(1)

    def to_a_copy(v):
        flat = v.ravel()
        flat -= 1

    def through_numpy(v):
        np.asarray(v)[...] += 1

    def by_another_name(v):
        captured[:] += 1
        return ta.tensor(v)

    def shuffled(v):
        np.random.seed(0)  # noqa: NPY002
        np.random.shuffle(v)  # noqa: NPY002

    calls = [
        (to_a_copy, whole[:, :2]),
        (through_numpy, whole),
        (by_another_name, captured),
        (shuffled, whole.T.copy()),
    ]
    return [
        (f(v), v.copy()) for f, v in [(compile(f), v) for f, v in calls] for _ in range(3)
    ], whole


@program
def state_changes_happen_once_and_with_real_values(compile):
    state, log, rng = {"calls": 0}, [], np.random.default_rng(0)

    @compile
    def f(x, rate, history):
        state["calls"] += 1
        log.append(rate)
        history.append(rng.random())
        return x * rate

    history = []
    return [f(ONE, 0.5, history) for _ in range(3)], state, log, history


@program
def attributes_of_functions_modules_and_tensors(compile):
    class Tagged(ta.Tensor):
        pass

    settings, tagged = types.ModuleType("settings"), Tagged(1.0)
    settings.gain = 1

    @compile
    def own(x):
        return x * own.scale

    functions = [
        own,
        compile(lambda x: x * getattr(settings, "GAIN".lower())),
        compile(lambda x: x * getattr(settings, "late", 1)),
        compile(lambda x: x * x.tag),
    ]
    results = []
    for value in (2, 2, 2, 3):
        own.scale = settings.gain = tagged.tag = value
        results += [f(tagged) for f in functions]
        settings.late = 7
    return results


@program
def a_container_that_is_passed_and_captured(compile):
    state = {"w": ta.tensor(1.0)}

    @compile
    def f(passed):
        state["w"] = state["w"] + 1
        return passed["w"] * 1

    other = {"w": ta.tensor(1.0)}

    @compile
    def g(passed):
        passed["w"] = passed["w"] + 1
        return other["w"] * 1

    return [(f(state), g(other)) for _ in range(5)]


@program
def the_identity_of_a_container(compile):
    @dataclasses.dataclass(eq=False)
    class Layer:
        w: ta.Tensor
        k: float

    first, second, other = Layer(ONE, 1.0), Layer(ONE, 1.0), Layer(ONE, 1.0)
    scales = {first: 10, second: 20}
    f = compile(lambda layers: layers[0].w * layers[0].k * scales.get(layers[0], 1))
    results = [f([layer]) for layer in (other, first, second, other) for _ in range(3)]
    first.k = 2.0
    return results, f([first])


@program
def a_view_of_a_view_reaches_the_base(compile):
    whole, f = ta.zeros(4), compile(lambda part: part[1:])
    for _ in range(3):
        f(whole[:3])[...] += 1
    return whole


@program
def type_tests_by_other_names(compile):
    number, union, array, ours = (int, float), int | float, np.ndarray, ta.Tensor
    holder = types.SimpleNamespace(kinds={"many": collections.abc.Iterable})

    def is_a(value, kind):
        return isinstance(value, kind)

    tests = [
        lambda a: isinstance(a, number),
        lambda a: isinstance(a * 2, union),
        lambda a: isinstance(a[0] if np.ndim(a) else a, array),
        lambda a: isinstance(a, ours),
        lambda a: is_a(a, array),
        lambda a: is_a(a * 2, float),
        lambda a: is_a(a, holder.kinds["many"]),
        lambda a: a.__class__ is float,
        lambda a: getattr(a, "requires_grad", None) is None,
        lambda a: getattr(a, "strides", None) is None,
        lambda a: getattr(a, "shape", None) is None,
    ]
    functions = [compile(lambda x, a, test=test: x * test(a)) for test in tests]
    return [f(ONE, a) for f in functions for a in (2.0, 3.0, np.ones((1, 1)), np.ones((1, 1)))]


@program
def a_float_as_text_rounded_and_complex(compile):
    table = {"0.15": 3, "0.3": 4}
    uses = [
        lambda x, a: x * table.get(str(a), 0),
        lambda x, a: x * table.get(repr(a * 2), 0),
        lambda x, a: x * table.get("%s" % a, 0),  # noqa: UP031
        lambda x, a: x * round(a, 1),
        lambda x, a: x * a.real,
        lambda x, a: x * (a * 1j),
    ]
    return [f(ONE.astype("f"), a) for f in map(compile, uses) for a in (0.15, 0.15, 0.5)]


@program
def a_float_that_does_not_fit_an_integer_array(compile):
    @compile
    def write(array, value):
        array[0] = value

    results = []
    for value in (1.5, 2.5, 3.5, np.nan, 1e30, 4.5):
        try:
            with np.errstate(invalid="ignore"):
                write(array := np.zeros(1, int), value)
        except (ValueError, OverflowError) as error:
            results.append(type(error))
        results.append(array)
    return results


@pytest.mark.parametrize("run", PROGRAMS, ids=lambda run: run.__name__)
def test_compiled_is_as_eager(run):
    assert repr(run(ta.compile(backend="replay"))) == repr(run(lambda f: f))


def test_a_queue_is_never_recorded_or_rolled_back():
    waiting = queue.Queue()
    for number in range(3):
        waiting.put(number)
    f = ta.compile(lambda x: x * waiting.get())
    assert [f(1.0) for _ in range(3)] == [0, 1, 2]
    assert "other threads may change" in f.stats.reasons[0]


def test_an_optimizer_in_pytorchs_style_replays_and_follows_its_rate():
    class Plain(optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})

        def step(self):
            for group in self.param_groups:
                for param in group["params"]:
                    param.data -= group["lr"] * param.grad
                group["lr"] *= 0.5

    (*eager, eager_step), (*ours, step) = trainer(optimizer=Plain), trainer(optimizer=Plain)
    step = ta.compile(step, backend="replay")
    for x, y in batches(5):
        step(x, y)
        eager_step(x, y)
    assert_all_close(state_of(*ours), state_of(*eager))
    assert (ours[1].lr, counts(step)) == (0.01 / 32, (1, 4, 0))


def test_a_compiled_module_has_the_modules_attributes():
    model = trainer()[0]
    compiled = ta.compile(model)
    assert next(compiled.parameters()) is model[0].weight
    compiled.eval()
    assert not model.training
    compiled.training = True
    assert model.training
