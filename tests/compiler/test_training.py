"""Whole training steps: compiled as eager, with errors that change nothing."""

import copy
import gc
import pickle
import threading
import tracemalloc

import numpy as np
import pytest

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn, optim
from tensorad._compiler import toolchain
from tests.compiler.support import assert_all_close, batches, counts, state_of, trainer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": nn.Tanh, "weight_decay": 0.1, "betas": (0.5, 0.9), "maximize": True},
        {"optimizer": optim.SGD},
        {"optimizer": optim.SGD, "momentum": 0.9, "dampening": 0.5},
    ],
    ids=["adam", "adam with options", "sgd", "sgd with momentum"],
)
def test_one_recording_trains_as_eager_code_does(options, backend, poisoned_pool):
    (*eager, eager_step), (*ours, step) = trainer(**options), trainer(**options)
    step = ta.compile(step, backend=backend)
    for number, (x, y) in enumerate(batches(8)):
        eager[1].lr = ours[1].param_groups[0]["lr"] = 0.01 / (1 + number)
        assert step(x, y).item() == pytest.approx(eager_step(x, y).item(), rel=1e-5)
        assert_all_close(state_of(*ours), state_of(*eager))
    assert counts(step) == (1, 7, 0)


def test_a_step_is_one_native_call(c_compiler):
    step = ta.compile(trainer()[2])
    step(*batches(1)[0])
    ((plan,),) = step._plans.values()
    assert all(each.is_native for each in plan.executor.program.steps)


def test_gradients_accumulate_and_eager_steps_mix_with_replays(backend):
    def train(wrap):
        model, opt, _ = trainer()
        accumulate = wrap(lambda x, y: F.cross_entropy(model(x), y).backward())
        update = wrap(lambda: (opt.step(), opt.zero_grad()))
        for number, (x, y) in enumerate(batches(14)):
            accumulate(x, y)
            if number == 7:
                opt.step()
                opt.zero_grad(set_to_none=False)
            elif number % 3 == 2:
                update()
        return state_of(model, opt), accumulate

    ours, accumulate = train(lambda f: ta.compile(f, backend=backend))
    assert_all_close(ours, train(lambda f: f)[0])
    assert counts(accumulate) == (2, 12, 0)


def test_a_replay_overwrites_nothing_that_the_caller_holds(backend):
    model, _, step = trainer()
    step, weight, kept = ta.compile(step, backend=backend), model[0].weight, []
    row = weight.data[0]
    for x, y in batches(5):
        held = [step(x, y), weight.grad, weight.detach(), model[2].bias.grad[:2]]
        kept += [(tensor, tensor.numpy()) for tensor in held]
        np.testing.assert_array_equal(row.numpy(), weight.numpy()[0])
    for tensor, value in kept:
        np.testing.assert_array_equal(tensor.numpy(), value)


def test_a_replay_spares_the_values_that_a_graph_has_saved(backend):
    model, _, step = trainer()
    step, weight, data = ta.compile(step, backend=backend), model[0].weight, batches(3)
    step(*data[0])
    step(*data[1])
    before, penalty = weight.numpy(), (weight * weight).sum()
    step(*data[2])
    weight.grad = None
    penalty.backward()
    np.testing.assert_array_equal(weight.grad.numpy(), 2 * before)


def test_a_replay_takes_only_its_result_from_the_pool(backend, poisoned_pool):
    step = ta.compile(trainer()[2], backend=backend)
    x, y = map(ta.tensor, batches(1)[0])
    for _ in range(3):
        step(x, y)
    before = ta.memory.stats()
    for _ in range(10):
        step(x, y)
    after = ta.memory.stats()
    assert (after.allocations, after.bytes_in_use) == (before.allocations, before.bytes_in_use)
    assert after.reuses - before.reuses == 10


def test_a_native_replay_allocates_no_buffer_outside_the_pool_either(c_compiler):
    step = ta.compile(trainer(sizes=(64, 400, 10))[2])
    x, y = map(ta.tensor, batches(1, 32, 64, 10)[0])
    for _ in range(3):
        step(x, y)
    gc.collect()
    tracemalloc.start()
    for _ in range(200):
        step(x, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 400 * 10 * 4, "more than the smaller weight matrix takes"


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x, y: (x, y + 4), IndexError, "out of range for 4 classes"),
        (lambda x, y: (x, y - 9), IndexError, "out of range for 4 classes"),
        (lambda x, y: (x[:, :5], y), ValueError, r"\(5, 5\) does not fit"),
        (lambda x, y: (x, y[:3]), ValueError, "labels have shape"),
        (lambda x, y: (x, y * 1.0), TypeError, "integer labels"),
    ],
)
@pytest.mark.parametrize("kind", [np.asarray, ta.tensor])
def test_bad_input_raises_the_eager_error_and_changes_nothing(spoil, error, message, kind, backend):
    model, opt, step = trainer()
    step, (x, y) = ta.compile(step, backend=backend), map(kind, batches(1)[0])
    step(x, y)
    step(x, y)
    opt.zero_grad()
    before = state_of(model, opt)
    for _ in range(10):  # more than max_recordings: a failure uses none up
        with pytest.raises(error, match=message):
            step(*spoil(x, y))
    for now, then in zip(state_of(model, opt), before, strict=True):
        np.testing.assert_array_equal(now, then)
    step(x, y)
    assert counts(step) == (1, 2, 0)


