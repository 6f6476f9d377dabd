"""NumPy's own functions work on tensors and differentiate, or name themselves and refuse."""

import numpy as np
import pytest

import tensorad as ta
from tests.ops import differences
from tests.ops.record import assert_matches

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]])
CALLS = {
    "ufunc": lambda x: np.sin(x) + np.abs(x) + np.true_divide(1, x),
    "array * t": lambda x: X * x - np.float32(2) ** x,
    "array @ t": lambda x: X.T @ x,
    "array < t": lambda x: x * (np.zeros(3) < x),
    "reductions": lambda x: np.sum(x, 0) + np.amax(x) * np.std(x, axis=0, ddof=1) + np.prod(x),
    "shapes": lambda x: np.transpose(np.reshape(x, (3, 2))) * np.ravel(x)[np.size(x) - 1],
    "joins": lambda x: np.concatenate([np.stack([x[0], X[1]]), x], axis=1),
    "selection": lambda x: np.where(X > 0, x, np.clip(x, -0.9, 1)),
    "likes": lambda x: np.zeros_like(x) + np.full_like(x, 2) * np.copy(x),
    "out=": lambda x: np.multiply(x, x, out=np.zeros_like(x)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_value_and_gradient(call, device):
    assert_matches(call(ta.tensor(X)), call(X))
    (expected,) = differences.gradients(lambda x: call(x).sum(), [X])
    np.testing.assert_allclose(ta.grad(lambda x: call(x).sum())(X).numpy(), expected, 1e-7, 1e-7)


def test_a_constant_tensor_may_be_added_into_an_array():
    array = same = np.ones(2)
    array += ta.tensor([1.0, 2.0])
    assert array is same and array.tolist() == [2, 3]
