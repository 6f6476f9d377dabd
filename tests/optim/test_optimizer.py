"""Parameter groups, saved state, and steps that are all or nothing."""

import copy
import pickle
import signal

import numpy as np
import pytest

import tensorad as ta
from tensorad import nn, optim
from tensorad._core.tree import flatten
from tests.compiler.support import counts

each_optimizer = pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.SGD(p, 0.1, momentum=0.9, dampening=0.5),
        lambda p: optim.AdamW(p, 0.1, amsgrad=True),
        lambda p: optim.RMSprop(p, 0.1, momentum=0.5),
    ],
    ids=["SGD", "AdamW", "RMSprop"],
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
        lambda state: state["param_groups"][0].pop("weight_decay"),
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


@pytest.mark.parametrize("action", ["step", "load"])
def test_ctrl_c_leaves_no_tensor_behind(action, device, monkeypatch):
    first, second = (optim.Adam(leaves(1.0, 2.0)) for _ in "ab")
    step(first)
    state, w = first.state_dict(), second.param_groups[0]["params"][0]
    pending = [second.state[w]["exp_avg_sq"]]

    def interrupting(write):
        def call(tensor, value):
            if pending and tensor is pending[0]:
                pending.clear()
                signal.raise_signal(signal.SIGINT)
            write(tensor, value)

        return call

    for name in ("_replace", "_rebind"):
        monkeypatch.setattr(ta.Tensor, name, interrupting(getattr(ta.Tensor, name)))
    with pytest.raises(KeyboardInterrupt):
        step(second) if action == "step" else second.load_state_dict(state)
    assert contents(second.state_dict()) == contents(state)


def test_a_step_under_vmap_is_each_examples_own():
    def descend(optimizer, grad):
        (w,) = optimizer.param_groups[0]["params"]
        w.grad = grad
        optimizer.step()
        return w

    grads = ta.tensor([[1.0], [-2.0]])
    moved = ta.vmap(lambda g: descend(optim.SGD([ta.ones(1)], 0.5), g))(grads)
    assert moved.tolist() == [[0.5], [2.0]]
    shared = optim.SGD([w := ta.ones(1)], 0.5)
    with pytest.raises(RuntimeError, match="outlives the call"):
        ta.vmap(lambda g: descend(shared, g))(grads)
    assert w.tolist() == [1.0]


def test_only_a_state_of_its_own_kind_is_loaded():
    optimizer = optim.Adam(leaves(1.0), 0.5)
    with pytest.raises(ValueError, match="group 0: betas is missing"):
        optimizer.load_state_dict(optim.SGD(leaves(1.0)).state_dict())
    for loader in (optimizer, optim.lr_scheduler.StepLR(optimizer, 2)):
        with pytest.raises(TypeError, match="got a str, expected the dict"):
            loader.load_state_dict("run.safetensors")
    older = optimizer.state_dict()
    del older["param_groups"][0]["maximize"], older["param_groups"][0]["decoupled_weight_decay"]
    optimizer.load_state_dict(older)
    assert optimizer.lr == 0.5


def test_a_copy_of_a_group_is_a_plain_dict_of_its_own():
    optimizer = optim.SGD(leaves(1.0), 0.5)
    group = copy.copy(optimizer.param_groups[0])
    group["lr"] = 0.25
    assert optimizer.lr == 0.5
    optimizer.param_groups[0] = group
    with pytest.raises(TypeError, match="add_param_group"):
        step(optimizer)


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
        (lambda w: optim.Adam([w], betas=(1, 0.9)), ValueError),
        (lambda w: optim.Adam([w], betas=0.9), ValueError),
        (lambda w: optim.SGD([w], lr="0.1"), TypeError),
        (lambda w: optim.SGD([w], momentum=True), TypeError),
        (lambda w: optim.SGD([w], momentum=-1), ValueError),
        (lambda w: optim.SGD([{"params": {w}}]), TypeError),
        (lambda w: optim.SGD([{"params": [("w", w)]}, {"params": leaves(1.0)}]), ValueError),
        (lambda w: optim.RMSprop([w], alpha=-1), ValueError),
        (lambda w: optim.Adam([w], differentiable=True), NotImplementedError),
    ],
)
def test_bad_arguments(build, error):
    with pytest.raises(error, match=r"SGD|Adam|RMSprop|lr|betas|momentum"):
        build(*leaves(1.0))


@pytest.mark.parametrize("rate", [-1, np.nan, np.float32(-1), ta.tensor(-1.0)])
def test_a_bad_rate_is_refused_as_it_is_set(rate):
    optimizer = optim.SGD(leaves(1.0), 0.5)
    with pytest.raises(ValueError, match="not negative"):
        optimizer.lr = rate
    assert optimizer.lr == 0.5


