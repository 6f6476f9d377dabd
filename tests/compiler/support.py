"""What several of the compiler's tests use."""

from contextlib import ExitStack
from unittest import mock

import numpy as np

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn, optim
from tensorad._compiler import bands, native, splits


def replayed(f, *args, backend="native"):
    """Return the result of `f` from a replay, not from the recording."""
    compiled = ta.compile(f, backend=backend)
    compiled(*args)
    result = compiled(*args)
    assert compiled.stats.replays == 1
    return result


def program(f, *args):
    """Return the program that the native executor is given for a call of `f`."""
    with mock.patch.object(native, "Listing", wraps=native.Listing) as listing:
        ta.compile(f, backend="native")(*args)
    return listing.call_args.args[0]


def counts(compiled):
    return compiled.stats.recordings, compiled.stats.replays, compiled.stats.eager_calls


def trainer(sizes=(6, 9, 4), optimizer=optim.Adam, activation=nn.ReLU, **options):
    """Return a seeded model, its optimizer and its training step."""
    ta.random.seed(3)
    inner = [nn.Linear(sizes[0], sizes[1]), activation(), nn.Linear(sizes[1], sizes[2])]
    model = nn.Sequential(*inner)
    opt = optimizer(model.parameters(), **{"lr": 0.01, **options})

    def step(x, y):
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        return loss

    return model, opt, step


def batches(count, rows=5, features=6, classes=4):
    rng = np.random.default_rng(1)
    shape = (count, rows, features)
    return list(zip(rng.normal(size=shape).astype("f"), rng.integers(classes, size=shape[:2])))


def state_of(model, opt):
    """Return copies of the parameters, their gradients and the optimizer's state."""
    params = list(model.parameters())
    moments = [tensor for param in params for tensor in opt.state[param].values()]
    return [t.numpy() for t in params + moments + [p.grad for p in params if p.grad is not None]]


def assert_all_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


def integers(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


# Rows, columns and depth. They reach each tile and each method of `kernels/cpu/multiply.h`.
SMALL_PRODUCTS = [(m, n, 7) for m, n in enumerate([70, 64, 35, 16, 13, 8, 5, 21, 33, 3, 45], 1)]
SMALL_PRODUCTS += [(1, 1, 1), (7, 3, 259), (1, 65, 515), (33, 1, 5), (5, 64, 0), (0, 3, 2)]
SMALL_PRODUCTS += [(9, 1, 77), (1, 1, 64), (13, 2, 35), (2, 9, 70), (3, 300, 131), (6, 1, 16500)]
SMALL_PRODUCTS += [(2, 300, 230), (7, 140, 140)]
# These are cut by rows, by columns, and along the sum.
SHARED_PRODUCTS = [(523, 37, 70), (27, 301, 270), (35, 19, 1100), (40, 2, 3001), (3001, 2, 40)]


def check_products(sizes, dtype):
    def products(pairs):
        return [
            (
                a @ b,
                at.T @ b,
                a @ bt.T,
                at.T @ bt.T,
                a[::-1, ::2] @ b[::2, ::-1],
                a[1:, 1:] @ b[1:, 1:],
            )
            for a, b, at, bt in pairs
        ]

    rng = np.random.default_rng(0)
    # Small integers make every sum exact, in whatever order it is taken.
    pairs = [
        [rng.integers(-4, 5, shape).astype(dtype) for shape in [(m, k), (k, n)]]
        for m, n, k in sizes
    ]
    pairs = [(a, b, a.T.copy(), b.T.copy()) for a, b in pairs]
    for ours, theirs in zip(replayed(products, pairs), products(pairs), strict=True):
        for product, expected in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(product.numpy(), expected, strict=True)
    return ta.compile(products).source(pairs)


def tiny_bands():
    """Return a context in which even the smallest steps are divided into parts."""
    stack = ExitStack()
    stack.enter_context(mock.patch.multiple(bands, LEAST_WORK=0, LEAST_TURNS=2))
    smallest = {"_SHORTEST_RUN": 1, "_FEWEST_FOLDED": 2, "_FEWEST_ROWS": 1, "ENOUGH_PARTS": 4}
    stack.enter_context(mock.patch.multiple(splits, **smallest))
    stack.enter_context(mock.patch.object(bands, "ENOUGH_PARTS", 3))
    return stack
