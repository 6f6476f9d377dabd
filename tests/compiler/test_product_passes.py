"""The passes that merge products. Small integers make every sum exact, in any order."""

import numpy as np
import pytest

import tensorad as ta
from tensorad._compiler.product_sums import MOST_TERMS
from tests.compiler.support import integers, program, replayed


def names(f, *arrays):
    return [node.op.name for node in ta.record(f, *arrays).optimize()]


def check(f, *arrays, backend="native"):
    for ours, theirs in zip(replayed(f, *arrays, backend=backend), f(*arrays), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)


def sums(g, h):
    """Sums of each kind: wide, narrow, of dot products, empty, and of unlike terms."""
    steps = range(len(g))
    return [
        sum(g[t].T @ h[t] for t in steps),
        sum(g[t].T @ h[t, :, :2] for t in steps),
        sum(g[t, :, :2].T @ h[t] for t in steps),
        sum(g[t] @ g[-t, :3].T for t in steps),
        sum(h[t, :, :0] @ g[-t, :0] for t in steps),
        g[0].T @ h[1] + g[1, :3].T @ h[0, :3] + g[2].T @ h[2],
        g[0].T @ h[2] + g[1, :, :1].T @ h[2],
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_of_products(dtype, backend, poisoned_pool):
    shapes = [(MOST_TERMS + 3, 11, 37), (MOST_TERMS + 3, 11, 21)]
    check(sums, *[integers(shape, dtype) for shape in shapes], backend=backend)


def test_large_sums_are_shared_out(c_compiler, poisoned_pool):
    def f(g, h):
        return [
            sum(g[t].T @ h[t] for t in range(len(g))),
            sum(g[t, :, :40].T @ h[t, :, :40] for t in range(len(g))),
        ]

    check(f, integers((37, 23, 150)), integers((37, 23, 45)))


def test_a_loops_weight_gradient_needs_no_buffer_for_each_turn(c_compiler):
    def loss(w, h):
        for _ in range(2 * MOST_TERMS):
            h = ta.tanh(h @ w)
        return h.sum()

    w, h = np.eye(64), np.ones((1, 64))
    assert names(ta.grad(loss), w, h).count("matmul_sum") <= 3
    assert sum(program(ta.grad(loss), w, h).arena_bytes.values()) < 6 * w.nbytes


def test_a_product_that_is_used_twice_is_computed_once():
    def f(a, b):
        shared = a @ b
        return shared + b @ a, shared

    found = names(f, integers((5, 5)), integers((5, 5)))
    assert (found.count("matmul"), found.count("matmul_sum")) == (1, 1)


def test_a_product_that_is_read_only_transposed_is_computed_so(backend):
    def f(a, b):
        both = a[1:] @ b
        return (a @ b).T + 1, (a @ b[::-1, :6].T).T + 1, both.T + 1, both

    arrays = integers((5, 6)), integers((6, 7))
    sums = [node for node in ta.record(f, *arrays).optimize() if node.op.name == "add"]
    assert [node.inputs[0].op.name for node in sums] == ["matmul", "matmul", "view"]
    check(f, *arrays, backend=backend)


def test_a_factor_is_read_before_it_is_overwritten(backend):
    def f(x, w):
        x, total, ahead = x.copy(), 0, []
        for t in range(1, len(x)):
            product = x[t - 1].T @ x[t]
            ahead.append(x[t] @ w)
            x[t] = x[t - 1] - x[t]
            total = product + total
        return [total, x, *ahead]

    check(f, integers((6, 3, 4)), integers((4, 4)), backend=backend)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_thin_product_joins_the_next_loop(depth, backend):
    def f(x, w):
        return [(x @ w.T + 1) * 2, x[::-2, ::-1] @ w.T.copy(), x.T.copy().T @ w[1:].T]

    x, w = integers((7, depth)), integers((11, depth))
    x[0, 0], x[1, -1], w[2, 0] = np.inf, 0, -np.inf
    assert "matmul" not in names(f, x, w)
    check(f, x, w, backend=backend)


@pytest.mark.parametrize(
    ("part", "count"),
    [
        (lambda x, t: x[t], 1),
        (lambda x, t: x[5 - t], 1),
        (lambda x, t: x[:, t], 1),
        (lambda x, t: x[t, :1], 1),
        (lambda x, t: x[t, :, ::-1], 1),
        (lambda x, t: x[[0, 1, 2, 5, 4, 3][t]], 2),
        (lambda x, t: x[t, :4], 6),
        (lambda x, t: x.reshape(1, -1)[:, t : t + 4], 6),
    ],
)
def test_evenly_spaced_parts_are_multiplied_at_once(part, count):
    def f(x, w):
        products = [part(x, t) @ w for t in range(6)]
        return [y for p in products for y in (p, p[:, 1::2] * 2, p.T.reshape(-1), p[[0, 0]])]

    arrays = integers((6, 6, 4)), integers((4, 5))
    assert names(f, *arrays).count("matmul") == count
    check(f, *arrays, backend="replay")


def test_parts_of_a_stacked_product_and_a_weight_turned_once(backend, poisoned_pool):
    def f(x, w, narrow):
        first = [x[:, t] @ w.T for t in range(9)]
        second = [first[0][t : t + 1] @ w for t in range(3)]
        return second + [(p + 1) @ b for p in first for b in (w.T, w[::-1].T, narrow)]

    arrays = integers((3, 9, 19)), integers((19, 19)), integers((19, 2))
    assert names(f, *arrays).count("copy") == 3
    check(f, *arrays, backend=backend)


def test_threads_take_a_small_batch_through_many_turns_of_a_loop(c_compiler, poisoned_pool):
    def loss(w, bias, h):
        for _ in range(12):
            gates = h @ w.T + bias
            h = ta.tanh(gates[:, :64]) * ta.tanh(gates[:, 64:])
        return h.sum()

    rng, gradient = np.random.default_rng(0), ta.grad(loss, argnums=(0, 1))
    arrays = rng.normal(size=(128, 64)) / 8, rng.normal(size=128), rng.normal(size=(35, 64))
    steps = [s for s in program(gradient, *arrays).steps if s.nodes[-1].op.name == "matmul"]
    assert len(steps) == 23
    assert all(step.cut for step in steps)
    assert len({step.cut.band for step in steps}) <= 8
    for ours, theirs in zip(replayed(gradient, *arrays), gradient(*arrays), strict=True):
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=1e-9, atol=1e-12)


@pytest.mark.emulated
def test_the_passes_that_serve_cuda_too(emulated_cuda):
    def f(x, w):
        stacked = [part @ w for t in range(3) for part in (x[t], x[:, t])]
        return [p + 1 for p in (*stacked, (x[0] @ w[::-1]).T, x[1, :, :2] @ w[:2])]

    arrays = integers((3, 3, 4)), integers((4, 9))
    tensors = [ta.tensor(array, device="cuda") for array in arrays]
    assert names(f, *tensors).count("matmul") == 3
    for ours, theirs in zip(replayed(f, *tensors), f(*arrays), strict=True):
        np.testing.assert_array_equal(ours.to("cpu").numpy(), theirs, strict=True)
