"""The buffer pool and `ta.memory`."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorad as ta
from tensorad._backend.cpu import CPU
from tensorad._backend.pool import ALIGNMENT, Pool, size_class
from tensorad._backend.protocol import Backend

FLOAT = np.dtype(np.float64)
N, NBYTES = 2**15, 2**18


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setattr(Backend, "cache_limit", Backend.cache_limit)  # restored afterwards
    gc.collect()
    ta.memory.release()


def test_size_classes_fit_and_waste_little():
    for nbytes in [*range(3000), 2**20 - 1, 2**20, 2**20 + 1]:
        assert nbytes <= size_class(nbytes) <= 1.25 * nbytes + ALIGNMENT


def test_counters_follow_loans():
    pool = Pool()
    first, second = pool.lend((N,), FLOAT, NBYTES), pool.lend((N,), FLOAT, NBYTES)
    assert first.ctypes.data % ALIGNMENT == 0 and not np.shares_memory(first, second)
    del first, second
    assert pool.stats() == ta.memory.MemoryStats(2, 0, 0, 2 * NBYTES, 2 * NBYTES)
    again = pool.lend((N - 5,), FLOAT, NBYTES - 40)
    assert again.shape == (N - 5,)
    assert pool.stats() == ta.memory.MemoryStats(2, 1, NBYTES, NBYTES, 2 * NBYTES)


@pytest.mark.parametrize(
    "hold", [lambda a: a[1:][::2], lambda a: a.reshape(2, -1).T, lambda a: a.view(int), memoryview]
)
def test_buffer_returns_with_its_last_holder(hold):
    pool = Pool()
    holder = hold(pool.lend((N,), FLOAT, NBYTES))
    assert pool.stats().bytes_in_use == NBYTES
    del holder
    assert pool.stats().bytes_in_use == 0


def test_poison_fills_a_returned_buffer_with_nan(poisoned_pool):
    CPU.empty((4,), FLOAT).fill(1)
    assert np.isnan(CPU.empty((4,), FLOAT)).all()


@pytest.mark.parametrize("size", [4, N])
def test_a_second_holder_ends_exclusive_ownership(size):
    box = [CPU.empty((size,), FLOAT)]
    answers = [CPU.is_exclusive(box[0])]  # outside `assert`, which pytest makes hold its parts
    for hold in (lambda a: a, lambda a: a[1:][1:]):
        box.append(hold(box[0]))
        answers += [CPU.is_exclusive(box[0]), CPU.is_exclusive(box[1])]
        box.pop()
    assert answers == [True, False, False, False, False]


def test_threads_never_share_a_buffer():
    def work(value):
        return all((ta.full(N, value) * 2).numpy().min() == 2 * value for _ in range(50))

    before = ta.memory.stats().bytes_in_use
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, [1.0, 2.0, 3.0, 4.0]))
    assert ta.memory.stats().bytes_in_use == before


def test_steady_training_takes_no_new_memory(device):
    w = ta.tensor(np.ones((256, 128)), requires_grad=True)
    x, counts = ta.ones((256, 256)), []
    for _ in range(4):
        w.grad = None
        ta.tanh(x @ w).sum().backward()
        counts.append(ta.memory.stats())
    assert counts[3].allocations == counts[2].allocations
    assert counts[3].reuses > counts[2].reuses


def test_release_and_cache_limit():
    tensors = [ta.zeros(N) for _ in range(4)]
    tensors.clear()
    assert ta.memory.stats().bytes_cached == 4 * NBYTES
    ta.memory.set_cache_limit(2 * NBYTES)
    assert ta.memory.stats().bytes_cached == 2 * NBYTES
    ta.zeros(4 * N)
    assert ta.memory.stats().bytes_cached == 2 * NBYTES
    ta.memory.release()
    assert ta.memory.stats().bytes_cached == 0


@pytest.mark.parametrize(("limit", "error"), [(-1, ValueError), (1.5, TypeError)])
def test_bad_cache_limit(limit, error):
    with pytest.raises(error):
        ta.memory.set_cache_limit(limit)
