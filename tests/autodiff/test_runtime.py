"""Threads, very deep graphs, and when buffers are freed."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorad as ta
from tests.autodiff.modes import MODES

N = 2**15


def in_another_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_another_threads_grad_ends_between_the_outer_and_the_inner_call(mode):
    started, release = threading.Event(), threading.Event()

    def waiting(z):
        started.set()
        release.wait(30)
        return z * z

    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(mode(waiting), 5.0)
        started.wait(30)

        def outer(x):
            release.set()
            assert other.result().item() == 10
            return x * mode(lambda y: x * y * y)(x)

        assert mode(outer)(2.0).item() == 24


def test_no_grad_is_local_to_its_thread():
    x = ta.tensor(1.0, requires_grad=True)
    with ta.no_grad():
        assert in_another_thread(ta.sin, x).requires_grad and not ta.sin(x).requires_grad


def test_work_handed_to_another_thread_is_differentiated():
    assert ta.grad(lambda x: in_another_thread(ta.square, x))(3.0).item() == 6


def test_threads_accumulate_into_one_leaf_without_loss():
    x = ta.tensor([0.0, 0.0], requires_grad=True)

    def work(_):
        for _ in range(500):
            x[:].sum().backward()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert x.grad.tolist() == [2000, 2000]


def long_sum(x):
    y = x
    for _ in range(100_000):
        y = y + x
    return y


def test_a_deep_graph_is_differentiated_printed_and_freed():
    assert ta.grad(long_sum)(ta.tensor(1.0)).item() == 100_001
    assert ta.jvp(long_sum, (1.0,), (1.0,))[1].item() == 100_001
    x = ta.tensor(1.0, requires_grad=True)
    y = long_sum(x)
    assert repr(y) == "tensor(100001., requires_grad=True)"
    y.backward(retain_graph=True)
    del y
    assert x.grad.item() == 100_001


@pytest.fixture
def buffers_held():
    """Switch the cycle collector off, and give a count of the N-element buffers newly in use."""
    gc.collect()
    gc.disable()
    before = ta.memory.stats().bytes_in_use
    yield lambda: (ta.memory.stats().bytes_in_use - before) / (8 * N)
    gc.enable()


def chain(x):
    for _ in range(5):
        x = ta.tanh(x)
    return x.sum()


def written(x):
    y = x * x
    tail = y[1:]
    y[0] = 1
    return (tail * tail).sum()


@pytest.mark.parametrize("f", [chain, written])
@pytest.mark.parametrize(
    "run",
    [
        lambda f, x: f(x),
        lambda f, x: f(x).backward(),
        lambda f, x: f(x).backward(create_graph=True),
        lambda f, x: ta.value_and_grad(f)(x),
        lambda f, x: ta.grad(lambda x: ta.grad(f)(x).sum())(x.detach()),
    ],
)
def test_dropping_the_tensors_frees_the_buffers(run, f, buffers_held):
    x = ta.ones(N).requires_grad_()
    result = run(f, x)
    assert buffers_held() >= 1
    del x, result
    assert buffers_held() == 0


def test_backward_frees_saved_values_while_the_loss_lives(buffers_held):
    x = ta.ones(N).requires_grad_()
    loss = chain(x)
    assert buffers_held() == 1 + 5
    loss.backward()
    assert buffers_held() == 2  # x and its gradient


def test_only_what_a_rule_needs_is_saved(buffers_held):
    x = ta.ones(N).requires_grad_()
    loss = (-(2 * x + 1) / 3).sum()
    assert loss.requires_grad and buffers_held() == 1


def test_a_small_copy_does_not_keep_its_source(buffers_held):
    kept = [take(ta.ones(N)) for take in (lambda x: x[0], lambda x: x[:2].copy())]
    assert len(kept) == 2 and buffers_held() == 0
