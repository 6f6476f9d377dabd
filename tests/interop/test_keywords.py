"""`out=`, `where=`, `dtype=`, the ufunc methods, and what NumPy's dispatch refuses."""

import pickle

import numpy as np
import pytest
import scipy.special

import tensorad as ta
from tests.ops.record import assert_matches

X = np.array([[0.5, -1.5, 2.0], [3.0, 0.0, -0.25]])


def into(array, write):
    out = array * 0 + 7
    assert write(array, out) is out
    return out


def through_flat(x):
    y = x.copy()
    y.flat[::4] += 1
    y.T.flat[1] = x.flat[2] * 2
    return y


def sorted_in_place(x):
    y = x.copy()
    y[1].sort()
    return y


CALLS = {
    "out": lambda x: into(x, lambda x, out: np.sin(x, out=out)),
    "positional out": lambda x: into(x, lambda x, out: np.multiply(x, x, out)),
    "out broadcasts": lambda x: into(x, lambda x, out: np.exp(x[0], out=out)),
    "out overlaps": lambda x: np.add((y := x * 1)[:, 1:], y[:, :-1], out=y[:, 1:]),
    "where": lambda x: into(x, lambda x, out: np.divide(1, x, out=out, where=X != 0)),
    "sum out": lambda x: np.sum(x, 0, out=x[0] * 0),
    "method out": lambda x: x.clip(-1, 1, out=x * 0),
    "matmul out": lambda x: np.matmul(x, x.T, out=x[:, :2] * 0),
    "einsum out": lambda x: np.einsum("ij,ij->j", x, x, out=x[0] * 0),
    "keywords": lambda x: np.sum(a=np.linspace(start=x[0], stop=x[1], num=3) ** 2, axis=0),
    "add.reduce": lambda x: np.add.reduce(x, keepdims=True),
    "maximum.reduce": lambda x: np.maximum.reduce(x, None),
    "subtract.reduce": lambda x: np.subtract.reduce(x, 1),
    "multiply.accumulate": lambda x: np.multiply.accumulate(x, 1),
    "maximum.accumulate": lambda x: np.maximum.accumulate(x.ravel()),
    "subtract.accumulate": lambda x: np.subtract.accumulate(x, axis=-1),
    "subtract.outer": lambda x: np.subtract.outer(x, x[0]),
    "scipy": lambda x: scipy.special.erf(x) + scipy.special.expit(x),
    "flat": through_flat,
    "sort": sorted_in_place,
    "methods": lambda x: x.cumsum(1).dot(x.T).trace() + x.take([0, 5]).repeat(2).conj().real,
    "divmod": lambda x: divmod(x + 0.15, 0.7)[1] + round(x[0, 0] + 1.2),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_value_and_gradient_are_numpys(call, device):
    assert_matches(call(ta.tensor(X)), call(X.copy()))
    direction = np.random.default_rng(0).normal(size=X.shape)
    above, below = (np.sin(call(X + h * direction)).sum() for h in (1e-6, -1e-6))
    gradient = ta.grad(lambda x: np.sin(call(x)).sum())(X).numpy()
    assert np.vdot(gradient, direction) == pytest.approx((above - below) / 2e-6, rel=1e-6)


def test_dtype_and_casting():
    x = X.astype(np.float32)
    assert_matches(np.multiply(ta.tensor(x), 0.1, dtype="d"), np.multiply(x, 0.1, dtype="d"))
    out = ta.zeros(X.shape, ta.int64)
    with pytest.raises(TypeError, match="cannot hold"):
        ta.exp(X, out=out)
    assert not out.any()
    assert_matches(ta.exp(X, out=out, casting="unsafe"), np.exp(X).astype(np.int64))


def test_a_numpy_array_takes_a_result_only_if_no_derivative_is_lost():
    out = np.zeros(2)
    assert np.add(ta.ones(2), 1, out=out) is out
    np.add.at(out, ta.tensor([0, 0]), ta.ones(2))
    assert out.tolist() == [4, 2]
    w = ta.tensor([1.0, 2.0], requires_grad=True)
    for write in (
        lambda: np.sin(w, out=out),
        lambda: np.add.at(out, [0, 1], w),
        lambda: np.cumsum(w, out=out),
    ):
        with pytest.raises(TypeError, match=r"drop the derivative.*\.numpy\(\)"):
            write()
    assert out.tolist() == [4, 2]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: np.histogram(x), "numpy.histogram"),
        (lambda x: np.linalg.eig(x), "numpy.linalg.eig"),
        (lambda x: np.spacing(x), "numpy.spacing"),
        (lambda x: scipy.special.j0(x), "j0"),
        (lambda x: np.add.reduceat(x, [0]), "numpy.add.reduceat"),
        (lambda x: np.multiply.at(x, [0], 2), "multiply.at"),
        (lambda x: np.sin(x, order="F"), "order="),
        (lambda x: np.zeros_like(x, order="F"), "numpy.zeros_like.*order"),
    ],
)
def test_what_is_unsupported_names_itself(call, named):
    with pytest.raises(TypeError, match=named):
        call(ta.tensor(X))


def test_an_out_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"out= has shape \(2, 3\)"):
        ta.sum(X, 0, out=ta.zeros((2, 3)))


def test_functions_pickle_by_name():
    assert all(pickle.loads(pickle.dumps(f)) is f for f in (ta.sin, ta.abs, ta.sum, ta.reshape))
