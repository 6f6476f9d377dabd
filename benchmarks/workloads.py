"""The workloads: their sizes, and the numbers that every engine starts from.

A workload is one Adam step of a model, and reading the loss. Weights have PyTorch's names and
layouts.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from math import pi, prod

import numpy as np

RATE = 1e-3
VISCOSITY = 0.01 / pi  # of Burgers' equation


@dataclass(frozen=True)
class Workload:
    model: str
    """A key of `RECIPES`."""
    batch: int
    sizes: dict
    """The keyword arguments of the recipe, and of the model in each framework."""
    dtype: str = "float32"

    def times(self, factor: int) -> "Workload":
        """Return the same workload on a batch that is `factor` times as large."""
        return replace(self, batch=self.batch * factor)

    def longer(self, factor: int) -> "Workload":
        """Return the same workload with a loop that is `factor` times as long."""
        return replace(self, sizes=self.sizes | {"steps": self.sizes["steps"] * factor})

    def cast(self, array: np.ndarray) -> np.ndarray:
        """Return a floating array in the workload's dtype, and any other as it is."""
        return array.astype(self.dtype, copy=False) if array.dtype.kind == "f" else array

    def weights(self) -> dict[str, np.ndarray]:
        """Return the initial parameters, by name."""
        weights, _ = RECIPES[self.model](np.random.default_rng(0), self.batch, **self.sizes)
        return {name: self.cast(array) for name, array in weights.items()}

    def batches(self, count: int = 16) -> list[tuple[np.ndarray, ...]]:
        """Return the arguments that the steps cycle through."""
        _, draw = RECIPES[self.model](np.random.default_rng(1), self.batch, **self.sizes)
        return [tuple(map(self.cast, draw())) for _ in range(count)]


# A recipe returns the weights, and a function that draws a batch.


def _uniform(rng, bound, shape):
    return rng.uniform(-bound, bound, shape).astype(np.float32)


def _normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def _layer(rng, name, outputs, *inputs):
    bound = prod(inputs) ** -0.5
    shapes = {"weight": (outputs, *inputs), "bias": (outputs,)}
    return {f"{name}.{key}": _uniform(rng, bound, shape) for key, shape in shapes.items()}


def _stack(rng, widths):
    """Return the weights of the Sequential `layers`, which has an activation between any two."""
    weights = {}
    for number, (inputs, outputs) in enumerate(pairwise(widths)):
        weights |= _layer(rng, f"layers.{2 * number}", outputs, inputs)
    return weights


def _norm(name, width):
    ones = np.ones(width, np.float32)
    return {f"{name}.weight": ones, f"{name}.bias": np.zeros_like(ones)}


def _mlp(rng, batch, widths):
    def draw():
        return _normal(rng, batch, widths[0]), rng.integers(widths[-1], size=batch)

    return _stack(rng, widths), draw


def _cnn(rng, batch, side, channels, classes):
    def draw():
        return _normal(rng, batch, channels[0], side, side), rng.integers(classes, size=batch)

    weights = {}
    for number, (inputs, outputs) in enumerate(pairwise(channels)):
        weights |= _layer(rng, f"layers.{3 * number}", outputs, inputs, 3, 3)
    return weights | _layer(rng, "head", classes, features(side, channels)), draw


def features(side, channels):
    """Return how many numbers are left of an image after each convolution and its pooling."""
    return channels[-1] * (side >> (len(channels) - 1)) ** 2


def _lstm(rng, batch, steps, inputs, hidden, classes):
    def draw():
        return _normal(rng, steps, batch, inputs), rng.integers(classes, size=batch)

    shapes = cell_shapes(inputs, hidden)
    cell = {f"cell.{name}": _uniform(rng, hidden**-0.5, shape) for name, shape in shapes.items()}
    return cell | _layer(rng, "head", classes, hidden), draw


def cell_shapes(inputs, hidden):
    """Return the parameters of `nn.LSTM`. Adam moves both of its biases, so every cell has two."""
    shapes = {"weight_ih": (inputs,), "weight_hh": (hidden,), "bias_ih": (), "bias_hh": ()}
    return {f"{name}_l0": (4 * hidden, *shape) for name, shape in shapes.items()}


