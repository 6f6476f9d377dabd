"""`linear`, and `cross_entropy` against its closed form."""

import weakref

import numpy as np
import pytest

import tensorad as ta
import tensorad.nn.functional as F
from tests.tools import installed_torch

RNG = np.random.default_rng(0)
LOGITS, LABELS = RNG.normal(size=(4, 3)), np.array([2, 0, 1, 2])


def softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize(
    "logits",
    [LOGITS, LOGITS + 1e4, np.where(np.eye(3)[(LABELS + 1) % 3], -np.inf, LOGITS)],
    ids=["plain", "large", "masked"],
)
def test_cross_entropy_to_second_order(logits, device):
    p, direction = softmax(logits), np.arange(12.0).reshape(4, 3) ** 2
    value, slope = ta.value_and_grad(F.cross_entropy)(logits, LABELS)
    curve = ta.grad(lambda x: (ta.grad(F.cross_entropy)(x, LABELS) * direction).sum())(logits)
    expected = p * (direction - (p * direction).sum(1, keepdims=True)) / 4
    np.testing.assert_allclose(value.item(), -np.log(p[range(4), LABELS]).mean(), 1e-12)
    np.testing.assert_allclose(slope.numpy(), (p - np.eye(3)[LABELS]) / 4, 1e-12)
    np.testing.assert_allclose(curve.numpy(), expected, 1e-12, 1e-13)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(3,), (5, 3), (2, 3, 4), (2, 3, 1, 2), (6000, 3)])
def test_cross_entropy_is_pytorchs(shape, reduction):
    torch, rng = installed_torch(), np.random.default_rng(1)
    logits = rng.normal(size=shape)
    labels = rng.integers(0, 3, (shape[0], *shape[2:]) if len(shape) > 1 else ())
    ours, theirs = ta.tensor(logits, requires_grad=True), torch.tensor(logits, requires_grad=True)
    loss = ta.nn.CrossEntropyLoss(reduction=reduction)(ours, labels.astype(np.uint8))
    expected = torch.nn.functional.cross_entropy(theirs, torch.tensor(labels), reduction=reduction)
    for result in (loss, expected):
        (result**2).sum().backward()
    np.testing.assert_allclose(loss.numpy(), expected.detach().numpy(), 1e-12, strict=True)
    np.testing.assert_allclose(ours.grad.numpy(), theirs.grad.numpy(), 1e-11)


def test_cross_entropy_of_an_impossible_label_is_infinite(device):
    value, slope = ta.value_and_grad(F.cross_entropy)(np.array([[0, -np.inf]]), [1])
    assert (value.item(), slope.tolist()) == (np.inf, [[1, -1]])


def test_cross_entropy_of_no_examples(device):
    value, slope = ta.value_and_grad(F.cross_entropy)(
        np.ones((0, 3)), np.ones(0, int), reduction="sum"
    )
    assert (value.item(), slope.shape) == (0, (0, 3))


@pytest.mark.parametrize(
    ("labels", "options", "error", "message"),
    [
        ([0, 1, 2, 3], {}, IndexError, "label 3 is out of range for 3 classes"),
        ([0, -1, 2, 0], {}, IndexError, "label -1"),
        ([0, 1], {}, ValueError, r"labels of shape \(4,\)"),
        (LABELS[:, None], {}, ValueError, r"\(4, 1\)"),
        (LABELS * 1.0, {}, TypeError, "integer labels"),
        (softmax(LOGITS), {"ignore_index": 0}, ValueError, "ignore_index needs labels"),
        (LABELS, {"reduction": "avg"}, ValueError, "reduction"),
        ([0, -100, 2, 0], {"ignore_index": 2}, IndexError, r"label -100 .* ignore_index \(2\)"),
        (LABELS, {"weight": np.ones(4)}, ValueError, "each of the 3 classes"),
        (LABELS, {"ignore_index": 0.5}, TypeError, "ignore_index is 0.5"),
        (LABELS, {"label_smoothing": 1.1}, ValueError, "label_smoothing is 1.1"),
        (LABELS, {"size_average": True}, NotImplementedError, "reduction="),
        (LABELS, {"reduce": False}, NotImplementedError, "reduction="),
    ],
)
def test_cross_entropy_refuses(labels, options, error, message, device):
    with pytest.raises(error, match=message):
        F.cross_entropy(LOGITS, labels, **options)


def test_linear_casts_to_its_weight_and_names_shapes_that_do_not_fit(device):
    weight = ta.ones((2, 3), ta.float32)
    assert F.linear(LOGITS, weight).dtype == np.float32
    assert ta.grad(lambda x: F.linear(x, weight).sum())(LOGITS).dtype == np.float64
    with pytest.raises(ValueError, match=r"\(3, 4\) does not fit a weight of shape \(2, 3\)"):
        F.linear(LOGITS.T, weight)


def test_linear_does_not_keep_its_output():
    y = F.linear(LOGITS, ta.ones((2, 3)).requires_grad_(), ta.ones(2))
    output = weakref.ref(y._value())
    total = y.sum()
    del y
    assert total.requires_grad and output() is None
