"""Reshaping, padding and resizing, against PyTorch."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn
from tests.nn.peers import check_against_pytorch, draws
from tests.tools import installed_torch

LAYERS = [
    ("Identity", (3,), {"unused": True}),
    ("Flatten", (), {}),
    ("Flatten", (0, -2), {}),
    ("Unflatten", (-1, (2, -1)), {}),
    ("ZeroPad2d", (2,), {}),
    ("ZeroPad2d", ((1, -2, 0, 3),), {}),
    ("Upsample", (), {"scale_factor": (2, 3)}),
    ("Upsample", ((7, 4),), {"mode": "bilinear", "align_corners": True}),
]


@pytest.mark.parametrize(("name", "args", "options"), LAYERS)
def test_layers(device, name, args, options):
    def make(nn, F):
        return getattr(nn, name)(*args, **options)

    assert repr(make(nn, F)) == repr(make(installed_torch().nn, None))
    check_against_pytorch(make, draws(2, 3, 5, 6), compiled=False)


def test_flatten_takes_an_empty_batch_and_a_scalar():
    assert nn.Flatten()(np.ones((0, 3, 2))).shape == (0, 6)
    assert nn.Flatten(0)(np.float32(2)).shape == (1,)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_pad_takes_the_widths_that_pytorch_takes(mode):
    torch, x, checked = installed_torch(), draws(2, 4), 0
    for widths in product(range(-3, 6), repeat=2):
        if mode == "circular" and max(widths) > 4 + min(*widths, 0):
            continue  # PyTorch reads memory that it has not written
        try:
            expected = torch.nn.functional.pad(torch.tensor(x), widths, mode).numpy()
        except RuntimeError:
            if sum(widths) != -4:  # where it refuses some empty results
                with pytest.raises(ValueError, match="pad: axis 1 of shape"):
                    F.pad(x, widths, mode)
        else:
            assert_array_equal(F.pad(x, widths, mode).numpy(), expected, str(widths), strict=True)
            checked += 1
    assert checked > 30


def test_padding_and_resizing_compile(device):
    def make(nn, F):
        return lambda x: [
            F.pad(x, (1, 2, -1, 0, 0, 1), value=2.5),
            *[F.pad(x, (2, -1, 1, 2), mode) for mode in ("reflect", "replicate", "circular")],
            F.interpolate(x, (6, 5)),
            F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        ]

    check_against_pytorch(make, draws(2, 2, 3, 4))


def test_pad_and_nearest_keep_integers():
    x = np.array([[[1, 2]]], np.uint8)
    assert_array_equal(F.pad(x, (1, 0), value=7).numpy(), np.uint8([[[7, 1, 2]]]), strict=True)
    assert_array_equal(F.interpolate(x, 3).numpy(), np.uint8([[[1, 1, 2]]]), strict=True)


MODES = [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3), ("area", 1), ("area", 2)]
MODES += product(["nearest", "nearest-exact"], [1, 2, 3])


def random_resizing(rng, mode, rank):
    options = {"mode": mode}
    if rng.integers(2):
        options["size"] = rng.integers(1, 12, rank).tolist()
    else:
        options["scale_factor"] = rng.choice([0.5, 0.7, 1, 1.1, 1.5, 2, 2.1, 3], rank).tolist()
        options["recompute_scale_factor"] = [None, True][rng.integers(2)]
    if mode.endswith(("linear", "cubic")):
        options["align_corners"] = bool(rng.integers(2))
    return options, draws(2, 2, *rng.integers(2, 8, rank))


@pytest.mark.parametrize(("mode", "rank"), MODES)
def test_interpolate(mode, rank):
    torch, rng = installed_torch(), np.random.default_rng(rank)
    for _ in range(25):
        options, x = random_resizing(rng, mode, rank)
        x, factors = x.astype(np.float32), options.get("scale_factor", [])
        is_rounded = any(f % 1 and int(n * f) in (n, 2 * n) for n, f in zip(x.shape[2:], factors))
        if mode == "nearest" and is_rounded:
            continue  # PyTorch then ignores the factor, but only in small images
        expected = torch.nn.functional.interpolate(torch.tensor(x), **options).numpy()
        actual = F.interpolate(x, **options).numpy()
        assert_allclose(actual, expected, 0, 1e-5, err_msg=f"{options} {x.shape}", strict=True)
    ta.check_grads(lambda x: F.interpolate(x, **options), (x.astype(float),))


IMAGE = np.ones((2, 3, 4, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Flatten()(np.ones(3)), IndexError, "Flatten: axis 1"),
        (lambda: nn.Flatten(2, 1)(IMAGE), ValueError, "comes after end_dim"),
        (lambda: nn.Unflatten(1, (2, -1))(IMAGE), ValueError, "does not split"),
        (lambda: nn.Unflatten(1, 3), TypeError, "expected a tuple"),
        (lambda: nn.Unflatten("C", (1, 3)), NotImplementedError, "no names"),
        (lambda: nn.ZeroPad2d((1, 2, 3)), ValueError, "one integer or four"),
        (lambda: F.pad(IMAGE, 1), TypeError, "a tuple of integers"),
        (lambda: F.pad(IMAGE, (1, 1, 1)), ValueError, "got 3 widths"),
        (lambda: F.pad(IMAGE, (1, 1), "edge"), ValueError, "'replicate'"),
        (lambda: F.pad(IMAGE, (1, 1), "reflect", 2.0), ValueError, "takes no value"),
        (lambda: F.pad(IMAGE, (4, -1), "circular"), ValueError, "at most 3"),
        (lambda: F.interpolate(IMAGE), ValueError, "exactly one"),
        (lambda: F.interpolate(IMAGE, 2, mode="linear"), ValueError, "1 more"),
        (lambda: F.interpolate(IMAGE, 2, recompute_scale_factor=True), ValueError, "but got size"),
        (lambda: F.interpolate(IMAGE, scale_factor=0.2), ValueError, "at least one element"),
        (lambda: F.interpolate(IMAGE, 2, antialias=True), NotImplementedError, "antialias"),
        (lambda: F.interpolate(IMAGE[None], 2, mode="area"), NotImplementedError, "volumes"),
        (lambda: nn.Upsample(2, align_corners=True), ValueError, "takes no align_corners"),
    ],
)  # fmt: skip
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
