"""Transformer layers and stacks, against PyTorch."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
from tensorad import nn
from tensorad.nn import functional as F
from tests.compiler.support import program
from tests.nn.peers import draws
from tests.nn.sequences import LATER, arrays, check_against_pytorch, hidden
from tests.tools import installed_torch

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")

SOURCE, TARGET = arrays((5, 3, 6), (4, 3, 6))
OPTIONS = {
    "default": lambda nn, F: {},
    "norm first": lambda nn, F: {"norm_first": True, "activation": "gelu", "layer_norm_eps": 0.1},
    "no bias": lambda nn, F: {"bias": False, "activation": F.gelu},
    "function": lambda nn, F: {"activation": lambda x: x * x},
    "module": lambda nn, F: {"activation": nn.Linear(7, 7)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_encoder_layer(name, device):
    check_against_pytorch(
        lambda nn, F: nn.TransformerEncoderLayer(6, 2, 7, 0.0, **OPTIONS[name](nn, F)),
        *(TARGET, LATER, hidden(3, 4), True),
        compiled=name == "norm first",
    )


@pytest.mark.parametrize("name", ["default", "norm first", "no bias"])
def test_decoder_layer(name, device):
    check_against_pytorch(
        lambda nn, F: nn.TransformerDecoderLayer(6, 2, 7, 0.0, **OPTIONS[name](nn, F)),
        *(TARGET, SOURCE, LATER, hidden(6, 4, 5), hidden(3, 4), hidden(3, 5)),
        compiled=False,
    )


@pytest.mark.parametrize("shape", [(3, 4, 6), (4, 6)])
def test_encoder_in_evaluation(shape, device):
    def make(nn, F):
        layer = nn.TransformerEncoderLayer(6, 3, 7, batch_first=True)
        return nn.TransformerEncoder(layer, 2).eval()

    check_against_pytorch(make, draws(*shape), draws(4, 4), compiled=False)


def test_transformer_with_every_mask(device):
    masks = hidden(5, 5), LATER, hidden(4, 5), hidden(3, 5), hidden(3, 4), ~np.tri(3, 5, 1, bool)
    check_against_pytorch(
        lambda nn, F: nn.Transformer(6, 2, 2, 1, 7, 0.0), SOURCE, TARGET, *masks, compiled=False
    )


@pytest.mark.parametrize(("part", "shape"), [("src", (5, 5)), ("tgt", (4, 4)), ("memory", (4, 5))])
def test_each_causal_flag_stands_for_its_mask(part, shape):
    model = nn.Transformer(6, 2, 1, 1, 7, 0.0, dtype=ta.float64).requires_grad_(False)
    expected = model(SOURCE, TARGET, **{f"{part}_mask": ~np.tri(*shape, dtype=bool)}).numpy()
    assert_allclose(model(SOURCE, TARGET, **{f"{part}_is_causal": True}).numpy(), expected, 1e-12)
    assert not np.allclose(model(SOURCE, TARGET).numpy(), expected)


def test_repr_and_initial_weights_are_pytorchs():
    torch = installed_torch()
    ta.random.seed(0), torch.manual_seed(0)
    ours, theirs = [xp.nn.Transformer(64, 2, 2, 1, 128) for xp in (ta, torch)]
    assert repr(ours) == repr(theirs).replace("NonDynamicallyQuantizable", "")
    for (name, mine), peer in zip(ours.state_dict().items(), theirs.state_dict().values()):
        assert mine.numpy().std() == pytest.approx(peer.numpy().std(), rel=0.25), name


def test_the_layers_of_a_stack_are_copies():
    layer = nn.TransformerEncoderLayer(6, 2, 7)
    encoder = nn.TransformerEncoder(layer, 3)
    assert len({*map(id, encoder.parameters()), *map(id, layer.parameters())}) == 4 * 12
    expected = encoder.eval()(SOURCE).detach().numpy()
    for twin in (copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder))):
        assert_array_equal(twin(SOURCE).detach().numpy(), expected)


def test_a_hook_on_the_hidden_layer_runs():
    layer, seen = nn.TransformerEncoderLayer(6, 2, 7), []
    layer.linear1.register_forward_hook(lambda module, args, output: seen.append(output))
    layer(SOURCE)
    assert seen[0].min() < 0


@pytest.mark.parametrize("dtype", [ta.float16, ta.float32])
def test_the_result_has_the_layers_dtype(dtype, device):
    layer = nn.TransformerDecoderLayer(6, 2, 7, norm_first=True, dtype=dtype)
    assert layer(TARGET, SOURCE, LATER, draws(4, 5)).dtype == dtype


def test_dropout_is_the_same_compiled(device):
    layer, x = nn.TransformerEncoderLayer(6, 2, 7, 0.3, dtype=ta.float64), ta.tensor(SOURCE)
    slope, runs = ta.grad(lambda x: ta.sin(layer(x)).sum()), []
    layer.requires_grad_(False)
    for run in (slope, compiled := ta.compile(slope)):
        ta.random.seed(0)
        runs.append([run(x).numpy() for _ in range(2)])
    assert compiled.stats.replays == 1 and not np.allclose(*runs[0])
    assert_allclose(*runs, 1e-9)


def test_a_training_step_is_wholly_native(c_compiler):
    model = nn.TransformerEncoderLayer(6, 2, 7, 0.0, "gelu", norm_first=True)
    opt = ta.optim.SGD(model.parameters(), 0.1)

    def step(source, padding):
        opt.zero_grad()
        result = model(source, src_key_padding_mask=padding, is_causal=True)
        F.log_softmax(result, -1).mean().backward()
        opt.step()

    assert all(each.is_native for each in program(step, SOURCE, hidden(3, 5)).steps)


def test_transforms_agree_with_backward(device):
    layer, x = nn.TransformerEncoderLayer(6, 2, 7, 0.0, dtype=ta.float64), draws(3, 4, 6)
    params, padding = {n: p.detach() for n, p in layer.named_parameters()}, hidden(3, 4)

    def loss(params, x, padding):
        return ta.sin(ta.functional_call(layer, params, x, None, padding, True)).sum()

    each = ta.vmap(ta.grad(loss), (None, 0, 0))(params, x, padding)
    ta.sin(layer(x[1], None, padding[1], True)).sum().backward()
    for name, p in layer.named_parameters():
        assert_allclose(each[name][1].numpy(), p.grad.numpy(), 1e-9, 1e-12)
    _, slope = ta.jvp(lambda params: loss(params, x[1], padding[1]), (params,), (params,))
    assert slope.item() == pytest.approx(sum((p * p.grad).sum().item() for p in layer.parameters()))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bool"])
def test_the_subsequent_mask_is_pytorchs(dtype):
    torch = installed_torch()
    ours, theirs = [
        xp.nn.Transformer.generate_square_subsequent_mask(3, dtype=getattr(xp, dtype))
        for xp in (ta, torch)
    ]
    assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.TransformerEncoderLayer(6, 2, activation="swish"), ValueError, "is 'swish'"),
        (lambda: nn.TransformerDecoderLayer(6, 2, activation=nn.ReLU), ValueError, "such as"),
        (lambda: nn.TransformerEncoderLayer(6, 2, -1), ValueError, "dim_feedforward is -1"),
        (lambda: nn.TransformerEncoder(F.relu, 2), TypeError, "a layer to copy"),
        (lambda: nn.TransformerEncoder(nn.ReLU(), 1.5), TypeError, "num_layers is 1.5"),
        (lambda: nn.Transformer(6, 2, 1, 1, 7)(SOURCE, TARGET[:, :2]), ValueError, "batch_first"),
        (lambda: nn.Transformer.generate_square_subsequent_mask(2, dtype=int), TypeError, "int64"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
