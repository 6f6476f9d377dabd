"""Convolutions against PyTorch, over a seeded sweep of their options."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn
from tests.nn.peers import check_against_pytorch, draws
from tests.tools import installed_torch

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
SEEDS = range(8)


def random_layer(rng, is_transposed):
    """Return the name and the arguments of a layer, and an input that fits it."""
    rank, groups = int(rng.choice([1, 2, 2])), int(rng.choice([1, 1, 2, 3]))
    kernel, stride, dilation = rng.integers(1, [[5], [4], [4]], (3, rank))
    padding, mode = rng.integers(0, 4, rank), "zeros"
    reach, channels = (kernel - 1) * dilation + 1, groups * rng.integers(1, 4, 2)
    sizes = rng.integers(0, 10, rank)
    options = {"groups": groups, "bias": bool(rng.integers(2))}
    if is_transposed:
        options["output_padding"] = rng.integers(0, np.maximum(stride, dilation))
        sizes += np.maximum(-((reach - 2 * padding - 1) // stride), 0) + 1
    else:
        mode = str(rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"]))
        sizes += np.maximum(reach - 2 * padding, 1 if mode == "zeros" else padding + 1)
        if rng.random() < 0.25:
            padding, stride, sizes = str(rng.choice(["same", "valid"])), 1, sizes + reach
    options |= {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    options = {k: tuple(v.tolist()) if type(v) is np.ndarray else v for k, v in options.items()}
    options |= {"in_channels": int(channels[0]), "out_channels": int(channels[1])}
    batch = [(), (1,), (2,), (3,)][rng.integers(4)]
    name = f"Conv{'Transpose' * is_transposed}{rank}d"
    return name, {**options, "padding_mode": mode}, draws(*batch, channels[0], *sizes)


@pytest.mark.parametrize("is_transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize("seed", SEEDS)
def test_options(device, seed, is_transposed):
    rng, torch = np.random.default_rng(seed), installed_torch()
    for _ in range(12 if device == "cpu" else 1):
        name, options, x = random_layer(rng, is_transposed)

        def make(nn, F, name=name, options=options):
            return getattr(nn, name)(**options)

        assert repr(make(nn, F)) == repr(make(torch.nn, None))
        check_against_pytorch(make, x, compiled=False)


def varied_network(nn, F):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(4, 4, 1, bias=False),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, (2, 3), padding="same", dilation=(1, 2), groups=4, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1, groups=2),
        nn.ConvTranspose2d(2, 2, 1),
        nn.Conv2d(2, 3, 2, stride=2),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.Upsample(scale_factor=2),
        nn.Flatten(),
    )


def test_a_network_compiles(device):
    check_against_pytorch(varied_network, draws(2, 2, 10, 9))


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("Conv2d", {"kernel_size": 11, "padding": 5}, (2, 2, 12, 12)),
        ("Conv2d", {"kernel_size": (20, 9), "stride": (8, 9)}, (2, 2, 60, 20)),
        ("Conv1d", {"kernel_size": 5000, "dilation": 2}, (2, 2, 10_003)),
        ("ConvTranspose1d", {"kernel_size": 101, "stride": 9, "dilation": 2}, (2, 2, 70)),
    ],
)
def test_large_kernels(name, options, shape):
    def make(nn, F):
        return getattr(nn, name)(2, 2, **options)

    check_against_pytorch(make, draws(*shape), compiled=False)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_sparsity_patterns_follow_the_windows(name):
    weight, x = 1 + draws(2, 2, 2, 2) ** 2, draws(2, 4, 5)

    def f(x):
        return F.avg_pool2d(getattr(F, name)(x, weight, padding=1), 2)

    dense = ta.jacobian(f)(x).numpy().reshape(-1, x.size)
    sparse = ta.sparse_jacobian(f)(x)
    assert sparse.nnz == np.count_nonzero(dense) < dense.size / 2
    assert_allclose(sparse.toarray(), dense)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 4e-3)])
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_narrow_dtypes(device, name, dtype, tolerance):
    torch = installed_torch()
    arrays = [draws(*shape).astype(dtype) for shape in [(3, 4, 9, 8), (4, 4, 3, 3), (4,)]]
    ours = [ta.tensor(array, requires_grad=True) for array in arrays]
    theirs = [torch.tensor(array.astype(float), requires_grad=True) for array in arrays]
    y, peer = getattr(F, name)(*ours, 2, 1), getattr(torch.nn.functional, name)(*theirs, 2, 1)
    for result in (y, peer):
        (result * result).mean().backward()
    pairs = [(y.detach(), peer.detach())] + [(a.grad, b.grad) for a, b in zip(ours, theirs)]
    for actual, expected in pairs:
        assert actual.dtype == dtype
        assert_allclose(actual.numpy(), expected, atol=tolerance * float(abs(expected).max()))


def test_a_large_depthwise_convolution():
    check_against_pytorch(
        lambda nn, F: nn.Conv2d(4, 4, 3, padding=1, groups=4), draws(2, 4, 16, 16), compiled=False
    )


def test_gradients_by_example_match_pytorch():
    torch, model = installed_torch(), varied_network(nn, F).to(ta.float64)
    peer, x = varied_network(torch.nn, None).double(), draws(3, 1, 2, 10, 9)
    peer.load_state_dict({k: torch.tensor(v.numpy()) for k, v in model.state_dict().items()})
    gradient = ta.grad(lambda params, x: ta.sin(ta.functional_call(model, params, x)).sum())
    found = ta.vmap(gradient, (None, 0))(model.state_dict(), x)
    for number, example in enumerate(x):
        peer.zero_grad()
        peer(torch.tensor(example)).sin().sum().backward()
        for name, parameter in peer.named_parameters():
            assert_allclose(found[name][number].numpy(), parameter.grad, atol=1e-12)


def test_output_size_picks_the_output_padding():
    torch = installed_torch()
    layer = nn.ConvTranspose2d(2, 3, 3, stride=(2, 3), padding=1, dtype=ta.float64)
    weight, bias = [torch.tensor(p.numpy()) for p in layer.parameters()]
    x = draws(2, 2, 4, 5)
    expected = torch.nn.functional.conv_transpose2d(
        torch.tensor(x), weight, bias, (2, 3), 1, (1, 2)
    )
    for size in [(8, 15), [2, 3, 8, 15]]:
        assert_allclose(layer(x, output_size=size).numpy(), expected, atol=1e-14)
    assert_allclose(layer(x[0], (3, 8, 15)).numpy(), expected[0], atol=1e-14)
    with pytest.raises(ValueError, match=r"sizes from \(7, 13\) to \(8, 15\)"):
        layer(x, output_size=(9, 15))


@pytest.mark.parametrize(
    ("layer", "fan_in"),
    [(lambda: nn.Conv2d(8, 200, 3, groups=2), 36), (lambda: nn.ConvTranspose1d(8, 200, 2), 400)],
)
def test_parameters_start_uniform_within_the_root_of_the_fan_in(layer, fan_in):
    ta.random.seed(0)
    for parameter in layer().parameters():
        values = parameter.numpy() * fan_in**0.5
        assert values.dtype == np.float32
        assert -1 <= values.min() < -0.9 and 0.9 < values.max() <= 1


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_an_empty_batch(device, name):
    check_against_pytorch(
        lambda nn, F: getattr(nn, name)(2, 3, 2), draws(0, 2, 4, 4), compiled=False
    )


def test_a_result_is_not_tied_to_its_input(device):
    x = ta.ones((2, 1, 3, 3))
    results = [F.conv2d(x, ta.ones((1, 1, 1, 1))), F.max_pool2d(x, 1), F.avg_pool2d(x, 1)]
    results += [F.pad(x, (0, 0), mode) for mode in ("constant", "reflect")]
    results += [F.interpolate(x, 3, mode=mode) for mode in ("nearest", "bilinear")]
    for result in results:
        result += 1
    assert_array_equal([result.numpy() for result in results], 2)
    assert_array_equal(x.numpy(), 1)


IMAGE, WEIGHT = np.ones((2, 3, 4, 4)), np.ones((6, 3, 3, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Conv2d(3, 6, 3)(np.ones((4, 4))), ValueError, r"\(4, 4\), expected \(batch"),
        (lambda: nn.Conv1d(3, 6, 3)(IMAGE), ValueError, r"conv1d: .* \(channels, length\)"),
        (lambda: nn.Conv2d(3, 6, 3, 1, 1, padding_mode="reflect")([1.0]), ValueError, "conv2d: "),
        (lambda: nn.Conv2d(1, 6, 3)(IMAGE), ValueError, "has 3 channels, but .* takes 1"),
        (lambda: nn.ConvTranspose2d(6, 3, 3)(IMAGE), ValueError, "has 3 channels, but .* takes 6"),
        (lambda: nn.Conv2d(3, 6, 3, dilation=2)(IMAGE), ValueError, r"smaller than the \(5, 5\)"),
        (lambda: F.conv2d(IMAGE[:, :, :0], WEIGHT, padding=2), ValueError, "no side may be empty"),
        (lambda: F.conv2d(IMAGE, WEIGHT[0]), ValueError, "got a weight of shape"),
        (lambda: F.conv2d(IMAGE, WEIGHT, groups=4), ValueError, "a multiple of groups"),
        (lambda: F.conv2d(IMAGE, WEIGHT, np.ones(1)), ValueError, r"bias .* expected \(6,\)"),
        (lambda: F.conv2d(IMAGE, WEIGHT.astype(int)), TypeError, "expected floats"),
        (lambda: F.conv2d(IMAGE, WEIGHT, stride=0), ValueError, "stride is 0"),
        (lambda: F.conv2d(IMAGE, WEIGHT, padding=-1), ValueError, "padding is -1"),
        (lambda: F.conv2d(IMAGE, WEIGHT, dilation=(1, 1, 1)), ValueError, "or 2 of them"),
        (lambda: nn.Conv2d(3, 6, 2.5), TypeError, "kernel_size is 2.5"),
        (lambda: nn.Conv2d(3, 6, 3, groups=2), ValueError, "multiples of groups=2"),
        (lambda: nn.Conv2d(3, 6, 3, padding="full"), ValueError, "'same', 'valid'"),
        (lambda: nn.Conv2d(3, 6, 3, 2, "same"), ValueError, "needs a stride of 1"),
        (lambda: nn.Conv2d(3, 6, 3, padding_mode="edge"), ValueError, "'replicate'"),
        (lambda: nn.ConvTranspose2d(3, 6, 3, padding_mode="reflect"), ValueError, "'zeros'"),
        (lambda: nn.ConvTranspose2d(3, 6, 3, 2, 0, 2)(IMAGE), ValueError, "output_padding is"),
        (lambda: nn.ConvTranspose2d(3, 6, 3, 1, 3)(IMAGE), ValueError, "leaves nothing"),
    ],
)  # fmt: skip
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
