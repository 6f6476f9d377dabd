"""What the optimizers' kernels must do beyond their cases."""

import numpy as np
import pytest

from tensorad._ops.fused import updates
from tests.cuda.case import agrees_with_the_composite, assert_close, run
from tests.cuda.cases.adam import ADAM, adam_case

inf, nan = np.inf, np.nan
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@both_dtypes
def test_adam_without_decay_keeps_the_moments_of_an_infinite_parameter(cuda_backend, dtype):
    param, grad, zero = np.array([[inf, 1, 1, 1], [2, 2, 0, nan], [0, 0, 0, 0]], dtype)
    operands = param, grad, zero, zero, np.array(1.0), np.array(0.25)
    new, mean, _ = agrees_with_the_composite(cuda_backend, updates.adam, *operands, **ADAM)
    assert_close(new, [inf, 1 - 0.25 * 2 / (2 + 1e-8), 1, nan])
    assert_close(mean, [0.2, 0.2, 0, nan])


@pytest.mark.parametrize("position", [1, 2, 3])
def test_an_operand_that_is_too_short_is_refused(cuda_backend, position):
    case = adam_case((4,), 1, 0.0, np.float32)
    operands = list(case.operands)
    operands[position] = operands[position][:-1]
    with pytest.raises(ValueError, match="adam: got an array of shape"):
        run(cuda_backend, case.op, operands, case.params)
