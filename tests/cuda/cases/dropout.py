from functools import partial

import numpy as np

from tensorad._ops.fused import dropout
from tests.cuda.case import Case, normal

STATE = np.array([2**64 - 3, 0x0123456789ABCDEF, 2**40 + 5], np.uint64)


def _mask(size, rate):
    stream = np.random.Philox(key=STATE[:2], counter=np.array([0, 0, 0, STATE[2]], np.uint64))
    return np.random.Generator(stream).integers(2**32, size=size, dtype=np.uint32) >= rate * 2**32


def dropout_case(size, rate, dtype):
    x, exact = normal(0, size, dtype)
    expected = exact * _mask(size, rate) / (1 - rate) if rate < 1 else np.zeros(size)
    return Case(dropout.dropout, (x, STATE), {"rate": rate}, (expected,), (0,))


def mask_case(size, rate, dtype):
    return Case(dropout.kept, (STATE,), {"shape": (size,), "rate": rate}, (_mask(size, rate),))


_SIZES = [(0, 0.5), (1, 0.25), (12, 1.0), (4133, 0.25), (4140, 0.875)]
CASES = {f"dropout-{size}": partial(dropout_case, size, rate) for size, rate in _SIZES}
CASES |= {f"dropout_mask-{size}": partial(mask_case, size, 0.25) for size in (0, 4133)}
