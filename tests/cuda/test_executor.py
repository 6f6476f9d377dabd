"""A compiled step on CUDA: its launches and waits, its guards, its memory, and its fallbacks."""

import gc
import os
import signal
import sys
import threading
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn, optim
from tensorad._backend import cuda
from tensorad._compiler import building
from tensorad._compiler.cuda import binding, executor
from tensorad._compiler.plan import Plan
from tensorad._ops.pointwise import scale
from tests.compiler.support import assert_all_close, batches, counts, state_of, trainer
from tests.cuda.standin import streams

emulated = pytest.mark.emulated
WARM = 4  # calls, by which the optimizer has its state and the graph has been checked


@pytest.fixture(
    params=[
        pytest.param("emulated_cuda", marks=emulated),
        pytest.param("real_cuda", marks=pytest.mark.gpu),
    ]
)
def on_cuda(request):
    request.getfixturevalue(request.param)
    with ta.device("cuda"):
        yield


@pytest.fixture
def machine(emulated_cuda):
    with ta.device("cuda"):
        yield emulated_cuda


def cost(machine, function, *args):
    """Return what one call asks of the device."""
    machine.calls.clear()
    machine.launches.clear()
    function(*args)
    return dict(machine.calls)


def warmed(function, *args):
    compiled = ta.compile(function, "native")
    for _ in range(WARM):
        compiled(*args)
    return compiled


def regression(dropout=0.0):
    """Return a seeded model, its optimizer, and a step that has no guard."""
    ta.random.seed(5)
    layers = [nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 4), nn.Dropout(dropout)]
    model = nn.Sequential(*layers)
    opt = optim.Adam(model.parameters(), lr=0.01)

    def step(x, y):
        opt.zero_grad()
        loss = ((model(x) - y[:, None]) ** 2).mean()
        loss.backward()
        opt.step()
        return loss

    return model, opt, step


def assert_trains_as_eagerly(make, steps=8, between=lambda model, opt, number: None):
    outcomes = []
    for compiles in (False, True):
        model, opt, step = make()
        step, losses = ta.compile(step, "native") if compiles else step, []
        for number, batch in enumerate(batches(steps)):
            losses.append(step(*map(ta.tensor, batch)))  # each must outlast the later calls
            between(model, opt, number)
        outcomes.append([*[loss.numpy() for loss in losses], *state_of(model, opt)])
    assert_all_close(*outcomes)
    assert step.stats.replays >= steps - 2


# Launches and waits


@emulated
def test_a_step_without_guards_is_one_graph_and_never_waits(machine):
    batch = list(map(ta.tensor, batches(1)[0]))
    step = warmed(regression()[2], *batch)
    assert cost(machine, step, *batch) == {"graph": 1, "kernel": 2}
    assert machine.launches.count("ta_copy") == 2  # arguments in, loss out; all state is in place
    step = warmed(regression()[2], *batches(1)[0])
    assert cost(machine, step, *batches(1)[0]) == {"graph": 1, "kernel": 2, "upload": 2}


@emulated
def test_a_step_with_labels_is_one_graph_and_one_wait(machine):
    batch = list(map(ta.tensor, batches(1)[0]))
    step = warmed(trainer()[2], *batch)
    assert cost(machine, step, *batch) == {"graph": 1, "kernel": 2, "wait": 1}
    assert machine.launches.count("ta_copy") == 3  # and one for the gradients that cuBLAS makes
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
def test_dropout_costs_one_upload_and_no_wait(machine):
    batch = list(map(ta.tensor, batches(1)[0]))
    step = warmed(regression(0.5)[2], *batch)
    assert cost(machine, step, *batch) == {"graph": 1, "kernel": 2, "upload": 1}
    assert machine.launches.count("ta_copy") == 2


@emulated
def test_gradients_that_are_new_at_every_call_leave_in_one_launch(machine):
    model = regression()[0]
    backward = ta.compile(lambda x: model(x).sum().backward(), "native")
    for _ in range(6):
        model.zero_grad()
        calls = cost(machine, backward, ta.ones((5, 6)))
        assert_array_equal(model[3].bias.grad.numpy(), [5] * 4)
    assert (calls["graph"], calls["kernel"], calls.get("capture")) == (1, 2, None)


@emulated
def test_the_pool_stays_flat_and_a_dropped_plan_gives_its_memory_back(machine):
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
def test_state_that_keeps_moving_gets_a_slot_until_it_settles(machine, monkeypatch):
    monkeypatch.setattr(binding, "FIRST_PARDON", 20)
    total, one = ta.zeros(3), ta.ones(3)

    def add():
        total[...] += one

    step, kept = warmed(add), []
    machine.calls.clear()
    for _ in range(12):
        kept.append(total.detach())
        step()
    assert (machine.calls["capture"], machine.calls["graph"]) == (2, 12)
    assert cost(machine, step) == {"graph": 1, "kernel": 2}
    for _ in range(10):
        step()
    assert cost(machine, step) == {"graph": 1}
    assert [t[0].item() for t in [*kept, total]] == [*range(WARM, WARM + 12), WARM + 24]


