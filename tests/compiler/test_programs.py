"""Random programs of views, writes and arithmetic: a replay leaves what NumPy leaves."""

import numpy as np
import pytest

import tensorad as ta

N = 4


def random_key(rng):
    start = int(rng.integers(N - 1))
    parts = [
        start,
        slice(start, start + 2),
        slice(None),
        slice(None, None, -1),
        slice(start % 2, None, 2),
    ]
    if rng.random() < 0.2:
        return rng.integers(-N, N, 3).tolist(), parts[rng.integers(1, 5)]
    return parts[rng.integers(5)], parts[rng.integers(5)]


def script(seed):
    """Return a program: for each statement its kind, a key, and three numbers to choose with."""
    rng = np.random.default_rng(seed)
    return [
        (int(rng.integers(9)), random_key(rng), *rng.integers(840, size=3).tolist())
        for _ in range(14)
    ]


def run(program, xp, arrays):
    """Run a program on square arrays, some of which it overwrites."""
    pool, kept = list(arrays), []
    for choice, key, first, second, variant in program:
        a, b = pool[first % len(pool)], pool[second % len(pool)]
        if choice == 0:
            pool.append([a.T, a[::-1], a[:, ::-1].T][variant % 3])
        elif choice == 1:
            pool.append(xp.tanh(a) * b + a[0])
        elif choice == 2:
            pool.append(a @ b / N - b.mean(variant % 2, keepdims=True))
        elif choice == 3:
            a[key] = b[key]
        elif choice == 4:
            a[key] += xp.sin(b.T[key])
        elif choice == 5:
            a *= xp.cos(b)
        elif choice == 6:
            a[...] = b
        elif choice == 7:
            pool.append(a.copy())
        else:
            kept.append((a[key] * 2).sum())
    return [*kept, *[array.copy() for array in pool[-3:]]]


@pytest.mark.parametrize("seed", range(40))
def test_values_and_state_are_numpys(seed, backend, poisoned_pool):
    start = np.random.default_rng(seed).normal(size=(3, N, N))
    expected, (argument, *state) = list(start.copy()), map(ta.tensor, start)
    program = script(seed)
    compiled = ta.compile(lambda x: run(program, ta, [x, *state]), backend=backend)
    for _ in range(3):
        results = compiled(argument)
        for ours, theirs in zip(
            [*results, argument, *state], [*run(program, np, expected), *expected], strict=True
        ):
            np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-9, atol=1e-12)
    assert compiled.stats.replays == 2


@pytest.mark.parametrize("seed", range(40, 60))
def test_gradients_are_finite_differences(seed, backend, poisoned_pool):
    program = script(seed)

    def loss(xp, x):
        return sum(xp.sin(value).sum() for value in run(program, xp, [x[0] * 1, x[1] * 1]))

    compiled = ta.compile(ta.grad(lambda x: loss(ta, x)), backend=backend)
    other, x, direction = np.random.default_rng(seed).normal(size=(3, 2, N, N)) / 2
    compiled(other)
    slope = (loss(np, x + 1e-6 * direction) - loss(np, x - 1e-6 * direction)) / 2e-6
    assert np.vdot(compiled(x).numpy(), direction) == pytest.approx(slope, rel=1e-6, abs=1e-7)
    assert compiled.stats.replays == 1
