"""Embeddings."""

import numpy as np
import pytest

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn, optim
from tests.nn.peers import check_against_pytorch, draws

IDS = np.array([[4, 0, 4], [1, 4, 2]])


@pytest.mark.parametrize("padding", [None, -1])
def test_it_is_pytorchs(device, padding):
    check_against_pytorch(lambda nn, F: nn.Embedding(5, 4, padding), IDS, compiled=bool(padding))


@pytest.mark.parametrize("ids", [np.array(3), IDS.astype(np.int32)])
def test_any_shape_of_ids(ids):
    check_against_pytorch(lambda nn, F: F.embedding, ids, draws(5, 3), compiled=False)


def test_no_ids_give_a_zero_gradient(device):
    layer = nn.Embedding(2, 3)
    (found := layer(np.zeros((0, 4), int))).sum().backward()
    assert found.shape == (0, 4, 3) and layer.weight.grad.tolist() == [[0] * 3] * 2


def test_it_starts_standard_normal_with_a_zero_padding_row():
    layer = nn.Embedding(200, 50, padding_idx=-2)
    weight = layer.weight.numpy()
    assert repr(layer) == "Embedding(200, 50, padding_idx=198)" and weight.dtype == np.float32
    assert not weight[198].any() and weight.std() == pytest.approx(1, abs=0.03)


def test_from_pretrained_copies_and_freezes():
    table = draws(5, 2)
    layer = nn.Embedding.from_pretrained(table)
    expected, table[:] = table[IDS].tolist(), 0
    assert layer(IDS).tolist() == expected and not layer.weight.requires_grad


@pytest.mark.parametrize("bad", [5, -1, 2**40])
def test_an_id_out_of_range_raises_and_changes_nothing(device, bad):
    layer = nn.Embedding(5, 4)
    opt = optim.SGD(layer.parameters(), lr=1.0)

    @ta.compile
    def step(ids):
        opt.zero_grad()
        layer(ids).sum().backward()
        opt.step()

    for _ in range(3):
        step(ta.tensor([0, 1]))
    before = layer.weight.tolist()
    with pytest.raises(IndexError, match=f"id {bad} is out of range for 5"):
        step(ta.tensor([0, bad]))
    assert layer.weight.tolist() == before


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Embedding(3, 2, padding_idx=3), ValueError, "padding_idx is 3"),
        (lambda: nn.Embedding(3, 2, max_norm=1.0), NotImplementedError, "max_norm"),
        (lambda: nn.Embedding(3, 2, sparse=True), NotImplementedError, "sparse"),
        (lambda: nn.Embedding(3, 2)([0.0]), TypeError, "expected integers"),
        (lambda: F.embedding([0], ta.ones(3)), ValueError, "expected a matrix"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
