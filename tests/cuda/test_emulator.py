"""The kernels stay inside their buffers, and the emulator notices the faults that it claims to."""

import re
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tensorad._backend import cuda, cuda_launch
from tensorad._ops.fused import grids
from tests.cuda import emulator
from tests.cuda.case import check
from tests.cuda.cases import BY_FILE

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("emulated_cuda")]

ROOT = Path(__file__).parents[2]
SOURCES = {path.name: path.read_text() for path in sorted(ROOT.glob("kernels/cuda/*.cu*"))}
BARRIERS = [
    pytest.param(file, match.span(), id=f"{file}-{number}")
    for file, text in SOURCES.items()
    for number, match in enumerate(re.finditer(r"__syncthreads\(\);", text))
]


def run_guarded(*edit):
    assert not edit or any(edit[1] in text for text in SOURCES.values())
    command = [sys.executable, "-m", "tests.cuda.guarded", *edit]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


def test_every_kernel_has_a_case_and_none_leaves_its_buffers():
    done = run_guarded()
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(done.stdout.split()) == set(emulator.kernel_names("".join(SOURCES.values())))


@pytest.mark.parametrize(
    ("old", "new", "signals"),
    [
        # fmax passes over the NaN that lies there, so only a guard page can tell.
        ("real peak = largest;", "real peak = fmax(largest, x[c + N]);", "SEGV"),
        ("real peak = largest;", "real peak = fmax(largest, x[c - 1]);", "SEGV"),
        ("of_warp[MAX_WARPS];", "of_warp[MAX_WARPS - 1];", "ILL TRAP"),
    ],
    ids=["read past the end", "read before the start", "shared array overrun"],
)
def test_a_planted_overrun_kills_the_process(old, new, signals):
    done = run_guarded("cross_entropy.cu", old, new)
    assert -done.returncode in [signal.Signals[f"SIG{name}"] for name in signals.split()]


@pytest.mark.parametrize(("file", "span"), BARRIERS)
def test_removing_any_barrier_fails_a_case(emulated_cuda, monkeypatch, file, span):
    sources = {**SOURCES, file: SOURCES[file][: span[0]] + SOURCES[file][span[1] :]}
    monkeypatch.setattr(cuda_launch, "kernel_source", lambda folder, name: sources[name])
    monkeypatch.setattr(grids, "hand_written", cache(cuda_launch.hand_written.__wrapped__))
    with pytest.raises(AssertionError, match=r"Not equal to tolerance|Arrays are not equal"):
        for make in BY_FILE["layer_norm.cu" if file == "prelude.cuh" else file].values():
            for emulated_cuda.descending in (False, True):
                check(cuda.backend(0), make(np.float32))


PROBES = """
extern "C" __global__ void turns(int* log) {
    const int block = blockIdx.y * gridDim.x + blockIdx.x;
    log[1 + log[0]++] = (block * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}
template <typename T> __device__ T swap_shared(T value) {
    __shared__ T kept;
    const T old = kept;
    kept = value;
    return old;
}
extern "C" __global__ void unwritten(int* out) { out[blockIdx.x] = swap_shared(7); }
extern "C" __global__ void shuffle(int* out) {
    if (threadIdx.x < out[64]) out[threadIdx.x] = __shfl_xor_sync(~0u, threadIdx.x, 5);
}
extern "C" __global__ void two_barriers(int* out) {
    if (threadIdx.x < 32) __syncthreads();
    else __syncthreads();
}
extern "C" __global__ void early_exit(int* out) {
    if (threadIdx.x < 40) __syncthreads();
}
"""


def probe(name, grid, block, values, descending=False):
    array = np.array(values, np.int32)
    emulator.run(PROBES, name, grid, block, [np.uint64(array.ctypes.data).tobytes()], descending)
    return array.tolist()


@pytest.mark.parametrize("descending", [False, True])
def test_every_thread_runs_once_in_the_order_asked_for(descending):
    log = probe("turns", (2, 3), (10, 7), [0] * 421, descending)
    assert log == [420, *sorted(range(420), reverse=descending)]


def test_shared_memory_starts_as_garbage_in_every_block():
    assert probe("unwritten", (3,), (1,), [0] * 3) == [-1] * 3


def test_a_shuffle_exchanges_values_within_each_warp():
    assert probe("shuffle", (1,), (64,), [64] * 65)[:64] == [lane ^ 5 for lane in range(64)]


@pytest.mark.parametrize(
    ("name", "threads", "complaint"),
    [
        ("shuffle", 20, "whole warp"),
        ("shuffle", 64, "whole warp"),
        ("two_barriers", 64, "whole block"),
        ("early_exit", 64, "whole block"),
    ],
)
def test_divergence_is_a_fault_and_spoils_no_later_launch(name, threads, complaint):
    with pytest.raises(emulator.KernelFault, match=complaint):
        probe(name, (1,), (threads,), [40] * 65)
    assert probe("turns", (1,), (64,), [0] * 65) == [64, *range(64)]
