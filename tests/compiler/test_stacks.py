"""A replay from a thread whose stack is smaller than the scratch of hand-written C."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import tensorad as ta
from tensorad._compiler import stacks
from tests.compiler.support import integers


@pytest.mark.parametrize(("kilobytes", "moves"), [(256, True), (2048, False)])
def test_a_plan_leaves_a_small_stack(kilobytes, moves, c_compiler):
    """An overrun need not crash, so the test looks at where the plan runs."""
    a, b = integers((40, 256)), integers((150, 256), seed=1)
    f = ta.compile(lambda a, b, rows: (a @ b.T)[rows], backend="native")
    f(a, b, np.array([0]))
    spy = mock.patch.object(stacks, "_roomy", wraps=stacks._roomy)
    before = threading.stack_size(kilobytes << 10)
    try:
        with spy as roomy, ThreadPoolExecutor(1) as pool:
            good, bad = [pool.submit(f, a, b, np.array([row])) for row in (1, 40)]
    finally:
        threading.stack_size(before)
    np.testing.assert_array_equal(good.result().numpy(), (a @ b.T)[[1]])
    assert isinstance(bad.exception(), IndexError)
    assert roomy.called is moves
