"""Dropout: its statistics, and that its mask follows the seed alone."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn


def seeded(f, *args):
    ta.random.seed(5)
    return [f(*args).numpy() for _ in range(3)]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_it_drops_its_share_and_scales_the_rest(device, dtype):
    y = F.dropout(ta.full((100, 100), 3, dtype), 0.25).numpy()
    assert (y.dtype, set(y.ravel())) == (dtype, {0, 4})
    assert (y == 0).mean() == pytest.approx(0.25, abs=4 * (0.25 * 0.75 / y.size) ** 0.5)


def test_one_seed_gives_one_mask_eager_and_compiled_on_every_device(device):
    layer, x = nn.Dropout(0.5), np.arange(1.0, 42.0)
    with ta.device("cpu"):
        expected = seeded(layer, x)
    assert len({tuple(y) for y in expected}) == 3
    compiled = ta.compile(layer)
    assert_array_equal(seeded(layer, ta.tensor(x)), expected)
    assert_array_equal(seeded(compiled, ta.tensor(x)), expected)
    assert compiled.stats.replays == 2
    layer.eval()
    assert_array_equal(compiled(ta.tensor(x)).numpy(), x)


@pytest.mark.parametrize("wrap", [lambda f: f, ta.checkpoint], ids=["plain", "checkpoint"])
def test_both_passes_have_the_same_mask(device, wrap):
    x = ta.full(64, 3.0).requires_grad_()
    y = wrap(lambda x: F.dropout(x) ** 2)(x)
    y.sum().backward()
    assert set(y.tolist()) == {0, 36}
    assert_array_equal(x.grad.numpy(), y.numpy() * 2 / 3)


def test_the_extreme_rates_and_eval_draw_nothing_or_keep_nothing(device):
    x, state = ta.tensor([np.nan, np.inf, 1.0]), ta.random.get_state()
    assert F.dropout(x, 0.0) is x and F.dropout(x, training=False) is x
    assert ta.random.get_state().tolist() == state.tolist()
    assert F.dropout(x, 1.0).tolist() == [0, 0, 0]


def test_in_place():
    x = ta.ones(64)
    assert nn.Dropout(inplace=True)(x) is x and set(x.tolist()) == {0, 2}


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Dropout1d, (8, 9, 5)), (nn.Dropout2d, (8, 9, 5, 2))]
)
def test_whole_channels_are_dropped(device, layer, shape):
    y = layer()(ta.ones(shape)).numpy().reshape(72, -1)
    assert (y == y[:, :1]).all() and set(y[:, 0]) == {0, 2}


def test_each_example_of_a_vmap_has_its_own_mask(device):
    shared = ta.ones(64)
    for f in (F.dropout, lambda x: F.dropout(shared), ta.grad(lambda x: F.dropout(x).sum())):
        assert len({tuple(row) for row in ta.vmap(f)(ta.ones((3, 64))).tolist()}) == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Dropout(1.5), ValueError, "Dropout: p is 1.5"),
        (lambda: F.dropout(ta.ones(2), np.nan), ValueError, "p is nan"),
        (lambda: F.dropout(ta.arange(2)), TypeError, "expected floats"),
        (lambda: F.dropout2d(ta.ones((2, 2, 2))), ValueError, "could be"),
        (lambda: F.dropout1d(ta.ones(2)), ValueError, "a channel axis"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
