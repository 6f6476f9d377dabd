"""Softmax, its logarithm and softmin, against PyTorch and closed forms."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
from tensorad import nn
from tensorad.nn import functional as F
from tests.nn.peers import check_against_pytorch, draws

every_function = pytest.mark.parametrize("f", [F.softmax, F.log_softmax, F.softmin])


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Softmin"])
@pytest.mark.parametrize(
    ("shape", "dim"), [((2, 3, 4), -1), ((2, 3, 4), 1), ((5, 2), 0), ((), 0), ((2, 0), 1)]
)
def test_against_pytorch(name, shape, dim, device):
    x = np.asarray(draws(*shape))
    check_against_pytorch(lambda nn, F: getattr(nn, name)(dim), x, compiled=dim == 1)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_narrow_floats_keep_their_dtype_and_do_not_overflow(dtype, device):
    x = np.full(70_000, 300, dtype)  # the sum of that many ones overflows float16
    for f, expected in ((F.softmax, 1 / 70_000), (F.log_softmax, -np.log(70_000))):
        assert_allclose(f(x, 0).numpy(), np.full_like(x, expected), 1e-6, strict=True)


def test_dtype_converts_the_input_first():
    result = F.softmin([[1, 2, 4]], 1, dtype=ta.float32)
    assert_allclose(result.numpy(), scipy.special.softmax(-np.float32([[1, 2, 4]])), 1e-6)
    assert result.dtype == ta.float32


@pytest.mark.parametrize(("shape", "dim"), [((4,), 0), ((3, 4), 1), ((2, 3, 4), 0), ((2,) * 4, 1)])
def test_no_dim_warns_and_takes_pytorchs(shape, dim):
    with pytest.warns(UserWarning, match=f"dim={dim}") as caught:
        result = nn.Softmax()(draws(*shape))
    assert caught[0].filename == __file__
    assert_allclose(result.numpy(), scipy.special.softmax(draws(*shape), dim))


@pytest.mark.parametrize("row", [[-np.inf, -np.inf], [np.nan, 0], [np.inf, 0]], ids=str)
@pytest.mark.parametrize(("f", "slopes"), [(F.softmax, (0.25, 0)), (F.log_softmax, (0.5, -0.25))])
def test_a_row_that_is_not_used_spoils_no_derivative(f, slopes, row, device):
    along, mask = ta.tensor([[1.0, 0]] * 2), ta.tensor([[0, 0], row])
    assert np.isnan(f(mask, 1)[1].numpy()).all()

    def corner(t):
        return f(t * along + mask, -1)[0, 0]

    def derivatives(t):
        pushed = ta.jvp(corner, (t,), (ta.ones(()),))[1]
        return pushed, ta.grad(corner)(t), ta.grad(ta.grad(corner))(t)

    compiled = ta.compile(derivatives)
    for run in (derivatives, compiled, compiled):
        found = [value.item() for value in run(ta.tensor(0.0))]
        assert found == pytest.approx([slopes[0], *slopes], abs=1e-15)
    assert compiled.stats.replays == 1


def test_a_masked_class_has_no_gradient_in_the_entropy(device):
    def entropy(x):
        p = F.softmax(x, 0)
        return ta.special.entr(p).sum()  # whose slope is infinite where p is 0

    assert_array_equal(ta.grad(entropy)(ta.tensor([0, 0, -np.inf])).numpy(), 0)


@every_function
@pytest.mark.parametrize("dim", [0, 1])
def test_no_row_selected(f, dim, device):
    gradient = ta.grad(lambda x: (f(x[x[:, 0] > 9], dim) ** 2).sum() + x.sum())(ta.eye(2))
    assert gradient.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("axis", [(0, 1), (1, 2), (0, 2), ()])
def test_scipys_softmax_takes_any_axes(axis, device):
    x = draws(2, 3, 4)
    assert_allclose(ta.special.softmax(x, axis).numpy(), scipy.special.softmax(x, axis))


@every_function
def test_bad_input(f):
    with pytest.raises(TypeError, match=f"{f.__name__}: got int64, expected floats"):
        f([1, 2], 0)
    with pytest.raises(IndexError, match=f"{f.__name__}: axis 2"):
        f(np.ones((2, 2)), 2)


def test_repr():
    assert repr(nn.LogSoftmax(-1)) == "LogSoftmax(dim=-1)"
