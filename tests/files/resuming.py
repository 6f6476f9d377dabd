"""A run that can stop after any step. As a program, it finishes the checkpoints in a folder."""

import itertools
import sys
from pathlib import Path

import numpy as np

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn, optim

EPOCHS = 3
PARTS = ("model", "optimizer", "schedule", "loader", "random")


class Run:
    def __init__(self, seed, is_compiled):
        rng = np.random.default_rng(0)
        data = rng.normal(size=(44, 6)), rng.integers(3, size=44)  # three batches, the last short
        ta.random.seed(seed)
        model = nn.Sequential(
            nn.Linear(6, 20), nn.BatchNorm1d(20), nn.Tanh(), nn.Dropout(0.3), nn.Linear(20, 3)
        )
        opt = optim.AdamW(model.parameters(), lr=0.01)
        schedule = optim.lr_scheduler.OneCycleLR(opt, 0.05, total_steps=3 * EPOCHS)
        self.loader = ta.data.DataLoader(data, batch_size=16, shuffle=True)
        self.parts = dict(zip(PARTS, (model, opt, schedule, self.loader)))
        self.epoch, self.losses = 0, []

        def step(x, y):
            opt.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            opt.step()
            schedule.step()
            return loss

        self.step = ta.compile(step) if is_compiled else step

    def state(self):
        states = {name: part.state_dict() for name, part in self.parts.items()}
        return states | {"random": ta.random.get_state(), "at": (self.epoch, self.losses)}

    def restore(self, state, order):
        self.epoch, self.losses = state["at"]
        for name in order:
            load = ta.random.set_state if name == "random" else self.parts[name].load_state_dict
            load(state[name])

    def stops(self):
        """Train, and yield before each epoch and after each step."""
        while self.epoch < EPOCHS:
            yield
            for batch in self.loader:
                self.losses.append(self.step(*batch).item())
                yield
            self.epoch += 1


def finish(path, order, is_compiled):
    run = Run(seed=1, is_compiled=is_compiled)
    run.restore(ta.load(path), order)
    list(run.stops())
    ta.save(run.state(), path)


if __name__ == "__main__":
    orders = itertools.islice(itertools.permutations(PARTS), 0, None, 13)
    for path, order in zip(sorted(Path(sys.argv[1]).iterdir()), itertools.cycle(orders)):
        finish(path, order, sys.argv[2] == "True")
