"""What goes into a file comes back, here and in PyTorch."""

import collections
import enum
import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tensorad as ta
import tensorad.numpy as tnp
from tensorad import nn
from tests.files.trees import assert_same, everything
from tests.tools import installed_torch

VERSION_1 = Path(__file__).with_name("version1.safetensors")


def test_the_version_1_file_opens(device):
    assert_same(ta.load(VERSION_1), everything())


def test_everything_comes_back(path, device):
    ta.save(everything(), path)
    assert_same(ta.load(path), everything())
    assert ta.load(path, device="cpu")["a.b"].device == "cpu"
    with ta.device("cpu"):
        assert ta.load(path, device=device)["a.b"].device == device


def test_a_file_has_a_version_and_the_same_bytes_each_time(path):
    ta.save(everything(), path)
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["tensorad"])["version"] == 1
    first = path.read_bytes()
    ta.save(ta.load(os.fsencode(path)), str(path))
    assert path.read_bytes() == first


@pytest.mark.parametrize("tree", [None, "text", b"data", {}, ta.ones(2), {"\udc80": np.ones(1)}])
def test_any_value_can_be_the_root(tree, path):
    ta.save(tree, path)
    assert_same(ta.load(path), tree)


def test_an_integer_too_long_for_decimal(path):
    ta.save(-(7**9000), path)
    assert ta.load(path) == -(7**9000)


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_layouts_keep_their_values(dtype, path, device):
    def views(x):
        return [x.T, x[::-1, 1::2], x[1, 2, ...], np.broadcast_to(x[0], (2, 4)), x.diagonal()]

    array = np.arange(12, dtype=dtype).reshape(3, 4)
    ta.save([views(ta.tensor(array)), views(array), array.astype(">" + dtype)], path)
    expected = [np.array(view) for view in views(array)]
    assert_same(ta.load(path), [list(map(ta.tensor, expected)), expected, array])


def test_loaded_values_are_independent_of_each_other_and_of_the_file(path):
    tied = nn.Parameter(ta.ones(20_000))
    ta.save(collections.OrderedDict(a=tied, b=tied, c=np.ones(2)), path)
    loaded = ta.load(path)
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    loaded["a"] += 1
    loaded["c"] += 2
    assert_same(loaded, {"a": 2 * ta.ones(20_000), "b": ta.ones(20_000), "c": np.full(2, 3.0)})


def _cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "error", "complaint"),
    [
        ({1, 2}, TypeError, "has type set"),
        (nn.ReLU(), TypeError, r"has type ReLU.*Save its state_dict\(\)"),
        (np.array(["a"]), TypeError, "has type ndarray of dtype <U1"),
        (np.array([None]), TypeError, "has type ndarray of dtype object"),
        (np.ma.masked_array([1], [True]), TypeError, "has type MaskedArray"),
        (collections.namedtuple("Point", "x")(1), TypeError, "has type Point"),
        (enum.IntEnum("Level", "low").low, TypeError, "has type Level"),
        ({(1, ta.ones(1)): 0}, TypeError, "has a key of type Tensor"),
        (_cycle(), ValueError, "holds itself"),
    ],
)
def test_what_a_file_cannot_hold_is_named_before_anything_is_written(value, error, complaint, path):
    with pytest.raises(error, match=rf"save: tree\['run'\]\[1\](\[0\])? {complaint}"):
        ta.save({"run": [ta.ones(2), value]}, path)
    assert not list(path.parent.iterdir())


def test_swapped_arguments(path):
    with pytest.raises(TypeError, match=r"the path has type dict. Call ta.save\(tree, path\)"):
        ta.save(path, {"a": 1})


def test_a_header_that_could_not_be_read_back_is_not_written(path, monkeypatch):
    monkeypatch.setattr("tensorad._files.container._LONGEST_HEADER", 1000)
    with pytest.raises(ValueError, match="long lists into arrays"):
        ta.save(list(range(1000)), path)
    assert not path.exists()