def test_a_failed_load_lists_every_fault():
    optimizer = optim.Adam(leaves(1.0, 2.0))
    step(optimizer)
    saved = optimizer.state_dict()
    saved["state"][0].update(other=saved["state"][0].pop("exp_avg"), step="one")
    saved["state"][1].update(exp_avg_sq=np.ones(3))
    saved["state"][7] = {}
    saved["param_groups"][0]["lr"] = -1
    with pytest.raises(ValueError) as raised:
        optimizer.load_state_dict(saved)
    for fault in (
        "group 0: lr",
        "parameter 0: exp_avg is missing",
        "parameter 0: other is unexpected",
        "parameter 0: step",
        "parameter 1: exp_avg_sq has shape (3,), expected (1,)",
        "parameter 7 is in no group",
    ):
        assert fault in str(raised.value)


@each_optimizer
def test_a_state_from_before_the_first_step_starts_afresh(make, tmp_path):
    (w,) = leaves(1.0)
    optimizer = make([w])
    ta.save(optimizer.state_dict(), tmp_path / "state")
    assert optimizer.state_dict()["state"] == {}
    step(optimizer)
    first, w.data = w.item(), [1.0]
    optimizer.load_state_dict(ta.load(tmp_path / "state"))
    step(optimizer)
    assert w.item() == first


def test_named_parameters_and_the_repr():
    optimizer = optim.SGD(nn.Linear(1, 1).named_parameters(), 0.5, momentum=0.25)
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]
    assert repr(optimizer).splitlines() == [
        "SGD (",
        "Parameter Group 0",
        "    dampening: 0.0",
        "    lr: 0.5",
        "    maximize: False",
        "    momentum: 0.25",
        "    nesterov: False",
        "    param_names: ['weight', 'bias']",
        "    weight_decay: 0.0",
        ")",
    ]


class Lion(optim.Optimizer):
    """As one is written for PyTorch."""

    def __init__(self, params, lr=0.1, betas=(0.9, 0.99)):
        super().__init__(params, {"lr": lr, "betas": betas})

    @ta.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in group["params"]:
                state = self.state[p]
                if len(state) == 0:
                    state["exp_avg"], state["notes"] = ta.zeros_like(p), ["any", 1]
                p -= group["lr"] * ta.tanh(beta1 * state["exp_avg"] + (1 - beta1) * p.grad)
                state["exp_avg"] *= beta2
                state["exp_avg"] += (1 - beta2) * p.grad


def test_a_subclass_in_pytorchs_style_compiles_cycles_and_resumes(device):
    def start():
        (w,) = leaves(1.0)
        optimizer = Lion([w])
        cycle = optim.lr_scheduler.OneCycleLR(optimizer, 0.5, 10)
        return w, optimizer, cycle, lambda: (step(optimizer), cycle.step())

    w, optimizer, cycle, train = start()
    train, expected, mean = ta.compile(train, backend="replay"), 1.0, 0.0
    for _ in range(5):
        rate, (beta, _) = optimizer.lr, optimizer.param_groups[0]["betas"]
        move = rate * np.tanh(beta * mean + (1 - beta) * 2 * expected)
        expected, mean = expected - move, 0.99 * mean + 0.01 * 2 * expected
        train()
    assert w.item() == pytest.approx(expected, rel=1e-12) and counts(train) == (1, 3, 1)

    twin, twins_optimizer, twins_cycle, twins_train = start()
    twins_optimizer.load_state_dict(optimizer.state_dict())
    twins_cycle.load_state_dict(cycle.state_dict())
    twin.data = w
    train(), twins_train()
    assert twin.item() == pytest.approx(w.item(), rel=1e-12)
    assert twins_optimizer.state[twin]["notes"] == ["any", 1]


class Averaged(optim.Adam):
    def __setstate__(self, members):
        super().__setstate__(members)

    def step(self):
        super().step()
        for param, state in self.state.items():
            state["total"] = state.get("total", 0) + param.detach()
            state["calls"] = state.get("calls", 0) + 1


def test_a_subclass_of_a_rule_keeps_state_of_its_own():
    optimizer = Averaged(leaves(1.0))
    twin = copy.deepcopy(optimizer)
    step(optimizer)
    twin.load_state_dict(optimizer.state_dict())
    ((state,), (expected,)) = twin.state.values(), optimizer.state.values()
    assert contents(state) == contents(expected) and state["calls"] == 1


def test_a_subclass_needs_no_rate():
    assert dict(optim.Optimizer([ta.ones(1)], {}).state_dict()["param_groups"][0]) == {
        "params": [0]
    }


@pytest.mark.emulated
def test_one_group_may_span_devices(emulated_cuda):
    params = [
        ta.tensor([1.0], device=name, requires_grad=True) for name in ("cuda", "cpu", "cuda:1")
    ]
    optimizer = optim.SGD(params, 0.5, momentum=0.5)
    for rate in (0.5, 0.25):
        optimizer.lr = rate
        for param in params:
            param.grad = [1.0]
        optimizer.step()
    assert contents(params) == [[0.125]] * 3
