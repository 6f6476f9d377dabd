"""The optimizers take the steps of their definitions, and of PyTorch."""

import numpy as np
import pytest

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn, optim
from tensorad.optim._optimizer import mapped
from tests.compiler.support import counts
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
    ("Adam", {"betas": (0.5, 0.5), "amsgrad": True}),
    ("Adam", {"weight_decay": 2, "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("AdamW", {"betas": (0.5, 0.5), "weight_decay": 2, "amsgrad": True, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.5, "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("RMSprop", {"momentum": 0.5}),
    ("RMSprop", {"centered": True, "alpha": 0.9}),
    ("RMSprop", {"centered": True, "momentum": 0.9}),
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
    ours.load_state_dict(mapped(np.asarray, peer.state_dict()))
    descend(ours, w, 2)
    descend(peer, theirs, 2)
    tolerance = 16 * np.finfo(start.dtype).eps
    np.testing.assert_allclose(w.numpy(), theirs.detach().numpy(), tolerance, strict=True)


class Mixture:
    """Parameters of several shapes and dtypes, with gradients that shrink and change sign."""

    def __init__(self, library, name, options):
        starts = [START, np.array(1.5), np.ones((0, 2)), np.resize(START, (3, 7)).astype("f")]
        self.params = [library.tensor(start, requires_grad=True) for start in starts]
        self.optimizer = getattr(library.optim, name)(self.params, lr=0.01, **options)

    def step(self, factor):
        self.optimizer.zero_grad()
        (sum((param**3).sum() for param in self.params) * factor).backward()
        self.optimizer.step()

    def run(self, step=None):
        for factor in (0.0, 2.0, -0.5, 0.1, 0.01):
            (step or self.step)(factor)
        state = self.optimizer.state_dict()["state"]
        values = {(at, key): value for at in state for key, value in state[at].items()}
        return {**dict(enumerate(self.params)), **values}


def assert_same_values(ours, theirs):
    for key, value in ours.items():
        tolerance = 1e-12 if str(theirs[key].dtype).endswith("64") else 1e-5
        np.testing.assert_allclose(value.tolist(), theirs[key].tolist(), tolerance)
    assert {key for key, value in theirs.items() if 0 not in value.shape} <= ours.keys()


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_parameters_and_state_are_pytorchs(name, options, compiled, device):
    options = {**options, "eps": 0.01} if name != "SGD" else options
    ours, theirs = Mixture(ta, name, options), Mixture(installed_torch(), name, options)
    step = ta.compile(ours.step, backend="replay") if compiled else None
    assert_same_values(ours.run(step), theirs.run())
    assert not compiled or counts(step) == (1, 4, 0)


@pytest.mark.parametrize(("name", "options"), [OPTIONS[at] for at in (3, 11, 16)], ids=str)
def test_a_rule_compiles_to_c(name, options):
    ours = Mixture(ta, name, options)
    step = ta.compile(ours.step, backend="native")
    assert_same_values(ours.run(step), Mixture(installed_torch(), name, options).run())
    ((plan,),) = step._plans.values()
    assert all(each.is_native for each in plan.executor.program.steps)


@pytest.mark.parametrize(("name", "options"), [OPTIONS[at] for at in (0, 3, 11, 16)], ids=str)
def test_our_state_loads_in_pytorch(name, options):
    torch = installed_torch()
    ours, theirs = Mixture(ta, name, options), Mixture(torch, name, {})
    ours.run()
    state = mapped(lambda value: torch.tensor(value.numpy()), ours.optimizer.state_dict())
    theirs.optimizer.load_state_dict(state)
    for param, value in zip(theirs.params, ours.params):
        param.data = torch.tensor(value.numpy())
    assert_same_values(ours.run(), theirs.run())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("SGD", [{"momentum": 0.5}, {"dampening": 0.5}, {"momentum": 0}, {"momentum": 0.7}]),
        ("Adam", [{"betas": (0.5, 0.9)}, {"betas": [0.0, 0.9]}, {"weight_decay": 0.5}]),
    ],
)
def test_options_may_change_between_steps(name, changes, device):
    ours, theirs = Mixture(ta, name, {}), Mixture(installed_torch(), name, {})
    step = ta.compile(ours.step, backend="replay")
    for change in changes:
        for each in (ours, theirs):
            each.optimizer.param_groups[0].update(change)
        assert_same_values(ours.run(step), theirs.run())


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
def test_float16_stays_float16(name, device):
    options = {"momentum": 0.5} if name == "SGD" else {"eps": 1e-3}
    half, full = (ta.tensor(START, dtype, requires_grad=True) for dtype in ("float16", "float32"))
    for w in (half, full):
        descend(getattr(optim, name)([w], lr=0.005, **options), w, 3)
    assert half.dtype == np.float16
    np.testing.assert_allclose(half.numpy(), full.numpy(), 4 * np.finfo(np.float16).eps)


def test_a_network_learns_xor(device):
    x, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 1, 1, 0])
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert model(x).argmax(1).tolist() == y.tolist()
