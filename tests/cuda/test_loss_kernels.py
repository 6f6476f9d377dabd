"""The cross-entropy and activation kernels, on input that their cases do not cover."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorad as ta
from tensorad import nn
from tensorad._ops.fused import cross_entropy, dense
from tensorad.nn._functions.linear import activated_linear
from tensorad.nn._layers.activations import fused_name
from tests.cuda.case import agrees_with_the_composite, assert_close, run
from tests.cuda.cases import CASES
from tests.cuda.cases.bias_activation import bias_activation_adjoint_case
from tests.cuda.cases.cross_entropy import cross_entropy_case

inf, nan = np.inf, np.nan
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@both_dtypes
@pytest.mark.parametrize("columns", [3, 1200])
def test_cross_entropy_of_logits_that_are_not_finite(cuda_backend, dtype, columns):
    logits = np.full((8, columns), -inf, dtype)
    logits[:, :3] = [
        [0, -inf, 0],  # a masked class that is not the label
        [-inf, 0, 0],  # the label is masked
        [0, inf, 0],
        [0, nan, 0],
        [nan, 0, 0],
        [-inf, -inf, -inf],
        [1e30, -1e30, 0],
        [-1e4, -1e4, -inf],
    ]
    labels, g = np.zeros(8, np.int64), np.ones(8, dtype)
    (losses,) = agrees_with_the_composite(cuda_backend, cross_entropy.cross_entropy, logits, labels)
    assert_close(losses, [np.log(2), inf, nan, nan, nan, nan, 0, np.log(2)])

    adjoint = cross_entropy.cross_entropy_adjoint
    (d_logits,) = agrees_with_the_composite(cuda_backend, adjoint, logits, labels, g)
    assert_array_equal(d_logits[:2, :3], [[-0.5, 0, 0.5], [-1, 0.5, 0.5]])
    assert np.isnan(d_logits[2:6]).all()
    (d_logits,) = agrees_with_the_composite(cuda_backend, adjoint, logits, labels, 0 * g)
    assert_array_equal(d_logits, 0)
    (d_logits,) = agrees_with_the_composite(cuda_backend, adjoint, logits, labels, inf * g)
    assert_array_equal(d_logits[0, :3], [-inf, 0, inf])


@both_dtypes
@pytest.mark.parametrize(
    ("activation", "expected"), [("relu", [nan, inf, 0, 0, nan]), ("tanh", [nan, 1, -1, 0, nan])]
)
def test_activations_keep_nan(cuda_backend, dtype, activation, expected):
    x, bias = np.array([[nan, inf, -inf, -1, inf]], dtype), np.array([0, 0, 0, 1, -inf], dtype)
    op = dense.bias_activation
    (out,) = agrees_with_the_composite(cuda_backend, op, x, bias, activation=activation)
    assert_array_equal(out, [expected])


@both_dtypes
@pytest.mark.parametrize(
    ("activation", "expected"), [("relu", [0, 0, 0, inf, 0]), ("tanh", [inf, nan, 0, 0, nan])]
)
def test_zero_times_anything_is_zero_in_the_adjoint(cuda_backend, dtype, activation, expected):
    g, out = np.array([[inf, nan, 0, inf, 1]], dtype), np.array([[0, 0, nan, 1, nan]], dtype)
    op = dense.bias_activation_adjoint
    d_x, d_bias = agrees_with_the_composite(cuda_backend, op, g, out, activation=activation)
    assert_array_equal(d_x, [expected])
    assert_array_equal(d_bias, expected)


@both_dtypes
@pytest.mark.parametrize("activation", sorted(dense.GATED))
def test_gated_activations_reach_their_limits(cuda_backend, dtype, activation):
    huge = np.finfo(dtype).max
    x = np.array([-inf, -huge, -1e4, 0, 1e4, huge, inf, nan], dtype)
    (out,) = agrees_with_the_composite(cuda_backend, dense.gated, x, activation=activation)
    assert_array_equal(out, np.maximum(x, 0))
    op, g = dense.gated_adjoint, np.array([inf, *[1] * 7], dtype)
    (d_x,) = agrees_with_the_composite(cuda_backend, op, g, x, activation=activation)
    assert_array_equal(d_x, [0, 0, 0, 0.5, 1, 1, 1, nan])


@pytest.mark.parametrize(
    "name",
    [
        "cross_entropy-19x32",
        "cross_entropy_adjoint-19x32",
        "bias_activation-gelu-33x12",
        "bias_activation_adjoint-gelu-33x12",
        "gated_adjoint-gelu_tanh-5x4",
    ],
)
def test_any_one_operand_may_start_between_two_packs(cuda_backend, name):
    case = CASES[name](np.float32)
    for position, operand in enumerate(case.operands):
        arrays = [cuda_backend.from_host(operand) for operand in case.operands]
        longer = cuda_backend.from_host(np.insert(operand, 0, 0))
        arrays[position] = longer[1:].reshape(operand.shape)
        results = case.op.evaluate(cuda_backend, *arrays, **case.params)
        first = results[0] if case.op.outputs > 1 else results
        assert_close(cuda_backend.to_host(first), case.expected[0])


@pytest.mark.emulated
@pytest.mark.parametrize("layer", [nn.GELU(), nn.GELU("tanh"), nn.SiLU()], ids=repr)
def test_a_gated_activation_is_one_kernel_each_way(emulated_cuda, layer):
    x = ta.ones((4, 3), ta.float32, device="cuda").requires_grad_()
    layer(x).sum().backward()
    assert emulated_cuda.launches == ["bias_activation", "gated_adjoint"]
    emulated_cuda.launches.clear()
    activated_linear(x, x, x[:, 0], fused_name(layer)).sum().backward()
    assert emulated_cuda.launches == ["bias_activation", "bias_activation_adjoint"]


def test_strided_and_broadcast_operands_are_made_contiguous(cuda_backend):
    case = bias_activation_adjoint_case(9, 5, "tanh", np.float64)
    out = case.operands[1]
    g = cuda_backend.xp.broadcast_to(cuda_backend.from_host(np.array(2.0)), out.shape)
    transposed = cuda_backend.from_host(out.T).T
    d_x, _ = case.op.evaluate(cuda_backend, g, transposed, **case.params)
    assert_close(cuda_backend.to_host(d_x), 2 * (1 - out * out))


@pytest.mark.parametrize(
    ("case", "position"),
    [
        (cross_entropy_case(4, 3, np.float32), 1),
        *[(CASES["cross_entropy_adjoint-33x10"](np.float32), position) for position in (1, 2)],
        (CASES["bias_activation-relu-33x10"](np.float32), 1),
        (bias_activation_adjoint_case(4, 3, "relu", np.float32), 1),
        (bias_activation_adjoint_case(4, 3, "silu", np.float32), 2),
        (CASES["gated_adjoint-silu-33x17"](np.float32), 1),
    ],
)
def test_an_operand_that_is_too_short_is_refused(cuda_backend, case, position):
    operands = list(case.operands)
    operands[position] = operands[position][:-1]
    arrays = [cuda_backend.from_host(operand) for operand in operands]
    outs = [cuda_backend.from_host(value.astype(np.float32)) for value in case.expected]
    with pytest.raises(ValueError, match=f"{case.op.name}: got an array of shape"):
        case.op.compute(cuda_backend, outs if len(outs) > 1 else outs[0], *arrays, **case.params)


def test_float16_runs_the_composite(cuda_backend):
    logits, labels = np.zeros((3, 4), np.float16), np.array([0, 3, 1])
    (losses,) = run(cuda_backend, cross_entropy.cross_entropy, (logits, labels), {})
    assert_array_equal(losses, np.full(3, np.log(4), np.float16), strict=True)
