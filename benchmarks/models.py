"""The models, written once for tensorad and PyTorch.

Each builder returns the parts that hold parameters, by name, and the loss of a batch.
"""

from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import NamedTuple

import numpy as np
from workloads import Workload, cell_shapes, directions, features, runge_kutta


class Dialect(NamedTuple):
    """What differs between the two libraries."""

    nn: ModuleType
    put: Callable
    """Makes a tensor on the device from a NumPy array."""
    split: Callable
    """`split(x, count)` gives equal parts of the last axis."""
    burgers: Callable
    """`burgers(u, points, along_t, along_x)` gives the mean squared residual."""
    whole_lstm: bool
    """Whether `nn.LSTM` takes the place of the cell that is written out by hand."""


def build(lib: Dialect, workload: Workload):
    """Return a module that holds the workload's weights, and the loss as a function of a batch."""
    casting = lib._replace(put=lambda array: lib.put(workload.cast(array)))
    parts, loss = _BUILDERS[workload.model](casting, workload.batch, **workload.sizes)
    model = _holding(lib, **parts)
    if workload.dtype == "float64":
        model.double()
    model.load_state_dict({name: lib.put(array) for name, array in workload.weights().items()})
    return model, loss


def _holding(lib, **parts):
    module = lib.nn.Module()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def _parameter(lib, shape):
    return lib.nn.Parameter(lib.put(np.zeros(shape, np.float32)))


def _stack(nn, widths, activation):
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), activation())]
    return nn.Sequential(*layers[:-1])


def _mlp(lib, batch, widths):
    layers, F = _stack(lib.nn, widths, lib.nn.ReLU), lib.nn.functional
    return {"layers": layers}, lambda x, y: F.cross_entropy(layers(x), y)


def _cnn(lib, batch, side, channels, classes):
    nn, F, stages = lib.nn, lib.nn.functional, []
    for inputs, outputs in pairwise(channels):
        stages += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers, head = nn.Sequential(*stages), nn.Linear(features(side, channels), classes)

    def loss(x, y):
        return F.cross_entropy(head(layers(x).reshape(batch, -1)), y)

    return {"layers": layers, "head": head}, loss


def _lstm(lib, batch, steps, inputs, hidden, classes):
    F, head = lib.nn.functional, lib.nn.Linear(hidden, classes)
    if lib.whole_lstm:
        cell = lib.nn.LSTM(inputs, hidden)

        def last_state(sequence):
            _, (h, _) = cell(sequence)
            return h[0]
    else:
        shapes = cell_shapes(inputs, hidden)
        cell = _holding(lib, **{name: _parameter(lib, shape) for name, shape in shapes.items()})
        zeros = lib.put(np.zeros((batch, hidden), np.float32))

        def last_state(sequence):
            h = c = zeros
            for x in sequence:
                gates = F.linear(x, cell.weight_ih_l0, cell.bias_ih_l0)
                gates = gates + F.linear(h, cell.weight_hh_l0, cell.bias_hh_l0)
                i, f, g, o = lib.split(gates, 4)
                c = F.sigmoid(f) * c + F.sigmoid(i) * F.tanh(g)
                h = F.sigmoid(o) * F.tanh(c)
            return h

    return {"cell": cell, "head": head}, lambda x, y: F.cross_entropy(head(last_state(x)), y)


def _transformer(lib, batch, blocks, width, heads, hidden, length, vocabulary):
    nn, F = lib.nn, lib.nn.functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.mlp = _stack(nn, (width, hidden, width), nn.GELU)

        def forward(self, x):
            parts = lib.split(self.qkv(self.norm1(x)), 3)
            q, k, v = (part.reshape(batch, length, heads, -1).swapaxes(1, 2) for part in parts)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(mixed.swapaxes(1, 2).reshape(x.shape))
            return x + self.mlp(self.norm2(x))

    tokens, positions = nn.Embedding(vocabulary, width), _parameter(lib, (length, width))
    body = nn.Sequential(*[Block() for _ in range(blocks)])
    norm, head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def loss(x, y):
        logits = head(norm(body(tokens(x) + positions)))
        return F.cross_entropy(logits.reshape(-1, vocabulary), y)

    parts = {"tokens": tokens, "positions": positions, "blocks": body, "norm": norm, "head": head}
    return parts, loss


def _pinn(lib, batch, widths):
    layers = _stack(lib.nn, widths, lib.nn.Tanh)
    along_t, along_x = map(lib.put, directions(batch))
    return {"layers": layers}, lambda p: lib.burgers(layers, p, along_t, along_x)


def _ode(lib, batch, widths, steps):
    layers, F = _stack(lib.nn, widths, lib.nn.Tanh), lib.nn.functional

    def loss(y, target):
        for _ in range(steps):
            y = runge_kutta(layers, y, 1 / steps)
        return F.mse_loss(y, target)

    return {"layers": layers}, loss


_BUILDERS = {
    "mlp": _mlp,
    "cnn": _cnn,
    "lstm": _lstm,
    "transformer": _transformer,
    "pinn": _pinn,
    "ode": _ode,
}
