"""What the op table's samples do not reach in NumPy's elementwise functions."""

import math

import numpy as np
import pytest

import tensorad as ta
from tests.ops.record import assert_matches, quietly
from tests.special.test_special import derivative, replayed


@pytest.mark.parametrize("x", [0.0, 1e-300, -1e-8, 1e-3, 0.29, 0.31])
@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_sinc_near_zero(order, x):
    """sinc(x) is the integral of cos(pi x t) for t from 0 to 1, whose Taylor series this is."""
    expected = math.fsum(
        (-1) ** (k // 2) * math.pi**k * x ** (k - order) / ((k + 1) * math.factorial(k - order))
        for k in range(order + order % 2, 40, 2)
    )
    np.testing.assert_allclose(derivative(ta.sinc, order)(x).item(), expected, 1e-12)


@pytest.mark.parametrize("function", [ta.fmax, ta.fmin])
def test_the_number_beside_a_nan_takes_the_gradient(function, device):
    x, y = ta.tensor([np.nan, 1.0, 2.0]), ta.tensor([1.0, np.nan, 2.0])
    parts = ta.grad(lambda x, y: function(x, y).sum(), (0, 1))(x, y)
    assert [part.tolist() for part in parts] == [[0, 1, 0.5], [1, 0, 0.5]]


def test_heaviside_passes_the_gradient_to_its_value_at_zero():
    assert ta.grad(lambda h: ta.heaviside([-1.0, 0.0, 0.0, 2.0], h).sum())(0.5).item() == 2


def test_the_fraction_has_slope_one_at_whole_numbers():
    assert ta.grad(lambda x: ta.modf(x)[0].sum())(np.array([-2.0, 0, 3])).tolist() == [1, 1, 1]


def test_fmod_of_large_integers_is_exact(device):
    x, y = np.array([2**62 + 1, -(2**62) - 1, -(2**63), 5]), np.array([10, 10, -1, 0])
    with quietly():
        assert_matches(ta.fmod(x, y), np.fmod(x, y))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_last_bits_and_signs_of_zero(dtype, c_compiler):
    def function(xp, x):
        parts = xp.nextafter(x, 1), xp.copysign(2, x), xp.modf(x)[0], xp.round(x, 2), xp.fix(x)
        return xp.stack([*parts, xp.signbit(x)])

    x = np.array([-0.0, 0.0, -3.0, -0.001, 2.675, -np.inf], dtype)
    for actual in function(ta, x), replayed(lambda x: function(ta, x), "native", ta.tensor(x)):
        assert actual.numpy().tobytes() == function(np, x).tobytes()


def test_nan_to_num(device):
    z = np.array([complex(np.nan, 1), complex(2, -np.inf)])
    assert_matches(ta.nan_to_num(z, neginf=-5), np.nan_to_num(z, neginf=-5))
    x = ta.tensor([np.nan, 2.0])
    assert ta.grad(lambda x: ta.nan_to_num(x).sum())(x).tolist() == [0, 1]
    assert ta.nan_to_num(x, copy=False) is x
    assert x.tolist() == [0, 2]


@pytest.mark.parametrize("name", ["isclose", "float_power", "fmod", "copysign", "heaviside"])
def test_python_numbers(name, device):
    x = np.array([0.1, 3], np.float32)
    for a, b in (x, 0.1), (0.1, x), (3, 2), (0.1, 0.1), (x, [0.1, 2]):
        ours = [ta.tensor(v) if v is x else v for v in (a, b)]
        assert_matches(getattr(ta, name)(*ours), getattr(np, name)(a, b))


def test_errors():
    with pytest.raises(ValueError, match="clip: a_min means min"):
        ta.clip([1.0], 0, a_min=0)
    with pytest.raises(TypeError, match=r"round: got decimals=1\.5"):
        ta.round([1.0], 1.5)
    with pytest.raises(ValueError, match=r"isclose: shapes \(2,\) and \(3,\)"):
        ta.isclose([1, 2], [1, 2, 3])
