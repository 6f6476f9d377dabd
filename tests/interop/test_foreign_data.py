"""Arrays from elsewhere: awkward ones give what clean ones give, and DLPack goes both ways."""

import numpy as np
import pandas as pd
import pytest

import tensorad as ta
from tests.ops.record import assert_matches
from tests.tools import installed_torch

CLEAN = np.array([[2.0, 1.0], [0.5, 3.0]])


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def labelled(array):
    labels = list(range(len(array)))[::-1]  # so that going by label would give other numbers
    return (pd.DataFrame if array.ndim == 2 else pd.Series)(array, index=labels)


AWKWARD = {
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "fortran": np.asfortranarray,
    "negative strides": lambda a: np.flip(np.flip(a).copy()),
    "unaligned": unaligned,
    "pandas": labelled,
    "nullable pandas": lambda a: labelled(a).astype(a.dtype.name.title()) if a.ndim == 1 else a,
    "list": np.ndarray.tolist,
}


def program(x, matrix, vector, rows):
    y = ta.linalg.solve(matrix, x) * vector + (vector - x[0]) + ta.matmul(matrix, x[0])
    y[rows] += ta.einsum("ij,j->i", matrix, ta.cumsum(vector))
    y[0] = vector
    return (ta.concatenate([y, matrix]) ** 2).sum() + ta.interp(x, ta.sort(vector), vector).sum()


@pytest.mark.parametrize("spoil", AWKWARD.values(), ids=AWKWARD)
@pytest.mark.parametrize(
    "wrap", [lambda f: f, ta.compile(backend="replay")], ids=["eager", "compiled"]
)
def test_awkward_arrays_give_the_same_results(spoil, wrap, device):
    clean = (CLEAN + 1, CLEAN, np.array([4.0, 1.5]), np.array([1, 0]))
    value, gradient = ta.value_and_grad(program)(*clean)
    f = wrap(ta.value_and_grad(lambda x, *others: program(ta.asarray(x), *others)))
    awkward = [spoil(array) for array in clean]
    for _ in range(2):
        ours = f(*awkward)
        assert_matches(ours[0], value.numpy())
        assert_matches(ta.asarray(ours[1]), gradient.numpy())


def test_empty_arrays(device):
    gradient = ta.grad(lambda x: (x @ np.zeros((0, 2), ">f8")).sum() + ta.sort(x).cumsum().sum())
    assert gradient(np.zeros((3, 0))).shape == (3, 0)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (["a", "b"], TypeError, "dtype <U1"),
        (np.array([1, None]), TypeError, "dtype object"),
        (pd.Series(["a", "b"]), TypeError, "dtype object"),
        (np.array(["2020-01-01"] * 2, "datetime64[D]"), TypeError, "datetime64"),
        ([[1, 2], [3]], ValueError, "not a rectangular"),
        (np.ma.masked_array([1.0, 2.0], [True, False]), TypeError, r"masked array.*filled"),
        ([np.ma.masked_array([1.0, 2.0], [True, False])], TypeError, r"masked array.*filled"),
    ],
    ids=["strings", "objects", "text column", "dates", "ragged", "masked", "masked in a list"],
)
def test_what_is_no_array_of_numbers_is_refused(data, error, message):
    x = ta.ones(2)
    for use in (
        ta.tensor,
        ta.sum,
        ta.sin,
        x.__mul__,
        x.__matmul__,
        lambda v: x.__setitem__(..., v),
    ):
        with pytest.raises(error, match=message):
            use(data)
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int8", "bool"])
def test_dlpack_with_numpy(dtype):
    array = CLEAN.astype(dtype).T[::-1]
    tensor = ta.from_dlpack(array)
    assert_matches(tensor, array)
    np.testing.assert_array_equal(np.from_dlpack(tensor[::-1]), array[::-1], strict=True)


def test_dlpack_with_pytorch_never_lets_a_write_spoil_a_gradient():
    torch = installed_torch()
    theirs = torch.tensor([[2.0, 3.0]]).T
    ours, w = ta.from_dlpack(theirs), ta.tensor(1.0, requires_grad=True)
    loss = (w * ours).sum()
    exported = torch.from_dlpack(ours)
    assert torch.equal(exported, theirs)
    theirs.zero_()
    exported.zero_()
    loss.backward()
    assert w.grad.item() == 5


def test_dlpack_refuses_to_share_or_to_lose_a_derivative():
    with pytest.raises(TypeError, match=r"\.detach\(\)"):
        np.from_dlpack(ta.tensor([1.0], requires_grad=True))
    with pytest.raises(BufferError, match="copy=False"):
        np.from_dlpack(ta.ones(1), copy=False)
    with pytest.raises(AttributeError, match="asarray"):
        ta.from_dlpack([1.0])


def test_dlpack_from_any_device_to_the_host(device):
    x = ta.arange(3)
    assert x.__dlpack_device__() == ((1, 0) if device == "cpu" else (2, 0))
    assert np.from_dlpack(x, device="cpu").tolist() == [0, 1, 2]
    assert ta.from_dlpack(np.arange(3), device=device).device == device
