"""Scaled dot-product attention and `MultiheadAttention`, against PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
from tensorad import nn
from tensorad._core.mode import switch
from tensorad._ops.fused import attention
from tensorad.nn import functional as F
from tests.nn.peers import draws
from tests.nn.sequences import LATER, arrays, check_against_pytorch, hidden
from tests.ops.test_completeness import Census
from tests.tools import installed_torch

attend = F.scaled_dot_product_attention


def ops_of(function, *args, **kwargs):
    with switch(readers=(census := Census(),)):
        function(*args, **kwargs)
    return set(census.kinds)


HEADS = [(2, 3, 4, 6), (2, 3, 5, 6), (2, 3, 5, 2)]
BLIND_ROW = np.arange(4)[:, None] != 2
FUNCTION_CASES = {
    "plain": (HEADS, None, {}),
    "matrices": ([(4, 3), (5, 3), (5, 3)], None, {"scale": -0.7}),
    "broadcast": ([(3, 1, 1, 4, 2), (2, 1, 5, 2), (2, 5, 3)], None, {}),
    "causal, more keys": (HEADS, None, {"is_causal": True}),
    "causal, more queries": ([(2, 7, 4), (2, 3, 4), (2, 3, 4)], None, {"is_causal": True}),
    "bool mask": (HEADS, ~hidden(4, 5), {}),
    "padding": (HEADS, ~hidden(2, 1, 1, 5), {}),
    "learned bias": (HEADS, draws(3, 4, 5), {}),
    "learned bias of keys": (HEADS, draws(5), {}),
    "a query sees nothing": (HEADS, BLIND_ROW, {}),
    "nothing, by floats": (HEADS, np.where(BLIND_ROW, draws(4, 5), -np.inf), {}),
    "groups": ([(2, 6, 4, 3), (2, 2, 5, 3), (2, 3, 5, 3)], ~hidden(6, 4, 5), {"enable_gqa": True}),
    "one group": ([(4, 2, 3), (1, 5, 3), (1, 5, 3)], None, {"enable_gqa": True}),
    "all dropped": (HEADS, None, {"dropout_p": 1.0}),
    "no examples": ([(0, 4, 2), (0, 5, 2), (0, 5, 2)], None, {"is_causal": True}),
    "no keys": ([(2, 4, 2), (2, 0, 2), (2, 0, 3)], None, {}),
    "long": ([(3, 2), (attention.LONGEST + 1, 2), (attention.LONGEST + 1, 1)], None, {}),
    "wide": ([(3, attention.WIDEST + 1)] * 3, None, {"is_causal": True}),
}


@pytest.mark.parametrize("name", FUNCTION_CASES)
def test_function_against_pytorch(name, device):
    shapes, mask, options = FUNCTION_CASES[name]
    check_against_pytorch(
        lambda nn, F: lambda *operands: F.scaled_dot_product_attention(*operands, **options),
        *arrays(*shapes),
        mask,
        compiled=name in ("causal, more keys", "a query sees nothing", "learned bias"),
    )


@pytest.mark.parametrize(("dtype", "size", "tolerance"), [("f4", 1, 1e-5), ("f2", 200, 2e-3)])
def test_narrow_floats(dtype, size, tolerance, device):
    """Products of features of 200 overflow float16."""
    torch, (q, k, v) = installed_torch(), arrays(*[(2, 40, 16)] * 3)
    operands = [x.astype(dtype) for x in (size * q, size * k, v)]

    def run(xp):
        inputs = [xp.tensor(x, requires_grad=True) for x in operands]
        result = xp.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        (result * result).sum().backward()
        return [result.detach(), *[x.grad for x in inputs]]

    for ours, theirs in zip(run(ta), run(torch)):
        assert_allclose(ours.numpy(), theirs.numpy(), tolerance, 5 * tolerance, strict=True)


def test_a_mask_and_causality_both_apply(device):
    operands, mask = arrays(*HEADS), ~hidden(4, 5)
    expected = attend(*operands, mask & np.tri(4, 5, dtype=bool))
    assert_allclose(attend(*operands, mask, is_causal=True).numpy(), expected.numpy(), 1e-12)


def test_a_row_masked_by_a_huge_finite_number_takes_the_mean(device):
    q, k, v = [ta.tensor(x, ta.float32, requires_grad=True) for x in arrays((1, 2), *[(4, 2)] * 2)]
    attend(q, k, v, np.full(4, np.finfo(np.float32).min)).sum().backward()
    assert_array_equal(v.grad.numpy(), 0.25)


def test_a_tensor_scale_has_a_gradient(device):
    q, k, v = map(ta.tensor, arrays(*HEADS))
    slope = ta.grad(lambda s: attend(q, k, v, scale=s).sum())(0.5)
    above, below = [attend(q, k, v, scale=0.5 + step).sum().item() for step in (1e-6, -1e-6)]
    assert slope.item() == pytest.approx((above - below) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("varied", [(0,), (1,), (2,), (3,), (0, 1, 2, 3)])
def test_a_forward_jacobian_agrees_with_differences(varied, device):
    """Unlike `jvp`, it runs the fused ops' own forward rules."""
    operands = arrays(*HEADS, (4, 5))

    def moved(t):
        moving = [x + t * np.cos(x) if n in varied else x for n, x in enumerate(operands)]
        return F.log_softmax(attend(*map(ta.asarray, moving), is_causal=True), 1)

    expected = (moved(1e-6).numpy() - moved(-1e-6).numpy()) / 2e-6
    assert_allclose(ta.jacobian(moved, mode="forward")(ta.zeros(())).numpy(), expected, 1e-6, 1e-8)


