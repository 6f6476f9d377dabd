"""`import tensorad.numpy as np` is the only change that a NumPy program needs."""

import numpy
import pytest

import tensorad as ta
import tensorad.numpy as drop_in
from tests.ops.record import assert_matches


def heat(np, k):
    u = np.zeros((6, 5))
    u[2:4, 2] = np.array([1.0, k[0]])
    for _ in range(4):
        flux = np.diff(u, axis=0) * k[1]
        u[:-1] += flux
        u[1:] -= flux
        u[:, 0] = u[:, -1] = 0
    return np.linalg.norm(u - np.mean(u))


def finite_elements(np, k):
    x = np.linspace(start=0, stop=1, num=4)
    matrix, load = np.zeros((4, 4)), np.ones(4)
    for element, h in enumerate(np.diff(x)):
        nodes = [element, element + 1]
        matrix[np.ix_(nodes, nodes)] += k[element] / h * np.array([[1, -1], [-1, 1]])
    matrix[0], matrix[0, 0], load[0] = 0, 1, 0
    return np.trapezoid(np.linalg.solve(matrix, load), x)


def spectral(np, k):
    x = np.arange(8) * (2 * np.pi / 8)
    modes = np.fft.rfft(np.exp(k[0] * np.sin(x)))
    modes *= np.exp(-1j * k[1] * np.fft.rfftfreq(8, 1 / 8))
    return np.fft.irfft(modes)[1] + np.abs(modes[2]) * k[2]


def particles(np, k):
    rows = np.c_[k, np.r_[0, k[:2]], np.ones(3)]
    gaps = rows[:, None] - rows[None]
    distance = np.sqrt(np.einsum("ijk,ijk->ij", gaps, gaps))
    np.fill_diagonal(distance, np.inf)
    bins = np.empty(2)
    bins.fill(0)
    np.add.at(bins, [0, 1, 0], np.sum(1 / distance, axis=1))
    return np.polyval(bins, 0.5) + np.median(np.asarray(k, dtype=float))


@pytest.mark.parametrize("program", [heat, finite_elements, spectral, particles])
@pytest.mark.parametrize("wrap", [lambda f: f, ta.compile], ids=["eager", "compiled"])
@pytest.mark.filterwarnings("ignore:compile. .*C compiler")
def test_a_numpy_program_differentiates(program, wrap, device):
    f = wrap(ta.value_and_grad(lambda k: program(drop_in, k)))
    for k in numpy.array([[0.5, 0.2, 0.9], [0.7, 0.1, 1.3]]):
        value, gradient = f(ta.tensor(k))
        steps = 1e-6 * numpy.eye(3)
        slopes = [(program(numpy, k + h) - program(numpy, k - h)) / 2e-6 for h in steps]
        assert value.item() == pytest.approx(program(numpy, k), rel=1e-12)
        numpy.testing.assert_allclose(gradient.numpy(), slopes, 1e-6, 1e-8)


def test_every_name_of_numpy_is_there():
    from tensorad.numpy.linalg import solve

    assert solve is drop_in.linalg.solve
    assert isinstance(drop_in.zeros(1), drop_in.ndarray)
    assert isinstance(numpy.zeros(1), drop_in.ndarray)
    for ours, theirs in [
        (drop_in, numpy),
        *[(getattr(drop_in, n), getattr(numpy, n)) for n in ("linalg", "fft", "random")],
    ]:
        assert [
            name for name in theirs.__all__ if hasattr(theirs, name) and not hasattr(ours, name)
        ] == []
    assert (drop_in.float32, drop_in.pi, drop_in.newaxis) == (numpy.float32, numpy.pi, None)


def test_save_and_load_are_numpys(tmp_path, device):
    x = drop_in.arange(3.0)
    drop_in.save(tmp_path / "x.npy", x)
    drop_in.savez(tmp_path / "x.npz", x=x)
    drop_in.savetxt(tmp_path / "x.txt", x)
    assert numpy.load(tmp_path / "x.npy").tolist() == [0, 1, 2]
    assert_matches(drop_in.load(tmp_path / "x.npy"), numpy.arange(3.0))
    assert_matches(drop_in.loadtxt(tmp_path / "x.txt"), numpy.arange(3.0))
    with drop_in.load(tmp_path / "x.npz") as archive:
        assert archive["x"].tolist() == [0, 1, 2]


def test_other_functions_run_in_numpy_unless_a_derivative_would_be_lost():
    counts, _ = drop_in.histogram(drop_in.linspace(0, 1, 5), 2)
    assert_matches(counts, [2, 3])
    with pytest.raises(TypeError, match=r"derivative through numpy\.histogram"):
        ta.grad(lambda x: drop_in.histogram(x)[1].sum())(numpy.ones(3))


def test_work_in_place_reaches_the_tensor():
    x = drop_in.arange(5)
    drop_in.putmask(x, x > 2, 0)
    assert x.tolist() == [0, 1, 2, 0, 0]
    windows = drop_in.trim_zeros(x)
    with pytest.raises(ValueError, match="read-only"):
        windows[0] = 9


def test_what_no_tensor_can_hold_stays_in_numpy():
    assert drop_in.array(["a", "b"]).tolist() == ["a", "b"]
    assert type(drop_in.sqrt(4.0)) is numpy.float64
    real = numpy.zeros(4)
    drop_in.reshape(real, (2, 2))[1] = 5
    assert drop_in.asarray(real) is real
    assert real.tolist() == [0, 0, 5, 5]


def test_random_numbers_are_numpys_and_are_never_frozen():
    drop_in.random.seed(4)
    assert_matches(drop_in.random.rand(3), numpy.random.RandomState(4).rand(3))
    for draw in (lambda: drop_in.random.rand(1), lambda: drop_in.random.default_rng().random(1)):
        f = ta.compile(lambda x, draw=draw: x + draw())
        with pytest.warns(ta.CompileWarning):
            assert len({f(ta.zeros(1)).item() for _ in range(3)}) == 3
