"""Parameter groups, saved state, and steps that are all or nothing."""

import copy
import pickle

import numpy as np
import pytest

import tensorad as ta
from tensorad import nn, optim
from tensorad._core.tree import flatten

each_optimizer = pytest.mark.parametrize(
    "make", [lambda p: optim.SGD(p, 0.1, momentum=0.9), lambda p: optim.Adam(p, 0.1)]
)


def leaves(*numbers):
    return [ta.tensor([number], requires_grad=True) for number in numbers]


def step(optimizer):
    optimizer.zero_grad()
    sum((p * p).sum() for group in optimizer.param_groups for p in group["params"]).backward()
    optimizer.step()


def contents(*trees):
    return [x.tolist() if isinstance(x, ta.Tensor) else x for x in flatten(trees)[0]]


def test_groups_have_their_own_options(device):
    a, b, c = leaves(1.0, 1.0, 1.0)
    optimizer = optim.SGD([{"params": a}, {"params": [b], "lr": 0.125}], lr=0.25)
    optimizer.add_param_group({"params": [c], "weight_decay": 1})
    step(optimizer)
    assert contents(a, b, c) == [[0.5], [0.75], [0.25]] and optimizer.lr == 0.25
    optimizer.lr = 0.5
    assert [group["lr"] for group in optimizer.param_groups] == [0.5] * 3


@each_optimizer
def test_a_parameter_without_a_gradient_is_left_alone(make):
    used, unused = leaves(1.0, 1.0)
    optimizer = make([used, unused])
    step(optimizer)
    before = contents(unused, optimizer.state[unused])

    def closure():
        optimizer.zero_grad()
        used.sum().backward()
        return "loss"

    with ta.no_grad():
        assert optimizer.step(closure) == "loss"
    assert contents(unused, optimizer.state[unused]) == before and used.item() < unused.item()


@each_optimizer
def test_state_dict_is_a_snapshot(make, device):
    (w,) = leaves(1.0)
    optimizer = make([w])
    step(optimizer)
    state, start = optimizer.state_dict(), w.detach()
    before = contents(state)
    step(optimizer)
    after = contents(w, optimizer.state_dict())
    optimizer.lr = 5.0
    optimizer.load_state_dict(state)
    assert contents(optimizer.state_dict()) == before
    w.data = start
    step(optimizer)
    assert contents(w, optimizer.state_dict()) == after and contents(state) == before


@each_optimizer
@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state["param_groups"][0]["params"].pop(),
        lambda state: state["param_groups"][0].update(weight_decay=-1),
        lambda state: state["state"][1].update(other=1),
        lambda state: state["state"][1].update(dict.fromkeys(state["state"][1], np.ones(5))),
    ],
)
def test_a_failed_load_changes_nothing(make, spoil):
    optimizer = make(leaves(1.0, 2.0))
    step(optimizer)
    state = optimizer.state_dict()
    step(optimizer)
    before = contents(optimizer.state_dict())
    spoil(state)
    with pytest.raises(ValueError):
        optimizer.load_state_dict(state)
    assert contents(optimizer.state_dict()) == before


@each_optimizer
def test_a_failed_step_changes_nothing(make):
    a, b = leaves(1.0, 2.0)
    optimizer = make([{"params": [a]}, {"params": [b]}])
    step(optimizer)
    optimizer.param_groups[1]["weight_decay"] = -1
    before = contents(a, b, optimizer.state_dict())
    with pytest.raises(ValueError, match="weight_decay"):
        optimizer.step()
    assert contents(a, b, optimizer.state_dict()) == before


@each_optimizer
def test_module_to_keeps_the_optimizer_valid(make, device):
    with ta.device("cpu"):
        model = nn.Linear(2, 2)
        twin = copy.deepcopy(model)
        optimizers = [make(module.parameters()) for module in (model, twin)]
    for _ in range(3):
        for optimizer in optimizers:
            step(optimizer)
        model.to(device, ta.float64)
    assert model.weight.dtype == np.float64
    np.testing.assert_allclose(model.weight.numpy(), twin.weight.numpy(), atol=1e-6)


@each_optimizer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_clone_trains_on_by_itself(make, clone):
    (w,) = leaves(1.0)
    optimizer = make([w])
    step(optimizer)
    twin, twins_optimizer = clone((w, optimizer))
    step(twins_optimizer)
    assert twin.item() != w.item()
    step(optimizer)
    assert twin.item() == w.item()


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda w: optim.SGD([]), ValueError),
        (lambda w: optim.SGD(w), TypeError),
        (lambda w: optim.SGD([np.ones(1)]), TypeError),
        (lambda w: optim.SGD([w * 2]), ValueError),
        (lambda w: optim.SGD([w, w]), ValueError),
        (lambda w: optim.SGD([{"params": w}, {"params": w}]), ValueError),
        (lambda w: optim.SGD([w], lr=-1), ValueError),
        (lambda w: optim.SGD([w], lr=np.nan), ValueError),
        (lambda w: optim.SGD([w], nesterov=True), ValueError),
        (lambda w: optim.Adam([w], betas=(0.9, 1)), ValueError),
        (lambda w: optim.Adam([w], differentiable=True), NotImplementedError),
    ],
)
def test_bad_arguments(build, error):
    with pytest.raises(error, match=r"SGD|Adam|lr"):
        build(*leaves(1.0))