def test_dropout_acts_on_the_weights(device):
    ta.random.seed(0)
    weights = attend(np.zeros((50, 1)), np.zeros((20, 1)), np.eye(20), dropout_p=0.75).numpy()
    assert_allclose(np.unique(weights), [0, 4 / 20])
    assert (weights == 0).mean() == pytest.approx(0.75, abs=0.05)


def test_short_sequences_on_cuda_take_one_kernel(device):
    short, long = ta.ones((attention.LONGEST, 1)), ta.ones((attention.LONGEST + 1, 1))
    assert (ops_of(attend, short[:2], short, short) >= {"attention"}) == (device != "cpu")
    assert ops_of(attend, short[:2], long, long) >= {"matmul", "masked_softmax"}


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ([(4,), (5, 4), (5, 4)], {}, ValueError, r"shapes \(4,\), \(5, 4\)"),
        ([(3, 4), (5, 3), (5, 4)], {}, ValueError, r"expected \(\.\.\., L, E\)"),
        ([(3, 4), (5, 4), (6, 4)], {}, ValueError, r"expected \(\.\.\., L, E\)"),
        ([(3, 4)] * 3, {"enable_gqa": True}, ValueError, "heads, L, E"),
        ([(4, 3, 4), (2, 5, 4), (2, 5, 4)], {}, ValueError, "do not broadcast.*enable_gqa"),
        ([(4, 3, 4), (3, 5, 4), (3, 5, 4)], {"enable_gqa": True}, ValueError, "a multiple"),
        (HEADS, {"attn_mask": np.ones((5, 4))}, ValueError, r"attn_mask has shape \(5, 4\)"),
        (HEADS, {"attn_mask": np.ones((2, 1, 1, 4, 5))}, ValueError, "does not broadcast"),
        (HEADS, {"attn_mask": np.ones((4, 5), int)}, TypeError, "expected bool or floats"),
        (HEADS, {"scale": np.ones(6)}, TypeError, "expected one number"),
        (HEADS, {"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
    ],
)
def test_bad_input_to_the_function(shapes, options, error, message):
    with pytest.raises(error, match=f"scaled_dot_product_attention: .*{message}"):
        attend(*arrays(*shapes), **options)


def layer_with(options, which, keywords):
    """Return a maker of the layer, called on the inputs that `which` numbers, then on masks."""

    def make(nn, F):
        class Called(nn.MultiheadAttention):
            def forward(self, padding, mask, *inputs):
                chosen = [inputs[number] for number in which]
                return super().forward(*chosen, padding, attn_mask=mask, **keywords)

        return Called(6, 2, **options)

    return make


SELF, CROSS, APART = (0, 0, 0), (0, 1, 1), (0, 1, 2)
QUERIES, KEYS = (4, 3, 6), (5, 3, 6)
EXTRA = {"add_bias_kv": True, "add_zero_attn": True}
LAYER_CASES = {
    "self": ({}, SELF, [QUERIES], None, None),
    "batch first": ({"batch_first": True}, SELF, [(3, 4, 6)], hidden(3, 4), LATER),
    "cross": ({}, CROSS, [QUERIES, KEYS], hidden(3, 5), hidden(6, 4, 5)),
    "apart": ({"bias": False}, APART, [QUERIES, KEYS, KEYS], draws(3, 5), draws(4, 5)),
    "keys are queries": ({}, (0, 0, 1), [QUERIES, QUERIES], None, draws(6, 4, 4)),
    "other widths": ({"kdim": 2, "vdim": 7}, APART, [QUERIES, (5, 3, 2), (5, 3, 7)], None, None),
    "one other width": ({"kdim": 2, "vdim": 2}, CROSS, [QUERIES, (5, 3, 2)], hidden(3, 5), None),
    "extra keys": (EXTRA, CROSS, [QUERIES, KEYS], hidden(3, 5), hidden(4, 5)),
    "learned key": ({"add_bias_kv": True, "bias": False}, SELF, [QUERIES], None, None),
    "zero key": ({"add_zero_attn": True, "batch_first": True}, SELF, [(3, 4, 6)], None, LATER),
    "unbatched": ({}, CROSS, [(4, 6), (5, 6)], hidden(5), hidden(2, 4, 5)),
    "unbatched, batch first": ({"batch_first": True, **EXTRA}, SELF, [(4, 6)], None, LATER),
}


