"""`ta.random`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorad as ta
from tests.ops.record import assert_matches

TABLE = np.arange(12.0).reshape(3, 4)
DRAWS = {
    "normal": lambda rng: rng.normal(),
    "normal with arrays": lambda rng: rng.normal([1, 2], 3, size=(4, 2)),
    "uniform": lambda rng: rng.uniform(-1, [2, 3]),
    "uniform, empty": lambda rng: rng.uniform(size=(0, 2)),
    "integers": lambda rng: rng.integers(10, size=5),
    "integers, one": lambda rng: rng.integers(-5, 5),
    "integers to the end": lambda rng: rng.integers(0, [1, 255], (9, 2), np.uint8, endpoint=True),
    "integers of 64 bits": lambda rng: rng.integers(2**64, size=3, dtype=np.uint64),
    "permutation": lambda rng: rng.permutation(9),
    "permutation of columns": lambda rng: rng.permutation(TABLE, axis=1),
    "choice": lambda rng: rng.choice(9),
    "choice of a row": lambda rng: rng.choice(TABLE),
    "choice with weights": lambda rng: rng.choice([3, 5, 7], (2, 4), p=[0.2, 0, 0.8]),
    "choice of columns": lambda rng: rng.choice(TABLE, 3, replace=False, axis=1),
}
each_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


@each_draw
def test_first_draw_is_that_of_numpys_philox(draw, device):
    ta.random.seed(5)
    for rng in (ta.random, ta.random.default_rng(5)):
        result = draw(rng)
        assert_matches(result, draw(np.random.Generator(np.random.Philox(5))))
        assert result.device == device


def test_state_restores_the_stream_and_generators_are_apart():
    ta.random.normal()
    state = ta.random.get_state()
    first, second = ta.random.normal(size=8), ta.random.normal(size=8)
    assert not set(first.tolist()) & set(second.tolist())
    for saved in (state, state.numpy()):
        ta.random.set_state(saved)
        ta.random.default_rng(0).normal()
        assert ta.random.normal(size=8).tolist() == first.tolist()
    rng = ta.random.default_rng()
    assert copy.deepcopy(rng).normal().item() == rng.normal().item()
    assert ta.random.default_rng().normal().item() != ta.random.default_rng().normal().item()


def test_threads_never_repeat_a_draw():
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: ta.random.uniform().item(), range(400)))) == 400


@pytest.mark.parametrize(("name", "mean", "std"), [("normal", 1, 3), ("uniform", 2, 3**-0.5)])
def test_moments_in_float32(name, mean, std):
    sample = getattr(ta.random, name)(1, 3, size=40_000, dtype=ta.float32).numpy()
    assert sample.dtype == np.float32
    np.testing.assert_allclose([sample.mean(), sample.std()], [mean, std], atol=4 * std / 200)


def test_categorical_follows_the_softmax(device):
    logits = np.broadcast_to([np.log(2), -np.inf, np.log(6)], (10_000, 3))
    shares = np.bincount(ta.random.categorical(logits).numpy()) / 10_000
    assert shares[1] == 0 and shares[0] == pytest.approx(0.25, abs=4 * 0.0044)
    assert ta.random.categorical(logits.T, axis=0).shape == (10_000,)


def test_draws_are_differentiable_in_their_parameters():
    noise = np.random.Generator(np.random.Philox(0)).normal(size=4)
    slopes = ta.grad(lambda m, s: ta.random.normal(m, s, 4).sum(), (0, 1))(1.0, 2.0)
    np.testing.assert_allclose([slope.item() for slope in slopes], [4, noise.sum()])


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.normal(scale=-1),
        lambda rng: rng.normal([0, 0], size=3),
        lambda rng: rng.normal(size=-1),
        lambda rng: rng.normal(size=1.5),
        lambda rng: rng.uniform(1, 0),
        lambda rng: rng.integers(0),
        lambda rng: rng.integers(300, dtype=np.uint8),
        lambda rng: rng.integers(3, dtype=float),
        lambda rng: rng.choice(2, 3, replace=False),
        lambda rng: rng.choice(2, p=[0.5, 0.6]),
        lambda rng: rng.choice([]),
        lambda rng: rng.permutation(TABLE, axis=2),
    ],
)
def test_a_bad_draw_raises_numpys_error_and_leaves_the_state(draw):
    with pytest.raises((TypeError, ValueError)) as theirs:
        draw(np.random.default_rng(0))
    before = ta.random.get_state().tolist()
    with pytest.raises(theirs.type):
        draw(ta.random)
    assert ta.random.get_state().tolist() == before


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: ta.random.seed(-1), ValueError),
        (lambda: ta.random.seed(1.5), TypeError),
        (lambda: ta.random.set_state([1, 2]), ValueError),
        (lambda: ta.random.normal(dtype=int), TypeError),
        (lambda: ta.random.categorical([-np.inf, -np.inf]), ValueError),
        (lambda: ta.random.categorical([np.nan, 0]), ValueError),
    ],
)
def test_bad_input(call, error):
    with pytest.raises(error):
        call()
