"""Recurrent layers and their cells."""

from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
from tensorad import nn
from tests.nn.peers import check_against_pytorch, draws
from tests.tools import installed_torch

# The shape of the input, and then of each part of a given state.
COMPILED = {
    "LSTM(3, 4, num_layers=2, batch_first=True)": [(2, 3, 3)],
    "GRU(3, 2, bidirectional=True)": [(3, 2, 3), (2, 2, 2)],
    "LSTMCell(3, 4)": [(2, 3), (2, 4), (2, 4)],
}
OPTIONS = {
    "RNN(3, 2)": [(3, 2, 3)],
    "RNN(3, 4, 2, 'relu', False, True, 0.0, True)": [(2, 3, 3), (4, 2, 4)],
    "RNN(2, 3, 2, dropout=0.5).eval()": [(3, 2), (2, 3)],
    "LSTM(2, 3, 2, bidirectional=True)": [(3, 2, 2), (4, 2, 3), (4, 2, 3)],
    "LSTM(2, 3, 2, proj_size=2, bidirectional=True)": [(3, 1, 2), (4, 1, 2), (4, 1, 3)],
    "LSTM(2, 3, bias=False, proj_size=1)": [(2, 2)],
    "LSTM(2, 1, bias=False, batch_first=True)": [(4, 2), (1, 1), (1, 1)],
    "LSTM(2, 3, 2, dropout=1.0)": [(1, 2, 2)],
    "GRU(2, 3, 2, False, True)": [(2, 3, 2), (2, 2, 3)],
    "GRU(2, 3, 2, dropout=1.0, bidirectional=True)": [(2, 2)],
    "RNNCell(3, 2)": [(2, 3)],
    "RNNCell(3, 4, False, 'relu')": [(3,), (4,)],
    "LSTMCell(3, 2, bias=False)": [(3,)],
    "GRUCell(3, 2)": [(2, 3), (2, 2)],
    "GRUCell(3, 2, False)": [(3,)],
}
SHAPES = COMPILED | OPTIONS
KINDS = pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])


def made(text, library=nn):
    return eval(text, dict(vars(library)))


def calling(text, select=lambda result: result):
    """Return the `make` of a module that takes the parts of its state one by one."""

    def make(nn, F):
        class Calling(nn.Module):
            def forward(self, x, *state):
                return select(self.inner(x, state[0] if len(state) == 1 else state or None))

        module = Calling()
        module.inner = made(text, nn)
        return module

    return make


