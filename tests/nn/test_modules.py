"""Modules, their state, and the layers."""

import copy
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import tensorad as ta
from tensorad import nn
from tests.nn.peers import check_against_pytorch
from tests.tools import installed_torch

X = np.random.default_rng(0).normal(size=(5, 3))


def network(library=nn, **options):
    sizes = [(3, 4), (4, 4), (4, 2)]
    first, second, third = (library.Linear(*size, **options) for size in sizes)
    return library.Sequential(first, library.ReLU(), second, library.Tanh(), third)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("count", ta.tensor(1))
        self.register_buffer("scratch", ta.ones(6)[::2], persistent=False)

    def forward(self, x):
        return self.second(self.first(x))


def values(module):
    return {name: value.tolist() for name, value in module.state_dict().items()}


def test_linear_starts_uniform_within_its_bound(device):
    layer = nn.Linear(100, 200)
    weight = layer.weight.numpy()
    assert (weight.shape, weight.dtype, layer.weight.device) == ((200, 100), np.float32, device)
    assert 0.099 < abs(weight).max() <= 0.1 and 0.09 < abs(layer.bias.numpy()).max() <= 0.1
    assert weight.std() == pytest.approx(0.1 / 3**0.5, rel=0.02)


def test_sequential_is_its_layers_in_turn(device):
    model = network(dtype=ta.float64)
    w0, b0, w1, b1, w2, b2 = (parameter.numpy() for parameter in model.parameters())
    expected = np.tanh(np.maximum(X @ w0.T + b0, 0) @ w1.T + b1) @ w2.T + b2
    np.testing.assert_allclose(model(X).numpy(), expected, 1e-12)
    np.testing.assert_allclose(model[3:](model[:3](X)).numpy(), expected, 1e-12)


def test_sequential_runs_a_replaced_forward():
    model = nn.Sequential(nn.Linear(3, 1), nn.ReLU())
    model[0].forward = lambda x: ta.tensor([-1.0, 7.0])
    assert model(X).tolist() == [0, 7]


def test_sequential_as_a_list():
    relu, tanh = nn.ReLU(), nn.Tanh()
    model = nn.Sequential({"a": relu, "b": relu}).append(relu)
    model[-2] = tanh
    assert list(model) == [relu, tanh, relu] and len(model) == 3
    with pytest.raises(TypeError, match=r"Sequential\(\*layers\)"):
        nn.Sequential([relu])


def test_network_is_pytorchs_with_a_loss_made_of_its_input_gradient():
    torch = installed_torch()
    theirs, ours = network(torch.nn, dtype=torch.float64), network(dtype=ta.float64)
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    assert list(ours.state_dict()) == list(theirs.state_dict()) and repr(ours) == repr(theirs)
    x = torch.tensor(X, requires_grad=True)
    (slope,) = torch.autograd.grad(theirs(x).sum(), x, create_graph=True)
    ((slope**2).sum() + (theirs(x) ** 2).sum()).backward()
    ((ta.grad(lambda x: ours(x).sum())(X) ** 2).sum() + (ours(X) ** 2).sum()).backward()
    for mine, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        np.testing.assert_allclose(mine.grad.numpy(), expected.grad.numpy(), 1e-11, 1e-14)


def test_names():
    model = Tied()
    assert [name for name, _ in model.named_parameters()] == ["first.weight", "first.bias"]
    assert [name for name, _ in model.named_modules()] == ["", "first", "second"]
    assert [name for name, _ in model.named_buffers()] == ["count", "scratch"]
    assert list(model.state_dict()) == ["count", "first.weight", "first.bias", "second.weight"]


def test_modes_freezing_and_clearing_reach_every_child():
    model = Tied()
    assert not any(module.training for module in model.eval().modules())
    model(X).sum().backward()
    model.zero_grad(set_to_none=False)
    assert model.first.bias.grad.tolist() == [0, 0, 0]
    model.zero_grad()
    assert model.first.bias.grad is None
    assert not model.requires_grad_(False)(X).requires_grad


def test_a_parameter_is_not_replaced_by_a_plain_tensor():
    layer = nn.Linear(1, 1)
    with pytest.raises(TypeError, match="would no longer train"):
        layer.weight = layer.weight * 2


def test_state_dict_is_a_snapshot(device):
    model = Tied()
    state, before = model.state_dict(), values(model)
    model.first.weight.data[0] += 1
    model.count += 1
    assert values(model) != before
    model.load_state_dict(state)
    state["first.bias"][0] = 9
    assert values(model) == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state.pop("4.bias"),
        lambda state: state.update(extra=np.ones(1)),
        lambda state: state.update({"4.bias": np.ones(1)}),
        lambda state: state.update({"4.bias": "text"}),
    ],
)
def test_a_failed_load_changes_nothing(spoil):
    model, state = network(), network().state_dict()
    before = values(model)
    spoil(state)
    with pytest.raises((ValueError, TypeError), match=r"4\.bias|extra"):
        model.load_state_dict(state)
    assert values(model) == before


