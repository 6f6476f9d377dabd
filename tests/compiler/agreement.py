"""Checks that another way to run a program does what eager execution on the CPU does."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
from hypothesis import Phase, given, reject, seed, settings

import tensorad as ta
from tests.compiler.programs import GRADIENTS, programs
from tests.core.strategies import QUICK

CALLS = (0, 1, 2, 0, 2)  # whose arguments; a path is recorded once, so some calls must replay


class Outcome(NamedTuple):
    """What a call raised, and its results followed by the arguments that it left."""

    error: type | None
    arrays: list


def outcome(function, arrays, device="cpu"):
    """Arrays are passed as tensors, unless a float comes first."""
    with ta.device(device), np.errstate(all="ignore"):
        arguments = deepcopy(arrays) if type(arrays[0]) is float else list(map(ta.tensor, arrays))
        try:
            error, results = None, function(*arguments)
        except (IndexError, ValueError, TypeError, ZeroDivisionError) as raised:
            error, results = type(raised), []
        return Outcome(error, [ta.tensor(value).numpy() for value in (*results, *arguments)])


def assert_agree(actual, expected, tolerance):
    """NaN, infinities, signs of zeros, integers, shapes and dtypes are equal, the rest close."""
    assert actual.error is expected.error
    for number, (ours, theirs) in enumerate(zip(actual.arrays, expected.arrays, strict=True)):
        label = f"array {number} of the gradients, values and arguments"
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs, label, strict=True)
            continue
        largest = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=1))
        np.testing.assert_allclose(ours, theirs, 0, tolerance * largest, True, label, strict=True)
        if number >= GRADIENTS:  # the sign of a zero derivative is not defined
            zeros = (ours == 0) & (theirs == 0)
            np.testing.assert_array_equal(np.signbit(ours[zeros]), np.signbit(theirs[zeros]), label)


def is_ill_conditioned(program, arrays, expected):
    """Whether eager execution disagrees with itself once its own roundings are disturbed."""
    rng = np.random.default_rng(0)

    def disturbed(x):
        if x.dtype.kind != "f":
            return x
        signs = rng.choice([-1, 1], x.shape)
        nearby = (1 + 4 * np.finfo(x.dtype).eps * signs).astype(x.dtype)
        negative_zero = -(ta.stop_gradient(x) - x)  # with the derivative of x
        return ta.where((x == 0) & (signs < 0), negative_zero, x * nearby + 0.0)

    try:
        for _ in range(8):
            assert_agree(outcome(program.function(disturbed), arrays), expected, program.tolerance)
    except AssertionError:
        return True
    return False


def check(program, backend, device="cpu"):
    """Compare several calls with eager ones on the CPU. With no `backend`, they are eager too."""
    eager = program.function()
    function = eager if backend is None else ta.compile(eager, backend=backend)
    for call in CALLS:
        arrays = program.arguments(call)
        expected, actual = outcome(eager, arrays), outcome(function, arrays, device)
        try:
            assert_agree(actual, expected, program.tolerance)
        except AssertionError:
            if is_ill_conditioned(program, arrays, expected):
                reject()
            raise
    if backend is not None:
        assert function.stats.replays and not function.stats.eager_calls


def check_many(count, start, backend, device="cpu", shrink=True, form="plain"):
    """Check `count` programs, which the seed `start` fixes."""
    phases = [Phase.generate, Phase.shrink] if shrink else [Phase.generate]

    @seed(start)
    @settings(QUICK, max_examples=count, phases=phases, report_multiple_bugs=False)
    @given(programs(form))
    def agrees(program):
        check(program, backend, device)

    agrees()
