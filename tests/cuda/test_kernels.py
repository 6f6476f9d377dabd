"""Each hand-written kernel against NumPy in float64, through the real launch code."""

import numpy as np
import pytest

from tensorad._ops.fused import grids, max_pool, windows
from tests.cuda.case import check, run
from tests.cuda.cases import CASES
from tests.cuda.standin.runtime import machine

# These tests turn the emulator's thread order round themselves. A GPU then just runs twice.
once_on_each = pytest.mark.parametrize(
    "cuda_backend",
    [
        pytest.param("ascending", marks=pytest.mark.emulated, id="emulator"),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
    indirect=True,
)


@once_on_each
@pytest.mark.parametrize("name", CASES)
def test_float32_repeats_bit_for_bit_in_any_order_and_in_place(cuda_backend, name, monkeypatch):
    case, results = CASES[name](np.float32), []
    for descending in (False, True):
        monkeypatch.setattr(machine, "descending", descending)
        results.append(check(cuda_backend, case))
        if case.overwrites:
            results.append(check(cuda_backend, case, in_place=True))
    assert all(result == results[0] for result in results)


@once_on_each
@pytest.mark.parametrize("name", CASES)
def test_float64_on_misaligned_arrays_and_on_a_capped_grid(cuda_backend, name, monkeypatch):
    case = CASES[name](np.float64)
    check(cuda_backend, case, misaligned=True)
    monkeypatch.setattr(machine, "descending", True)
    monkeypatch.setattr(grids, "BLOCKS", 3)  # nothing may rely on a power of two
    monkeypatch.setattr(grids, "ROW_BLOCKS", 2)
    check(cuda_backend, case)


@pytest.mark.parametrize(("count", "size"), [(1, 3), (3, 300), (40, 37), (300, 9)])
def test_partial_sums_are_added_up(cuda_backend, count, size):
    parts = np.random.default_rng(0).integers(-9, 10, (2, count, size)).astype(np.float32)
    sums = [cuda_backend.empty((size,), parts.dtype) for _ in parts]
    with cuda_backend.activate(), grids.partial_sums(cuda_backend, count, *sums) as rooms:
        for room, part in zip(rooms, parts, strict=True):
            cuda_backend.xp.copyto(room, cuda_backend.from_host(part.reshape(room.shape)))
    np.testing.assert_array_equal([cuda_backend.to_host(x) for x in sums], parts.sum(1))


def test_windows_beyond_32_bits_are_refused(cuda_backend):
    axes = windows.UNIT, windows.Axis(4, 1, 2, stride=2**31 - 3)
    with pytest.raises(ValueError, match="Split the input"):
        run(cuda_backend, max_pool.max_pool, [np.ones((1, 1, 1, 4))], {"axes": axes})


@pytest.mark.parametrize("shape", [(2**40, 1), (1, 2**35), (2**20, 2**14), (2**27, 33)])
def test_grids_stay_within_cudas_limits_for_any_size(shape):
    plans = [grids.by_rows("", *shape), *[grids.by_columns(*shape, d) for d in (1, 8)]]
    for grid, block in plans:
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:])
        assert np.prod(block) in (32, 64, 128, 256, 512, 1024)
