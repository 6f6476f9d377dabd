"""Layer, RMS, group and batch norm."""

import pytest

from tests.nn.peers import check_against_pytorch, draws

LAYERS = {
    "layer": (lambda nn, F: nn.LayerNorm(4), (2, 3, 4)),
    "rms": (lambda nn, F: nn.RMSNorm(5), (3, 5)),
    "group": (lambda nn, F: nn.GroupNorm(2, 4), (2, 4, 3)),
    "batch": (lambda nn, F: nn.BatchNorm2d(3, momentum=None), (2, 3, 2, 2)),
    "batch in eval": (lambda nn, F: nn.BatchNorm1d(3).eval(), (4, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_match_pytorch_eager_and_compiled(device, name):
    make, shape = LAYERS[name]
    check_against_pytorch(make, draws(*shape))
