"""The losses, against PyTorch's and on input where a plain formula would fail."""

import inspect
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn
from tensorad.nn._functions import classification, losses
from tensorad.nn._layers import losses as layers
from tests.nn.peers import check_against_pytorch, draws
from tests.tools import installed_torch

inf, nan = np.inf, np.nan
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
WEIGHTS = np.array([0.5, 2.0, 1.25])
X, Y = draws(4, 3), draws(4, 3, seed=1)
P, Q = 1 / (1 + np.exp(X)), 1 / (1 + np.exp(Y))
LABELS = np.array([2, -100, 0, 2])


def module(name, **options):
    """Return what builds that loss in either library, with arrays as its tensors."""

    def make(nn, F):
        tensor = (ta if nn is ta.nn else installed_torch()).tensor
        return getattr(nn, name)(
            **{key: tensor(v) if isinstance(v, np.ndarray) else v for key, v in options.items()}
        )

    return make


def check(name, *arrays, **options):
    check_against_pytorch(module(name, **options), *arrays, compiled=False)


@every_reduction
@pytest.mark.parametrize("weight", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(("shape", "ignored"), [((3,), -100), ((7, 3), -100), ((2, 3, 2, 4), 1)])
def test_class_losses(shape, ignored, weight, reduction, device):
    logits, options = draws(*shape), {"weight": weight, "reduction": reduction}
    labels = np.array(draws(*shape, seed=1).argmax(int(len(shape) > 1)))
    labels.reshape(-1)[1::3] = ignored
    check("NLLLoss", logits, labels, ignore_index=ignored, **options)
    for options["label_smoothing"] in (0.0, 0.25):
        check("CrossEntropyLoss", logits, labels, ignore_index=ignored, **options)
        check("CrossEntropyLoss", logits, abs(draws(*shape, seed=2)), **options)


# A module's name and options, and its input and target.
LOSSES = [
    ("MSELoss", {}, X, Y),
    ("L1Loss", {}, X, Y),
    ("HuberLoss", {"delta": 0.5}, X, Y),
    ("SmoothL1Loss", {"beta": 0.5}, X, Y),
    ("SmoothL1Loss", {"beta": 0.0}, X, Y),
    ("BCELoss", {"weight": WEIGHTS}, P, Q),
    ("BCEWithLogitsLoss", {}, X, Q),
    ("BCEWithLogitsLoss", {"weight": P[:, :1], "pos_weight": WEIGHTS}, X, Q),
    ("KLDivLoss", {}, X, Q),
    ("KLDivLoss", {"log_target": True}, X, Y),
    ("CrossEntropyLoss", {}, X, LABELS),
    ("CrossEntropyLoss", {"weight": WEIGHTS, "label_smoothing": 1.0}, X, LABELS),
    ("CrossEntropyLoss", {}, X, Q),
    ("NLLLoss", {"weight": WEIGHTS}, X, LABELS),
]
every_loss = pytest.mark.parametrize(
    ("name", "options", "x", "y"), LOSSES, ids=[f"{r[0]}-{n}" for n, r in enumerate(LOSSES)]
)
without_pytorchs_advice = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")


@without_pytorchs_advice
@every_loss
def test_two_orders_are_pytorchs(name, options, x, y, device):
    for reduction in ["mean", "sum", "none"] + ["batchmean"] * (name == "KLDivLoss"):

        def make(nn, F, reduction=reduction):
            loss = module(name, reduction=reduction, **options)(nn, F)
            if name != "BCELoss":
                return loss
            return lambda p, q: loss(p, q.detach())  # PyTorch has no mixed second derivative

        check_against_pytorch(make, x, y, compiled=False)


def pytorchs(name, options, x, y):
    torch = installed_torch()
    x, y = [torch.tensor(a.astype(float) if a.dtype.kind == "f" else a) for a in (x, y)]
    loss = module(name, **options)(torch.nn, None)(x.requires_grad_(), y)
    return loss.item(), torch.autograd.grad(loss, x)[0].numpy()


@without_pytorchs_advice
@every_loss
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_loss_has_the_dtype_of_its_input(name, options, x, y, dtype):
    x, eps = x.astype(dtype), np.finfo(dtype).eps
    results = ta.value_and_grad(module(name, **options)(nn, F))(x, y)
    for actual, expected in zip(results, pytorchs(name, options, x, y)):
        assert actual.dtype == dtype
        assert_allclose(actual.numpy(), expected, 4 * eps, eps)


@without_pytorchs_advice
def test_all_replay(device):
    modules = [module(name, **options)(nn, F) for name, options, *_ in LOSSES]
    step = ta.compile(lambda pairs: [ta.value_and_grad(f)(*p) for f, p in zip(modules, pairs)])
    step([(x[::-1].copy(), abs(y) % 3) for *_, x, y in LOSSES])  # with no label ignored
    for row, results in zip(LOSSES, step([(x.copy(), y.copy()) for *_, x, y in LOSSES])):
        for actual, expected in zip(results, pytorchs(*row)):
            assert_allclose(actual.numpy(), expected, 1e-12, 1e-15, err_msg=row[0])
    assert step.stats.replays == 1


def test_float16_sums_do_not_overflow():
    x = np.full((3000, 2), 50, np.float16)
    assert F.mse_loss(x, 0 * x).item() == 2500
    x[:, 1] = 0
    assert F.cross_entropy(x, np.ones(3000, int)).item() == 50


LABELLED = [
    F.cross_entropy,
    F.nll_loss,
    lambda x, y: F.cross_entropy(x, y, reduction="sum"),
    lambda x, y: F.cross_entropy(x, y, WEIGHTS),
    lambda x, y: F.cross_entropy(x, y, WEIGHTS, label_smoothing=0.5),
]
every_labelled_loss = pytest.mark.parametrize("loss", LABELLED, ids=range(len(LABELLED)))


@every_labelled_loss
def test_an_ignored_row_adds_nothing_whatever_it_holds(loss, device):
    x = np.concatenate([X, [[nan, 0, 0], [inf, 0, 0], [-inf] * 3]])
    labels = np.append(LABELS, [-100] * 3)

    def orders(x, labels):
        slope = ta.grad(loss)
        curve = ta.grad(lambda x: (slope(x, labels) ** 2).sum())(x)
        with np.errstate(invalid="ignore"):
            tangent = ta.jvp(lambda x: loss(x, labels), (x,), (x,))[1]
        return loss(x, labels), tangent, slope(x, labels), curve

    expected = [value.numpy() for value in orders(X[[0, 2, 3]], LABELS[[0, 2, 3]])]
    replayed = ta.compile(orders, "replay")
    replayed(np.zeros_like(x), 0 * labels)
    for results in (orders(x, labels), replayed(x, labels)):
        for actual, value in zip(results, expected):
            if actual.ndim:
                assert_array_equal(actual.numpy()[labels < 0], 0)
            assert_allclose(actual.numpy()[labels >= 0] if actual.ndim else actual.numpy(), value)


@every_labelled_loss
@pytest.mark.parametrize("rows", [0, 4])
def test_the_mean_of_no_counted_row_is_nan_with_no_gradient(loss, rows, device):
    with warnings.catch_warnings(action="error"):
        value, slope = ta.value_and_grad(loss)(X[:rows], np.full(rows, -100))
    assert_array_equal(value.numpy(), 0 if loss is LABELLED[2] else nan)
    assert_array_equal(slope.numpy(), 0 * X[:rows], strict=True)


def test_the_mean_of_very_many_rows(monkeypatch):
    monkeypatch.setattr(classification, "MOST_AVERAGED", 3)
    check("CrossEntropyLoss", X, LABELS)


@pytest.mark.parametrize(
    ("loss", "good", "bad", "error", "message"),
    [
        (LABELLED[3], LABELS, [0, 1, 2**40, 0], IndexError, f"label {2**40} is out of range"),
        (F.nll_loss, LABELS, [0, -100, -1, 0], IndexError, "nll_loss: label -1 is out of range"),
        (F.binary_cross_entropy, Q, Q + 1, ValueError, "expected probabilities from 0 to 1"),
    ],
    ids=["weighted", "nll", "binary"],
)
def test_a_bad_target_stops_a_replay_before_it_changes_state(
    loss, good, bad, error, message, device
):
    x = ta.tensor(P, requires_grad=True)

    @ta.compile
    def step(target):
        (slope,) = ta.autograd.grad(loss(x, target), [x])
        with ta.no_grad():
            x[...] -= 0.01 * slope

    step(good), step(good)
    before = x.numpy()
    with pytest.raises(error, match=message):
        step(np.array(bad))
    assert_array_equal(x.numpy(), before)
    assert step.stats.replays >= 1


def test_gradients_for_each_example_with_ignored_labels():
    slopes = ta.vmap(ta.grad(lambda x, y: F.cross_entropy(x, y, WEIGHTS, reduction="sum")))(
        X, LABELS
    )
    expected = pytorchs("CrossEntropyLoss", {"weight": WEIGHTS, "reduction": "sum"}, X, LABELS)[1]
    assert_allclose(slopes.numpy(), expected, 1e-12)


def test_logits_of_binary_cross_entropy_at_zero_and_in_the_tails():
    x, y = np.array([0, 0, -inf, inf, -800, 800, -40]), np.array([0, 0.5, 0, 1, 1, 0, 0])
    value, slope, curve = ta.derivatives(
        lambda x: F.binary_cross_entropy_with_logits(x, y, reduction="none"), x, 2
    )
    assert_allclose(value.numpy(), [np.log(2), np.log(2), 0, 0, 800, 800, np.exp(-40)])
    assert_allclose(slope.numpy(), [0.5, 0, 0, 0, -1, 1, np.exp(-40)])
    assert_allclose(curve.numpy(), [0.25, 0.25, 0, 0, 0, 0, np.exp(-40)])


@without_pytorchs_advice
@pytest.mark.parametrize(
    ("name", "x", "y"),
    [
        ("BCELoss", [0, 0, 1, 1, 1e-60], [0, 1, 0, 1, 0.5]),
        ("L1Loss", [0, 1, inf], [0, 2, 0]),
        ("HuberLoss", [0, 1, -1, -inf], [0, 0, 0, 0]),
        ("KLDivLoss", [-1, -2], [0, 1]),
    ],
)
def test_edges_are_pytorchs(name, x, y):
    x, y = np.array(x, float), np.array(y, float)
    for actual, expected in zip(
        ta.value_and_grad(getattr(nn, name)())(x, y), pytorchs(name, {}, x, y)
    ):
        assert_allclose(actual.numpy(), expected, 1e-12)


def test_a_class_of_probability_zero_may_be_masked():
    logs, target = np.array([[0, -inf]]), np.array([[1.0, 0]])
    assert F.cross_entropy(logs, target).item() == F.kl_div(logs, target).item() == 0
    assert F.kl_div(logs, logs, log_target=True).item() == 0


@every_reduction
@pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "huber_loss"])
def test_weights_of_elements(name, reduction):
    def make(nn, F):
        return lambda x, y, weight: getattr(F, name)(x, y, reduction=reduction, weight=weight)

    check_against_pytorch(make, X, Y, P, compiled=False)


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss])
def test_shapes_that_broadcast_warn_at_the_users_line(loss):
    with pytest.warns(UserWarning, match=r"\(4, 1\) and target of shape \(4,\)") as caught:
        assert loss(X[:, :1], Y[:, 0], reduction="none").shape == (4, 4)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(("other", "dim"), [(Y, 1), (Y, 0), (Y[0], -1), (Y[:, :1] + P[:, :1], 1)])
