"""The short cuts of a backward pass on raw arrays, most of which only large arrays take."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import tensorad as ta
from tensorad._autodiff import reverse

SHAPE = (701, 53)  # more than two blocks, and no multiple of one
X = np.random.default_rng(0).standard_normal(SHAPE)


def test_a_sum_in_place_spares_what_others_hold():
    x, y = ta.tensor(X, requires_grad=True), ta.tensor(X, requires_grad=True)
    seed = ta.tensor(X + 1)
    (2 * x + 3 * x + (x + x) + y).backward(seed)
    np.testing.assert_allclose(x.grad.numpy(), 7 * (X + 1), rtol=1e-14)
    np.testing.assert_array_equal(y.grad.numpy(), X + 1)
    np.testing.assert_array_equal(seed.numpy(), X + 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_partial_by_blocks_keeps_zero_cotangents_zero(dtype, order):
    values = np.abs(X).astype(dtype)
    values[::5], values[-1, -1] = 0, np.nan
    seed = np.where(values > 0, X, 0).astype(dtype).transpose(order)
    x = ta.tensor(values, requires_grad=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        ta.log(x.transpose(order)).backward(seed)
        expected = np.where(values > 0, X / values, 0)
    np.testing.assert_allclose(x.grad.numpy(), expected, rtol=4 * np.finfo(dtype).eps)


def test_a_graph_is_swept_raw_only_once_its_levels_have_ended(monkeypatch):
    made, saved_values = [], reverse.SavedValues
    monkeypatch.setattr(reverse, "SavedValues", lambda *how: made.append(1) or saved_values(*how))
    w = ta.tensor(0.7, requires_grad=True)
    ta.jvp(lambda x: ta.sin(w * x), (2.0,), (1.0,))[1].backward()
    assert w.grad.item() == pytest.approx(np.cos(1.4) - 1.4 * np.sin(1.4))
    assert not made
    assert ta.hvp(ta.sin, 2.0, 1.0).item() == pytest.approx(-np.sin(2))
    assert made


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [0, (0, 1), 1, (0, 1, 2)])
def test_a_large_sum_over_leading_axes_is_numpys(axis, keepdims):
    x = X[:700].astype("float32").reshape(350, 2, 53)
    expected = x.sum(axis, keepdims=keepdims)
    np.testing.assert_array_equal(ta.tensor(x).sum(axis, keepdims=keepdims).numpy(), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("count", [1, 101, 20001])
def test_expit_is_accurate_in_both_tails(dtype, count):
    x = np.linspace(-80, 80, count).astype(dtype)
    expected = scipy.special.expit(x.astype(np.float64))
    np.testing.assert_allclose(ta.special.expit(x).numpy(), expected, rtol=4 * np.finfo(dtype).eps)
    ends = ta.special.expit(np.array([-np.inf, -1e4, 1e4, np.inf, np.nan], dtype))
    np.testing.assert_array_equal(ends.numpy(), [0, 0, 1, 1, np.nan])


def test_a_sigmoid_does_not_wait_for_scipy():
    code = "import sys, tensorad as ta; ta.grad(ta.nn.functional.sigmoid)(1.0); print(*sys.modules)"
    root = Path(__file__).parents[2]
    assert "scipy" not in subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gelus_slope_from_its_value_holds_where_the_quotient_fails(dtype):
    info = np.finfo(dtype)
    x = (3 * X).astype(dtype).ravel()
    x[-8:] = 0, info.smallest_subnormal, -info.tiny, -40, -info.max, info.max, -np.inf, np.inf
    near = np.clip(x.astype(np.float64), -40, 40)
    expected = scipy.special.ndtr(near) + near * np.exp(-near * near / 2) / np.sqrt(2 * np.pi)
    leaf = ta.tensor(np.append(x, x[:1] * np.nan), requires_grad=True)
    ta.nn.functional.gelu(leaf).backward(np.arange(leaf.size) < x.size)
    np.testing.assert_allclose(leaf.grad.numpy(), [*expected, 0], rtol=0, atol=4 * info.eps)