def test_scratch_outlives_the_capture(on_cuda):
    """The partial sums lie in scratch, which must not go back to the pool."""
    x = ta.ones(9000)
    total = warmed(lambda x: x.sum(), x)
    others = [ta.full(4, 7.0) for _ in range(40)]
    assert total(x * 2).item() == 18000
    assert all(other.tolist() == [7] * 4 for other in others)


@emulated
def test_a_large_argument_is_not_copied(machine, monkeypatch):
    monkeypatch.setattr(binding, "BYTES_OF_A_LAUNCH", 2000)
    f = warmed(lambda x: ta.exp(x.sum(0)).sum(), ta.zeros((100, 3)))
    x = ta.full((100, 3), 0.01)
    assert cost(machine, f, x) == {"kernel": 2, "graph": 1}
    assert machine.launches == ["k0", "k1", "ta_copy"]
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


# Guards


@pytest.mark.parametrize("index", [5, -6, 2**40, -(2**62)])
def test_a_bad_index_changes_nothing_and_reaches_no_memory(on_cuda, index):
    table, calls = nn.Embedding(5, 3), ta.zeros((), dtype="int64")
    opt, seen = optim.Adam(table.parameters(), lr=0.1), ta.zeros(5)

    def step(ids):
        rows = F.dropout(table.weight[ids], 0.5)
        seen[ids] += 1
        calls[...] += 1
        opt.zero_grad()
        (rows * rows).sum().backward()
        opt.step()

    def state():
        return [*state_of(table, opt), seen.numpy(), calls.numpy(), ta.random.get_state()]

    compiled = warmed(step, ta.tensor([0, 1, 4]))
    before = state()
    with pytest.raises(IndexError, match=f"{index}"):
        compiled(ta.tensor([0, index, 2]))
    for now, then in zip(state(), before, strict=True):
        assert_array_equal(now, then)
    replays = compiled.stats.replays
    compiled(ta.tensor([2, 3, -1]))
    assert compiled.stats.replays == replays + 1
    assert seen.tolist() == [WARM, WARM, 1, 1, WARM + 1]


def test_a_branch_that_goes_the_other_way_writes_only_its_own_state(on_cuda):
    ups, downs = ta.zeros(2), ta.zeros(2, dtype="float16")

    def count(x):
        (ups if x.sum() > 0 else downs)[1:] += 1

    f, signs = ta.compile(count, "native"), [1, 1, 1, -1, 1, -1, -1, -1, 1, -1]
    for sign in signs:
        f(ta.full(3, float(sign)))
    assert (ups.tolist(), downs.tolist(), counts(f)) == ([0, 5], [0, 5], (2, 8, 0))


def test_a_primitive_never_sees_what_follows_a_failed_guard(on_cuda):
    @ta.primitive
    def root(x):
        if float(x.min()) < 0:
            os.environ["SAW_A_NEGATIVE"] = "yes"
        return x**0.5

    f = warmed(lambda x: root(x * 4) + 1 if x.min() > 0 else x, ta.ones(2))
    assert f(ta.full(2, -1.0)).tolist() == [-1, -1]
    assert f(ta.full(2, 4.0)).tolist() == [5, 5]
    assert os.environ.pop("SAW_A_NEGATIVE", None) is None


