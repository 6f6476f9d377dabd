"""Steps that run in parts on several threads, and the order of generated loops."""

import numpy as np
import pytest

import tensorad as ta
from tensorad._backend.threads import bound
from tensorad._compiler.placement import SCRATCH
from tests.compiler.agreement import check_many
from tests.compiler.support import (
    assert_all_close,
    batches,
    counts,
    program,
    replayed,
    state_of,
    tiny_bands,
    trainer,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("c_compiler", "poisoned_pool"),
]


def test_random_programs_in_the_smallest_parts():
    with tiny_bands():
        check_many(4, 1, "native")


def test_training_on_ragged_parts_gives_the_same_bits_on_any_threads(monkeypatch):
    data, states = batches(3, rows=2053, features=20), []
    for threads in (None, 1, 2):
        model, opt, step = trainer((20, 33, 4), ta.optim.SGD, ta.nn.Tanh, momentum=0.9)
        if threads:
            monkeypatch.setattr(bound(), "value", threads)
            step = ta.compile(step, backend="native")
        for x, y in data[:2]:
            step(x, y)
        if threads:
            labels = data[0][1].copy()
            labels[-1] = 4  # in the last part
            with pytest.raises((IndexError, ValueError)):
                step(data[0][0], labels)
        with ta.profile():  # which runs a band one step at a time
            step(*data[2])
        states.append(state_of(model, opt))
    assert counts(step)[1] == 2
    assert_all_close(states[1], states[0])
    assert [a.tobytes() for a in states[1]] == [a.tobytes() for a in states[2]]


def test_rows_go_through_products_and_loops_in_scratch():
    def f(x, w):
        return x.T @ (ta.tanh(x @ w) @ w)

    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(4099, 24)), rng.normal(size=(24, 24))
    plan = program(f, x, w)
    *members, _ = plan.steps
    assert len({step.cut.band for step in members}) == 1
    assert [plan.places[step.writes[0]].array == SCRATCH for step in members] == [1, 1, 1, 0]
    np.testing.assert_allclose(replayed(f, x, w).numpy(), x.T @ (np.tanh(x @ w) @ w), atol=1e-9)


def test_a_guard_in_any_part_is_heard():
    f = ta.compile(lambda table, index: table[index], backend="native")
    table, index = np.arange(5.0), np.arange(400_003) % 5
    for _ in range(2):
        np.testing.assert_array_equal(f(table, index).numpy(), index)
    for position in (0, 200_000, -1):
        wrong = index.copy()
        wrong[position] = 5
        with pytest.raises(IndexError):
            f(table, wrong)


def test_float32_column_sums_of_a_million_rows_are_accurate():
    x = np.full((1_000_003, 3), 0.1, np.float32)
    total = replayed(lambda x: x.sum(0), x).numpy()
    # The bound for 1,024 blocks of 1,024 rows. In one run the sum is off by 1e-2.
    np.testing.assert_allclose(total, x.sum(0, np.float64), rtol=1024 * 2.0**-24)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extremes_transposes_and_short_rows(dtype):
    def f(xp, x, wide):
        whole = (wide * 9).astype(np.int32)
        return [
            *(x.max(1), x.min(1), x.T.max(0), wide.max(), wide.T.min(1)),
            *(whole.min(1), (wide > 3).max(1)),
            *(wide.T + 1, wide[::-1, :450] - wide[:450, 3:].T[:451], xp.tanh(x[:, :3] + x[1, :3])),
        ]

    rng = np.random.default_rng(0)
    x, wide = rng.normal(size=(41, 37)).astype(dtype), rng.normal(size=(451, 454)).astype(dtype)
    x[0, 36], x[2, 0], x[3], x[4], x[5] = np.nan, -np.nan, -np.inf, np.inf, -abs(x[5])
    *exact, rounded = replayed(lambda x, wide: f(ta, x, wide), x, wide)
    *expected, close = f(np, x, wide)
    for ours, theirs in zip(exact, expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
    np.testing.assert_allclose(rounded.numpy(), close, rtol=8 * np.finfo(dtype).eps)
