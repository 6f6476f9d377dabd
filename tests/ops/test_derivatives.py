"""Every record's derivatives agree with finite differences, to second order."""

import numpy as np
import pytest

import tensorad as ta
from tests.ops import differences
from tests.ops.record import FLOATS, as_tensors, quietly
from tests.ops.table import RECORDS

SMOOTH = [record for record in RECORDS if next(record.smooth_samples(), None)]
smooth_records = pytest.mark.parametrize("record", SMOOTH, ids=lambda record: record.name)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def weighted(function, shape):
    """Return a scalar function whose cotangent differs by element and varies with the result."""
    weights = np.random.default_rng(1).uniform(0.5, 1.5, shape)

    def scalar(*args):
        result = function(*args)
        return (result * (weights + result / 8)).sum()

    return scalar


def gradient_of(record, args):
    scalar = weighted(record.ours, record.expected(*args).shape)
    return ta.grad(scalar, tuple(range(len(args))))


def finite_samples(record):
    return [args for args in record.smooth_samples() if np.isfinite(record.expected(*args)).all()]


def check_first_order(record):
    for args in finite_samples(record):
        scalar = weighted(record.expected, record.expected(*args).shape)
        expected = differences.gradients(scalar, args)
        for actual, wanted in zip(gradient_of(record, args)(*args), expected, strict=True):
            np.testing.assert_allclose(actual.numpy(), wanted, 1e-7, 1e-7, strict=True)


def check_second_order(record):
    rng = np.random.default_rng(2)
    for args in finite_samples(record):
        gradient = gradient_of(record, args)
        directions = [rng.uniform(-1, 1, x.shape) for x in args]

        def along(*point, gradient=gradient, directions=directions):
            return sum((g * d).sum() for g, d in zip(gradient(*point), directions))

        def flat(*point, gradient=gradient):
            return np.concatenate([g.numpy().ravel() for g in gradient(*point)])

        products = ta.grad(along, tuple(range(len(args))))(*args)
        actual = np.concatenate([product.numpy().ravel() for product in products])
        np.testing.assert_allclose(actual, differences.slope(flat, args, directions), 1e-7, 1e-7)


@smooth_records
def test_derivatives(record, device):
    check_first_order(record)
    check_second_order(record)


@smooth_records
def test_derivatives_through_the_pool(record, poisoned_pool):
    check_first_order(record)
    check_second_order(record)


@smooth_records
def test_gradient_has_its_inputs_dtype_and_shape(record):
    """Strided, broadcast, tied and narrow inputs get what plain float64 copies of them get."""
    for args in record.samples():
        floating = tuple(n for n, x in enumerate(args) if x.dtype.name in FLOATS)
        result = record.expected(*args)
        if not floating or result.dtype.kind != "f":
            continue
        gradient = ta.grad(weighted(record.ours, result.shape), floating)
        with quietly():
            actual = gradient(*as_tensors(args))
            wide = gradient(*as_tensors([np.array(x, np.float64, order="C") for x in args]))
        for position, part, wanted in zip(floating, actual, wide):
            assert (part.shape, part.dtype) == (args[position].shape, args[position].dtype)
            if all(x.dtype in (np.float32, np.float64) and np.isfinite(x).all() for x in args):
                np.testing.assert_allclose(part.numpy(), wanted.numpy(), 1e-4, 1e-4)