@emulated
def test_an_interrupt_leaves_host_and_device_state_in_step(machine, monkeypatch):
    here, there = ta.zeros(1, device="cpu"), ta.zeros(1)

    def count():
        here[...] += 1
        there[...] = here.to("cuda")

    step, launch = warmed(count), streams.Graph.launch
    monkeypatch.setattr(
        streams.Graph, "launch", lambda graph: (launch(graph), signal.raise_signal(signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        step()
    assert here.item() == there.item() == WARM + 1


# Steps that cannot be captured

UNCAPTURED = {
    "cuSOLVER": lambda x: ta.linalg.solve(x @ x.T + 1, x * 2).sum(0),
    "a mask": lambda x: (x * 2)[x > x.mean()].sum() + x,
    "a sort": lambda x: ta.sort(x * 2, axis=None) + 1,
    "by way of the host": lambda x: ((x * 2).to("cpu") + 1).to(x.device) * 3,
    "an integer power": lambda x: 2 ** (x * 2).astype("int64") + 1,
}


@pytest.mark.parametrize("name", UNCAPTURED)
def test_what_cannot_be_captured_runs_between_graphs(on_cuda, name):
    function = UNCAPTURED[name]
    compiled = ta.compile(function, "native")
    for shift in range(WARM):
        x = np.array([[1.0, 0, 5], [2, 7, 6]]) + shift
        assert_allclose(
            compiled(ta.tensor(x)).numpy(), function(ta.tensor(x, device="cpu")).numpy()
        )
    assert counts(compiled) == (1, WARM - 1, 0)


@emulated
def test_the_work_on_either_side_is_captured(machine):
    x = ta.tensor([[1.0, 0, 5], [2, 7, 6]])
    assert cost(machine, warmed(UNCAPTURED["cuSOLVER"], x), x)["graph"] == 2


@emulated
def test_state_on_two_devices_and_the_host_is_written_together_or_not_at_all(machine):
    totals = [ta.zeros(2, device=name) for name in ("cuda:1", "cpu", "cuda:0")]

    def step(x, index):
        chosen = x[index]
        for total in totals:
            total[...] += (x * 2).to(total.device)
        return totals[1].to("cuda") + chosen

    compiled = warmed(step, ta.ones(2), ta.tensor([0]))
    with pytest.raises(IndexError):
        compiled(ta.ones(2), ta.tensor([2]))
    assert compiled(ta.ones(2), ta.tensor([1])).tolist() == [2 * WARM + 3] * 2
    assert [total.tolist() for total in totals] == [[2 * WARM + 2] * 2] * 3


@pytest.mark.parametrize("dtype", ["float16", "complex64"])
def test_dtypes_without_generated_code(on_cuda, dtype):
    state = ta.zeros(3, dtype=dtype)

    def step(x):
        state[...] += (x * x).sum(0)
        return x.T @ x

    x = np.arange(6).reshape(2, 3).astype(dtype)
    assert_array_equal(warmed(step, x)(x).numpy(), x.T @ x, strict=True)
    assert_array_equal(state.numpy(), (WARM + 1) * (x * x).sum(0), strict=True)


def test_a_library_call_does_not_overwrite_the_state_that_it_reads(on_cuda):
    """Zero times infinity is mended after the product, by looking at the factors again."""
    state = ta.zeros(2, dtype="float16")

    def step(x):
        state[...] = scale(state, x)

    warmed(step, ta.full(2, np.inf, dtype="float16"))
    assert state.tolist() == [0, 0]


# When capture fails


def assert_falls_back(machine, complaint):
    with pytest.warns(ta.CompileWarning, match=f"{complaint}.*one by one") as caught:
        assert_trains_as_eagerly(trainer)
    assert len(caught) == 1 and not machine.capturing
    assert machine.calls["capture"] == 1


@emulated
def test_a_failed_capture_warns_once_and_launches_one_by_one(machine, monkeypatch):
    call = executor.Call.__call__

    def waiting(self, arrays):
        call(self, arrays)
        streams.get_current_stream().synchronize()

    monkeypatch.setattr(executor.Call, "__call__", waiting)
    assert_falls_back(machine, "could not be captured.*not permitted")


@emulated
@pytest.mark.parametrize("lost", range(-9, 0, 2))
def test_a_graph_that_lacks_a_launch_is_found_out_and_state_moves_once(machine, monkeypatch, lost):
    end = streams.Stream.end_capture

    def lossy(stream):
        del stream._work[lost]
        return end(stream)

    monkeypatch.setattr(streams.Stream, "end_capture", lossy)
    assert_falls_back(machine, "disagrees with an uncaptured run")


@emulated
def test_a_module_that_does_not_build_falls_back_to_cupy(machine, monkeypatch):
    monkeypatch.setattr(building, "toolchain_faults", set())
    monkeypatch.setattr(executor.Listing, "source", lambda listing: "no CUDA")
    f = ta.compile(lambda x: x + 1)
    with pytest.warns(ta.CompileWarning, match="(?s)could not be built.*through CuPy"):
        assert [f(ta.ones(1)).item() for _ in range(2)] == [2, 2]
    with pytest.raises(RuntimeError, match="could not be built"):
        ta.compile(lambda x: x + 1, "native")(ta.ones(1))


# Memory, threads and streams


@emulated
def test_running_out_of_memory_takes_back_idle_arenas_and_then_raises(machine):
    x = ta.ones((100, 100))
    f = warmed(lambda x: ((x * 2) @ x).sum(), x)
    ta.memory.release()
    machine.capacity = ta.memory.stats().bytes_in_use + 1000
    taken = ta.zeros(x.shape)  # which fits only where the arena was
    machine.capacity = ta.memory.stats().bytes_in_use + 2000
    with pytest.raises(MemoryError, match=r"cuda:0 is out of memory: [\d,]+ bytes are needed"):
        f(x)
    del taken
    machine.capacity *= 10
    assert [f(x).item() for _ in range(WARM)] == [2e6] * WARM


def test_threads_calling_at_once(on_cuda):
    f, wrong = ta.compile(lambda x: (x @ x + 1).sum(), "native"), []
    f(ta.ones((4, 4)))

    def work(number):
        with ta.device("cuda"):
            for _ in range(15):
                if f(ta.full((4, 4), float(number))).item() != 16 * (4 * number**2 + 1):
                    wrong.append(number)
                ta.cuda.synchronize()  # which must not spoil another thread's capture

    interval, threads = (
        sys.getswitchinterval(),
        [threading.Thread(target=work, args=(n,)) for n in range(4)],
    )
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert not wrong and counts(f)[::2] == (1, 0)


@emulated
def test_a_call_on_another_stream_waits_for_the_last_one(machine):
    x = ta.ones((2, 2))
    f, default = warmed(lambda x: x @ x, x), streams.get_current_stream()
    with cuda.backend(0).xp.cuda.Stream(non_blocking=True) as stream:
        assert f(x).tolist() == [[2, 2], [2, 2]]
    assert set(stream._waited_for) == {default}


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
