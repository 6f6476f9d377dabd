"""The workloads, and the numbers that every engine starts from."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

RATE = 1e-3


@dataclass(frozen=True)
class Mlp:
    """One Adam step of a ReLU network with cross-entropy, in float32, and reading the loss."""

    widths: tuple[int, ...]
    batch: int

    def weights(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each layer's weight, as (outputs, inputs), and bias."""
        rng = np.random.default_rng(0)
        return [
            tuple((rng.uniform(-1, 1, s) / n**0.5).astype(np.float32) for s in [(m, n), (m,)])
            for n, m in pairwise(self.widths)
        ]

    def batches(self, count: int = 16) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the inputs and labels that the steps cycle through."""
        rng = np.random.default_rng(1)
        inputs = rng.standard_normal((count, self.batch, self.widths[0]), np.float32)
        return list(zip(inputs, rng.integers(self.widths[-1], size=(count, self.batch))))


WORKLOADS = {
    "mlp-small": Mlp((64, 128, 10), batch=32),
    "mlp": Mlp((784, 256, 128, 10), batch=128),
}