def drawn(shapes):
    return [draws(*shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("text", SHAPES)
def test_layers_match_pytorch(device, text):
    check_against_pytorch(calling(text), *drawn(SHAPES[text]), compiled=text in COMPILED)


@pytest.mark.parametrize(
    ("text", "select"),
    [
        ("LSTM(3, 4)", lambda result: result[0][1]),
        ("LSTM(3, 4)", lambda result: result[1][0]),
        ("LSTM(3, 4)", lambda result: result[1][1]),
        ("LSTMCell(3, 4)", lambda result: result[0]),
        ("LSTMCell(3, 4)", lambda result: result[1]),
    ],
)
def test_an_lstm_of_which_one_result_is_used(device, text, select):
    shapes = [(3, 3), *[(3 if "Cell" in text else 1, 4)] * 2]
    check_against_pytorch(calling(text, select), *drawn(shapes), compiled=False)


@pytest.mark.parametrize("text", SHAPES)
def test_a_new_layer_is_pytorchs(text):
    ours, theirs = made(text), made(text, installed_torch().nn)
    assert repr(ours) == repr(theirs)
    specs = [[(k, v.shape, v.itemsize) for k, v in m.state_dict().items()] for m in (ours, theirs)]
    assert specs[0] == specs[1]
    if "Cell" not in text:
        ours.flatten_parameters()
        assert [id(p) for each in ours.all_weights for p in each] == [*map(id, ours.parameters())]


def test_parameters_start_uniform_within_the_bound():
    ta.random.seed(0)
    for parameter in nn.LSTM(9, 100, proj_size=5).parameters():
        assert -0.1 <= parameter.min() < -0.09 and 0.09 < parameter.max() <= 0.1


@pytest.mark.parametrize("text", ["RNN(5, 8)", "LSTM(5, 8)", "GRU(5, 8)"])
def test_float32_matches_pytorch_over_a_long_saturated_sequence(device, text):
    torch, x = installed_torch(), draws(30, 2, 5) * np.logspace(-2, 3, 30)[:, None, None]
    torch.manual_seed(0)
    ours, theirs = made(text), made(text, torch.nn).double()
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    outputs = [ours(x)[0], theirs(torch.tensor(x))[0]]
    for output in outputs:
        output[:20].sum().backward()
    assert outputs[0].dtype == ta.float32
    assert_allclose(outputs[0].numpy(), outputs[1].detach().numpy(), 0, 1e-4)
    for actual, expected in zip(ours.parameters(), theirs.parameters()):
        assert_allclose(actual.grad.numpy(), expected.grad, 0, 2e-5 * abs(expected.grad).max())


@KINDS
def test_every_mode_of_differentiation_agrees(kind):
    layer, x = kind(2, 2, bidirectional=True, dtype=ta.float64), draws(3, 1, 2)

    def run(x, weight):
        return ta.functional_call(layer, {"weight_hh_l0": weight}, x)[0]

    args = x, layer.weight_hh_l0.detach()
    ta.check_grads(run, args)
    found = [ta.jacobian(run, (0, 1), mode=mode)(*args) for mode in ("forward", "reverse")]
    for forward, reverse in zip(*found):
        assert_allclose(forward.numpy(), reverse.numpy(), 1e-12, 1e-14)
    gradient, xs = ta.grad(lambda x: ta.checkpoint(layer)(x)[0].sum()), draws(2, 3, 1, 2)
    assert_allclose(ta.vmap(gradient)(xs).numpy(), [gradient(x).numpy() for x in xs], 1e-12)


def test_a_compiled_layer_gives_gradients_outside_its_call():
    layer, found = nn.LSTM(2, 3, dtype=ta.float64), []
    compiled = ta.compile(layer, backend="replay")
    for run in (layer, compiled, compiled):
        output, (_, cell) = run(draws(3, 2, 2))
        found.append(ta.autograd.grad(ta.sin(output * cell).sum(), [layer.weight_hh_l0])[0].numpy())
    assert_allclose(found[1:], found[:1] * 2, 1e-12)
    assert compiled.stats.replays == 1


@KINDS
def test_a_masked_sequence_of_nan_spoils_no_other(device, kind):
    layer, x = kind(2, 3), draws(3, 2, 2)
    gradient = ta.grad(lambda x: layer(x)[0][:, 0].sum())
    expected = gradient(x).numpy()
    x[:, 1] = np.nan
    assert_allclose(gradient(x).numpy(), expected, 1e-5)


@KINDS
def test_an_empty_batch_and_float16(device, kind):
    layer = kind(2, 3, num_layers=2)
    output, _ = layer(np.ones((4, 0, 2)))
    output.sum().backward()
    assert output.shape == (4, 0, 3) and not layer.weight_hh_l0.grad.any()
    expected, half = layer(draws(3, 2))[0], layer.to(ta.float16)(draws(3, 2))[0]
    half.sum().backward()
    assert half.dtype == layer.weight_hh_l0.grad.dtype == ta.float16
    assert_allclose(half.numpy(), expected.numpy(), 0, 5e-3)


def test_results_share_no_memory_with_each_other():
    with ta.no_grad():
        output, (hidden, _) = nn.LSTM(2, 3)(draws(1, 2, 2))
        before = hidden.numpy()
        output[...] = 7
    assert_array_equal(hidden.numpy(), before)


def test_dropout_acts_between_layers_and_afresh_on_replay():
    layer, x = nn.RNN(1, 50, 2, "relu", False, dropout=0.5), ta.ones((1, 1))
    layer.weight_ih_l0.data, layer.weight_ih_l1.data = np.ones((50, 1)), np.eye(50)
    compiled = ta.compile(layer, backend="replay")
    outputs = [compiled(x)[0].tolist()[0] for _ in range(3)]
    assert all(set(output) == {0, 2} for output in outputs) and outputs[1] != outputs[2]
    assert_array_equal(compiled(x)[1][0].numpy(), 1)
    assert_array_equal(layer.eval()(x)[0].numpy(), 1)


@KINDS
def test_work_is_linear_in_the_steps(kind):
    layer = kind(2, 3)
    gradient = ta.grad(lambda x: layer(x)[0].sum())

    def written(steps):
        tape = ta.record(gradient, ta.ones((steps, 16, 2))).optimize()
        parts = [n.inputs[1] if n.op.name in ("put_view", "add_view") else n for n in tape]
        return sum(np.prod(part.shape) for part in parts)

    assert written(40) < 2.1 * written(20)


@KINDS
def test_a_longer_sequence_needs_no_more_kernels(kind):
    layer = kind(2, 3)

    @ta.compile
    def step(x):
        return ta.autograd.grad(layer(x)[0].sum(), list(layer.parameters()))

    short, long = [
        step.source(ta.ones((n, 2, 2))).count("ta_operand(row, arrays, 0)") for n in (40, 80)
    ]
    assert 0 < long <= short + 2 < 40


Packed = namedtuple("Packed", ["data", "batch_sizes"])
X, H = np.ones((4, 2, 3)), np.ones((1, 2, 5))


def _with_a_misshapen_bias():
    layer = nn.LSTM(3, 5)
    layer.bias_hh_l0 = nn.Parameter(ta.zeros(1))
    layer(X)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: nn.RNN(3, 5, nonlinearity="gelu"), ValueError, "RNN: nonlinearity is 'gelu'"),
        (lambda: nn.GRU(3, 0), ValueError, "hidden_size is 0"),
        (lambda: nn.GRU(3, 5, 0), ValueError, "num_layers is 0"),
        (lambda: nn.GRU(3, 5, 2, dropout=1.5), ValueError, "expected a probability"),
        (lambda: nn.GRU(3, 5, 2, 0.5), TypeError, "bias is 0.5"),
        (lambda: nn.LSTM(3, 5, proj_size=5), ValueError, "below hidden_size"),
        (lambda: nn.LSTM(2, 5)(X), ValueError, r"\(4, 2, 3\), expected \(steps, batch, 2\)"),
        (lambda: nn.LSTM(3, 5)(X[0, 0]), ValueError, "LSTM: got an input of shape"),
        (lambda: nn.LSTM(3, 5)(X[:0]), ValueError, "has no steps"),
        (lambda: nn.LSTM(3, 5)(X, H), TypeError, "must be a pair"),
        (lambda: nn.LSTM(3, 5)(X, (H, None)), TypeError, "must be a pair"),
        (lambda: nn.LSTM(3, 5)(X, (H, H[:, :1])), ValueError, r"cell state.*\(1, 2, 5\)"),
        (lambda: nn.GRU(3, 5, batch_first=True)(X, H), ValueError, r"expected \(1, 4, 5\)"),
        (lambda: nn.GRU(3, 5)(X[:, 0], H[:, :1]), ValueError, r"expected \(1, 5\)"),
        (lambda: nn.GRU(3, 5)(Packed(X[0], [2])), NotImplementedError, "PackedSequence"),
        (lambda: nn.RNN(3, 5)(X + 0j), TypeError, "expected floats"),
        (lambda: nn.GRUCell(3, 5)(X), ValueError, r"expected \(batch, 3\)"),
        (lambda: nn.RNNCell(3, 5)(X[0], H[0, 0]), ValueError, "hidden state has shape"),
        (_with_a_misshapen_bias, ValueError, r"bias_hh_l0 has shape \(1,\), expected \(20,\)"),
    ],
)
def test_bad_input_is_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_dropout_with_one_layer_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="does nothing with num_layers=1") as caught:
        nn.LSTM(2, 3, dropout=0.5)
    assert caught[0].filename == __file__
