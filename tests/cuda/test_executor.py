"""A compiled step on CUDA: its launches and waits, its state, and the rest of its interface."""

import gc
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
from tensorad._backend import cuda
from tensorad._compiler.cuda import binding
from tensorad._compiler.plan import Plan
from tests.compiler.support import assert_all_close, batches, trainer
from tests.cuda.stepping import WARM, assert_trains_as_eagerly, cost, regression, warmed

emulated = pytest.mark.emulated


# Launches and waits


@emulated
def test_a_step_without_guards_is_one_graph_and_never_waits(on_standin):
    batch = list(map(ta.tensor, batches(1)[0]))
    step = warmed(regression()[2], *batch)
    assert cost(on_standin, step, *batch) == {"graph": 1, "kernel": 2}
    assert (
        on_standin.launches.count("ta_copy") == 2
    )  # arguments in, loss out; all state is in place
    step = warmed(regression()[2], *batches(1)[0])
    assert cost(on_standin, step, *batches(1)[0]) == {"graph": 1, "kernel": 2, "upload": 2}


@emulated
def test_a_step_with_labels_is_one_graph_and_one_wait(on_standin):
    batch = list(map(ta.tensor, batches(1)[0]))
    step = warmed(trainer()[2], *batch)
    assert cost(on_standin, step, *batch) == {"graph": 1, "kernel": 2, "wait": 1}
    assert on_standin.launches.count("ta_copy") == 3  # and one for the gradients that cuBLAS makes
    rows = [row.split() for row in step.tape(*batch).buffer_plan().splitlines()]
    copied = [row[-1] for row in rows if len(row) > 1 and row[1].startswith("copy(")]
    assert copied and all(name.endswith(".grad") for name in copied)


@pytest.mark.parametrize("given", [ta.tensor, np.asarray], ids=["tensors", "arrays"])
def test_the_usual_call_takes_the_shortcut(on_cuda, monkeypatch, given):
    data = [list(map(given, batch)) for batch in batches(2)]
    step, eager = warmed(trainer()[2], *data[0]), trainer()[2]
    monkeypatch.setattr(Plan, "__call__", None)
    expected = [eager(*batch).item() for batch in [data[0]] * WARM + [data[1]]]
    assert_allclose(step(*data[1]).item(), expected[-1], rtol=1e-5)


@emulated
def test_dropout_costs_one_upload_and_no_wait(on_standin):
    batch = list(map(ta.tensor, batches(1)[0]))
    step = warmed(regression(0.5)[2], *batch)
    assert cost(on_standin, step, *batch) == {"graph": 1, "kernel": 2, "upload": 1}
    assert on_standin.launches.count("ta_copy") == 2


@emulated
def test_gradients_that_are_new_at_every_call_leave_in_one_launch(on_standin):
    model = regression()[0]
    backward = ta.compile(lambda x: model(x).sum().backward(), "native")
    for _ in range(6):
        model.zero_grad()
        calls = cost(on_standin, backward, ta.ones((5, 6)))
        assert_array_equal(model[3].bias.grad.numpy(), [5] * 4)
    assert (calls["graph"], calls["kernel"], calls.get("capture")) == (1, 2, None)


@emulated
def test_the_pool_stays_flat_and_a_dropped_plan_gives_its_memory_back(on_standin):
    data = [list(map(ta.tensor, batch)) for batch in batches(6)]
    _, _, step = trainer()
    step(*data[0])
    without = ta.memory.stats().bytes_in_use
    compiled = warmed(step, *data[0])
    before = ta.memory.stats()
    for batch in data:
        compiled(*batch)
    after = ta.memory.stats()
    assert (after.allocations, after.bytes_in_use) == (before.allocations, before.bytes_in_use)
    assert after.bytes_in_use > without
    del compiled
    gc.collect()
    assert ta.memory.stats().bytes_in_use == without


# Nothing is frozen, and nothing is stale


def test_the_rate_the_step_count_and_the_random_counter_move_on(on_cuda):
    def lower(model, opt, number):
        opt.param_groups[0]["lr"] = 0.01 / (1 + number)

    assert_trains_as_eagerly(lambda: regression(0.3), between=lower)


@pytest.mark.parametrize("period", [1, 3])
def test_state_that_moves_is_followed_and_its_old_buffer_left_alone(on_cuda, period):
    kept = []

    def hold(model, opt, number):
        if number % period == 0:  # so the next step writes to a copy
            kept.extend((tensor.detach(), tensor.numpy()) for tensor in model.parameters())
            kept.append((model[0].weight.grad, model[0].weight.grad.numpy()))

    assert_trains_as_eagerly(trainer, 10, hold)
    for tensor, value in kept:
        assert_array_equal(tensor.numpy(), value)


