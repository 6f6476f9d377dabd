"""Every record gives NumPy's value, shape, dtype and type of error."""

import numpy as np
import pytest

from tests.ops.record import as_tensors, assert_matches, quietly
from tests.ops.table import RECORDS

ERRORS = (np.exceptions.AxisError, IndexError, OverflowError, TypeError, ValueError)


def over(records):
    return pytest.mark.parametrize("record", records, ids=lambda record: record.name)


def check_values(record):
    for args in record.samples():
        tensors = as_tensors(args)
        with quietly():
            result = record.ours(*tensors)
        assert_matches(result, record.expected(*args), f"{record.name} of {args}")
        for tensor, array in zip(tensors, args):
            np.testing.assert_array_equal(tensor.numpy(), array, "an argument was changed")


ACCEPTED = [record for record in RECORDS if next(record.samples(), None) is not None]


@over(ACCEPTED)
def test_value_is_numpys(record, device):
    check_values(record)


@over(ACCEPTED)
def test_value_is_numpys_through_the_pool(record, poisoned_pool):
    check_values(record)


@over([record for record in RECORDS if next(record.rejected(), None)])
def test_error_has_numpys_type(record, device):
    for args, error in record.rejected():
        tensors = as_tensors(args)
        with pytest.raises(next(kind for kind in ERRORS if isinstance(error, kind))), quietly():
            record.ours(*tensors)
