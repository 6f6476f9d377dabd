"""The Fourier transforms with every kind of length and norm, against NumPy's."""

import numpy as np
import pytest

import tensorad as ta
from tensorad._core.registry import FUNCTIONS
from tests.ops.record import assert_matches
from tests.special.test_complex import check

ONE_AXIS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]


def operand(name, x, y):
    return x * y if name.startswith(("rfft", "ihfft")) else x + 1j * y


def check_transform(name, shape, **options):
    def function(xp, x, y):
        return getattr(xp.fft, name)(operand(name, x, y), **options)

    x, y = np.random.default_rng(0).normal(size=(2, *shape))
    assert_matches(function(ta, ta.tensor(x), ta.tensor(y)), function(np, x, y))
    check(name, function, shapes=[[shape, shape]], domain=(-1.0, 1.0))


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
@pytest.mark.parametrize("n", [None, 1, 2, 3, 6, 7, 10])
@pytest.mark.parametrize("name", ONE_AXIS)
def test_one_axis(name, n, norm, device):
    check_transform(name, (4, 2), n=n, axis=0, norm=norm)


@pytest.mark.parametrize(
    ("s", "axes"), [((5, 2), (0, 1)), ((-1, 3), (-1, 0)), (None, (1, 1)), (None, (0,))]
)
@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_several_axes(name, s, axes, device):
    check_transform(name, (3, 4), s=s, axes=axes, norm="ortho")


@pytest.mark.parametrize("name", ONE_AXIS)
def test_narrow_dtypes(name, device):
    for dtype in ("float16", "float32", "int8"):
        x = np.array([1, 2, -4, 3], dtype)
        assert_matches(getattr(ta.fft, name)(x, 4), getattr(np.fft, name)(x, 4))
    x = ta.tensor([1, 2, -4, 3], "float32")
    assert ta.grad(lambda x: abs(getattr(ta.fft, name)(x, 3)).sum())(x).dtype == x.dtype


def test_padding_nothing_gives_zeros(device):
    assert_matches(ta.fft.fft(ta.zeros((2, 0)), 3), np.zeros((2, 3), complex))


@pytest.mark.parametrize("n", [1, 4, 5])
@pytest.mark.parametrize("name", ["fftfreq", "rfftfreq"])
def test_frequencies(name, n, device):
    ours, expected = getattr(ta.fft, name), getattr(np.fft, name)(n, 0.3)
    assert_matches(ours(n, d=0.3), expected)
    assert_matches(ours(n, d=0.3, dtype=ta.float32, device=device), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ta.fft.fft(x, norm="unit"), ValueError, "fft: got norm='unit'"),
        (lambda x: ta.fft.hfft(x, n=0), ValueError, "hfft: got 0 points"),
        (lambda x: ta.fft.ifft(x, n=2.5), TypeError, "ifft: got the length 2.5"),
        (lambda x: ta.fft.fft2(x), np.exceptions.AxisError, "fft2: axis -2"),
        (lambda x: ta.fft.rfft(x * 1j), TypeError, "rfft: got complex128"),
        (lambda x: ta.fft.fftn(x, (2, 2), (0,)), ValueError, "fftn: got 2 lengths for 1 axes"),
        (lambda x: ta.fft.fftn(x, axes=0), TypeError, "fftn: got axes=0"),
        (lambda x: ta.fft.fft(x, out=x), TypeError, "'out'"),
        (lambda x: ta.fft.fftfreq(2.0), ValueError, "fftfreq: got n=2.0"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(ta.ones(4))


def test_everything_in_numpy_is_registered():
    for name in np.fft.__all__:
        assert FUNCTIONS[f"fft.{name}"] is getattr(ta.fft, name)
