"""What the optimizers' kernels must do beyond their cases."""

from collections import Counter

import numpy as np
import pytest

from tensorad._backend import cuda
from tensorad._backend.cuda_launch import TABLE, hand_written
from tensorad._ops.fused import grids, updates
from tests.cuda.case import agrees_with_the_composite, assert_close, check, run
from tests.cuda.cases.updates import ADAM, CASES, adam_case, sgd_case

inf, nan = np.inf, np.nan
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.mark.parametrize("name", CASES)
def test_the_three_forms_agree(cuda_backend, name):
    case = CASES[name](np.float32)
    agrees_with_the_composite(cuda_backend, case.op, *case.operands, **case.params)


@both_dtypes
def test_adam_without_decay_keeps_the_moments_of_an_infinite_parameter(cuda_backend, dtype):
    param, grad, zero = np.array([[inf, 1, 1, 1, 1], [2, 2, 0, nan, 2], [0, 0, 0, 0, 0]], dtype)
    peak = np.array([0, 0, 0, 1, nan], dtype)
    operands = param, zero, zero, peak, np.array(0.0), grad, np.array(0.25), np.array(0.9)
    new, mean, _, peak, _ = agrees_with_the_composite(
        cuda_backend, updates.adam(1, 5), *operands, **ADAM
    )
    assert_close(new, [inf, 1 - 0.25 * 2 / 2.001, 1, nan, nan])
    assert_close(mean, [0.2, 0.2, 0, nan, 0.2])
    assert_close(peak, [0.004, 0.004, 0, nan, nan])


@pytest.mark.parametrize("name", ["adam-amsgrad", "sgd-damped"])
@pytest.mark.parametrize("position", [-3, -10, -11])
def test_an_operand_that_is_too_short_is_refused(cuda_backend, name, position):
    case = CASES[name](np.float32)
    operands = list(case.operands)
    operands[position] = operands[position][:-1]
    with pytest.raises(ValueError, match=f"{case.op.name}: got an array of shape"):
        run(cuda_backend, case.op, operands, case.params)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("case", "in_place", "launches"),
    [
        (adam_case([(5,)] * TABLE, False, {}, np.float32), False, {"adam": 1}),
        (adam_case([(5,)] * 49, False, {}, np.float32), True, {"adam": 2, "count_steps": 2}),
        (adam_case([(5,)] * 49, True, {}, np.float32), False, {"adam": 3}),
        (sgd_case([(5,)] * 49, 2, {}, np.float32), True, {"sgd": 2}),
    ],
    ids=["full", "in place", "amsgrad", "sgd"],
)
def test_a_launch_takes_a_table_of_parameters(emulated_cuda, case, in_place, launches):
    backend = cuda.backend(0)
    emulated_cuda.launches.clear()
    check(backend, case, in_place)
    assert Counter(emulated_cuda.launches) == launches


@pytest.mark.parametrize("position", range(3))
def test_one_array_that_is_not_aligned_is_read_by_element(cuda_backend, position):
    case = sgd_case([(70,)], 2, {}, np.float32)
    arrays = list(map(cuda_backend.from_host, case.operands))
    arrays[position] = cuda_backend.from_host(np.r_[np.float32(0), case.operands[position]])[1:]
    with cuda_backend.activate():
        results = case.op.evaluate(cuda_backend, *arrays, **case.params)
    for result, expected in zip(results, case.expected, strict=True):
        assert_close(cuda_backend.to_host(result), expected)


def test_blocks_follow_the_sizes():
    sizes = np.array([0, 10, 2**34, 3, 2**30, 2**33])
    blocks = np.diff(updates._block_ends(sizes.tolist()), prepend=0)
    assert blocks.min() == 1 and blocks.sum() <= grids.BLOCKS + len(sizes)
    assert (sizes / blocks).max() <= 1.001 * sizes.sum() / grids.BLOCKS


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_the_arguments_fit_what_any_cuda_passes(name):
    fields = [
        ("", "u8" if each.is_pointer else each.dtype, (TABLE if each.is_table else 1,))
        for each in hand_written("updates.cu", name, np.dtype(np.float64)).parameters
    ]
    gate = ("", "u8", (1,))  # the pointer that a compiled step puts in front
    assert np.dtype([gate, *fields], align=True).itemsize <= 4096