@pytest.mark.parametrize(
    "keywords", [{}, {"need_weights": False}, {"average_attn_weights": False}], ids=str
)
@pytest.mark.parametrize("name", LAYER_CASES)
def test_layer_against_pytorch(name, keywords, device):
    options, which, shapes, *masks = LAYER_CASES[name]
    make, compiled = layer_with(options, which, keywords), name == "extra keys" and not keywords
    check_against_pytorch(make, *masks, *arrays(*shapes), compiled=compiled)


@pytest.mark.parametrize("options", [{}, EXTRA], ids=["plain", "extra keys"])
def test_is_causal_needs_no_mask(options, device):
    layer, x = nn.MultiheadAttention(6, 2, dtype=ta.float64, **options), draws(*QUERIES)
    expected = layer(x, x, x, attn_mask=LATER)
    for mask in (None, LATER):
        for found, value in zip(layer(x, x, x, attn_mask=mask, is_causal=True), expected):
            assert_allclose(found.detach().numpy(), value.detach().numpy(), 1e-12)


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_sequence_of_only_padding_gives_the_output_bias(need_weights, device):
    layer, x = nn.MultiheadAttention(6, 2), draws(*QUERIES)
    nn.init.constant_(layer.out_proj.bias, 2.0)
    result, _ = layer(x, x, x, np.array([[False], [True], [False]]).repeat(4, 1), need_weights)
    assert_array_equal(result.detach().numpy()[:, 1], np.full((4, 6), 2, np.float32), strict=True)
    result.sum().backward()
    assert all(np.isfinite(p.grad.numpy()).all() for p in layer.parameters())


def test_the_layer_drops_weights_only_in_training():
    layer, x = nn.MultiheadAttention(6, 1, dropout=0.5), np.ones((16, 6))
    assert_allclose(np.unique(layer(x, x, x)[1].detach().numpy().round(5)), [0, 2 / 16])
    assert_allclose(layer.eval()(x, x, x)[1].detach().numpy(), 1 / 16, 1e-5)


@pytest.mark.parametrize(("which", "products"), [(SELF, 1), (CROSS, 2), (APART, 3)])
def test_each_distinct_input_is_projected_by_one_product(which, products, monkeypatch):
    calls, inputs = [], arrays(QUERIES, KEYS, KEYS)
    monkeypatch.setattr(nn._layers.attention, "linear", lambda *a: calls.append(a) or F.linear(*a))
    nn.MultiheadAttention(6, 2)(*[inputs[number] for number in which])
    assert len(calls) == products


@pytest.mark.parametrize("options", [{"add_bias_kv": True}, {"kdim": 100, "vdim": 400}], ids=str)
def test_initial_weights_are_spread_as_pytorchs(options):
    torch = installed_torch()
    ta.random.seed(0), torch.manual_seed(0)
    ours, theirs = [xp.nn.MultiheadAttention(400, 4, **options).state_dict() for xp in (ta, torch)]
    for name, peer in theirs.items():
        assert ours[name].numpy().std() == pytest.approx(peer.numpy().std(), rel=0.15), name


@pytest.mark.parametrize(
    ("shapes", "masks", "message"),
    [
        ([(4, 3, 5), KEYS, KEYS], {}, r"expects \(L, N, 6\), \(S, N, 6\)"),
        ([QUERIES, (5, 1, 6), (5, 1, 6)], {}, "batch_first=False"),
        ([QUERIES, KEYS, QUERIES], {}, "expects"),
        ([QUERIES, (5, 6), (5, 6)], {}, "all three without the batch axis"),
        ([(6,)] * 3, {}, "expects"),
        ([QUERIES, KEYS, KEYS], {"attn_mask": hidden(3, 4, 5)}, r"\(4, 5\) or \(6, 4, 5\)"),
        ([QUERIES, KEYS, KEYS], {"key_padding_mask": hidden(5, 3)}, r"expected \(3, 5\)"),
    ],
)
def test_bad_input_to_the_layer(shapes, masks, message):
    with pytest.raises(ValueError, match=f"MultiheadAttention: .*{message}"):
        nn.MultiheadAttention(6, 2)(*arrays(*shapes), **masks)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((6, 4), "a multiple of num_heads"), ((6, 0), "num_heads is 0"), ((6, 2, -0.1), "dropout")],
)
def test_bad_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        nn.MultiheadAttention(*arguments)
