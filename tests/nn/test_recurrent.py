"""Recurrent layers and their cells."""

import pytest

from tests.nn.peers import check_against_pytorch, draws

MODELS = {
    "LSTM": lambda nn, F: nn.LSTM(3, 4, num_layers=2, batch_first=True),
    "GRU": lambda nn, F: nn.GRU(3, 2, bidirectional=True),
    "RNN": lambda nn, F: nn.RNN(3, 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_layers_match_pytorch_eager_and_compiled(device, name):
    check_against_pytorch(MODELS[name], draws(3, 2, 3))
