"""Everyday NumPy habits in which a tensor could quietly behave otherwise."""

import collections
import copy

import numpy
import pytest

import tensorad as ta
import tensorad.numpy as drop_in

V = numpy.array([0.5, 1.5, 2.5, 4.0])


def grouped(np, v):
    labels = np.array([0, 1, 1, 0])
    counts = collections.Counter(labels)
    return sum(v[labels == k].mean() * counts[0] for k in set(labels)) + (labels[1] in {1, 2})


def scalar_tests(np, v):
    return v[0] * np.isscalar(v[0]) + v[1] * np.isscalar(v) + v[2] * np.iterable(v[2])


def scalars_are_immutable(np, v):
    a = v[0].copy()
    b = a
    a += v[1]
    return a * b


def spectral(np, v):
    u = np.fft.ifft(np.fft.fft(v) ** 2).real
    u -= u.mean()
    u[0] = 0
    return (u**2).sum()


def fortran(np, v):
    z, w = np.zeros((2, 2), order="F"), np.array(v.reshape(2, 2), order="F")
    z.ravel(order="F")[:] = v
    w.T.reshape(-1)[1] = 7
    return z[0, 1] * w[1, 0] + w[0, 1]


def indices(np, v):
    kernel = np.outer(v, v)
    kernel[np.diag_indices_from(kernel)] += v[0]
    top = kernel[np.unravel_index(np.argmax(kernel), kernel.shape)]
    return top + v[np.digitize(v, [1, 2])].sum()


def spellings(np, v):
    points, step = np.linspace(v[0], v[1], 5, retstep=True)
    out = np.zeros_like(v[:1], order="C")
    np.matmul(v[None], v, out)
    grid = np.mgrid[0:2, 0:2][0] * 1.0
    grid[0, 0] = v[2]
    return np.exp(points, order="C").sum() * step + out[0] + grid.sum()


def copies(np, v):
    y = v * 2
    first, second = copy.copy(y), copy.deepcopy({"y": y})["y"]
    y[0] = 0
    return (first * second).sum()


def generators(np, v):
    rows = np.outer(np.arange(4.0), np.ones(2))
    np.random.default_rng(0).shuffle(rows)
    np.random.RandomState(1).shuffle(rows)
    noise = np.random.default_rng(2).normal(size=4)
    noise *= v
    return noise @ rows[:, 0]


@pytest.mark.parametrize(
    "program",
    [
        grouped,
        scalar_tests,
        scalars_are_immutable,
        spectral,
        fortran,
        indices,
        spellings,
        copies,
        generators,
    ],
)
def test_value_and_gradient_are_numpys(program):
    value, gradient = ta.value_and_grad(lambda v: program(drop_in, v))(V)
    slopes = [(program(numpy, V + h) - program(numpy, V - h)) / 2e-6 for h in 1e-6 * numpy.eye(4)]
    assert value.item() == pytest.approx(program(numpy, V), rel=1e-12)
    numpy.testing.assert_allclose(gradient.numpy(), slopes, 1e-6, 1e-7)


def test_what_would_go_wrong_quietly_raises():
    with pytest.raises(TypeError, match=r"hash.*item"):  # a cache would hand back another's value
        ta.grad(lambda x: {x * 1: x}[2.0])(2.0)
    with pytest.warns(PendingDeprecationWarning):
        matrix = numpy.matrix([[1.0, 2.0], [3.0, 4.0]])
    for multiply in (lambda x: x * matrix, lambda x: matrix * x):
        with pytest.raises(TypeError, match=r"np\.matrix"):
            multiply(ta.eye(2))
    with pytest.raises(ValueError, match="read-only"):
        numpy.asarray(ta.ones(2))[0] = 2
    z = ta.ones(2) * 1j
    with pytest.raises(ValueError, match="read-only"):
        z.real[0] = 2
    assert numpy.array(z).flags.writeable


def by_mask(y, i):
    y[ta.arange(len(y)) == i] = 0.0


def by_flat(y, i):
    y.T.flat[i] = y[1:-1, 1:-1].flat[i] * 2


def by_take(y, i):
    y[0, 0] += numpy.take(y, i)


@pytest.mark.parametrize("touch", [by_mask, by_flat, by_take])
def test_one_element_or_row_takes_no_whole_array(touch):
    def large_buffers(steps):
        def f(x):
            y = x * 1
            for i in range(steps):
                touch(y, i)
            return y.sum()

        before = ta.memory.stats()
        ta.grad(f)(numpy.ones((200, 200)))
        after = ta.memory.stats()
        return after.allocations + after.reuses - before.allocations - before.reuses

    assert 0 < large_buffers(2) == large_buffers(20)
