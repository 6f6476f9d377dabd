"""Each hand-written kernel against NumPy in float64, through the real launch code."""

import numpy as np
import pytest

from tensorad._backend import cuda
from tensorad._ops.fused import grids
from tests.cuda.case import check, run
from tests.cuda.cases import CASES

every_case = pytest.mark.parametrize("name", CASES)
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@both_dtypes
@every_case
def test_values(cuda_backend, name, dtype):
    check(cuda_backend, CASES[name](dtype))


@every_case
def test_an_output_may_be_its_input(cuda_backend, name):
    check(cuda_backend, CASES[name](np.float32), in_place=True)


@every_case
def test_threads_loop_when_the_grid_is_capped(cuda_backend, name, monkeypatch):
    monkeypatch.setattr(grids, "BLOCKS", 2)
    check(cuda_backend, CASES[name](np.float64))


@pytest.mark.emulated
@every_case
def test_results_do_not_depend_on_the_thread_order(emulated_cuda, name):
    case = CASES[name](np.float32)
    first = run(cuda.backend(0), case.op, case.operands, case.params)
    emulated_cuda.descending = True
    second = run(cuda.backend(0), case.op, case.operands, case.params)
    assert [array.tobytes() for array in first] == [array.tobytes() for array in second]


@pytest.mark.parametrize("shape", [(2**40, 1), (1, 2**35), (2**20, 2**14), (2**27, 33)])
def test_grids_stay_within_cudas_limits_for_any_size(shape):
    plans = [grids.by_rows("", *shape), *[grids.by_columns(*shape, d) for d in (1, 8)]]
    for grid, block in plans:
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:])
        assert np.prod(block) in (32, 64, 128, 256, 512, 1024)
