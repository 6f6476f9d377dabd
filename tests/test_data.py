"""`DataLoader`."""

import numpy as np
import pytest

import tensorad as ta
from tensorad.data import DataLoader, TensorDataset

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


def test_a_tensor_dataset(device):
    dataset = TensorDataset(ta.tensor(X), Y)
    assert (len(dataset), dataset[2][0].tolist(), dataset[2][1]) == (7, [4, 5], 2)
    assert [y.tolist() for _, y in DataLoader(dataset, 4)] == [[0, 1, 2, 3], [4, 5, 6]]
    with pytest.raises(ValueError, match=r"TensorDataset.*\(7, 2\), \(6,\)"):
        TensorDataset(X, Y[1:])

    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[0]

    assert next(iter(DataLoader(Doubled(Y), 3))).tolist() == [0, 2, 4]


def epochs(loader, count):
    return [[batch.tolist() for batch in loader] for _ in range(count)]


@pytest.mark.parametrize("source", [Y, Y.tolist()], ids=["array", "data set"])
@pytest.mark.parametrize(("shuffle", "drop_last"), [(False, False), (True, False), (True, True)])
def test_every_state_resumes_with_the_batches_that_were_to_come(source, shuffle, drop_last):
    loader, seen, stops = DataLoader(source, 3, shuffle, drop_last), [], []
    for epoch in range(3):
        stops.append((loader.state_dict(), ta.random.get_state(), epoch, 0))
        seen.append([])
        for batch in loader:
            seen[-1].append(batch.tolist())
            stops.append((loader.state_dict(), ta.random.get_state(), epoch, len(seen[-1])))

    for state, draws, epoch, done in stops:
        for resumed in (DataLoader(source, 3, shuffle, drop_last), loader):
            next(iter(resumed))
            ta.random.set_state(draws)
            resumed.load_state_dict(state)
            np.testing.assert_equal(resumed.state_dict(), state)
            assert state["batches_done"] == (done or None)
            assert epochs(resumed, 3 - epoch) == [seen[epoch][done:], *seen[epoch + 1 :]]


def test_a_state_outlasts_a_break_but_the_next_loop_starts_afresh():
    loader = DataLoader(Y, 3, shuffle=True)
    for _ in loader:
        break
    state = loader.state_dict()
    assert state["batches_done"] == 1
    assert len(list(loader)) == 3

    rest = state["order"][3:].tolist()
    loader.load_state_dict(state)
    state["order"][:] = 0
    loader.state_dict()["order"][:] = 0
    assert epochs(loader, 1) == [[rest[:3], rest[3:]]]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"examples": 8, "batch_size": 2}, "examples is 8 in the state, but 7 .*; batch_size is 2"),
        ({"shuffle": False, "drop_last": True}, "shuffle is False .*; drop_last is True"),
        ({"order": ..., "epoch": 1}, "order is missing; epoch is not part"),
        ({"batches_done": 4}, "batches_done is 4, expected None or 0 to 3"),
        ({"batches_done": -1}, "batches_done is -1"),
        ({"batches_done": 1.0}, "batches_done is 1.0"),
        ({"order": None}, "not a permutation"),
        ({"order": Y[1:]}, "not a permutation"),
        ({"order": Y // 2}, "not a permutation"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(changes, complaint):
    loader = DataLoader(Y, 3, shuffle=True)
    next(iter(loader))
    before = loader.state_dict()
    with pytest.raises(ValueError, match=complaint):
        loader.load_state_dict({k: v for k, v in (before | changes).items() if v is not ...})
    with pytest.raises(TypeError, match="got a list"):
        loader.load_state_dict([before])
    np.testing.assert_equal(loader.state_dict(), before)


def test_a_compiled_step_that_can_reach_its_loader_still_replays():
    loader = DataLoader(Y[:6], 2, shuffle=True)
    step = ta.compile(lambda y: y.sum() / len(loader), backend="replay")
    assert sum(step(y).item() for _ in range(2) for y in loader) == pytest.approx(10)
    assert (step.stats.recordings, step.stats.replays) == (1, 5)
