"""NumPy's PDE solvers, unchanged, against NumPy's own complex-step derivative."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorad as ta
import tensorad.numpy as drop_in
from tests.compiler.stencils import SOLVERS


class Complex:
    """NumPy, whose new arrays can hold a complex step."""

    def __getattr__(self, name):
        return (lambda shape: np.zeros(shape, complex)) if name == "zeros" else getattr(np, name)


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_compiled_gradient_through_checkpoints(solver):
    def loss(xp, wrap, u, k):
        u = u * 1
        for _ in range(2):
            u = wrap(solver)(xp, u, k, 2)
        return (u**3).sum()

    slopes = ta.compile(ta.grad(lambda u, k: loss(drop_in, ta.checkpoint, u, k), (0, 1)))
    for seed in range(2):
        x, direction = np.random.default_rng(seed).uniform(size=(2, 2, 12, 6))
        expected = loss(Complex(), lambda f: f, *(x + 1e-30j * direction)).imag / 1e-30
        assert_allclose(np.vdot(ta.stack(slopes(*x)).numpy(), direction), expected, rtol=1e-10)
    assert slopes.stats.replays == 1
