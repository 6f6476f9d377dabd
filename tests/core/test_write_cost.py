"""A loop of small writes copies no whole array, forward or backward.

Only whole arrays are large enough for the pool here, so its loans count their copies.
"""

import numpy as np
import pytest

import tensorad as ta

SHAPE = (4096, 8)


def element(y, x, i):
    y[i, 0] = y[i - 1, 0] * x[i, 0] + 1


def row(y, x, i):
    y[i] = y[i - 1] * x[i] + 1


def chained(y, x, i):
    y[i][1:] += ta.sin(y.T[1:, i - 1]) * x[i][:-1]


def product(y, x, i):
    y[i] = x[:8] @ y[i - 1] + y[i - 1] @ x[:8]


def layer(y, x, i):
    y[i] = ta.nn.functional.linear(y[i - 1], x[:8])


def indexed(y, x, i):
    y[[i, i + 1]] += y[[i - 1, i]] * x[[i, i]]


def copied(y, x, i):
    kept = [y[i - 1].copy(), y[i - 1].detach(), y[i - 1].flatten(), ta.tensor(y[i - 1])]
    y[i] = x[i]
    y[i + 1] = kept[0] * kept[1] + kept[2] * kept[3]


def moved(y, x, i):
    y[i] = x[i]
    y[i + 1] = y[i]


def loans(function, *args):
    before = ta.memory.stats()
    function(*args)
    after = ta.memory.stats()
    return after.allocations + after.reuses - before.allocations - before.reuses


@pytest.mark.parametrize("write", [element, row, chained, product, layer, indexed, copied, moved])
@pytest.mark.parametrize("order", [0, 1, 2])
def test_whole_copies_do_not_grow_with_the_loop(write, order):
    def run(steps):
        def f(x):
            y = x * 1
            for i in range(1, steps):
                write(y, x, i)
            return (y * y).sum()

        orders = [f, ta.grad(f), ta.grad(lambda x: ta.grad(f)(x).sum())]
        orders[order](ta.full(SHAPE, 0.01))

    assert 0 < loans(run, 24) == loans(run, 8)


def test_writing_rows_of_a_parameter_copies_nothing():
    w = ta.tensor(np.ones(SHAPE), requires_grad=True)

    @ta.no_grad()
    def run():
        for i in range(8):
            w[i] -= 1
            w.data[i, 0] = 5

    assert loans(run) == 0
    assert w[7].tolist() == [5, 0, 0, 0, 0, 0, 0, 0]
