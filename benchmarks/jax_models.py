"""The models in JAX: each is `loss(params, *batch, **sizes)`, with its loops as `lax.scan`."""

from functools import partial

import jax
import jax.numpy as jnp
from workloads import Workload, burgers_loss, directions, runge_kutta

_TABLES = ("tokens.weight", "positions")


def build(workload: Workload):
    """Return the weights, with their outputs last as XLA prefers, and the loss."""
    params = {
        name: array if name in _TABLES else _outputs_last(array)
        for name, array in workload.weights().items()
    }
    return params, partial(_LOSSES[workload.model], **workload.sizes)


def _outputs_last(array):
    return (array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T).copy()


def _linear(params, name, x):
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def _norm(params, name, x):
    return jax.nn.standardize(x, epsilon=1e-5) * params[f"{name}.weight"] + params[f"{name}.bias"]


def _stack(params, widths, activation, x):
    x = _linear(params, "layers.0", x)
    for number in range(1, len(widths) - 1):
        x = _linear(params, f"layers.{2 * number}", activation(x))
    return x


def _cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def _mlp(params, x, y, widths):
    return _cross_entropy(_stack(params, widths, jax.nn.relu, x), y)


def _cnn(params, x, y, side, channels, classes):
    x, layouts = x.transpose(0, 2, 3, 1), ("NHWC", "HWIO", "NHWC")
    for number, count in enumerate(channels[1:]):
        weight, bias = (params[f"layers.{3 * number}.{key}"] for key in ("weight", "bias"))
        x = jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=layouts)
        side //= 2
        x = jax.nn.relu(x + bias)[:, : 2 * side, : 2 * side]
        x = x.reshape(-1, side, 2, side, 2, count).max((2, 4))
    return _cross_entropy(_linear(params, "head", x.transpose(0, 3, 1, 2).reshape(len(x), -1)), y)


def _lstm(params, sequence, y, steps, inputs, hidden, classes):
    def cell(state, x):
        h, c = state
        gates = x @ params["cell.weight_ih_l0"] + params["cell.bias_ih_l0"]
        gates += h @ params["cell.weight_hh_l0"] + params["cell.bias_hh_l0"]
        i, f, g, o = jnp.split(gates, 4, axis=-1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    zeros = jnp.zeros((len(y), hidden), sequence.dtype)
    (h, _), _ = jax.lax.scan(cell, (zeros, zeros), sequence)
    return _cross_entropy(_linear(params, "head", h), y)


def _transformer(params, tokens, y, blocks, width, heads, hidden, length, vocabulary):
    x = params["tokens.weight"][tokens] + params["positions"]
    for block in (f"blocks.{number}" for number in range(blocks)):
        qkv = _linear(params, f"{block}.qkv", _norm(params, f"{block}.norm1", x))
        q, k, v = (part.reshape(len(x), length, heads, -1) for part in jnp.split(qkv, 3, axis=-1))
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += _linear(params, f"{block}.out", mixed.reshape(x.shape))
        inner = _linear(params, f"{block}.mlp.0", _norm(params, f"{block}.norm2", x))
        x += _linear(params, f"{block}.mlp.2", jax.nn.gelu(inner, approximate=False))
    logits = _linear(params, "head", _norm(params, "norm", x))
    return _cross_entropy(logits.reshape(-1, vocabulary), y)


def _pinn(params, points, widths):
    u = partial(_stack, params, widths, jnp.tanh)
    return burgers_loss(jax.jvp, u, points, *directions(len(points), points.dtype))


def _ode(params, y, target, widths, steps):
    field = partial(_stack, params, widths, jnp.tanh)
    y, _ = jax.lax.scan(lambda y, _: (runge_kutta(field, y, 1 / steps), None), y, length=steps)
    return ((y - target) ** 2).mean()


_LOSSES = {
    "mlp": _mlp,
    "cnn": _cnn,
    "lstm": _lstm,
    "transformer": _transformer,
    "pinn": _pinn,
    "ode": _ode,
}
