"""SGD and Adam take the steps of their definitions, and of PyTorch."""

import numpy as np
import pytest

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn, optim
from tests.tools import installed_torch

START = np.array([1.0, -2.0, 0.5])
OPTIONS = [
    ("SGD", {}),
    ("SGD", {"weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("Adam", {"betas": (0.0, 0.0), "maximize": True, "weight_decay": 0.1}),
]


def descend(optimizer, w, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (w**4).sum().backward()
        optimizer.step()


def test_sgd_with_momentum(device):
    w, expected, velocity = ta.tensor(START, requires_grad=True), START, 0
    descend(optim.SGD([w], lr=0.01, momentum=0.9), w, 5)
    for _ in range(5):
        velocity = 0.9 * velocity + 4 * expected**3
        expected = expected - 0.01 * velocity
    np.testing.assert_allclose(w.numpy(), expected, 1e-13)


def test_adam(device):
    w, expected, mean, square = ta.tensor(START, requires_grad=True), START, 0, 0
    descend(optim.Adam([w], lr=0.05), w, 5)
    for step in range(1, 6):
        slope = 4 * expected**3
        mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope**2
        scale = np.sqrt(square / (1 - 0.999**step)) + 1e-8
        expected = expected - 0.05 * mean / (1 - 0.9**step) / scale
    np.testing.assert_allclose(w.numpy(), expected, 1e-12)


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
@pytest.mark.parametrize(
    "start",
    [START, START.astype(np.float32), np.array(1.5, np.float32), np.resize(START, 2**15)],
    ids=["float64", "float32", "0-d", "large"],
)
def test_steps_are_pytorchs_across_a_change_of_rate_and_a_handover(name, options, start):
    torch = installed_torch()
    w, theirs = ta.tensor(start, requires_grad=True), torch.tensor(start, requires_grad=True)
    ours = getattr(optim, name)([w], lr=0.002, **options)
    peer = getattr(torch.optim, name)([theirs], lr=0.002, **options)
    for optimizer, parameter in [(ours, w), (peer, theirs)]:
        descend(optimizer, parameter, 3)
        optimizer.param_groups[0]["lr"] /= 2
        descend(optimizer, parameter, 2)
    ours = getattr(optim, name)([w])
    ours.load_state_dict(peer.state_dict())
    descend(ours, w, 2)
    descend(peer, theirs, 2)
    tolerance = 16 * np.finfo(start.dtype).eps
    np.testing.assert_allclose(w.numpy(), theirs.detach().numpy(), tolerance, strict=True)


def test_a_network_learns_xor(device):
    x, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 1, 1, 0])
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert model(x).argmax(1).tolist() == y.tolist()
