"""Adam's moments do not decay into the subnormals, on which a CPU is slow."""

import numpy as np
import pytest

import tensorad as ta
from tensorad import nn, optim


def run(grads, compiled, **options):
    param = nn.Parameter(ta.zeros(grads[0].shape, dtype=ta.float32))
    opt = optim.Adam([param], **options)

    def step(grad):
        opt.zero_grad()
        (param * grad).sum().backward()
        opt.step()

    step = ta.compile(step) if compiled else step
    for grad in grads:
        step(ta.tensor(grad))
    return param.numpy(), [opt.state[param][key].numpy() for key in ("exp_avg", "exp_avg_sq")]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_moments_of_a_dead_unit_reach_zero(compiled):
    grads = np.array([[1e-15, -1e-15, 1]] + [[0, 0, 1]] * 479, np.float32)
    _, moments = run(grads, compiled, betas=(0.9, 0.9))
    for moment in moments:
        np.testing.assert_allclose(moment, [0, 0, 1], rtol=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_subnormal_moments_stay_where_eps_does_not_hide_them(compiled):
    param, _ = run(np.full((20, 1), 1e-19, np.float32), compiled, eps=0, lr=1)
    np.testing.assert_allclose(param, [-20], rtol=1e-3)