def test_a_lenient_load_lists_the_keys_that_did_not_match():
    layer = nn.Linear(1, 1)
    assert layer.load_state_dict({"bias": [2], "b": 0}, strict=False) == (["weight"], ["b"])
    assert layer.bias.tolist() == [2]


def test_to_converts_in_place(device):
    with ta.device("cpu"):
        model = Tied()
        model(X).sum().backward()
    weight = model.first.weight
    assert model.to(device=device, dtype=ta.float16) is model and model.second.weight is weight
    for tensor in (weight, weight.grad, model.scratch):
        assert (tensor.dtype, tensor.device) == (np.float16, device)
    assert (model.count.dtype, model.count.device) == (np.int64, device)
    with pytest.raises(TypeError, match="floating"):
        model.to(dtype=ta.int64)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_clones_keep_tied_weights_and_are_independent(clone):
    model = Tied()
    twin = clone(model)
    assert twin.first.weight is twin.second.weight and values(twin) == values(model)
    assert type(twin.first.weight) is nn.Parameter
    twin(X).sum().backward()
    assert twin.first.weight.grad is not None and model.first.weight.grad is None


def test_linear_layers_are_pytorchs(device):
    check_against_pytorch(lambda nn, F: network(nn), X)


def test_the_manual_lists_every_layer_optimizer_and_scheduler():
    docs = Path(__file__).parents[2] / "docs"
    text = "".join((docs / page).read_text("utf-8") for page in ("layers.md", "training.md"))
    names = [*nn.__all__, *nn.utils.__all__, *ta.optim.__all__, *ta.optim.lr_scheduler.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}`", text)] == []


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("1", nn.functional.relu, "1 is a child module, and a function"),
        ("scale", np.ones(2), "scale is a buffer, and a ndarray"),
        ("extra", ta.checkpoint(nn.Linear(2, 2)), "function around a Linear"),
    ],
)
def test_an_assignment_may_not_hide_anything_from_training_or_saving(name, value, message):
    model = network()
    model.register_buffer("scale", ta.ones(2))
    before = dict(vars(model))
    with pytest.raises(TypeError, match=message):
        setattr(model, name, value)
    assert [*map(id, vars(model).values())] == [*map(id, before.values())]


def test_a_function_around_an_own_child_may_be_kept():
    model = network()
    model.first = ta.checkpoint(model[0])
    assert (model.first(X) == model[0](X)).all()


def test_a_buffer_ends_when_it_is_deleted_or_becomes_a_parameter():
    layer = nn.BatchNorm1d(2, affine=False)
    layer.running_mean = nn.Parameter(layer.running_mean)
    del layer.running_var
    layer.running_var = ta.ones(2)
    assert [name for name, _ in layer.named_buffers()] == ["num_batches_tracked"]
    assert list(layer.state_dict()) == ["running_mean", "num_batches_tracked"]


def test_state_that_would_not_be_saved_is_refused():
    class Counting(nn.Module):
        def get_extra_state(self):
            return 1

    with pytest.raises(NotImplementedError, match="Counting: defines get_extra_state"):
        nn.Sequential(Counting()).state_dict()


def test_only_the_outermost_module_may_override_state_dict():
    class Labelled(nn.Linear):
        def state_dict(self):
            return {**super().state_dict(), "label": 1}

    assert list(Labelled(1, 1).state_dict()) == ["weight", "bias", "label"]
    with pytest.raises(NotImplementedError, match="the child 0 overrides state_dict"):
        nn.Sequential(Labelled(1, 1)).state_dict()


def test_train_takes_only_a_truth_value():
    with pytest.raises(ValueError, match="mode is 'eval'"):
        network().train("eval")


def test_to_takes_the_dtype_of_a_tensor():
    assert {p.dtype for p in network().to(ta.zeros(1)).parameters()} == {np.dtype(float)}


def test_a_tied_weight_loads_under_one_of_its_names():
    state = {"second.weight": np.eye(3), "first.bias": np.zeros(3), "count": 2}
    model = Tied()
    assert model.load_state_dict(state) == ([], [])
    assert model.first.weight.tolist() == np.eye(3).tolist()
    del state["second.weight"]
    with pytest.raises(ValueError, match=r"first.weight is missing; second.weight is missing"):
        model.load_state_dict(state)
