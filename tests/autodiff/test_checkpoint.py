"""`checkpoint`: the same gradients from less memory."""

import gc

import numpy as np
import pytest

import tensorad as ta
from tensorad import nn
from tests.autodiff.test_forward import peak_of

pytestmark = pytest.mark.filterwarnings("ignore:compile. .*C compiler")


@pytest.mark.parametrize("wrap", [lambda f: f, ta.compile], ids=["eager", "compiled"])
def test_dropout_has_the_same_mask_in_both_passes(wrap, device):
    block = ta.checkpoint(lambda x: ta.exp(x) * (ta.random.uniform(size=x.shape) > 0.5))
    step = wrap(ta.grad(lambda x: ((y := block(x)).sum(), y), has_aux=True))
    results = [step(np.ones(200)) for _ in range(3)]
    for gradient, y in results:
        assert gradient.tolist() == y.tolist() and 50 < np.count_nonzero(y.numpy()) < 150
    assert results[1][1].tolist() != results[2][1].tolist()


def test_the_second_pass_ignores_what_has_changed_since():
    x, calls = ta.tensor([0.5, 1.0], requires_grad=True), []
    array, tensor, settings = np.array([2.0, 3.0]), ta.tensor([1.0, 2.0]), {"k": 2}

    @ta.checkpoint
    def block(x):
        calls.append(1)
        tensor[1:] += 1
        first = x * array
        array[0] = 4
        return ta.sin(first * array * tensor * settings["k"])

    y = block(x)
    array[:], tensor[:], settings["k"] = 0, 0, 0
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    np.testing.assert_allclose(x.grad.numpy(), 2 * np.array([16, 54]) * np.cos([8, 54]))
    assert calls == [1] and tensor.tolist() == [0, 0]


def test_captured_parameters_get_their_gradients(device):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3), nn.Tanh())
    x, gradients = np.ones((2, 3)), []
    for block in (model, ta.checkpoint(model)):
        loss = block(block(x)).sum()
        gradients.append(ta.ravel_tree(ta.autograd.grad(loss, model.parameters()))[0].numpy())
    np.testing.assert_array_equal(*gradients)
    assert all(parameter._marks is None for parameter in model.parameters())


def stepped(wrap, *counts):
    """Return the sum after a loop of nested blocks, each of which is wrapped."""

    def step(x):
        x = x + 0.01 * ta.tanh(x) * x
        x[0] = x[1] * x[2]
        return x

    def repeated(body, count):
        def run(x):
            for _ in range(count):
                x = body(x)
            return x

        return run

    for count in counts[:-1]:
        step = wrap(repeated(step, count))
    return lambda x: repeated(step, counts[-1])(x).sum()


AROUND = {
    "grad": ta.grad,
    "compiled": lambda f: lambda x, g=ta.compile(ta.grad(f)): g(x),  # noqa: B008
    "vmap inside": lambda f: ta.grad(lambda x: ta.vmap(f)(x.reshape(2, -1)).sum()),
    "vmap outside": lambda f: lambda x: ta.vmap(ta.grad(f))(x.reshape(2, -1)),
    "hvp": lambda f: lambda x: ta.hvp(f, x, x),
}


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.parametrize("counts", [(12, 12), (4, 6, 6)])
def test_memory_falls(name, counts):
    x, results, peaks = np.linspace(-1, 1, 40_000), [], []
    for wrap in (lambda f: f, ta.checkpoint):
        function = AROUND[name](stepped(wrap, *counts))
        arena = 0
        if name == "compiled":  # the first call leaves the plan with the memory that it works in
            gc.collect()
            before = ta.memory.stats().bytes_in_use
            function(x)
            arena = ta.memory.stats().bytes_in_use - before
        ta.memory.release()
        peaks.append(arena + peak_of(lambda f=function: results.append(f(x).numpy())))
    np.testing.assert_allclose(*results, 1e-12)
    assert peaks[1] < peaks[0] / 3


def test_a_primitive_is_not_run_again():
    @ta.checkpoint
    def block(x):
        for k in (2.0, 3.0):
            x = ta.sin(x * ta.primitive(lambda a: a * k)(np.ones(1)))  # noqa: B023
        return x.sum()

    np.testing.assert_allclose(ta.grad(block)(0.5).item(), 6 * np.cos(1) * np.cos(3 * np.sin(1)))


def test_around_a_vmap_that_fills_a_local_array():
    def f(x):
        y = ta.tensor([0.0, 0.0])
        y[0] = ta.exp(x)
        return y

    slope = ta.grad(lambda xs: ta.checkpoint(ta.vmap(f))(xs).sum())(np.zeros(3))
    assert slope.tolist() == [1, 1, 1]
