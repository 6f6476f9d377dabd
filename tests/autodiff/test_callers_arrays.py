"""A transform never changes its caller's arrays, differentiated or not."""

import numpy as np
import pytest

import tensorad as ta


@pytest.mark.parametrize("kind", [np.array, ta.tensor])
def test_writes_to_other_arguments_stay_in_the_call(kind):
    def f(x, scale, pair, *, offset):
        scale *= 2
        pair[0][0] = 5
        offset[:] = 1
        return (x * scale * pair[0] + offset).sum()

    scale, first, offset = kind([1.0, 2.0]), kind([1.0, 1.0]), kind([0.0, 0.0])
    assert ta.grad(f)(np.ones(2), scale, (first, None), offset=offset).tolist() == [10, 4]
    assert [each.tolist() for each in (scale, first, offset)] == [[1, 2], [1, 1], [0, 0]]


def test_a_list_that_is_not_differentiated_is_the_callers_own():
    log = [np.zeros(1)]
    ta.grad(lambda x, log: log.append(1) or x * x)(2.0, log)
    assert len(log) == 2
