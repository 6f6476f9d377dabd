"""`ta.distributed` in one process, and what it refuses."""

import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import tensorad as ta
from tensorad import distributed, nn
from tensorad._backend import threads
from tensorad.distributed import DistributedDataParallel, all_reduce, broadcast


def test_a_program_that_was_not_launched_is_a_job_of_one():
    assert (distributed.rank(), distributed.local_rank(), distributed.world_size()) == (0, 0, 1)
    distributed.barrier()
    assert broadcast(all_reduce(ta.tensor([1.0, 2.0]), "mean")).tolist() == [1, 2]
    loader = ta.data.DataLoader(np.arange(3), 2, shard=True)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2]]


def test_init_needs_no_launcher():
    pytest.importorskip("mpi4py")
    program = "import tensorad as ta; d = ta.distributed; d.init(); print(d.world_size())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"


def test_a_missing_mpi4py_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r"mpi4py is not installed.*pip install mpi4py mpich"):
        distributed.init()
    assert not distributed.is_initialized()


def test_a_launcher_of_another_mpi_is_noticed(monkeypatch):
    alone = Mock(get_vendor=lambda: ("MPICH", ()))
    alone.COMM_WORLD.Dup().size = 1
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=alone))
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    with pytest.raises(RuntimeError, match=r"4 processes were started, but .* MPICH"):
        distributed.init()


@pytest.mark.parametrize(
    "call",
    [
        distributed.rank,
        lambda: all_reduce(ta.ones(1)),
        lambda: DistributedDataParallel(nn.Linear(1, 1)),
        lambda: ta.data.DataLoader(np.arange(3), shard=True),
    ],
)
def test_a_launched_process_must_call_init(call, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    with pytest.raises(RuntimeError, match=r"one of 2 processes. Call ta.distributed.init"):
        call()


@pytest.mark.parametrize(
    ("own", "others", "quota", "expected"),
    [
        (range(8), [range(8)], 99, 4),
        (range(4), [range(4, 8)], 99, 4),
        (range(8), [range(8)], 4, 2),
        ([0], [[0]] * 2, 99, 1),
    ],
)
def test_each_rank_takes_its_share_of_the_cores(own, others, quota, expected, monkeypatch):
    taken = []
    stubs = {"cores": lambda: set(own), "_quota": lambda: quota, "set_num_threads": taken.append}
    for name, value in (stubs | {"_chosen": None}).items():
        monkeypatch.setattr(threads, name, value)
    for chosen in ("", "3"):
        monkeypatch.setenv("OMP_NUM_THREADS", chosen)
        threads.share([set(cores) for cores in (own, *others)])
    assert taken == [expected]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: all_reduce(1.0), TypeError, "got type float"),
        (lambda: ta.compile(all_reduce)(1.0), TypeError, "got type float"),
        (lambda: all_reduce(ta.ones(1), "avg"), ValueError, "one of sum, prod, mean"),
        (lambda: all_reduce(ta.arange(2), "mean"), TypeError, "int64 cannot hold a mean"),
        (lambda: all_reduce(ta.ones(1) > 0), TypeError, "bool cannot hold a sum"),
        (lambda: all_reduce(ta.broadcast_to(ta.ones(1), 2)), ValueError, "read-only"),
        (lambda: ta.grad(all_reduce)(ta.ones(())), RuntimeError, "detach"),
        (lambda: broadcast(ta.ones(1), 1), ValueError, "the last rank is 0"),
        (lambda: broadcast(ta.ones(1), "0"), TypeError, "expected a rank"),
        (lambda: DistributedDataParallel(ta.sin), TypeError, "expected a Module"),
        (lambda: DistributedDataParallel(nn.Tanh(), [0]), NotImplementedError, "device_ids"),
        (lambda: DistributedDataParallel(nn.Tanh(), static_graph=1), NotImplementedError, "static"),
        (lambda: DistributedDataParallel(nn.Tanh(), bucket_cap_mb=0), ValueError, "positive"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
