"""The call that records gives the same bits as a replay, so that a resumed run cannot drift."""

import numpy as np

import tensorad as ta
from tensorad import nn
from tests.compiler.support import batches, counts, state_of, trainer

X = np.random.default_rng(0).normal(size=(40, 33)).astype("f")


def assert_same_bits(first, second):
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def test_a_step_that_is_recorded_anew_trains_as_one_that_is_replayed(backend):
    outcomes = []
    for recordings in (1, 3):
        model, opt, step = trainer(activation=nn.Tanh)
        steps = [ta.compile(step, backend) for _ in range(recordings)]
        losses = [steps[at % recordings](*batch).numpy() for at, batch in enumerate(batches(3))]
        outcomes.append(losses + state_of(model, opt))
        assert counts(steps[0]) == (1, 3 - recordings, 0)
    assert_same_bits(*outcomes)


def test_written_arguments_and_returned_views(backend):
    def f(x, out):
        out[...] = ta.exp(x).sum(axis=0)
        return ta.tanh(x @ x.T)[1:]

    compiled, outs = ta.compile(f, backend), [np.zeros(33, "f"), np.zeros(33, "f")]
    results = [compiled(X, out).numpy() for out in outs]
    assert counts(compiled) == (1, 1, 0)
    assert_same_bits([results[0], outs[0]], [results[1], outs[1]])
    np.testing.assert_allclose(outs[0], np.exp(X).sum(axis=0), rtol=1e-5)


def test_a_backward_pass_outside_the_call(backend):
    model = ta.compile(nn.Sequential(nn.Linear(33, 50), nn.Tanh(), nn.Linear(50, 7)), backend)
    outcomes = []
    for _ in range(2):
        model.zero_grad()
        result = model(X)
        (result * result).sum().backward()
        outcomes.append([result.numpy(), *[p.grad.numpy() for p in model.parameters()]])
    assert counts(model) == (1, 1, 0)
    assert_same_bits(*outcomes)


def test_the_recorded_numbers_stand_where_rounding_fails_a_guard(c_compiler):
    def total(x):
        return ta.exp(x).sum(axis=1)

    eager = total(ta.tensor(X)).numpy()
    assert (ta.compile(total)(X).numpy() != eager).any()
    compiled = ta.compile(lambda x, y: total(x) if (total(x) == y).all() else -total(x))
    assert_same_bits([compiled(X, eager).numpy()], [eager])