def _transformer(rng, batch, blocks, width, heads, hidden, length, vocabulary):
    def draw():
        tokens = rng.integers(vocabulary, size=(batch, length + 1))
        return tokens[:, :-1].copy(), tokens[:, 1:].flatten()

    weights = {
        "tokens.weight": _normal(rng, vocabulary, width),
        "positions": _normal(rng, length, width),
    }
    for block in (f"blocks.{number}" for number in range(blocks)):
        weights |= _norm(f"{block}.norm1", width) | _norm(f"{block}.norm2", width)
        weights |= _layer(rng, f"{block}.qkv", 3 * width, width)
        weights |= _layer(rng, f"{block}.out", width, width)
        weights |= _layer(rng, f"{block}.mlp.0", hidden, width)
        weights |= _layer(rng, f"{block}.mlp.2", width, hidden)
    return weights | _norm("norm", width) | _layer(rng, "head", vocabulary, width), draw


def _pinn(rng, batch, widths):
    return _stack(rng, widths), lambda: (_uniform(rng, 1, (batch, 2)),)  # each point is (t, x)


def _ode(rng, batch, widths, steps):
    def draw():
        return _normal(rng, batch, widths[0]), _normal(rng, batch, widths[0])

    return _stack(rng, widths), draw


def runge_kutta(field, y, dt):
    """Take one classical step. Operators are all that it needs, so it serves every framework."""
    k1 = field(y)
    k2 = field(y + dt / 2 * k1)
    k3 = field(y + dt / 2 * k2)
    k4 = field(y + dt * k3)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def burgers_loss(jvp, u, points, along_t, along_x):
    """Return the mean squared residual of Burgers' equation, by the `jvp` of any framework."""
    _, u_t = jvp(u, (points,), (along_t,))
    (value, u_x), (_, u_xx) = jvp(lambda p: jvp(u, (p,), (along_x,)), (points,), (along_x,))
    return ((u_t + value * u_x - VISCOSITY * u_xx) ** 2).mean()


def directions(batch, dtype=np.float32):
    """Return `along_t` and `along_x`."""
    return [np.tile(row, (batch, 1)) for row in np.eye(2, dtype=dtype)]


RECIPES = {
    "mlp": _mlp,
    "cnn": _cnn,
    "lstm": _lstm,
    "transformer": _transformer,
    "pinn": _pinn,
    "ode": _ode,
}

WORKLOADS = {
    "mlp-small": Workload("mlp", 32, {"widths": (64, 128, 10)}),
    "mlp": Workload("mlp", 128, {"widths": (784, 256, 128, 10)}),
    "cnn": Workload("cnn", 64, {"side": 28, "channels": (1, 16, 32), "classes": 10}),
    "lstm": Workload("lstm", 16, {"steps": 50, "inputs": 32, "hidden": 64, "classes": 10}),
    "transformer": Workload(
        "transformer",
        16,
        {"blocks": 2, "width": 64, "heads": 4, "hidden": 256, "length": 64, "vocabulary": 96},
    ),
    "pinn": Workload("pinn", 2048, {"widths": (2, 32, 32, 32, 32, 1)}),
    "ode": Workload("ode", 16, {"widths": (2, 32, 2), "steps": 100}),
}

# Other widths and depths, most of which fill no vector. A gain that these lack is not general.
SECOND_SIZES = {
    "mlp-small": Workload("mlp", 27, {"widths": (45, 75, 51, 7)}),
    "mlp": Workload("mlp", 100, {"widths": (601, 333, 150, 77, 13)}),
    "cnn": Workload("cnn", 45, {"side": 30, "channels": (3, 11, 21, 27), "classes": 7}),
    "lstm": Workload("lstm", 11, {"steps": 37, "inputs": 21, "hidden": 75, "classes": 7}),
    "transformer": Workload(
        "transformer",
        11,
        {"blocks": 3, "width": 54, "heads": 3, "hidden": 199, "length": 45, "vocabulary": 83},
    ),
    "pinn": Workload("pinn", 1501, {"widths": (2, 45, 45, 27, 1)}),
    "ode": Workload("ode", 11, {"widths": (3, 21, 19, 3), "steps": 70}),
}

SIZES = {"first": WORKLOADS, "second": SECOND_SIZES}
