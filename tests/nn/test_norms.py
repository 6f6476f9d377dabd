"""Layer, RMS, group and batch norm: values, derivatives and errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn
from tensorad._ops.fused import norms, norms_cuda
from tests.nn.peers import check_against_pytorch, draws
from tests.tools import installed_torch

COMPILED = {
    "LayerNorm(4)": (2, 3, 4),
    "RMSNorm(5)": (3, 5),
    "GroupNorm(2, 4)": (2, 4, 3),
    "BatchNorm2d(3, momentum=None)": (2, 3, 2, 2),
    "BatchNorm1d(3).eval()": (4, 3),
}
OPTIONS = {
    "LayerNorm((3, 4), eps=0.1)": (2, 3, 4),
    "LayerNorm([4], bias=False)": (4,),
    "LayerNorm(4, elementwise_affine=False)": (3, 4),
    "LayerNorm(1)": (3, 1),
    "RMSNorm((2, 3), eps=0.1)": (2, 2, 3),
    "RMSNorm(3, elementwise_affine=False)": (3,),
    "GroupNorm(1, 4, eps=0.1)": (3, 4),
    "GroupNorm(3, 3, affine=False)": (2, 3, 2, 2),
    "BatchNorm1d(3)": (5, 3),
    "BatchNorm1d(3, 0.1, 0.7)": (1, 3, 4),
    "BatchNorm1d(2, affine=False)": (3, 2, 4),
    "BatchNorm1d(2, affine=False).eval()": (1, 2),
    "BatchNorm2d(2, track_running_stats=False)": (2, 2, 3, 1),
    "BatchNorm2d(2, track_running_stats=False).eval()": (2, 2, 3, 1),
    "BatchNorm2d(2, affine=False, track_running_stats=False, momentum=None)": (2, 2, 1, 2),
}
SHAPES = COMPILED | OPTIONS


def made(text, library=nn):
    return eval(text, dict(vars(library)))


@pytest.mark.parametrize("text", SHAPES)
def test_layers_match_pytorch(device, text):
    x = draws(*SHAPES[text])
    check_against_pytorch(lambda nn, F: made(text, nn), x, compiled=text in COMPILED)


@pytest.mark.parametrize(
    "text", [*SHAPES, "BatchNorm1d(2, bias=False)", "GroupNorm(1, 2, bias=False)"]
)
def test_a_new_layer_is_pytorchs(text):
    ours, theirs = made(text), made(text, installed_torch().nn)
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for key, value in theirs.state_dict().items():
        assert_array_equal(ours.state_dict()[key].numpy(), value.numpy(), strict=True)


FUNCTIONS = {
    "rms": lambda F, x, v: F.rms_norm(x.T, [3]).T * v,
    "groups": lambda F, x, v: F.group_norm(x, 2, v, v * v),
    "normalize": lambda F, x, v: F.normalize(x * v),
    "normalize 1": lambda F, x, v: F.normalize(x * v, 1, 0),
    "normalize 3": lambda F, x, v: F.normalize(x * v, p=3, dim=(0, -1)),
    "normalize short": lambda F, x, v: F.normalize(x * v, eps=100.0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_match_pytorch(name):
    def make(nn, F):
        return lambda x, v: FUNCTIONS[name](F, x, v)

    check_against_pytorch(make, draws(3, 4), draws(4, seed=1), compiled=False)


def test_a_bias_needs_no_weight():
    x, bias = draws(3, 4), draws(4, seed=1)
    outs = F.batch_norm(x, None, None, None, bias, True, eps=0), F.layer_norm(x, 4, None, bias, 0)
    for axis, out in enumerate(outs):
        expected = (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True) + bias
        assert_allclose(out.numpy(), expected)


def _pulled(xp, layer, x, g):
    x = xp.tensor(x, requires_grad=True)
    layer.zero_grad()
    (out := layer(x)).backward(xp.tensor(g))
    return [v.detach().numpy() for v in (out, x.grad, layer.weight.grad, *layer.buffers())]


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("LayerNorm(700)", (3, 700)),
        ("BatchNorm1d(3)", (5000, 3)),
        ("BatchNorm2d(2)", (40, 2, 8, 8)),
    ],
)
@pytest.mark.parametrize(("mean", "tolerance"), [(0, 2e-5), (1e4, 2e-3)])
def test_float32_keeps_its_digits_at_any_mean(device, text, shape, mean, tolerance):
    """Near 1e4 float32 is spaced by 1e-3, and E[x^2] - E[x]^2 would be out by several units."""
    torch = installed_torch()
    x, g = (mean + draws(*shape)).astype("f"), draws(*shape, seed=1).astype("f")
    expected = _pulled(torch, made(text, torch.nn).double(), x.astype(float), g.astype(float))
    for actual, value in zip(_pulled(ta, made(text), x, g), expected, strict=True):
        assert actual.dtype in (np.float32, np.int64)
        assert_allclose(actual, value, 0, tolerance * abs(value).max(initial=1))


def test_compiled_sums_keep_their_digits_too():
    x = (1e4 + draws(20_000, 3)).astype("f")
    compiled = ta.compile(lambda x: F.batch_norm(x, None, None, training=True))
    exact = x.astype(float)
    for _ in range(2):
        assert_allclose(compiled(x).numpy(), (exact - exact.mean(0)) / exact.std(0), 0, 1e-3)
    assert compiled.stats.replays == 1


def test_long_sums_of_repeated_values_do_not_drift():
    x = np.maximum(draws(2, 300_000), 0).astype("f")
    exact = x.astype(float)
    expected = (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True)
    assert_allclose(F.layer_norm(x, x.shape[1], eps=0).numpy(), expected, 0, 2e-6)
    assert_allclose(
        F.batch_norm(x.T, None, None, training=True, eps=0).numpy(), expected.T, 0, 2e-6
    )


def test_a_compiled_batch_norm_does_not_drift_over_many_samples():
    x = np.maximum(draws(300_000, 4), 0).astype("f")
    exact = x.astype(float)
    compiled = ta.compile(lambda x: F.batch_norm(x, None, None, training=True, eps=0))
    compiled(x)
    assert_allclose(compiled(x).numpy(), (exact - exact.mean(0)) / exact.std(0), 0, 2e-6)
    assert compiled.stats.replays == 1


def test_a_constant_input_gives_the_bias_exactly(device):
    x = ta.full((70, 70), 12345.678, ta.float32)
    for layer in (nn.LayerNorm(70), nn.BatchNorm1d(70), nn.GroupNorm(2, 70)):
        assert not layer(x).any()


def test_float16_does_not_overflow(device):
    x = (300 * draws(4, 6)).astype(np.float16)
    for text in ("LayerNorm(6)", "RMSNorm(6)", "GroupNorm(2, 6)", "BatchNorm1d(6, momentum=0.01)"):
        half, out = made(text).to(ta.float16), made(text)(x)
        assert half(x).dtype == ta.float16 and out.dtype == ta.float32
        assert_allclose(half(x).numpy(), out.numpy(), 2e-3)
        assert all(ta.isfinite(b).all() and b.itemsize in (2, 8) for b in half.buffers())
    assert_allclose(F.normalize(x).numpy(), F.normalize(x.astype(float)).numpy(), 2e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_masked_row_or_channel_spoils_no_gradient(device, bad):
    x, g = draws(3, 3), draws(3, 3, seed=1)
    g[1] = 0
    spoilt = np.where(np.arange(3)[:, None] == 1, bad, x)
    for text, turn in [("LayerNorm(3)", np.array), ("BatchNorm1d(3)", np.transpose)]:
        with np.errstate(invalid="ignore"):
            found = [_pulled(ta, made(text).to(ta.float64), turn(v), turn(g)) for v in (spoilt, x)]
        assert np.isnan(turn(found[0][0])[1]).all()
        for actual, expected in zip(found[0][1:3], found[1][1:3]):
            assert_allclose(actual, expected, 1e-12, 1e-14)


def test_normalize_leaves_zeros_and_their_gradient_finite():
    assert_array_equal(F.normalize(ta.zeros((1, 2))).numpy(), 0)
    assert_array_equal(
        ta.grad(lambda x: F.normalize(x, eps=0.5).sum())(np.zeros((1, 2))).numpy(), 2
    )


@pytest.mark.parametrize(
    "text", ["LayerNorm(3)", "RMSNorm(3)", "GroupNorm(1, 3)", "BatchNorm1d(3)"]
)
def test_an_empty_batch_has_zero_gradients_and_moves_no_statistic(device, text):
    layer = made(text)
    out, d_x, d_weight, *buffers = _pulled(ta, layer, np.zeros((0, 3)), np.zeros((0, 3), "f"))
    assert out.shape == d_x.shape == (0, 3)
    assert_array_equal(d_weight, np.zeros(3))
    assert [buffer.tolist() for buffer in buffers] in ([], [[0] * 3, [1] * 3, 1])


def test_a_replay_follows_a_change_of_eps():
    layer, x = nn.RMSNorm(2), ta.tensor([3.0, -3.0], ta.float32)
    compiled = ta.compile(layer, backend="replay")
    for layer.eps in (0.0, 0.0, 7.0, 16.0):
        assert_allclose(compiled(x).numpy()[0], 3 / np.sqrt(9 + layer.eps), 1e-6)


ONES = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: nn.LayerNorm(4)(ONES), ValueError, r"shape \(2, 3\).*ends in.*\(4,\)"),
        (lambda: nn.RMSNorm((1, 2, 3))(ONES), ValueError, "rms_norm: got an input of shape"),
        (lambda: nn.LayerNorm(()), ValueError, "LayerNorm: normalized_shape is empty"),
        (lambda: nn.LayerNorm(2.0), TypeError, "expected an integer"),
        (lambda: nn.LayerNorm(2, eps=-1), ValueError, "eps is -1.0"),
        (lambda: nn.LayerNorm(2, eps=None), TypeError, "eps is None"),
        (lambda: nn.RMSNorm(2, None, False, dtype=int), TypeError, "expected a floating one"),
        (lambda: F.layer_norm(ONES, 3, ONES), ValueError, r"weight has shape \(2, 3\)"),
        (lambda: F.layer_norm([1, 2], 2), TypeError, "got int64, expected floats"),
        (lambda: nn.GroupNorm(2, 3), ValueError, "3 channels do not fall into 2 equal groups"),
        (lambda: nn.GroupNorm(0, 3), ValueError, "num_groups is 0"),
        (lambda: nn.GroupNorm(1, 4, affine=False)(ONES[0]), ValueError, "batch, channels"),
        (lambda: nn.BatchNorm2d(3)(ONES), ValueError, "BatchNorm2d.*height, width"),
        (lambda: nn.BatchNorm1d(2)(ONES), ValueError, r"expected \(3,\) to match axis 1"),
        (lambda: nn.BatchNorm1d(3, momentum="0.1"), TypeError, "momentum is '0.1'"),
        (lambda: F.batch_norm(ONES, None, None), ValueError, "running_var is None"),
        (lambda: F.batch_norm(ONES, ONES[0], None, training=True), ValueError, "Give both"),
        (lambda: F.batch_norm(ONES, *ONES, training=True), TypeError, "must be floating tensors"),
        (lambda: F.normalize(ONES, dim=2), IndexError, "normalize: axis 2"),
        (lambda: F.normalize(ONES, out=ONES), NotImplementedError, "out="),
    ],
)
def test_bad_input_is_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.parametrize(
    ("op", "shapes", "params"),
    [
        (norms.layer_norm, [(2, 4), (3,)], {"centred": True}),
        (norms.layer_norm_adjoint, [(1, 4), (2, 4), (2,), (2,)], {"centred": True}),
        (norms.batch_norm, [(0, 2, 1)], {}),
        (norms.frozen_batch_norm, [(2, 3, 1), (3,), (2,)], {}),
    ],
)
def test_no_kernel_is_launched_on_operands_that_do_not_fit(cuda_backend, op, shapes, params):
    arrays = [cuda_backend.from_host(np.ones(shape)) for shape in shapes]
    with pytest.raises(ValueError, match=f"{op.name}: got an array of shape"):
        op.evaluate(cuda_backend, *arrays, eps=0.1, **params)


@pytest.mark.parametrize("shape", [(2**20, 1, 1), (2**16, 16, 1), (256, 3, 256), (2, 3, 2**18)])
def test_few_channels_still_give_a_block_to_every_multiprocessor(shape):
    grid, block = norms_cuda.by_channels(*shape)
    assert 132 <= np.prod(grid) <= 2048 and np.prod(block) == 256
