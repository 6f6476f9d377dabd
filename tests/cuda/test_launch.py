"""The launcher casts what it can and refuses the rest, before anything runs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorad._backend import cuda
from tensorad._backend.cuda_launch import Kernel

FLOAT32 = np.dtype(np.float32)
SOURCE = """
extern "C" __global__ void echo(
    real* out,  // (four elements)
    real a, double b, int c, long long_name) {}
extern "C" __global__ void store(real* out, real a, double b, int c, i64 d) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = d;
}
"""
STORE = Kernel("typedef long long i64;" + SOURCE, "store", FLOAT32)


def store(backend, *values, grid=(1,), block=(1,)):
    out = backend.from_host(np.zeros(4, np.float32))
    STORE.launch(backend, grid, block, out, *values)
    return backend.to_host(out)


@pytest.mark.parametrize(
    "values",
    [(1.5, 2, -3, 2**40), (np.float64(1.5), np.float32(2), np.int64(-3), np.uint64(2**40))],
)
def test_scalars_are_cast_to_the_declared_types(cuda_backend, values):
    assert_array_equal(store(cuda_backend, *values), [1.5, 2, -3, 2**40])


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ((1.0, 2.0, 3), TypeError, "takes 5 arguments, but got 4"),
        ((1.0, 2.0, 3, 4, 5), TypeError, "takes 5 arguments, but got 6"),
        ((1.0, 2.0, 3.5, 4), TypeError, "`c` must be a number that converts to int32"),
        (("1", 2.0, 3, 4), TypeError, "`a` must be a number"),
        ((np.ones(1), 2.0, 3, 4), TypeError, "`a` must be a number"),
        ((1.0, 2.0, 2**31, 4), OverflowError, "int32"),
        ((1.0, 2.0, np.int64(2**31), 4), OverflowError, "int32"),
    ],
)
def test_wrong_scalars_are_refused(cuda_backend, values, error, message):
    with pytest.raises(error, match=message):
        store(cuda_backend, *values)


@pytest.mark.parametrize(
    ("make", "got"),
    [
        (lambda backend: np.zeros(4, np.float32), "a numpy.ndarray"),
        (lambda backend: None, "a builtins.NoneType"),
        (lambda backend: backend.from_host(np.zeros(4)), "one of float64"),
        (lambda backend: backend.empty((8,), FLOAT32)[::2], r"one with strides \(8,\)"),
        (lambda backend: backend.empty((17,), np.dtype("B"))[1:].view(FLOAT32), "a misaligned one"),
    ],
)
def test_wrong_arrays_are_refused(cuda_backend, make, got):
    with pytest.raises(TypeError, match=f"`out` must be a C-ordered float32 array.*got {got}"):
        STORE.launch(cuda_backend, (1,), (1,), make(cuda_backend), 1.0, 2.0, 3, 4)


@pytest.mark.emulated
def test_a_launch_selects_its_own_device_and_refuses_arrays_of_another(emulated_cuda):
    assert_array_equal(store(cuda.backend(1), 1.0, 2.0, 3, 4), [1, 2, 3, 4])
    elsewhere = cuda.backend(1).empty((4,), FLOAT32)
    with pytest.raises(TypeError, match="on cuda:0, but got one on cuda:1"):
        STORE.launch(cuda.backend(0), (1,), (1,), elsewhere, 1.0, 2.0, 3, 4)


def test_an_empty_grid_runs_nothing(cuda_backend):
    assert_array_equal(store(cuda_backend, 1.0, 2.0, 3, 4, grid=(1, 0)), 0)


@pytest.mark.parametrize(
    ("grid", "block"),
    [((2**31,), (1,)), ((1, 65536), (1,)), ((-1,), (1,)), ((1,), (0,)), ((1,), (64, 32))],
)
def test_cudas_limits_are_checked(cuda_backend, grid, block):
    with pytest.raises(ValueError, match="but CUDA allows"):
        store(cuda_backend, 1.0, 2.0, 3, 4, grid=grid, block=block)


@pytest.mark.parametrize(
    ("name", "message"), [("echo", "cannot pass the parameter `long long_name`"), ("ech", "has no")]
)
def test_a_declaration_that_cannot_be_read_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        Kernel(SOURCE, name, FLOAT32)