@emulated
def test_state_that_keeps_moving_gets_a_slot_until_it_settles(on_standin, monkeypatch):
    monkeypatch.setattr(binding, "FIRST_PARDON", 20)
    total, one = ta.zeros(3), ta.ones(3)

    def add():
        total[...] += one

    step, kept = warmed(add), []
    on_standin.calls.clear()
    for _ in range(12):
        kept.append(total.detach())
        step()
    assert (on_standin.calls["capture"], on_standin.calls["graph"]) == (2, 12)
    assert cost(on_standin, step) == {"graph": 1, "kernel": 2}
    for _ in range(10):
        step()
    assert cost(on_standin, step) == {"graph": 1}
    assert [t[0].item() for t in [*kept, total]] == [*range(WARM, WARM + 12), WARM + 24]


@emulated
def test_a_graph_writes_to_no_memory_that_has_gone_back_to_the_pool(on_standin):
    """Partial sums and a reversed factor's copy are scratch. The stand-in poisons what is freed."""
    x = ta.ones((90, 100))
    total = warmed(lambda x: x.sum() + (x[::-1] @ x.T)[0, 0], x)
    assert total(x * 2).item() == 18400
    (pool,) = cuda.backend(0)._pool._pools.values()
    free = [chunk._host for chunks in pool.free.values() for chunk in chunks]
    assert free and all((memory == 0xFF).all() for memory in free)


@emulated
def test_a_large_argument_is_not_copied(on_standin, monkeypatch):
    monkeypatch.setattr(binding, "BYTES_OF_A_LAUNCH", 2000)
    f = warmed(lambda x: ta.exp(x.sum(0)).sum(), ta.zeros((100, 3)))
    x = ta.full((100, 3), 0.01)
    assert cost(on_standin, f, x) == {"kernel": 2, "graph": 1}
    assert on_standin.launches == ["k0", "k1", "ta_copy"]
    assert_allclose(f(x).item(), 3 * np.e)


def test_more_arguments_than_one_copy_takes_of_every_alignment(on_cuda):
    f = ta.compile(lambda parts: [part + part for part in parts], "native")
    for start in range(3):
        values = np.arange(start, start + 40000).astype(np.uint8)
        cuts = [slice(at, at + (17001 if at < 5 else 3)) for at in range(60)]
        whole = ta.tensor(values)
        for result, cut in zip(f([whole[cut] for cut in cuts]), cuts, strict=True):
            assert_array_equal(result.numpy(), values[cut] * 2)


def test_written_arguments(on_cuda):
    def swap(x, y):
        x[...], y[...] = y + 1, x * 2

    f, x, y, expected = ta.compile(swap, "native"), ta.ones(3), ta.zeros(3), np.array([[1], [0]])
    for _ in range(WARM):
        f(x, y)
        swap(*expected)
        assert [x.tolist(), y.tolist()] == expected.repeat(3, 1).tolist()


# The rest of the compiler's interface


def test_source_and_profile(on_cuda):
    batch = list(map(ta.tensor, batches(1)[0]))
    step = warmed(trainer()[2], *batch)
    assert 'extern "C" __global__ void __launch_bounds__(256) k0(' in step.source(*batch)
    with ta.profile() as profile:
        loss = step(*batch).item()
        with pytest.raises(IndexError):
            step(batch[0], batch[1] + 4)
    codes = Counter(row.name.partition(":")[0] for row in profile.rows if row.kind == "kernel")
    assert codes["k0"] == 1 and codes["kernel"] >= 4 and codes["cublas"] >= 3
    reference = trainer()[2]
    assert_allclose(loss, [reference(*batch).item() for _ in range(WARM + 1)][-1], rtol=1e-5)


def test_check_and_tape_replays(on_cuda):
    data = batches(WARM)
    expected = list(map(trainer()[2], *zip(*data)))
    step = trainer()[2]
    checked = ta.compile(step, check=True)
    losses = [checked(*batch) for batch in data[:-1]]
    losses.append(ta.record(step, *data[0]).optimize()(*data[-1]))
    assert_all_close(*[[loss.numpy() for loss in each] for each in (losses, expected)])


def test_a_compiled_model_is_differentiated_afterwards(on_cuda):
    model = regression()[0]
    compiled = ta.compile(model, "native")
    for x, _ in batches(WARM):
        grads = []
        for function in (compiled, model):
            model.zero_grad()
            (function(x) * function(x + 1)).sum().backward()
            grads.append([parameter.grad.numpy() for parameter in model.parameters()])
        assert_all_close(*grads)