@pytest.mark.parametrize("metadata", [None, {"format": "pt", "version": "9"}])
def test_a_flat_dict_is_an_ordinary_file_both_ways(metadata, path):
    arrays = {"0.bias": np.arange(3, dtype="f4"), "z": np.array(1j, "c8"), "层": np.array([True])}
    tensors = {name: ta.tensor(array) for name, array in arrays.items()}
    ta.save(tensors, path)
    assert_same(sorted(safetensors.numpy.load_file(path).items()), sorted(arrays.items()))
    safetensors.numpy.save_file(arrays, path, metadata)
    assert_same(sorted(ta.load(path).items()), sorted(tensors.items()))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_weights_move_from_and_to_pytorch(dtype, path):
    torch = installed_torch()
    from safetensors.torch import load_file, save_file

    def build(nn):
        return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))

    theirs, ours, back = build(torch.nn).to(getattr(torch, dtype)), build(nn), build(torch.nn)
    save_file(theirs.state_dict(), path)
    ours.load_state_dict(ta.load(path))
    ta.save(ours.state_dict(), path)
    back.load_state_dict(load_file(path))
    assert all(map(torch.equal, back.parameters(), theirs.float().parameters()))
    x = torch.rand(4, 3)
    np.testing.assert_allclose(ours(x.numpy()).numpy(), theirs(x).detach().numpy(), atol=1e-6)


def test_every_bfloat16_widens_exactly_and_float8_is_refused(path):
    torch = installed_torch()
    from safetensors.torch import save_file

    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    save_file({"all": every.reshape(256, 256), "one": every[40_000].clone()}, path)
    assert_same(ta.load(path)["all"].numpy(), every.float().numpy().reshape(256, 256))
    assert_same(ta.load(path)["one"].numpy(), every[40_000].float().numpy())
    save_file({"w": torch.ones(2).to(torch.float8_e4m3fn)}, path)
    with pytest.raises(ValueError, match=r"run.safetensors.*'w' has dtype F8_E4M3.*Convert it"):
        ta.load(path)


def test_numpys_save_and_load_keep_their_meaning(tmp_path):
    tnp.save(tmp_path / "x.npy", tnp.arange(3))
    assert (
        np.load(tmp_path / "x.npy").tolist() == tnp.load(tmp_path / "x.npy").tolist() == [0, 1, 2]
    )
    with pytest.raises(TypeError, match=r"numpy\.save"):
        np.save(tmp_path / "y.npy", ta.ones(2))


@pytest.mark.parametrize("make", [ta.tensor, np.array, float, int])
def test_a_compiled_function_saves_on_every_call(make, path):
    step = ta.compile(lambda x: ta.save({"x": x}, path))
    with pytest.warns(ta.CompileWarning, match=r"it uses ta\.save"):
        for number in (1.0, 2.0, 3.0):
            step(make(number))
            assert_same(ta.load(path), {"x": make(number)})


def test_a_compiled_function_loads_on_every_call(path):
    name = str(path)
    add = ta.compile(lambda x: x + ta.load(name))
    with warnings.catch_warnings(action="ignore", category=ta.CompileWarning):
        for number in (1.0, 2.0, 3.0):
            ta.save(ta.tensor(number), path)
            assert add(ta.ones(())).item() == 1 + number
    assert "it uses ta.load" in add.stats.reasons[0]


def test_under_a_transform_the_value_is_saved_or_the_call_raises(path):
    def f(x):
        ta.save(x * x, path)
        return x * x

    assert (ta.grad(f)(3.0).item(), ta.load(path).item()) == (6, 9)
    assert (ta.jvp(f, (4.0,), (1.0,))[1].item(), ta.load(path).item()) == (8, 16)
    with pytest.raises(TypeError, match=r"differs by example, so ta\.save"):
        ta.vmap(f)(ta.ones(2))
    assert ta.load(path).item() == 16
