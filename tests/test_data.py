"""`DataLoader`."""

import numpy as np
import pytest

import tensorad as ta
from tensorad.data import DataLoader

X, Y = np.arange(14, dtype=np.float32).reshape(7, 2), np.arange(7)


@pytest.mark.parametrize(
    "source",
    [
        lambda: (X, Y),
        lambda: (ta.tensor(X), Y.tolist()),
        lambda: list(zip(X, Y.tolist())),
        lambda: list(zip(ta.tensor(X), Y)),
    ],
)
@pytest.mark.parametrize(("drop_last", "starts"), [(False, [0, 3, 6]), (True, [0, 3])])
def test_batches_in_order(source, drop_last, starts, device):
    loader = DataLoader(source(), batch_size=3, drop_last=drop_last)
    assert len(loader) == len(starts)
    for (x, y), start in zip(loader, starts, strict=True):
        assert x.device == y.device == device
        np.testing.assert_array_equal(x.numpy(), X[start : start + 3], strict=True)
        np.testing.assert_array_equal(y.numpy(), Y[start : start + 3], strict=True)


def test_batches_have_the_structure_of_the_source():
    assert next(iter(DataLoader(Y, 2))).tolist() == [0, 1]
    for source in ({"y": Y}, [{"y": y} for y in Y]):
        assert next(iter(DataLoader(source, 2)))["y"].tolist() == [0, 1]
    assert list(DataLoader(Y[:0], 2, shuffle=True)) == []


def test_shuffling_keeps_rows_together_and_follows_the_seed(device):
    loader = DataLoader((X, Y), batch_size=3, shuffle=True)

    def epoch():
        pairs = [(a[0], b) for x, y in loader for a, b in zip(x.tolist(), y.tolist())]
        assert sorted(pairs) == [(2 * n, n) for n in range(7)]
        return pairs

    ta.random.seed(3)
    first, second = epoch(), epoch()
    ta.random.seed(3)
    assert epoch() == first != second


@pytest.mark.parametrize("make", [np.zeros, ta.zeros])
def test_a_batch_is_a_copy(make):
    source = make(4)
    for batch in DataLoader(source, 4):
        batch += 1
    assert source.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("source", "options", "error"),
    [
        ((X, Y[1:]), {}, ValueError),
        ((), {}, ValueError),
        (np.array(1.0), {}, ValueError),
        (X, {"batch_size": 0}, ValueError),
        (iter(X), {}, TypeError),
        (np.array(["a"]), {}, TypeError),
        ([(1, 2), (3,)], {"batch_size": 2}, ValueError),
    ],
)
def test_bad_input(source, options, error):
    with pytest.raises(error, match="DataLoader"):
        list(DataLoader(source, **options))
