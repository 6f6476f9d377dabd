"""A compiled step on CUDA when guards fail, capture fails, memory runs out or calls overlap."""

import signal
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn, optim
from tensorad._backend import cuda
from tensorad._compiler import building
from tensorad._compiler.cuda import executor
from tensorad._ops.pointwise import scale
from tests.compiler.support import counts, state_of, trainer
from tests.cuda.standin import streams
from tests.cuda.stepping import WARM, assert_trains_as_eagerly, cost, warmed

emulated = pytest.mark.emulated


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


def test_a_primitive_never_sees_what_follows_a_failed_guard(on_cuda, capsys):
    @ta.primitive
    def root(x):
        print(float(x.min()))
        return x**0.5

    f = warmed(lambda x: root(x * 4) + 1 if x.min() > 0 else x, ta.ones(2))
    assert f(ta.full(2, -1.0)).tolist() == [-1, -1]
    assert f(ta.full(2, 4.0)).tolist() == [5, 5]
    assert set(capsys.readouterr().out.split()) == {"4.0", "16.0"}


@emulated
def test_an_interrupt_leaves_host_and_device_state_in_step(on_standin, monkeypatch):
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
def test_the_work_on_either_side_is_captured(on_standin):
    x = ta.tensor([[1.0, 0, 5], [2, 7, 6]])
    assert cost(on_standin, warmed(UNCAPTURED["cuSOLVER"], x), x)["graph"] == 2


@emulated
def test_state_on_two_devices_and_the_host_is_written_together_or_not_at_all(on_standin):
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


def assert_falls_back(on_standin, complaint):
    with pytest.warns(ta.CompileWarning, match=f"{complaint}.*one by one") as caught:
        assert_trains_as_eagerly(trainer)
    assert len(caught) == 1 and not on_standin.capturing
    assert on_standin.calls["capture"] == 1


@emulated
def test_a_failed_capture_warns_once_and_launches_one_by_one(on_standin, monkeypatch):
    call = executor.Call.__call__

    def waiting(self, arrays):
        call(self, arrays)
        streams.get_current_stream().synchronize()

    monkeypatch.setattr(executor.Call, "__call__", waiting)
    assert_falls_back(on_standin, "could not be captured.*not permitted")


@emulated
@pytest.mark.parametrize("lost", range(-9, 0, 2))
def test_a_graph_that_lacks_a_launch_is_found_out_and_state_moves_once(
    on_standin, monkeypatch, lost
):
    end = streams.Stream.end_capture

    def lossy(stream):
        del stream._work[lost]
        return end(stream)

    monkeypatch.setattr(streams.Stream, "end_capture", lossy)
    assert_falls_back(on_standin, "disagrees with an uncaptured run")


@emulated
def test_a_module_that_does_not_build_falls_back_to_cupy(on_standin, monkeypatch):
    monkeypatch.setattr(building, "toolchain_faults", set())
    monkeypatch.setattr(executor.Listing, "source", lambda listing: "no CUDA")
    f = ta.compile(lambda x: x + 1)
    with pytest.warns(ta.CompileWarning, match="(?s)could not be built.*through CuPy"):
        assert [f(ta.ones(1)).item() for _ in range(2)] == [2, 2]
    with pytest.raises(RuntimeError, match="could not be built"):
        ta.compile(lambda x: x + 1, "native")(ta.ones(1))


# Memory, threads and streams


@emulated
def test_running_out_of_memory_takes_back_idle_arenas_and_then_raises(on_standin):
    x = ta.ones((100, 100))
    f = warmed(lambda x: ((x * 2) @ x).sum(), x)
    ta.memory.release()
    on_standin.capacity = ta.memory.stats().bytes_in_use + 1000
    taken = ta.zeros(x.shape)  # which fits only where the arena was
    on_standin.capacity = ta.memory.stats().bytes_in_use + 2000
    with pytest.raises(MemoryError, match=r"cuda:0 is out of memory: [\d,]+ bytes are needed"):
        f(x)
    del taken
    on_standin.capacity *= 10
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
def test_a_call_on_another_stream_waits_for_the_last_one(on_standin):
    x = ta.ones((2, 2))
    f, default = warmed(lambda x: x @ x, x), streams.get_current_stream()
    with cuda.backend(0).xp.cuda.Stream(non_blocking=True) as stream:
        assert f(x).tolist() == [[2, 2], [2, 2]]
    assert set(stream._waited_for) == {default}
