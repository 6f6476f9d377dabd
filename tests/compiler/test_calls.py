"""The fused ops that a plan hands to hand-written C."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorad as ta
import tensorad.nn.functional as F
from tests.compiler.calls import CASES, Case, check_calls, compare, compiled, draw

pytestmark = pytest.mark.usefixtures("c_compiler")


def kernels_run(function, inputs):
    """Return the code and the ops of each kind of step of a replay."""
    with ta.profile() as profile:
        function([list(map(ta.tensor, arrays)) for arrays in inputs])
    return [row.name.split(" ->")[0].split(": ") for row in profile.rows if row.kind == "kernel"]


def spoiled(inputs, position, value, seed):
    """Return the inputs with `value` at one place in one array of each case."""
    generator, result = np.random.default_rng(seed), []
    for arrays in inputs:
        result.append([array.copy() for array in arrays])
        chosen = result[-1][position % len(arrays)]
        chosen.flat[generator.integers(chosen.size)] = value
    return result


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("family", CASES)
def test_results_and_gradients_are_those_of_eager_mode(family, dtype):
    function, inputs = check_calls(family, dtype)
    kernels = kernels_run(function, inputs)
    assert sum(ops == family for _, ops in kernels) >= len(inputs)
    assert not [ops for code, ops in kernels if code == "numpy" or "matmul" in ops]
    for seed, value in enumerate([np.nan, np.inf, -np.inf] * (dtype is np.float64)):
        for position in range(max(map(len, inputs))):
            compare(CASES[family], function, spoiled(inputs, position, value, seed))


@pytest.mark.parametrize("family", CASES)
def test_results_do_not_depend_on_the_threads(family):
    cases = CASES[family]
    function = compiled(cases)
    inputs = [list(map(ta.tensor, draw(case, np.float32))) for case in cases]
    function(inputs)
    before, outcomes = ta.get_num_threads(), []
    try:
        for threads in (1, 3):
            ta.set_num_threads(threads)
            outcomes.append([x.numpy().tobytes() for found in function(inputs) for x in found])
    finally:
        ta.set_num_threads(before)
    assert outcomes[0] == outcomes[1]


def test_what_has_no_call_runs_its_composite():
    cases = [
        Case(F.conv2d, [(0, 2, 4, 4), (3, 2, 2, 2)]),
        Case(F.conv2d, [(3, 33, 3, 3), (33, 33, 2, 2)]),
        Case(lambda x: F.adaptive_max_pool2d(x, 2), [(1, 2, 5, 3)]),
        Case(F.scaled_dot_product_attention, [(2, 1, 3), (2, 4, 3), (2, 4, 2)]),
    ]
    function, inputs = compiled(cases), [draw(case, np.float64) for case in cases]
    compare(cases, function, inputs)
    ran = {ops for _, ops in kernels_run(function, inputs)}
    assert ran.isdisjoint(["convolution", "max_pool", "attention"])


@pytest.mark.parametrize("backend", ["native", "replay"])
def test_second_derivatives_of_a_convolution(backend):
    def loss(x, w):
        return ta.sin(F.conv2d(x, w, None, 2, 1)).sum()

    def penalty(x, w):
        return sum((part**2).sum() for part in ta.grad(loss, (0, 1))(x, w))

    gradient = ta.grad(penalty, (0, 1))
    function = ta.compile(gradient, backend=backend)
    x, w, _ = draw(Case(F.conv2d, [(2, 2, 6, 5), (3, 2, 3, 3)]), np.float64)
    function(x, w)
    for got, want in zip(function(x, w), gradient(x, w)):
        assert_allclose(got.numpy(), want.numpy(), atol=1e-10)


def test_a_zero_cotangent_hides_a_row_that_is_not_finite():
    cases = CASES["layer_norm"][:1]
    x, weight, bias, g = draw(cases[0], np.float64)
    x[3, 5], g[3] = np.inf, 0
    function = compiled(cases)
    compare(cases, function, [[x, weight, bias, g]])
    _, *gradients = function([list(map(ta.tensor, (x, weight, bias, g)))])[0]
    assert all(np.isfinite(gradient.numpy()).all() for gradient in gradients)


def test_a_pooled_gradient_is_masked_and_summed_while_it_is_small():
    gradient = ta.grad(lambda x, b: ta.sin(F.max_pool2d(F.relu(x + b), 2)).sum(), (0, 1))
    tape = ta.compile(gradient).tape(np.ones((2, 3, 8, 8)), np.ones((3, 1, 1)))
    large = [node.op.name for node in tape if node.shape == (2, 3, 8, 8)]
    assert large == ["add", "relu", "max_pool_adjoint"]


def test_a_buffer_plan_shows_the_scratch_of_a_call():
    tape = ta.compile(F.conv2d).tape(np.ones((2, 3, 8, 8)), np.ones((4, 3, 3, 3)))
    assert "scratch" in tape.buffer_plan()
