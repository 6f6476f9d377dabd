"""What a case for a hand-written kernel is, and how it is run."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.testing import assert_allclose

import tensorad as ta
from tensorad._backend.cpu import CPU


class Case(NamedTuple):
    op: Any
    operands: tuple
    params: dict
    expected: tuple
    overwrites: tuple = ()
    """For each of the first outputs, the operand whose buffer it may share."""
    terms: int | tuple = 1
    """How many numbers of about unit size sum to an element of each output, or of the last."""


def normal(seed, shape, dtype):
    """Return draws in `dtype`, and the very same numbers in float64."""
    values = np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)
    return values, values.astype(np.float64)


def _garbage(shape, dtype):
    return np.full(shape, np.nan if dtype.kind == "f" else 77, dtype)


def _shifted(backend, values):
    """Return a copy on the device that starts one element past an aligned address."""
    return backend.from_host(np.insert(values.ravel(), 0, 0))[1:].reshape(values.shape)


def run(backend, op, operands, params, overwrites=(), misaligned=False):
    """Return the results of `op` on `backend`. Outputs start as NaN, or as their operand."""
    upload = partial(_shifted, backend) if misaligned else backend.from_host
    arrays = [upload(operand) for operand in operands]
    specs = op.infer(*arrays, **params) if op.outputs > 1 else [op.infer(*arrays, **params)]
    outs = [upload(_garbage(*spec)) for spec in specs]
    outs[: len(overwrites)] = [arrays[position] for position in overwrites]
    with backend.activate():
        op.compute(backend, outs if op.outputs > 1 else outs[0], *arrays, **params)
    for position, (array, operand) in enumerate(zip(arrays, operands)):
        assert position in overwrites or backend.to_host(array).tobytes() == operand.tobytes()
    return [backend.to_host(out) for out in outs]


def assert_close(result, expected, terms=1):
    """Allow a few roundings. Those of a sum grow as the root of the number of its terms."""
    if result.dtype.kind != "f":
        return np.testing.assert_array_equal(result, expected, strict=True)
    eps = np.finfo(result.dtype).eps
    assert result.shape == np.shape(expected)
    assert_allclose(result, expected, rtol=16 * eps, atol=4 * eps * np.sqrt(terms))


def check(backend, case, in_place=False, misaligned=False):
    """Compare the results of a case with those expected, and return their bytes."""
    overwrites = case.overwrites if in_place else ()
    results = run(backend, case.op, case.operands, case.params, overwrites, misaligned)
    terms = case.terms
    if not isinstance(terms, tuple):
        terms = [1] * (len(results) - 1) + [terms]
    like = dict(enumerate(case.overwrites))  # a step count is float64 beside any parameter
    for at, (result, expected, count) in enumerate(zip(results, case.expected, terms, strict=True)):
        assert result.dtype.kind != "f" or result.dtype == case.operands[like.get(at, 0)].dtype
        assert_close(result, expected, count)
    return [result.tobytes() for result in results]


def agrees_with_the_composite(backend, op, *operands, **params):
    """Check the kernel and the NumPy form against the definition. Return the kernel's results."""
    results = run(backend, op, operands, params)
    with ta.device("cpu"), np.errstate(all="ignore"):
        defined = op.composite(*map(ta.tensor, operands), **params)
        by_numpy = op.evaluate(CPU, *operands, **params)
    if op.outputs == 1:
        defined, by_numpy = [defined], [by_numpy]
    for result, other, value in zip(results, by_numpy, defined, strict=True):
        assert_close(result, value.numpy())
        assert_close(other, value.numpy())
    return results
