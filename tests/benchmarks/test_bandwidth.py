"""The bandwidth table, on the stand-in beside PyTorch on the CPU. No time here means anything."""

import sys

import numpy as np
import pytest
from gpu import bandwidth
from gpu.entries import ENTRIES

import tensorad as ta
from tensorad._ops.fused.softmax import softmax
from tests.benchmarks import pretence
from tests.cuda.emulator import kernel_names
from tests.test_product import ROOT

pytestmark = pytest.mark.usefixtures("peer")
SIZE = 1 << 15


@pytest.fixture
def pretended(emulated_cuda, monkeypatch):
    pretence.complete(sys.modules["cupy"])
    for name, count in {"WARM_UPS": 0, "REPEATS": 1, "COPIES_AHEAD": 1}.items():
        monkeypatch.setattr(bandwidth, name, count)
    with ta.device("cuda"):
        yield emulated_cuda


@pytest.mark.emulated
def test_the_entries_pass_their_checks_and_launch_every_kernel(pretended):
    larger = {"layer_norm": 3 * SIZE, "batch_norm": 5 * SIZE}  # which are then reduced in stages
    launched = set()
    for name in ENTRIES:
        passes = bandwidth.Trial(name, larger.get(name, SIZE), "cpu").calls.values()
        launched.update(kernel for calls in passes for call in calls for kernel in call.kernels)
    sources = "".join(path.read_text() for path in (ROOT / "kernels/cuda").glob("*.cu"))
    assert launched == set(kernel_names(sources))


@pytest.mark.emulated
@pytest.mark.parametrize("peers_device", ["cpu", None])
def test_a_row_counts_each_byte_once_and_the_composite_launches_no_kernel(pretended, peers_device):
    trial = bandwidth.Trial("softmax", SIZE, peers_device)
    pretended.launches.clear()
    forward, adjoint = trial.measure()["rows"]
    assert (forward["bytes"], adjoint["bytes"]) == (2 * 4 * SIZE, 3 * 4 * SIZE)
    assert pretended.launches == ["softmax", "softmax_adjoint"]
    assert forward["composite_seconds"] > 0
    assert (forward["pytorch_seconds"] is None) == (peers_device is None)


@pytest.mark.emulated
@pytest.mark.parametrize(("peers_device", "judge"), [("cpu", "PyTorch"), (None, "its definition")])
def test_a_kernel_with_one_wrong_element_is_not_timed(pretended, monkeypatch, peers_device, judge):
    launch = softmax._cuda

    def spoilt(backend, out, *operands, **params):
        launch(backend, out, *operands, **params)
        out[-1, -1] = 0.5

    monkeypatch.setattr(softmax, "_cuda", spoilt)
    with pytest.raises(AssertionError, match=f"against {judge}"):
        bandwidth.Trial("softmax", SIZE, peers_device)


@pytest.mark.parametrize("order", [2, np.inf])
@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ([1, np.nan], [1, 2]),
        ([1, np.nan], [1, np.nan]),
        ([1, 2], [1, np.inf]),
        ([1, 2.01], [1, 2]),
        ([[1, 2]], [1, 2]),
    ],
)
def test_the_comparison_refuses(result, expected, order):
    with pytest.raises(AssertionError, match="result 0 is"):
        bandwidth.require_close("", [np.array(result)], [np.array(expected)], order)
