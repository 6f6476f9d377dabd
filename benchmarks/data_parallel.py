"""Times a compiled training step on single-threaded ranks, beside one rank on the joined batch.

    mpiexec -n 2 python benchmarks/data_parallel.py

They take turns in one job, and the figures are medians. The other ranks sleep while rank 0 works
alone. A timing counts only if the first losses agree.
"""

import copy
import statistics
import time

import numpy as np

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import distributed, nn, optim

TURNS, STEPS = 15, 20


def mlp():
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(nn.Flatten(), *layers)


def cnn():
    pairs = [(1, 16), (16, 32)]
    blocks = [(nn.Conv2d(*pair, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for pair in pairs]
    return nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def trainer(model, x, y):
    opt = optim.Adam(model.parameters())
    x, y = ta.tensor(x), ta.tensor(y)

    @ta.compile
    def step():
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        return loss

    return step


def seconds(step, threads, takes_part):
    ta.set_num_threads(threads)
    distributed.barrier()
    start = time.perf_counter()
    for _ in range(STEPS * takes_part):
        step()
    return (time.perf_counter() - start) / STEPS


def measure(build, batch):
    rank, ranks, rng = distributed.rank(), distributed.world_size(), np.random.default_rng(0)
    x, y = rng.normal(size=(batch, 1, 28, 28)).astype(np.float32), rng.integers(10, size=batch)
    parallel = distributed.DistributedDataParallel(build())
    alone = trainer(copy.deepcopy(parallel.module), x, y)
    together = trainer(parallel, x[rank::ranks], y[rank::ranks])
    for _ in range(3):
        found, expected = distributed.all_reduce(together(), "mean"), alone()
        np.testing.assert_allclose(found.item(), expected.item(), rtol=1e-3)
    ways = [(alone, 1, rank == 0), (together, 1, True), (alone, ranks, rank == 0)]
    turns = [[seconds(*way) for way in ways] for _ in range(TURNS)]
    one, several, threaded = map(statistics.median, zip(*turns))
    if rank == 0:
        print(
            f"{build.__name__}, batch {batch}: one rank {1e3 * one:.3g} ms, {ranks} ranks "
            f"{1e3 * several:.3g} ms ({one / several:.2f}x), one rank with {ranks} threads "
            f"{1e3 * threaded:.3g} ms ({one / threaded:.2f}x)",
            flush=True,
        )


if __name__ == "__main__":
    distributed.init()
    ta.random.seed(0)
    for case in [(mlp, 128), (mlp, 1024), (cnn, 128), (cnn, 512)]:
        measure(*case)
