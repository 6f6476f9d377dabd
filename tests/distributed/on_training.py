"""Checks that two ranks train as one process does on the joined batch."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn, optim
from tensorad.distributed import DistributedDataParallel, all_reduce, rank
from tests.distributed.on_collectives import gathered

RANK = rank()
X, Y = np.random.default_rng(0).normal(size=(16, 3)), np.arange(16) % 4


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4)).to(dtype=ta.float64)


def flat(tensors):
    return np.concatenate([tensor.numpy().ravel() for tensor in tensors])


def assert_same_training(parallel, alone):
    assert_array_equal(*gathered(flat(parallel.parameters())))
    assert_allclose(flat(parallel.parameters()), flat(alone.parameters()), rtol=1e-9)


def train(model, loader, wrap):
    opt = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)  # Adam would hide a wrong factor

    @wrap
    def step(x, y):
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        opt.step()

    for _ in range(2):
        for x, y in loader:
            step(x, y)
    return step


def trains_as_one(wrap, **options):
    before = flat((model := network()).parameters())
    parallel = DistributedDataParallel(model, **options)
    assert_array_equal(flat(model.parameters()), gathered(before)[0])
    alone = copy.deepcopy(model)
    step = train(parallel, ta.data.DataLoader((X, Y), 4, shard=True), wrap)
    train(alone, ta.data.DataLoader((X, Y), 8), lambda f: f)
    assert_same_training(parallel, alone)
    return step


def check_eager_steps():
    trains_as_one(lambda f: f)
    trains_as_one(lambda f: f, bucket_cap_mb=1e-4)


def check_compiled_steps():
    for wrap in (ta.compile, ta.compile(check=True), ta.compile(backend="replay")):
        step = trains_as_one(wrap)
        assert (step.stats.recordings, step.stats.replays) == (1, 3)


def check_a_compiled_model():
    for wrap in (
        lambda m: ta.compile(DistributedDataParallel(m)),
        lambda m: DistributedDataParallel(ta.compile(m)),
    ):
        parallel = wrap(model := network())
        alone = copy.deepcopy(model)
        train(parallel, ta.data.DataLoader((X, Y), 4, shard=True), lambda f: f)
        train(alone, ta.data.DataLoader((X, Y), 8), lambda f: f)
        assert_same_training(parallel, alone)


def check_gradients_travel_in_one_bucket_for_each_dtype():
    model = DistributedDataParallel(nn.Sequential(network(), nn.Linear(4, 4), nn.Linear(4, 1)))
    tape = ta.record(lambda x: model(x).sum().backward(), X)
    sent = [(n.dtype.name, n.shape) for n in tape if n.op.name == "DistributedDataParallel"]
    assert sent == [("float64", (44 + 4,)), ("float32", (25 + 4,))]  # and a flag for each tensor


def check_no_sync_around_and_inside_a_compiled_step():
    parallel = DistributedDataParallel(model := nn.Linear(1, 1))
    around = ta.compile(lambda x: model(x).sum().backward())

    @ta.compile
    def inside(x):
        with parallel.no_sync():
            parallel(x).sum().backward()
        parallel(x).sum().backward()

    x = ta.tensor([1.0 + 2 * RANK])
    for _ in range(2):
        model.zero_grad()
        for syncs, expected in [(0, 1 + 2 * RANK), (0, 2 + 4 * RANK), (1, 6), (1, 8)]:
            with nullcontext() if syncs else parallel.no_sync():
                around(x)
            assert model.weight.grad.item() == expected
        model.zero_grad()
        inside(x)
        assert model.weight.grad.item() == 4
    assert (around.stats.replays, inside.stats.replays) == (5, 1)


def check_a_step_that_was_compiled_before_the_wrapping():
    model = nn.Linear(1, 1)
    step = ta.compile(lambda x: (model.zero_grad(), model(x).sum().backward()))
    for _ in range(2):
        step(ta.tensor([1.0 + 2 * RANK]))
    DistributedDataParallel(model)
    step(ta.tensor([1.0 + 2 * RANK]))
    assert model.weight.grad.item() == 2


def check_unused_frozen_and_tied_parameters():
    for wrap in (lambda f: f, ta.compile):
        layers = nn.ModuleList([nn.Linear(1, 1, bias=False) for _ in range(5)])
        layers[3].requires_grad_(False)
        layers[4].weight = layers[0].weight
        DistributedDataParallel(layers)

        @wrap
        def step(x, own, layers=layers):
            layers.zero_grad()
            sum(layers[at](x) for at in (own, 3, 4)).backward()

        for own, expected in [(RANK, [3.5, 2.5]), (0, [6, None]), (RANK, [3.5, 2.5])]:
            step(ta.tensor([1.0 + 4 * RANK]), own)
            grads = [layer.weight.grad for layer in layers[:4]]
            assert [None if g is None else g.item() for g in grads] == [*expected, None, None]


def check_buffers_follow_the_first_rank():
    for follows in (True, False):
        norm = nn.BatchNorm1d(1)
        norm.running_mean += RANK
        parallel = DistributedDataParallel(norm, broadcast_buffers=follows)
        parallel(ta.tensor([[1.0], [3.0]]) * (1 + RANK)).sum().backward()
        assert norm.running_mean.item() == pytest.approx(0.2 if follows else 0.2 * (1 + RANK))
        assert "module.running_mean" in parallel.state_dict()


def check_lbfgs_with_a_shared_loss():
    def fit(model, rows, reduce):
        opt = optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")

        def closure():
            opt.zero_grad()
            (loss := F.cross_entropy(model(X[rows]), Y[rows])).backward()
            return reduce(loss)

        opt.step(closure)

    parallel = DistributedDataParallel(network())
    fit(alone := copy.deepcopy(parallel.module), slice(None), lambda loss: loss)
    fit(parallel, slice(RANK, None, 2), lambda loss: all_reduce(loss, "mean"))
    assert_same_training(parallel, alone)


def check_a_copy_of_the_wrapper_syncs_and_another_model_does_not():
    twin, other = copy.deepcopy(DistributedDataParallel(nn.Linear(1, 1))), nn.Linear(1, 1)
    if RANK:
        other(ta.ones(1)).backward()
    twin(ta.tensor([1.0 + 2 * RANK])).backward()
    assert twin.module.weight.grad.item() == 2


def check_what_cannot_be_averaged_raises():
    with pytest.raises(RuntimeError, match="names and shapes"):
        DistributedDataParallel(nn.Linear(*[(2, 3), (3, 2)][RANK], bias=False))
    model = DistributedDataParallel(nn.Linear(1, 1))
    with pytest.raises(RuntimeError, match="create_graph"):
        model(ta.ones(1)).backward(create_graph=True)


def check_two_models_of_one_architecture_are_not_averaged_together():
    first = DistributedDataParallel(nn.Linear(1, 1))
    for heads in (
        [first, DistributedDataParallel(nn.Linear(1, 1))],
        copy.deepcopy([first, copy.deepcopy(first)]),
    ):
        with pytest.raises(RuntimeError, match=r"rank 0 calls .* but rank 1 calls"):
            heads[RANK](ta.ones(1)).backward()


def check_a_tensor_that_is_not_copied_must_agree():
    model = nn.Linear(1, 1)
    model.register_buffer("grid", ta.broadcast_to(ta.arange(2), (3, 2)))
    model.scale = ta.ones(2)
    DistributedDataParallel(model)(ta.ones(1)).backward()
    model.features = ta.random.normal(size=2)
    with pytest.warns(RuntimeWarning, match="differ in grid or scale or features"):
        DistributedDataParallel(model)