def test_tensors_are_left_as_they_were_if_the_build_is_interrupted(monkeypatch):
    def interrupt(units):
        raise KeyboardInterrupt

    model, opt, step = trainer()
    before = state_of(model, opt)
    monkeypatch.setattr(toolchain, "load", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ta.compile(step)(*batches(1)[0])
    assert_all_close(state_of(model, opt), before)


def test_backward_errors_are_the_eager_ones():
    w = ta.tensor([1.0, 2.0], requires_grad=True)
    with pytest.raises(ValueError, match="needs one element"):
        ta.compile(lambda: (w * w).backward())()

    def twice():
        loss = (w * w).sum()
        loss.backward()
        loss.backward()

    with pytest.raises(RuntimeError, match="retain_graph"):
        ta.compile(twice)()
    assert w.tolist() == [1, 2]


def test_a_guard_after_the_update_leaves_no_trace_when_it_fails(backend):
    def train(wrap):
        model, opt, step = trainer()
        checked = wrap(lambda x, y: "high" if step(x, y) > 1.4 else "low")
        return [checked(x, y) for x, y in batches(12)], state_of(model, opt)

    (words, state), (eager_words, eager_state) = (
        train(ta.compile(backend=backend)),
        train(lambda f: f),
    )
    assert words == eager_words
    assert set(words) == {"high", "low"}
    assert_all_close(state, eager_state)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, opt: model[0].weight.requires_grad_(False),
        lambda model, opt: model.to(dtype=ta.float64),
        lambda model, opt: model.__setitem__(1, nn.Tanh()),
        lambda model, opt: model.load_state_dict(
            {k: v.T.copy().T * 2 for k, v in model.state_dict().items()}
        ),
        lambda model, opt: opt.param_groups[0].update(weight_decay=0.5),
        lambda model, opt: opt.load_state_dict(trainer()[1].state_dict()),
        lambda model, opt: setattr(model[2], "bias", nn.Parameter(ta.ones(4, ta.float32))),
    ],
    ids=["freeze", "dtype", "layer", "weights", "option", "moments", "parameter"],
)
def test_a_change_between_steps_is_followed(change, backend):
    def train(wrap):
        model, opt, step = trainer()
        step, losses = wrap(step), []
        for number, (x, y) in enumerate(batches(8)):
            if number == 3:
                change(model, opt)
            losses.append(step(x, y).item())
        return [losses, *[p.numpy() for p in model.parameters()]], step

    ours, step = train(ta.compile(backend=backend))
    assert_all_close(ours, train(lambda f: f)[0])
    assert step.stats.replays >= 5


def test_a_rate_set_inside_the_step_is_replayed(backend):
    def train(wrap):
        model, opt, step = trainer()

        @wrap
        def scheduled(x, y, rate):
            opt.lr = rate / 2
            return step(x, y)

        for number, (x, y) in enumerate(batches(5)):
            scheduled(x, y, 0.1 / (1 + number))
        return [*state_of(model, opt), opt.lr], scheduled

    ours, scheduled = train(ta.compile(backend=backend))
    assert_all_close(ours, train(lambda f: f)[0])
    assert counts(scheduled) == (1, 4, 0)


def test_a_copy_of_a_compiled_model_is_independent():
    model, x = trainer()[0], batches(1)[0][0]
    compiled = ta.compile(model, backend="replay")
    with ta.no_grad():
        expected = compiled(x).numpy()
        copies = [copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))]
        model[2].bias += 1
        assert_all_close([each(x).numpy() for each in copies * 2], [expected] * 4)


def test_threads_share_a_plan_but_no_arena(backend):
    weight = np.random.default_rng(0).normal(size=(64, 64)) / 8
    held = ta.tensor(weight)
    f = ta.compile(lambda x: ta.tanh(ta.tanh(x @ held) @ held).sum(0), backend=backend)
    f(np.ones((64, 64)))
    wrong = []

    def work(value):
        x = np.full((64, 64), value)
        expected = np.tanh(np.tanh(x @ weight) @ weight).sum(0)
        wrong.extend(not np.allclose(f(x).numpy(), expected) for _ in range(100))

    threads = [threading.Thread(target=work, args=(value,)) for value in (0.1, 0.2, 0.3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 300


@pytest.mark.parametrize("passed", [False, True], ids=["captured", "passed"])
def test_a_running_sum_of_spent_losses_replays(passed):
    def train(wrap):
        (_, _, inner), captured, other = trainer(), ta.zeros(1), ta.zeros(1)

        @wrap
        def step(x, y, total):
            (captured if total is None else total)[...] += inner(x, y)

        for x, y in batches(4) + batches(4, rows=3):
            step(x, y, other if passed else None)
        return [captured.numpy(), other.numpy()], step

    ours, step = train(ta.compile(backend="replay"))
    assert_all_close(ours, train(lambda f: f)[0])
    assert step.stats.replays >= 5
