"""What the op table cannot show: zeros, ties, views, copies and refusals."""

import numpy as np
import pytest

import tensorad as ta
from tensorad._routines import convolution


def test_cumprod_has_right_derivatives_at_a_zero(device):
    """The sum is (2 + t) + (2 + t) t + (2 + t) t (5 + t) = 2 + 13 t + 8 t^2 + t^3."""

    def derivative(t):
        return ta.cumprod(np.array([2.0, 0.0, 5.0]) + t).sum()

    for expected in (13, 16, 6, 0):
        derivative = ta.grad(derivative)
        assert derivative(0.0).item() == expected


def test_ties_keep_their_order(device):
    x = np.array([2.0, np.nan, 2.0, 5.0])
    assert ta.argsort(x, descending=True).tolist() == [1, 3, 0, 2]
    assert ta.topk(x, 1, largest=False).indices.tolist() == [0]
    assert ta.grad(lambda x: ta.sort(x)[0])(x).tolist() == [1, 0, 0, 0]


def test_a_skipped_nan_has_no_gradient(device):
    x = np.array([1.0, np.nan, 3.0])
    assert ta.grad(ta.nanvar)(x).tolist() == [-1, 0, 1]
    assert ta.grad(ta.nanmax)(x).tolist() == [0, 0, 1]


def test_interp_has_a_slope_at_its_knots(device):
    knots = np.array([0.0, 1.0, 2.0])
    assert ta.grad(lambda x: ta.interp(x, knots, [0, 2, 7]).sum())(knots).tolist() == [2, 5, 5]


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.split(x, 2)[1],
        lambda xp, x: xp.unstack(x, axis=1)[0],
        lambda xp, x: xp.rot90(x),
        lambda xp, x: xp.atleast_3d(x),
        lambda xp, x: xp.ravel(x.T, "F"),
        lambda xp, x: xp.roll(x, 0),
        lambda xp, x: xp.tile(x, 1),
        lambda xp, x: xp.repeat(x, 1, 0),
        lambda xp, x: xp.pad(x, 0),
        lambda xp, x: xp.take(x, 1, 0),
        lambda xp, x: xp.block(x),
        lambda xp, x: xp.meshgrid(x, x)[0],
    ],
)
def test_a_result_is_a_view_where_numpys_is(function):
    array = np.arange(6.0).reshape(2, 3)
    tensor = ta.tensor(array)
    function(np, array)[...] = -1
    function(ta, tensor)[...] = -1
    assert tensor.tolist() == array.tolist()


def test_convolution_in_several_blocks(device, monkeypatch):
    monkeypatch.setattr(convolution, "_MOST_TERMS", 8)
    a, v = np.arange(11.0), np.array([1.0, -2.0, 4.0])
    assert ta.convolve(a, v).tolist() == np.convolve(a, v).tolist()


@pytest.mark.parametrize(
    ("error", "word", "call"),
    [
        (ValueError, "reflect_type", lambda x: ta.pad(x, 1, "reflect", reflect_type="odd")),
        (ValueError, "method", lambda x: ta.quantile(x, 0.5, method="hazen")),
        (ValueError, "order", lambda x: ta.ravel(x, "K")),
        (ValueError, "initial", lambda x: ta.max(x, where=x > 0)),
        (ValueError, "negative", lambda x: ta.repeat(x, [1, -1])),
        (IndexError, "bounds", lambda x: ta.take(x, [2])),
        (ZeroDivisionError, "weights", lambda x: ta.average(x, weights=[1, -1])),
    ],
)
def test_a_refusal_names_its_cause(error, word, call):
    with pytest.raises(error, match=word):
        call(ta.ones(2))


def test_a_float_argument_replays():
    def function(xp, x, q):
        return xp.quantile(x, q) + xp.pad(x, 1, constant_values=q).sum() + xp.polyval(x, q)

    x = np.array([3.0, 1.0, 4.0, 1.5], np.float32)
    compiled = ta.compile(lambda x, q: function(ta, x, q), backend="replay")
    for q in (0.25, 0.5, 0.75):
        np.testing.assert_allclose(compiled(x, q).numpy(), function(np, x, q), 1e-6, strict=True)
    assert compiled.stats.replays
