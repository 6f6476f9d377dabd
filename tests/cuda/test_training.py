"""The digits network on CUDA, against the same steps on the CPU."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn, optim

STEPS, BATCH = 8, 32
KERNELS_OF_A_STEP = {
    "bias_activation": 1,
    "cross_entropy": 1,
    "per_counted_row": 2,
    "cross_entropy_adjoint": 1,
    "bias_activation_adjoint": 1,
    "adam": 1,
}

eager_and_compiled = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


@pytest.fixture(scope="module")
def batches():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images = (images[: STEPS * BATCH] / 16).astype(np.float32)
    return list(zip(np.split(images, STEPS), np.split(labels[: STEPS * BATCH], STEPS)))


class Trainer:
    def __init__(self, device, compiled=False):
        ta.random.seed(0)
        with ta.device(device):
            self.model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        model, opt = self.model, optim.Adam(self.model.parameters(), lr=3e-3)

        def step(x, y):
            opt.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            opt.step()
            return loss

        self.opt, self.step = opt, ta.compile(step) if compiled else step

    def run(self, batches):
        with next(iter(self.model.parameters())).device:
            return [self.step(x, y).item() for x, y in batches]

    def state(self):
        moments = [value for state in self.opt.state.values() for value in state.values()]
        return [tensor.numpy() for tensor in (*self.model.parameters(), *moments)]


def assert_same_training(trainer, losses, batches):
    reference = Trainer("cpu")
    assert_allclose(losses, reference.run(batches), rtol=1e-5)
    for got, expected in zip(trainer.state(), reference.state(), strict=True):
        assert_allclose(got, expected, rtol=1e-4, atol=1e-5, equal_nan=False)


@eager_and_compiled
def test_digits_steps_match_the_cpu(cuda_backend, batches, compiled):
    trainer = Trainer("cuda", compiled)
    losses = trainer.run(batches)
    assert losses[-1] < losses[0] - 0.1
    assert {str(parameter.device) for parameter in trainer.model.parameters()} == {"cuda:0"}
    assert_same_training(trainer, losses, batches)


@pytest.mark.emulated
@eager_and_compiled
def test_a_step_launches_the_hand_written_kernels(emulated_cuda, batches, compiled):
    trainer = Trainer("cuda", compiled)
    trainer.run(batches[:-1])
    replays = trainer.step.stats.replays if compiled else None
    emulated_cuda.launches.clear()
    trainer.run(batches[-1:])
    assert Counter(n for n in emulated_cuda.launches if n in KERNELS_OF_A_STEP) == KERNELS_OF_A_STEP
    assert compiled or set(emulated_cuda.launches) == set(KERNELS_OF_A_STEP)
    if compiled:
        assert trainer.step.stats.replays == replays + 1


@eager_and_compiled
def test_later_steps_take_no_new_memory(cuda_backend, batches, compiled):
    trainer = Trainer("cuda", compiled)
    trainer.run(batches)
    before = ta.memory.stats("cuda")
    trainer.run(batches[:2])
    after = ta.memory.stats("cuda")
    assert after.allocations == before.allocations
    assert after.reuses > before.reuses


@eager_and_compiled
@pytest.mark.parametrize("label", [10, -1])
def test_a_label_out_of_range_changes_nothing(cuda_backend, batches, compiled, label):
    trainer = Trainer("cuda", compiled)
    losses = trainer.run(batches[:3])
    before = trainer.state()
    x, y = batches[3]
    with pytest.raises(IndexError, match=f"label {label} is out of range for 10 classes"):
        trainer.run([(x, np.where(np.arange(BATCH) == 5, label, y))])
    for got, expected in zip(trainer.state(), before, strict=True):
        assert_array_equal(got, expected)
    assert_same_training(trainer, losses + trainer.run(batches[3:4]), batches[:4])


@eager_and_compiled
def test_a_module_moves_under_a_live_optimizer(cuda_backend, batches, compiled):
    trainer, losses = Trainer("cpu", compiled), []
    for device, part in [("cpu", batches[:2]), ("cuda:0", batches[2:6]), ("cpu", batches[6:])]:
        trainer.model.to(device)
        losses += trainer.run(part)
        for parameter, state in trainer.opt.state.items():
            assert {str(t.device) for t in (parameter, parameter.grad, *state.values())} == {device}
    assert_same_training(trainer, losses, batches)


@pytest.mark.emulated
@eager_and_compiled
def test_training_on_the_second_device(emulated_cuda, batches, compiled):
    trainer = Trainer("cuda:1", compiled)
    assert_same_training(trainer, trainer.run(batches[:4]), batches[:4])
    assert ta.memory.stats("cuda:0").peak_bytes == 0
