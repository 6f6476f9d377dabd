"""A batch norm's running statistics move once for each call, whatever encloses the call."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn
from tests.nn.peers import draws

BATCHES = draws(4, 5, 3)


def new_layer(**options):
    return nn.BatchNorm1d(3, dtype=ta.float64, **options)


def assert_has_seen(buffers, batches, momenta=None):
    mean, variance = np.zeros(3), np.ones(3)
    for x, share in zip(batches, momenta or [0.1] * len(batches), strict=True):
        mean += share * (x.mean(0) - mean)
        variance += share * (x.var(0, ddof=1) - variance)
    for buffer, expected in zip(buffers, (mean, variance, len(batches)), strict=True):
        assert not buffer.requires_grad
        assert_allclose(np.asarray(buffer.to("cpu")), expected, 1e-12, 1e-15)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_compiled_step_is_recorded_once_for_each_mode(device, momentum):
    layer = new_layer(momentum=momentum)

    @ta.compile
    def step(x):
        layer.zero_grad()
        (out := layer(x)).sum().backward()
        return out

    for x in BATCHES:
        layer.train()
        step(x)
        layer.eval()
        mean, variance = layer.running_mean.numpy(), layer.running_var.numpy()
        assert_allclose(step(x).numpy(), (x - mean) / np.sqrt(variance + 1e-5))
    assert_has_seen(layer.buffers(), BATCHES, None if momentum else [1, 1 / 2, 1 / 3, 1 / 4])
    assert (step.stats.recordings, step.stats.eager_calls) == (2, 0)


def test_a_compiled_layer_follows_a_schedule_of_momenta():
    layer, momenta = new_layer(), [0.5, 0.4, 0.3, 0.2]
    compiled = ta.compile(layer, backend="replay")
    for x, layer.momentum in zip(BATCHES, momenta):
        ta.sin(compiled(x)).sum().backward()
    assert_has_seen(layer.buffers(), BATCHES, momenta)
    assert compiled.stats.eager_calls == 0


def _backward(f):
    return lambda x: ta.sin(f(ta.tensor(x, requires_grad=True))).sum().backward()


def _total(f):
    return lambda x: ta.sin(f(x)).sum()


@pytest.mark.parametrize(
    "enclosed",
    [
        _backward,
        ta.no_grad(),
        lambda f: _backward(ta.checkpoint(f)),
        lambda f: ta.compile(_backward(ta.checkpoint(f)), backend="replay"),
        lambda f: ta.compile(f, backend="replay", check=True),
        lambda f: ta.grad(_total(f)),
        lambda f: ta.hessian(_total(f)),
        lambda f: ta.jacobian(f, mode="forward"),
        lambda f: lambda x: ta.jvp(f, (x,), (x,)),
        lambda f: lambda x: ta.derivatives(f, x, 2),
        lambda f: lambda x: ta.vmap(lambda gain: gain * f(x))(ta.ones(2)),
    ],
)
def test_each_call_counts_once_and_leaves_no_derivative(enclosed):
    layer = new_layer()
    call = enclosed(layer)
    for x in BATCHES[:3]:
        call(x)
    assert_has_seen(layer.buffers(), BATCHES[:3])


def test_a_later_batch_does_not_change_an_earlier_gradient():
    layer, x = new_layer().eval(), ta.tensor(BATCHES[0], requires_grad=True)
    out = layer(x)
    layer.train()(BATCHES[1])
    out.sum().backward()
    assert_allclose(x.grad.numpy(), 1 / np.sqrt(1 + 1e-5))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda f: f(BATCHES[0, :1]), ValueError, "one value a channel"),
        (lambda f: f(BATCHES[0, :, :2]), ValueError, "to match axis 1"),
        (lambda f: ta.vmap(f)(BATCHES), RuntimeError, "under vmap each example would move"),
    ],
)
def test_a_failed_call_changes_nothing(call, error, text):
    layer = new_layer()
    with pytest.raises(error, match=text):
        call(layer)
    assert_has_seen(layer.buffers(), [])


@pytest.mark.parametrize(
    ("variance", "error"),
    [(lambda: np.ones(3), TypeError), (lambda: ta.broadcast_to(ta.ones(1), (3,)), ValueError)],
)
def test_neither_statistic_moves_unless_both_can(variance, error):
    mean = ta.zeros(3)
    with pytest.raises(error, match="batch_norm"):
        F.batch_norm(BATCHES[0], mean, variance(), training=True)
    assert not mean.any()


def test_vmap_works_where_no_statistic_is_shared():
    for layer in (new_layer().eval(), new_layer(track_running_stats=False)):
        assert_allclose(ta.vmap(layer)(BATCHES).numpy(), [layer(x).numpy() for x in BATCHES])


@pytest.mark.parametrize("momentum", [0.1, None])
def test_vmap_over_the_statistics_gives_each_example_its_own(momentum):
    layer = new_layer(momentum=momentum)

    def advanced(buffers, x):
        ta.functional_call(layer, buffers, x)
        return buffers

    stacks = {key: ta.stack([buffer] * 4) for key, buffer in layer.named_buffers()}
    stacks = ta.vmap(advanced)(stacks, BATCHES)
    for number, x in enumerate(BATCHES):
        assert_has_seen([stack[number] for stack in stacks.values()], [x], [momentum or 1])
    assert_has_seen(layer.buffers(), [])


def test_functional_call_moves_the_buffers_that_are_in_use():
    layer = new_layer()
    lent = {key: buffer.detach() for key, buffer in layer.named_buffers()}
    ta.functional_call(layer, lent, BATCHES[0])
    params = dict(layer.named_parameters())
    ta.grad(lambda params: ta.functional_call(layer, params, BATCHES[1]).sum())(params)
    assert_has_seen(lent.values(), BATCHES[:1])
    assert_has_seen(layer.buffers(), BATCHES[1:2])


def test_functional_call_refuses_to_lose_an_update_of_numpy_buffers():
    layer = new_layer()
    arrays = {key: tensor.numpy() for key, tensor in layer.state_dict().items()}
    with pytest.raises(TypeError, match="updates running_mean, running_var, num_batches_tracked"):
        ta.functional_call(layer, arrays, BATCHES[0])
    assert_has_seen(layer.buffers(), [])
    out = ta.functional_call(layer.eval(), arrays, BATCHES[0])
    assert_allclose(out.numpy(), BATCHES[0] / np.sqrt(1 + layer.eps))


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", ta.zeros(3))

    def forward(self, x):
        self.total = self.total + x
        return self.total * 2


def test_functional_call_hands_back_a_buffer_that_is_assigned_anew():
    layer = Summing()
    state = layer.state_dict()
    for x in BATCHES[0]:
        ta.functional_call(layer, state, x)
    assert_allclose(state["total"].numpy(), BATCHES[0].sum(0))
    assert not layer.total.any()


def test_tracking_can_be_paused_and_reset():
    layer = new_layer()
    layer(BATCHES[0])
    layer.track_running_stats = False
    assert_allclose(layer(BATCHES[1]).numpy().mean(0), 0, atol=1e-14)
    assert_has_seen(layer.buffers(), BATCHES[:1])
    layer.reset_running_stats()
    assert_has_seen(layer.buffers(), [])
