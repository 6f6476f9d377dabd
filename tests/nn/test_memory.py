"""Training leaves nothing behind, even with the garbage collector off.

`python -m tests.nn.test_memory` takes every model through 10,000 steps.
"""

import gc
import sys
from itertools import cycle, islice

import numpy as np
import pytest

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn, optim


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(5, 8), nn.LSTM(8, 8, batch_first=True)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)

    def forward(self, x):
        return self.block(self.lstm(self.embed(x))[0]).mean(1)


def _mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))


def _cnn():
    front = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*front, nn.Linear(8, 3))


MODELS = {"mlp": (_mlp, (8,)), "cnn": (_cnn, (1, 6, 6)), "text": (Text, (3,))}


def growth(name, compiled, steps):
    """Return what `steps` steps add after a warm-up: new buffers, bytes in use, Python blocks.

    An epoch is three steps, and both readings are taken at the end of one.
    """
    make, shape = MODELS[name]
    rng, model = np.random.default_rng(0), make()
    inputs = rng.integers(5, size=(10, *shape)) * (1 if name == "text" else 0.5)
    loader = ta.data.DataLoader((inputs, np.arange(10) % 3), 4, shuffle=True)
    opt = optim.AdamW(model.parameters())
    schedule = optim.lr_scheduler.CosineAnnealingLR(opt, 100_000)

    def step(x, y):
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        schedule.step()
        return loss

    step = ta.compile(step) if compiled else step
    batches = (batch for epoch in cycle([loader]) for batch in epoch)

    def after(count):
        for x, y in islice(batches, count):
            step(x, y).item()
        stats = ta.memory.stats()
        return np.array([stats.allocations, stats.bytes_in_use, sys.getallocatedblocks()])

    gc.collect()
    gc.disable()
    try:
        # Python keeps up to 2,000 freed tuples of each length, which would pass for a slow leak.
        len([tuple(range(length)) for length in range(1, 21) for _ in range(2000)])
        before = after(150)
        return tuple((after(steps) - before).tolist())
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "compiled", "steps"),
    [("mlp", False, 10_002), ("mlp", True, 10_002), ("cnn", False, 300), ("text", False, 300)],
)
def test_memory_stays_flat(monkeypatch, name, compiled, steps):
    monkeypatch.setattr("tensorad._backend.cpu.CPU.small", 0)  # every buffer is the pool's
    allocations, held, blocks = growth(name, compiled, steps)
    assert (allocations, held) == (0, 0)
    assert blocks < 150  # fewer than one object left behind by each step


if __name__ == "__main__":
    for name in MODELS:
        for compiled in (False, True):
            print(name, "compiled" if compiled else "eager", growth(name, compiled, 10_002))
