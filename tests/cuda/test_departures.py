"""Where CuPy's ufuncs depart from NumPy's, tensors still follow NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorad as ta

SPECIAL = [0.0, -0.0, 0.1, -0.1, 1.0, -1.0, 3.0, -7.5, 1e4, np.inf, -np.inf, np.nan]


def assert_follows_numpy(name, *operands):
    on_cuda = [ta.tensor(x, device="cuda") if isinstance(x, np.ndarray) else x for x in operands]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*operands)
    result = getattr(ta, name)(*on_cuda).numpy()
    assert_array_equal(result, expected, strict=True)
    assert_array_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
def test_floor_division_of_floats(cuda_backend, name, dtype):
    x = np.array([*SPECIAL, *30 * np.random.default_rng(0).standard_normal(100)], dtype)
    assert_follows_numpy(name, x[:, None], x)
    for scalar in (0.1, -3, -0.0):
        assert_follows_numpy(name, x, scalar)
        assert_follows_numpy(name, scalar, x)
    assert_follows_numpy(name, np.arange(-56, 56, dtype=np.int8), x)


@pytest.mark.parametrize("name", ["logical_not", "logical_and", "logical_or", "logical_xor"])
def test_logic_on_complex_numbers(cuda_backend, name):
    x = np.array([0, 1j, 2, complex(np.nan, 0)])
    assert_follows_numpy(name, *[x[:, None], x][: getattr(np, name).nin])


def test_a_negative_power_of_an_integer_raises(cuda_backend):
    x = ta.tensor([2, 3], device="cuda")
    for exponent in (-1, np.array([2, -1])):
        with pytest.raises(ValueError, match="negative integer powers"):
            x**exponent
    assert (x**x).tolist() == [4, 27]
    assert (x[:0] ** -1).tolist() == []
    assert (x**-1.0).tolist() == pytest.approx([1 / 2, 1 / 3], rel=1e-15)
