"""Data on its way into tensors and out of them. No derivative is dropped silently."""

import copy
import math
import operator
import pickle

import numpy as np
import pytest

import tensorad as ta
from tests.ops.record import assert_matches

LOSSY = {
    "float": float,
    "complex": complex,
    "math.sin": math.sin,
    "np.asarray": np.asarray,
    "np.array of a list": lambda t: np.array([t, t]),
    "np.float64": np.float64,
    "array[i] = t": lambda t: np.zeros(2).__setitem__(0, t),
    "array[:] = t": lambda t: np.zeros(2).__setitem__(np.s_[:], t),
    "array[[i]] = t": lambda t: np.zeros(2).__setitem__([0], t),
    "array += t": lambda t: operator.iadd(np.zeros(2), t),
    "pickle": pickle.dumps,
}


def explanation(error):
    """NumPy raises an error of its own from ours when it fails to store one element."""
    return f"{error} {error.__cause__}"


@pytest.mark.parametrize("convert", LOSSY.values(), ids=LOSSY)
def test_conversion_raises_only_while_a_derivative_is_at_stake(convert):
    x = ta.tensor(2.0, requires_grad=True)
    loss = x * x
    for attempt in (lambda: convert(loss), lambda: ta.grad(lambda t: convert(t * t))(2.0)):
        with pytest.raises((TypeError, ValueError)) as caught:
            attempt()
        assert "to drop it on purpose" in explanation(caught.value)
    with ta.no_grad():
        convert(loss)
    convert(loss.detach())
    convert(ta.value_and_grad(ta.sin)(2.0)[0])
    loss.backward()
    convert(loss)


@pytest.mark.parametrize("store", [LOSSY["array[i] = t"], lambda t: np.array([t, t])])
def test_storing_in_a_numpy_array_names_the_other_import(store):
    with pytest.raises((TypeError, ValueError)) as caught:
        ta.grad(store)(2.0)
    assert "import tensorad.numpy as np" in explanation(caught.value)


def test_deliberate_ways_out(device):
    y = ta.tensor(1.25, requires_grad=True) * 2
    assert (y.item(), y.tolist(), y.numpy(), int(y), bool(y > 2)) == (2.5, 2.5, 2.5, 2, True)
    assert (f"{y:.2f}", f"{y}") == ("2.50", "2.5")


@pytest.mark.parametrize(
    ("convert", "error"),
    [(bool, ValueError), (float, TypeError), (int, TypeError), (operator.index, TypeError),
     (ta.Tensor.item, ValueError), (lambda x: len(x[0]), TypeError),
     (lambda x: iter(x[0]), TypeError), (lambda x: range(x[0]), TypeError)],
)  # fmt: skip
def test_wrong_size_or_kind(convert, error):
    with pytest.raises(error):
        convert(ta.ones(2))


@pytest.mark.parametrize(
    "data",
    [1, 2.5, True, 1j, [], [[1, 2], [3, 4.5]], range(3), np.float32(2), np.arange(3, dtype=">i4"),
     np.ones((2, 3)).T, [np.ones(2, np.float32)] * 2],
    ids=lambda data: type(data).__name__,
)  # fmt: skip
def test_tensor_reads_data_as_numpy_does(data, device):
    expected = np.array(data)
    assert_matches(ta.tensor(data), expected.astype(expected.dtype.newbyteorder("=")))


@pytest.mark.parametrize(
    ("args", "error"),
    [(["text"], TypeError), ([None], TypeError), ([[[1], [2, 3]]], ValueError),
     ([np.ma.array([1.0])], TypeError), ([300, "uint8"], OverflowError), ([1, str], TypeError),
     ([[1, 2], None, None, True], TypeError), ([[ta.ones(1), ta.ones(2)]], ValueError)],
)  # fmt: skip
def test_tensor_refuses(args, error):
    with pytest.raises(error):
        ta.tensor(*args)


def test_derivatives_flow_through_lists():
    def f(x):
        return ta.sum(ta.tensor([[x[0], 1.0], (2, x[1] ** 2)]) @ [x[0], 3.0])

    assert ta.grad(f)(np.array([2.0, 5.0])).tolist() == [2 * 2 + 2, 3 * 2 * 5]


def test_repr():
    assert repr(ta.tensor([1, 2], ta.float32, requires_grad=True)) == (
        "tensor([1., 2.], dtype=float32, requires_grad=True)"
    )
    assert repr(ta.zeros((0, 2))) == "tensor([], shape=(0, 2))"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_clone_keeps_value_device_leaf_and_gradient(clone, device):
    x = ta.tensor([1.0, 2.0], ta.float32, requires_grad=True)
    (x * x).sum().backward()
    first, second = clone([x, x])
    assert first is second and first.device == device
    assert_matches(first, x.numpy())
    first.sum().backward()
    assert (first.grad.tolist(), x.grad.tolist()) == ([3, 5], [2, 4])


def test_sequence_protocol():
    x = ta.arange(4).reshape(2, 2)
    assert [row.tolist() for row in reversed(x)] == [[2, 3], [0, 1]]
    assert (len(x), 3 in x, 4 in x, "abc"[x[1, 0]]) == (2, True, False, "c")
    assert operator.eq(x, None) is False


@pytest.mark.parametrize(
    ("call", "replacement"),
    [(lambda x: x.sum(dim=0), "axis="), (lambda x: x.view(-1), "reshape"),
     (lambda x: x.max(0, keepdim=True), "keepdims=")],
)  # fmt: skip
def test_pytorch_spellings_name_the_replacement(call, replacement):
    with pytest.raises(TypeError, match=replacement):
        call(ta.ones(2))
