"""Derivatives through complex matrices agree with finite differences, to second order."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorad as ta
from tensorad import linalg
from tests.ops import differences


def spectral(a):
    w, v = linalg.eigh(a)
    return v * ta.sin(w) @ ta.conj(v).T


def polar(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return u * ta.sin(s) @ vh


def extra_space(a):
    extra = linalg.svd(a).Vh[2:]
    return ta.conj(extra).T @ extra


SQUARE, TALL, WIDE = (3, 3), (3, 2), (2, 4)
CASES = {
    "solve": (lambda a: linalg.solve(a, a[0] ** 2), SQUARE),
    "solve_triangular": (lambda a: linalg.solve_triangular(a, a * a, "C"), SQUARE),
    "inv": (linalg.inv, SQUARE),
    "det": (lambda a: linalg.det(a / 4), SQUARE),
    "slogdet": (lambda a: sum(linalg.slogdet(a)), SQUARE),
    "sign": (lambda a: linalg.slogdet(a).sign, SQUARE),
    "cholesky": (linalg.cholesky, SQUARE),
    "upper cholesky": (lambda a: linalg.cholesky(a, upper=True), SQUARE),
    "eigh": (spectral, SQUARE),
    "eigvalsh": (lambda a: linalg.eigvalsh(a, "U"), SQUARE),
    "tall qr": (lambda a: linalg.qr(a).Q, TALL),
    "wide qr": (lambda a: ta.concatenate(linalg.qr(a), axis=1), WIDE),
    "r": (lambda a: linalg.qr(a, "r"), WIDE),
    "tall svd": (polar, TALL),
    "wide svd": (polar, WIDE),
    "full svd": (extra_space, WIDE),
    "svdvals": (linalg.svdvals, WIDE),
    "tall pinv": (linalg.pinv, TALL),
    "wide pinv": (linalg.pinv, WIDE),
    "hermitian pinv": (lambda a: linalg.pinv(a, hermitian=True), SQUARE),
    "lstsq": (lambda a: sum(linalg.lstsq(a, a[::-1, 0])[:2]), TALL),
    "norm": (lambda a: linalg.norm(a) + linalg.norm(a, 1) + linalg.norm(a[0], 3), TALL),
    "products": (lambda a: ta.vecmat(a[:, 0], a) + ta.vdot(a[0], a[1]), TALL),
}


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name, device):
    function, shape = CASES[name]
    rng = np.random.default_rng(0)
    point, direction = rng.uniform(-1, 1, (2, 2, *shape))
    point[0] += np.eye(*shape) * (3 + 2 * np.arange(shape[1]))

    def loss(parts):
        result = function(parts[0] + 1j * parts[1]).ravel()
        return ta.sin(ta.real(result * np.exp(1j * np.arange(1, result.size + 1)))).sum()

    gradient = ta.grad(loss)
    (expected,) = differences.gradients(lambda x: loss(ta.tensor(x)).item(), [point])
    assert_allclose(gradient(point).numpy(), expected, 1e-7, 1e-7)
    curvature = ta.grad(lambda x: (gradient(x) * direction).sum())(point)
    expected = differences.slope(lambda x: gradient(x).numpy(), [point], [direction])
    assert_allclose(curvature.numpy(), expected, 1e-7, 1e-7)
