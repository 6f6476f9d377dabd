"""Lists and dicts of modules and parameters, and hooks, beside PyTorch's."""

import copy
import pickle

import numpy as np
import pytest

import tensorad as ta
from tensorad import nn
from tests.tools import installed_torch


def edited(xp):
    nn = xp.nn
    layers = nn.ModuleList([nn.Linear(1, n) for n in (1, 2, 2, 2, 3)])
    layers.insert(1, nn.ReLU())
    del layers[-1]
    layers += [nn.Linear(1, 4)]
    layers[0] = nn.Linear(1, 5, bias=False)
    chain = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(1, 7)) + nn.Sequential(nn.ReLU())
    chain.pop(1)
    model = nn.ModuleDict({"z": layers, "gone": nn.ReLU(), "a": layers[2:4]})
    model.update([("chain", chain)])
    del model["gone"]
    return model


def test_edits_give_pytorchs_names_and_repr():
    ours, theirs = edited(ta), edited(installed_torch())
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict(prefix="m.")) == list(theirs.state_dict(prefix="m."))
    for walk in ("named_parameters", "named_modules"):
        for options in ({}, {"prefix": "m", "remove_duplicate": False}):
            names = [[name for name, _ in getattr(m, walk)(**options)] for m in (ours, theirs)]
            assert names[0] == names[1]
    assert ours.get_parameter("a.0.weight") is ours["z"][2].weight
    assert ours.get_submodule("chain.1") is ours["chain"][1] and "z" in ours


def test_containers_of_parameters():
    model = nn.ModuleDict({"list": nn.ParameterList([ta.ones(2), nn.Parameter(ta.ones(3))])})
    model["dict"] = nn.ParameterDict({"scale": ta.ones(())})
    assert list(dict(model.named_parameters())) == ["list.0", "list.1", "dict.scale"]
    assert "(1): float64 of shape (3,)" in repr(model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_shared_modules_shared(clone):
    twin = clone(model := edited(ta))
    assert twin["a"][0] is twin["z"][2] is not model["z"][2]
    assert b"tensorad.nn._" not in pickle.dumps(model)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda m: m["z"].extend([nn.ReLU(), "relu"]), TypeError),
        (lambda m: m["z"].insert(0, None), TypeError),
        (lambda m: m["z"][6], IndexError),
        (lambda m: m.update({"fine": nn.ReLU(), "keys": nn.ReLU()}), KeyError),
        (lambda m: m.add_module("a.b", nn.ReLU()), KeyError),
        (lambda m: m.register_buffer("z", ta.ones(1)), KeyError),
        (lambda m: m["training"], KeyError),
        (lambda m: m.get_buffer("z.0.weight"), AttributeError),
    ],
)
def test_a_bad_edit_changes_nothing(call, error):
    before = repr(model := edited(ta))
    with pytest.raises(error):
        call(model)
    assert repr(model) == before


def hooked(xp):
    model = xp.nn.Sequential(xp.nn.Linear(1, 1), xp.nn.ReLU()).double()
    model.load_state_dict({"0.weight": xp.tensor([[2.0]]), "0.bias": xp.tensor([1.0])})
    x, seen = xp.tensor(np.array([3.0])), []
    model[0].register_forward_pre_hook(lambda m, args: args[0] + 1)
    model[0].register_forward_pre_hook(
        lambda m, args, kwargs: ((5 * args[0],), kwargs), prepend=True, with_kwargs=True
    )
    with model[0].register_forward_hook(lambda m, args, out: -out):
        seen.append(model(x).item())
    model[1].register_forward_hook(lambda m, a, k, out: seen.append(out.item()), with_kwargs=True)
    model(x)
    return seen


def test_hooks_are_pytorchs():
    assert hooked(ta) == hooked(installed_torch()) == [0, 33]


def test_a_compiled_call_follows_a_new_hook():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    call, x = ta.compile(lambda x: model(x).detach()), ta.ones(2)
    plain = [call(x).numpy() for _ in range(3)][-1]
    with model[1].register_forward_hook(lambda m, args, out: 2 * out):
        np.testing.assert_allclose(call(x).numpy(), 2 * plain, 1e-6)
    np.testing.assert_allclose(call(x).numpy(), plain, 1e-6)


def test_every_fault_of_a_state_dict_is_listed_and_nothing_loads():
    model = nn.Sequential(*[nn.Linear(1, 1) for _ in range(3)])
    before = [p.item() for p in model.parameters()]
    state = {"0.weight": [[7.0]], "0.bias": [1j], "1.weight": [7.0], "1.bias": "7", "3.bias": [7.0]}
    with pytest.raises(ValueError) as caught:
        model.load_state_dict(state)
    for name in ("0.bias", "1.weight", "1.bias", "2.weight", "2.bias", "3.bias"):
        assert name in str(caught.value)
    assert [p.item() for p in model.parameters()] == before
    with pytest.raises(TypeError, match="expected a dict"):
        model.load_state_dict("model.safetensors")
