"""Checks on the CuPy stand-in, through the host and through an imitation of NCCL."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
from mpi4py import MPI

import tensorad as ta
from tensorad.distributed import _job, _nccl, all_reduce, broadcast, rank
from tests.cuda import standin
from tests.cuda.standin import runtime
from tests.distributed.on_training import trains_as_one

RANK = rank()
sys.modules.update(standin.new_cupyx(), cupy=standin.new_cupy())
calls = []


class Communicator:
    """Takes the arguments of CuPy's `NcclCommunicator`. The stand-in's memory is the host's."""

    def __init__(self, ndev, commId, rank):
        assert (ndev, commId, rank) == (2, b"made by 0", RANK)

    def _view(self, pointer, count, datatype):
        assert runtime.getDevice() == RANK
        dtype = np.dtype({1: "u1", 7: "f4", 8: "f8"}[datatype])
        return np.frombuffer(
            (ctypes.c_char * (count * dtype.itemsize)).from_address(pointer), dtype
        )

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        calls.append("sum")
        ends = [self._view(pointer, count, datatype) for pointer in (sendbuf, recvbuf)]
        MPI.COMM_WORLD.Allreduce(*ends, {0: MPI.SUM}[op])

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        calls.append("broadcast")
        given, result = (self._view(pointer, count, datatype) for pointer in (sendbuff, recvbuff))
        result[...] = MPI.COMM_WORLD.bcast(given, root)


def set_up(available=True, gpu=str(RANK)):
    sys.modules["cupy.cuda.nccl"] = SimpleNamespace(
        available=available,
        get_unique_id=lambda: b"made by %d" % RANK,
        NcclCommunicator=Communicator,
        NCCL_SUM=0,
        NCCL_UINT8=1,
        NCCL_FLOAT32=7,
        NCCL_FLOAT64=8,
    )
    runtime.Device.pci_bus_id = gpu
    _job._world._nccl = _nccl.Nccl(_job._world._all)
    calls.clear()


def exchange_some():
    with ta.device("cuda"):
        x = ta.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=ta.float32) + RANK
        assert all_reduce(x.T).tolist() == [[3, 7], [5, 9]] and x.device == f"cuda:{RANK}"
        assert broadcast(ta.tensor([RANK, 7]), 1).tolist() == [1, 7]
        assert all_reduce(ta.tensor(RANK), "max").item() == 1


def check_each_rank_has_its_own_gpu():
    assert ta.device("cuda") == ta.device("auto") == f"cuda:{RANK}"


def check_nccl_carries_sums_and_broadcasts():
    set_up()
    exchange_some()
    assert calls == ["sum", "broadcast"]


def check_the_host_does_unless_every_rank_has_nccl_and_a_gpu_of_its_own():
    for options in ({"available": RANK == 0}, {"gpu": "shared"}):
        set_up(**options)
        exchange_some()
        assert not calls
    set_up()
    assert all_reduce(ta.ones(1, device="cuda" if RANK else "cpu")).item() == 2 and not calls


def check_a_compiled_step():
    for available in (True, False):
        set_up(available)
        with ta.device("cuda"):
            assert trains_as_one(ta.compile).stats.replays == 3
        assert calls == ["broadcast", *["sum"] * 4] * available


def check_an_exchange_on_the_host_waits_for_the_devices_guards():
    f = ta.compile(lambda x, on_host: all_reduce(on_host * (2 if x > 0 else 100)))
    for x, expected in [(1.0, 4), (1.0, 4), (1.0 - 2 * RANK, 102)]:
        assert f(ta.tensor(x, device="cuda"), ta.ones(())).item() == expected
