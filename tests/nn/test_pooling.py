"""Pooling against PyTorch, over a seeded sweep of its options."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn
from tests.nn.peers import check_against_pytorch, draws
from tests.tools import installed_torch

inf, nan = np.inf, np.nan


def random_layer(rng, kind):
    """Return the name and the arguments of a layer, and an input with many ties that fits it."""
    rank = int(rng.choice([1, 2, 2]))
    sizes = rng.integers(1, 12, rank)
    if kind.startswith("Adaptive"):
        options = {"output_size": rng.integers(1, 9, rank)}
    else:
        kernel, stride, dilation = rng.integers(
            1, [[7], [5], [4 if kind == "Max" else 2]], (3, rank)
        )
        padding = rng.integers(0, kernel // 2 + 1)
        sizes += np.maximum((kernel - 1) * dilation - 2 * padding, dilation - 1)
        options = {"kernel_size": kernel, "padding": padding, "ceil_mode": bool(rng.integers(2))}
        options["stride"] = stride if rng.integers(4) else None
        if kind == "Max":
            options["dilation"] = dilation
        else:
            options["count_include_pad"] = bool(rng.integers(2))
            if rank == 2:
                options["divisor_override"] = [None, None, 5, -2][rng.integers(4)]
    if kind.endswith("Max"):
        options["return_indices"] = bool(rng.integers(2))
    options = {k: tuple(v.tolist()) if type(v) is np.ndarray else v for k, v in options.items()}
    batch = [(), (1,), (2,)][rng.integers(3)]
    return f"{kind}Pool{rank}d", options, draws(*batch, 2, *sizes).round()


@pytest.mark.parametrize("kind", ["Max", "Avg", "AdaptiveMax", "AdaptiveAvg"])
@pytest.mark.parametrize("seed", range(4))
def test_options(device, seed, kind):
    rng, torch = np.random.default_rng(seed), installed_torch()
    for _ in range(15 if device == "cpu" else 2):
        name, options, x = random_layer(rng, kind)

        def make(nn, F, name=name, options=options):
            return getattr(nn, name)(**options)

        assert repr(make(nn, F)) == repr(make(torch.nn, None))
        check_against_pytorch(make, x, compiled=False)


def test_every_kind_compiles(device):
    def make(nn, F):
        return lambda x: [
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.max_pool1d(x[0], 2, 1, dilation=2),
            F.adaptive_max_pool2d(x, (3, None)),
            F.avg_pool2d(x, (2, 3), ceil_mode=True),
            F.adaptive_avg_pool2d(x, (5, 3)),
            F.adaptive_avg_pool2d(x, 1),
        ]

    check_against_pytorch(make, draws(2, 2, 7, 8).round())


def _maxima(F, x):
    return [
        F.max_pool2d(x, 2, return_indices=True),
        F.max_pool2d(x, (3, 2), 1, 1, (2, 1), return_indices=True),
        F.adaptive_max_pool2d(x, (1, 2), return_indices=True),  # which a GPU's lanes share
    ]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_maxima_of_ties_nan_and_infinities(device, dtype, compiled):
    torch, rng = installed_torch(), np.random.default_rng(0)
    kinds = [[-inf], [-inf, -inf, -inf, 0], [0, 0, 1, inf], [nan, 0, inf, -inf, 1, 1], [nan]]
    x = np.array([rng.choice(values, (8, 9)) for values in kinds], dtype)

    def results(F, x):
        pairs = _maxima(F, x)
        sum(out.sum() * 2**n for n, (out, _) in enumerate(pairs)).backward()
        return [part.detach() for pair in pairs for part in pair] + [x.grad]

    def ours(x):
        return results(F, x.detach().requires_grad_())

    if compiled:
        ours = ta.compile(ours)
        ours(ta.zeros(x.shape, dtype))
    expected = results(torch.nn.functional, torch.tensor(x, requires_grad=True))
    with np.errstate(invalid="ignore"):
        for actual, peer in zip(ours(ta.tensor(x)), expected, strict=True):
            assert_array_equal(actual.numpy(), peer.numpy(), strict=True)
    assert not compiled or ours.stats.replays == 1


def test_tangents_follow_the_first_maximum():
    x, tangent = np.array([[[2.0, 2.0, 2.0, 1.0]]]), np.array([[[1.0, 10.0, inf, 1000.0]]])
    _, moved = ta.jvp(lambda x: F.max_pool1d(x, 2, 1), (x,), (tangent,))
    assert_array_equal(moved.numpy(), [[[1, 10, inf]]])


def test_a_sparse_hessian_follows_the_winners():
    hessian = ta.sparse_hessian(lambda x: (F.max_pool1d(x[None], 2) ** 2).sum())
    for winners in ([1.0, 0, 0, 1], [0.0, 1, 1, 0], [0.0, 1, 0, 1]):
        assert_array_equal(hessian(np.array(winners)).toarray(), 2 * np.diag(winners))


def test_a_nan_stays_within_its_windows_of_an_average(device):
    x = ta.tensor([[nan, 1, 2, 3, inf]], requires_grad=True)
    out = F.adaptive_avg_pool1d(x, 3)
    out.backward([[inf, 3, 2]])
    assert_array_equal(out.numpy(), [[nan, 2, inf]])
    assert_array_equal(x.grad.numpy(), [[inf, inf, 1, 2, 1]])


def test_an_average_does_not_overflow_float16(device):
    x = ta.full((1, 64, 64), 1000, ta.float16)
    assert_array_equal(F.adaptive_avg_pool2d(x, 1).numpy(), np.float16([[[1000]]]), strict=True)


def test_indices_of_a_large_plane():
    x = draws(7, 300, 301)  # in several chunks, with ranks beyond 16 bits
    out, indices = F.adaptive_max_pool2d(x, 1, return_indices=True)
    assert_array_equal(out.numpy().ravel(), x.max((1, 2)))
    assert_array_equal(indices.numpy().ravel(), x.reshape(7, -1).argmax(1))
    assert_allclose(F.adaptive_avg_pool2d(x, 1).numpy().ravel(), x.mean((1, 2)))


IMAGE = np.ones((2, 3, 4, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.MaxPool2d(2)(np.ones((4, 4))), ValueError, r"max_pool2d: .* \(4, 4\), exp"),
        (lambda: nn.AvgPool1d(2)(IMAGE), ValueError, r"avg_pool1d: .* \(channels, length\)"),
        (lambda: nn.AdaptiveAvgPool2d(1)(IMAGE[..., :0]), ValueError, "no side may be empty"),
        (lambda: nn.MaxPool2d((2, 5))(IMAGE), ValueError, r"smaller than the \(2, 5\)"),
        (lambda: F.max_pool2d(IMAGE, 2, 1, 1, 5), ValueError, "holds only padding"),
        (lambda: F.max_pool2d(IMAGE.astype(complex), 2), TypeError, "expected floats"),
        (lambda: nn.MaxPool2d(0), ValueError, "kernel_size is 0"),
        (lambda: nn.MaxPool1d(2, (1, 1)), ValueError, "expected one integer"),
        (lambda: nn.AvgPool2d(3, padding=2), ValueError, "at most half"),
        (lambda: nn.AvgPool2d(3, divisor_override=0), ValueError, "divisor_override is 0"),
        (lambda: nn.AvgPool2d(3, divisor_override=0.5), TypeError, "divisor_override is 0.5"),
        (lambda: nn.AdaptiveMaxPool2d((1, 2, 3)), ValueError, "or 2 of them"),
        (lambda: F.adaptive_avg_pool2d(IMAGE, (None, 0)), ValueError, "output_size is 0"),
    ],
)  # fmt: skip
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