def test_cosine_similarity(other, dim, device):
    check("CosineSimilarity", X, other, dim=dim)


def test_cosine_similarity_to_a_zero_vector():
    value, slope = ta.value_and_grad(F.cosine_similarity)(np.zeros(2), [3.0, 4.0], dim=0)
    assert_allclose([value.item(), *slope.tolist()], [0, 0.6e8, 0.8e8])


def test_one_hot(device):
    labels = np.array([[2, 0], [1, 2]], np.uint8)
    for count, classes in [(-1, 3), (5, 5)]:
        expected = np.eye(classes, dtype=np.int64)[labels]
        assert_array_equal(F.one_hot(labels, count).numpy(), expected, strict=True)


def test_weights_are_buffers():
    loss = nn.BCEWithLogitsLoss(WEIGHTS, pos_weight=WEIGHTS).to(ta.float32)
    assert [(key, t.dtype) for key, t in loss.state_dict().items()] == [
        ("weight", np.float32),
        ("pos_weight", np.float32),
    ]
    assert list(loss.parameters()) == list(nn.NLLLoss().state_dict()) == []


def test_arguments_are_pytorchs():
    torch = installed_torch()

    def defaults(f):
        return [(name, p.default) for name, p in inspect.signature(f).parameters.items()]

    for name in layers.__all__:
        assert defaults(getattr(nn, name)) == defaults(getattr(torch.nn, name))
    for name in losses.__all__:
        if inspect.isfunction(theirs := getattr(torch.nn.functional, name)):
            assert defaults(getattr(F, name)) == defaults(theirs)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.MSELoss(False), NotImplementedError, "MSELoss: size_average="),
        (lambda: nn.L1Loss(reduction="batchmean"), ValueError, "L1Loss: reduction"),
        (lambda: F.mse_loss(LABELS, LABELS), TypeError, "mse_loss: got int64 input"),
        (lambda: F.mse_loss(X, X.T), ValueError, "mse_loss: shapes .* do not broadcast"),
        (lambda: F.l1_loss(X[0], Y[0], weight=P), ValueError, "weight has shape"),
        (lambda: F.huber_loss(X, Y, delta=0), ValueError, "delta is 0"),
        (lambda: F.smooth_l1_loss(X, Y, beta=-1), ValueError, "beta is -1"),
        (lambda: F.binary_cross_entropy(X, Q), ValueError, "with_logits"),
        (lambda: F.binary_cross_entropy(P, Q[0]), ValueError, "same shape"),
        (lambda: nn.BCEWithLogitsLoss(pos_weight=P)(X[0], Q[0]), ValueError, "pos_weight has"),
        (lambda: F.nll_loss(X, Q), TypeError, "integer labels"),
        (lambda: F.nll_loss(X[:, :0], LABELS), ValueError, "at least one class"),
        (lambda: F.one_hot([0, 3], 3), IndexError, "one_hot: label 3"),
        (lambda: F.one_hot([-1]), IndexError, "one_hot: label -1"),
        (lambda: F.one_hot([0.0]), TypeError, "integer labels"),
        (lambda: F.one_hot(LABELS[:0]), ValueError, "num_classes"),
        (lambda: F.cosine_similarity(X, Y, eps=-1), ValueError, "eps is -1"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
