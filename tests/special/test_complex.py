"""Real functions with complex intermediates, against finite differences of NumPy's."""

import numpy as np
import pytest

import tensorad as ta
from tests.ops.record import use
from tests.ops.test_derivatives import check_first_order, check_second_order

UNARY = """negative positive reciprocal square sqrt exp expm1 log log1p log2 log10 sin cos tan
arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh absolute sign rint real imag conj angle
sum prod mean max min var std"""
BINARY = "add subtract multiply divide power maximum minimum"
OTHERS = {
    "complex scalars": lambda xp, z: (2 - 1j) * z / (1 + 3j) + (1j - z) ** (0.5 + 1j) + 2j**z,
    "where": lambda xp, z: xp.where(
        xp.real(z) > 0, z * z, xp.where(xp.imag(z) > 0, 2j, xp.real(z))
    ),
    "real by complex": lambda xp, z: (
        xp.real(z)[:1] * z + z / xp.imag(z) + abs(z) ** z + z ** xp.real(z)
    ),
    "clip": lambda xp, z: xp.clip(z, -1 + 1j, 1),
    "matmul": lambda xp, z: z[:, None] @ (z[None] * 1j) @ xp.real(z),
    "indexing": lambda xp, z: xp.concatenate([z[[0, 0, 2]], xp.imag(z)[::2]]),
}


def check(name, function, **options):
    def mixed(xp, *args):
        z = function(xp, *args)
        return xp.real(z) + 0.7 * xp.imag(z)

    record = use(name, mixed, **options)
    assert next(record.smooth_samples(), None)
    check_first_order(record)
    check_second_order(record)


@pytest.mark.parametrize("name", UNARY.split())
def test_unary(name, device):
    check(name, lambda xp, x, y: getattr(xp, name)(x + 1j * y), shapes=[[(6,), (6,)], [(), (2,)]])


@pytest.mark.parametrize("name", BINARY.split())
def test_binary(name, device):
    def function(xp, x, y):
        return getattr(xp, name)(x + 1j * y, y * (0.5 - 0.3j) + x / 4)

    check(name, function, shapes=[[(4,), (4,)], [(), ()]])


@pytest.mark.parametrize("name", OTHERS)
def test_others(name, device):
    check(name, lambda xp, x, y: OTHERS[name](xp, x + 1j * y), shapes=[[(4,), (4,)]])


@pytest.mark.parametrize("side", ["positive", "conj"])
@pytest.mark.parametrize(
    ("name", "direction"),
    [
        *[(name, -1 + 0j) for name in ("sqrt", "log", "log1p", "arccosh")],
        *[(name, d) for name in ("arcsin", "arccos", "arctanh") for d in (1 + 0j, -1 + 0j)],
        *[(name, d) for name in ("arcsinh", "arctan") for d in (1j, -1j)],
    ],
)
def test_along_a_branch_cut(name, direction, side):
    def function(xp, x):
        return getattr(xp, name)(getattr(xp, side)(x * direction))

    check(name, function, shapes=[[(3,)]], domain=(1.3, 3.0))


def test_modulus_and_sign_have_no_slope_at_zero():
    with np.errstate(all="ignore"):
        gradient = ta.grad(lambda x: (abs(x * 1j) + ta.imag(ta.sign(x * 1j))).sum())(np.zeros(2))
    assert gradient.tolist() == [0, 0]


@pytest.mark.parametrize("t", [0.5, np.float32(0.5), np.array(0.5)], ids=repr)
def test_a_scalar_may_turn_complex(t):
    gradient = ta.grad(lambda t: ta.imag(ta.exp(t * 2j) + t * 1j * 3 * np.float32(2)))(t)
    assert gradient.dtype == np.result_type(t)
    assert gradient.item() == pytest.approx(2 * np.cos(1.0) + 6)


def test_parts_refuse_writes_that_could_not_reach_the_whole():
    z, x = ta.tensor([1 + 2j]), ta.tensor([1.0])
    assert ta.real(x) is x
    for part in (ta.real(z), ta.imag(z), ta.imag(x)):
        with pytest.raises(ValueError, match="read-only"):
            part[0] = 5
