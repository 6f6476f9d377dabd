"""`nn.init` and `nn.utils`, beside PyTorch's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import ks_2samp

import tensorad as ta
from tensorad import nn
from tests.nn.peers import draws
from tests.tools import installed_torch

FILTERS = (40, 30, 3, 2)


def both(name, shape, options):
    torch = installed_torch()
    torch.manual_seed(0)
    ours = nn.Parameter(ta.full(shape, np.nan))
    assert getattr(nn.init, name)(ours, **options) is ours
    return ours.numpy(), getattr(torch.nn.init, name)(torch.empty(shape), **options).numpy()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 1, "std": 0.5}),
        ("trunc_normal_", {"mean": 1, "std": 2, "a": -1, "b": 2}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 5**0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("orthogonal_", {"gain": 3}),
    ],
)
def test_draws_have_pytorchs_distribution(name, options):
    ours, theirs = both(name, FILTERS, options)
    assert ks_2samp(ours.ravel(), theirs.ravel()).pvalue > 1e-3
    assert ours.std() == pytest.approx(theirs.std(), rel=0.04)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("constant_", (2, 3), {"val": 0.5}),
        ("zeros_", (), {}),
        ("ones_", (0, 2), {}),
        ("eye_", (2, 3), {}),
        ("dirac_", FILTERS, {"groups": 2}),
    ],
)
def test_fixed_fills_are_pytorchs(device, name, shape, options):
    np.testing.assert_array_equal(*both(name, shape, options))


@pytest.mark.parametrize("shape", [(7, 4), (4, 7)])
def test_orthogonal_is_orthogonal(device, shape):
    q = nn.init.orthogonal_(ta.zeros(shape), gain=2).numpy()
    assert_allclose(q.T @ q if shape[0] > 4 else q @ q.T, 4 * np.eye(4), atol=1e-14)


def test_a_view_of_a_parameter_and_a_private_generator():
    layer, state = nn.Linear(2, 4), ta.random.get_state().tolist()
    nn.init.uniform_(layer.bias[2:], 5, 6, generator=ta.random.default_rng(0))
    assert (layer.bias.numpy() >= 5).tolist() == [False, False, True, True]
    assert ta.random.get_state().tolist() == state and layer.bias.requires_grad


def with_gradients(xp, scale=1.0):
    params = [xp.tensor(draws(*shape), requires_grad=True) for shape in [(2, 3), (), (4,)]]
    for seed, param in enumerate(params[:2]):
        param.grad = xp.tensor(scale * draws(*param.shape, seed=seed + 1))
    return params


@pytest.mark.parametrize("scale", [0.01, 10.0])
@pytest.mark.parametrize("order", [2.0, 1, 3.5, "inf"])
def test_clipping_the_norm_is_pytorchs(device, order, scale):
    results = []
    for xp in (ta, installed_torch()):
        params = with_gradients(xp, scale)
        norm = xp.nn.utils.clip_grad_norm_(iter(params), 0.5, order)
        results.append([norm.item(), *params[0].grad.ravel().tolist(), params[1].grad.item()])
    assert_allclose(*results, 1e-14)


def test_clipping_replays_on_both_sides_of_the_bound(device):
    w = nn.Parameter(ta.zeros(2, ta.float32))

    @ta.compile
    def step(x):
        w.grad = None
        (w * x).sum().backward()
        return nn.utils.clip_grad_norm_([w], 1.0)

    for size in (0.1, 10, 1e30):  # the last one's square is beyond float32
        norm = step(ta.tensor([3 * size, 4 * size], ta.float32))
        assert norm.dtype == ta.float32 and norm.item() == pytest.approx(5 * size)
        assert_allclose(w.grad.numpy(), np.array([3, 4]) * min(size, 0.2), 1e-6)
    assert step.stats.replays == 2


def test_clipping_values_and_the_vector_of_parameters(device):
    params = with_gradients(ta)
    nn.utils.clip_grad_value_(params, 0.5)
    assert_allclose(params[0].grad.numpy(), draws(2, 3, seed=1).clip(-0.5, 0.5), 0)
    nn.utils.vector_to_parameters(np.arange(11.0), params)
    assert params[1].item() == 6
    assert nn.utils.parameters_to_vector(params).tolist() == list(range(11))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: nn.init.xavier_uniform_(p[2]), ValueError, "at least 2 axes"),
        (lambda p: nn.init.normal_(np.zeros(2)), TypeError, "expected a tensor"),
        (lambda p: nn.init.normal_(ta.arange(2)), TypeError, "expected a floating"),
        (lambda p: nn.init.kaiming_normal_(p[0], mode="in"), ValueError, "fan_in"),
        (lambda p: nn.init.calculate_gain("gelu"), ValueError, "expected leaky_relu"),
        (lambda p: nn.utils.clip_grad_norm_(p, -1), ValueError, "max_norm is -1"),
        (lambda p: nn.utils.clip_grad_norm_(nn.ReLU(), 1), TypeError, r"model.parameters\(\)"),
        (lambda p: nn.utils.clip_grad_norm_(p, 1, 2, True), RuntimeError, "not finite"),
        (lambda p: nn.utils.vector_to_parameters(ta.ones(3), p), ValueError, r"expected \(11,\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(with_gradients(ta, np.inf))
