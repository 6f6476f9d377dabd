"""Checks of the collectives, the loader and each rank's share, for any number of ranks."""

import os

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
import tensorad.nn.functional as F
from tensorad.distributed import all_reduce, barrier, broadcast, local_rank, rank, world_size

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
gathered = MPI.COMM_WORLD.allgather


def check_who_is_who():
    ta.distributed.init()
    assert (rank(), local_rank(), world_size()) == (RANK, RANK, SIZE)
    assert ta.distributed.is_launched() and ta.distributed.is_initialized()
    assert ta.get_num_threads() <= max(1, len(os.sched_getaffinity(0)) // SIZE)


def check_each_reduction_of_each_dtype():
    ops = {"b": "min max", "i": "sum prod min max", "c": "sum prod mean"}
    ops |= {"u": ops["i"], "f": ops["i"] + " mean"}
    for dtype in map(np.dtype, ["?", "i1", "u2", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]):
        every = (np.arange(SIZE * 6).reshape(SIZE, 2, 3) % 5).astype(dtype)
        for op in ops[dtype.kind].split():
            t = ta.tensor(every[RANK])
            assert all_reduce(t, op) is t and t.dtype == dtype
            margin = 2 * np.finfo(dtype).eps if op == "mean" else 0
            assert_allclose(t.numpy(), getattr(every, op)(axis=0), rtol=margin)
        assert_array_equal(broadcast(ta.tensor(every[RANK]), SIZE - 1).numpy(), every[-1])


def check_a_nan_on_any_rank_reaches_all():
    for op in ("min", "max", "sum"):
        values = np.where(np.arange(SIZE + 1) == RANK, np.nan, 0)
        assert np.isnan(all_reduce(values, op)).tolist() == [True] * SIZE + [False]
        assert np.isnan(all_reduce(ta.tensor(np.nan if RANK else 1.0), op).item())


def check_views_scalars_arrays_and_leaves():
    base, array = ta.ones((2, 3)), np.ones((2, 3))
    earlier = base.copy()
    for whole in (base, array):
        all_reduce(whole[:, 1])
        assert whole.tolist() == [[1, SIZE, 1]] * 2
    assert earlier.sum() == 6
    assert all_reduce(ta.zeros((0, 2))).shape == (0, 2)

    weight = ta.tensor([RANK + 2.0], requires_grad=True)
    assert broadcast(weight).requires_grad and weight.item() == 2
    loss = (weight * (RANK + 1)).sum()
    with pytest.raises(RuntimeError, match="can still be differentiated"):
        all_reduce(loss)
    loss.backward()
    all_reduce(loss, "max")
    all_reduce(weight.grad)
    assert (loss.item(), weight.grad.item()) == (2 * SIZE, SIZE * (SIZE + 1) / 2)
    assert ta.vmap(lambda x: all_reduce(x * 1))(np.arange(2.0)).tolist() == [0, SIZE]


def check_ranks_that_disagree_all_raise_and_can_go_on():
    cases = {
        r"float64\[2\].*rank 1 .*float64\[3\]": lambda: all_reduce(ta.ones(2 + (RANK == 1))),
        "int64.*float64": lambda: all_reduce(ta.tensor(1.0 if RANK else 1)),
        "'min'.*'max'": lambda: all_reduce(ta.ones(1), "max" if RANK else "min"),
        "root=0.*root=1": lambda: broadcast(ta.ones(1), RANK),
        "rank 0 calls broadcast.*barrier": barrier if RANK else lambda: broadcast(ta.ones(1)),
    }
    for message, call in cases.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    assert all_reduce(ta.tensor(1)) == SIZE


def check_each_rank_has_its_own_stream():
    def draws():
        return (*ta.random.normal(size=2).tolist(), *F.dropout(ta.ones(64)).tolist())

    ta.random.seed(3)
    state = ta.random.get_state()
    first = draws()
    every = gathered(first)
    assert len({each[:2] for each in every}) == len({each[2:] for each in every}) == SIZE
    assert every[0][:2] == tuple(ta.random.default_rng(3).normal(size=2).tolist())
    ta.random.set_state(broadcast(state))  # as from a checkpoint that rank 0 has saved
    assert draws() == first


def batches(count, size, **options):
    """Return each batch of an epoch, as a list of the ranks' rows."""
    loader = ta.data.DataLoader(np.arange(count), size, shard=True, **options)
    own = [batch.tolist() for batch in loader]
    assert len(own) == len(loader)
    return list(zip(*gathered(own), strict=True))


def check_shards_join_to_the_batches_of_one_process():
    for count in (0, 1, 6, 7, 12, 13):
        padded = [row % count for row in range(-(-count // SIZE) * SIZE)]
        joined = [np.array(ranks).T.ravel().tolist() for ranks in batches(count, 2)]
        assert joined == [padded[at : at + 2 * SIZE] for at in range(0, count, 2 * SIZE)]
        whole = np.ravel(batches(count, 2, drop_last=True)).tolist()
        assert sorted(whole) == list(range(count - count % (2 * SIZE)))


def check_shuffled_shards_share_one_order_whatever_each_rank_has_drawn():
    for _ in range(RANK):
        ta.random.normal()
    first, second = (np.ravel(batches(24, 2, shuffle=True)).tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(24)) != first != second


def check_each_rank_resumes_from_the_first_ranks_state():
    first, second = (ta.data.DataLoader(np.arange(24), 2, True, shard=True) for _ in range(2))
    next(rest := iter(first))
    state = gathered(first.state_dict())[0]
    second.load_state_dict(state)
    assert [batch.tolist() for batch in second] == [batch.tolist() for batch in rest]
    with pytest.raises(ValueError, match=f"world_size is {SIZE} in the state, but 1"):
        ta.data.DataLoader(np.arange(24), 2, True).load_state_dict(state)
