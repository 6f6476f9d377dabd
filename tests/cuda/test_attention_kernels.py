"""The softmax and attention kernels on values that are not finite, and on awkward buffers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorad._ops.fused import attention, softmax
from tests.cuda.case import agrees_with_the_composite, assert_close, normal
from tests.cuda.cases import CASES

inf, nan = np.inf, np.nan
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
ROWS = [[0, -inf, 0], [1e30, -1e30, 0], [-inf, -inf, -inf], [0, inf, 0], [nan, -inf, -inf]]


def rows(columns, dtype):
    x = np.full((len(ROWS), columns), -inf, dtype)
    x[:, :3] = ROWS
    return x


@both_dtypes
@pytest.mark.parametrize("columns", [3, 600])
@pytest.mark.parametrize(
    ("op", "adjoint", "values", "slopes"),
    [
        (softmax.softmax, softmax.softmax_adjoint, [0.5, 0, 0.5], [0.25, 0, -0.25]),
        (softmax.log_softmax, softmax.log_softmax_adjoint, [-np.log(2), -inf, -np.log(2)],
         [0.5, 0, -0.5]),
    ],
    ids=["softmax", "log_softmax"],
)  # fmt: skip
def test_rows_that_are_not_finite(cuda_backend, op, adjoint, values, slopes, columns, dtype):
    (out,) = agrees_with_the_composite(cuda_backend, op, rows(columns, dtype), axes=(1,))
    assert_close(out[0, :3], values)
    assert np.isnan(out[2:]).all()
    g = np.zeros_like(out)
    g[0, 0] = 1
    (d_x,) = agrees_with_the_composite(cuda_backend, adjoint, g, out, axes=(1,))
    assert_close(d_x[0, :3], slopes)
    assert_array_equal(d_x[1:], 0)


@both_dtypes
def test_a_hidden_row_gives_zeros_and_a_later_nan_is_not_seen(cuda_backend, dtype):
    x, op = rows(3, dtype), softmax.masked_softmax
    x[0, 1:] = nan, inf
    (out,) = agrees_with_the_composite(cuda_backend, op, x, causal=True)
    assert_array_equal(out, [[1, 0, 0], [1, 0, 0], [0, 0, 0], [nan] * 3, [nan] * 3])


@both_dtypes
def test_attention_with_extreme_scores(cuda_backend, dtype):
    """Across chunks the largest score rises from -inf, leaps, or stays far below zero."""
    q, k, v, g = [normal(n, (size, 2), dtype)[0] for n, size in enumerate([6, 11, 11, 6])]
    mask, params = np.zeros((6, 11), dtype), {"factor": 0.5, "causal": False}
    mask[0], mask[1, :9], mask[2, 10], mask[3] = -inf, -inf, 1e4, np.finfo(dtype).min
    mask[4, 5], mask[5, 0], g[4:] = inf, nan, 0
    operands = q, k, v, mask
    (out,) = agrees_with_the_composite(cuda_backend, attention.attention, *operands, **params)
    assert_close(out[[0, 2, 3, 4, 5]], [[0, 0], v[10], v.mean(0), [nan, nan], [nan, nan]])
    adjoint = attention.attention_adjoint
    d_q, d_k, _ = agrees_with_the_composite(cuda_backend, adjoint, g, out, *operands, **params)
    assert_array_equal(d_q[[0, 4, 5]], 0)
    assert np.isfinite(d_k).all()


@pytest.mark.parametrize(
    "name",
    ["softmax_adjoint-packed", "masked_softmax-by_head", "attention_adjoint-a_thread_a_row"],
)
def test_an_operand_may_be_misaligned_but_not_too_short(cuda_backend, name):
    case = CASES[name](np.float32)

    def shifted(x):
        return cuda_backend.from_host(np.append(np.float32(0), x))[1:].reshape(x.shape)

    def results(change, position):
        arrays = [cuda_backend.from_host(x) for x in case.operands]
        arrays[position] = change(case.operands[position])
        with cuda_backend.activate():
            outs = case.op.evaluate(cuda_backend, *arrays, **case.params)
        return map(cuda_backend.to_host, outs if case.op.outputs > 1 else [outs])

    for position in range(len(case.operands)):
        for result, expected in zip(results(shifted, position), case.expected):
            assert_close(result, expected, 64)
        with pytest.raises(ValueError, match=f"{case.op.name}: got an array of shape"):
            results(lambda x: cuda_backend.from_host(x[..., :-1].copy()), position)


@pytest.mark.parametrize("shape", [(attention.LONGEST + 1, 1), (1, attention.WIDEST + 1)])
def test_attention_refuses_what_its_kernel_cannot_hold(cuda_backend, shape):
    x = cuda_backend.from_host(np.ones(shape))
    with pytest.raises(ValueError, match=r"attention: .* at most"):
        attention.attention.evaluate(cuda_backend, x, x, x, factor=1.0, causal=False)
