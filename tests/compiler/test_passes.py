"""What the passes, fusion and memory planning make of a tape."""

import numpy as np
import pytest

import tensorad as ta
from tensorad._compiler.tape import Tape, validate
from tests.compiler.support import replayed

X = np.linspace(0.5, 2, 12).reshape(3, 4)


def names(f, *args):
    return [node.op.name for node in ta.compile(f).tape(*args or [X])]


def program(f, *args):
    compiled = ta.compile(f, backend="native")
    compiled(*args)
    ((plan,),) = compiled._plans.values()
    return plan.executor.program


def test_common_subexpressions_are_merged():
    assert names(lambda x: ta.exp(x) * ta.exp(x)) == ["exp", "multiply"]


def test_the_gradient_of_exp_is_one_exp():
    assert names(ta.grad(ta.exp), 1.0) == ["exp"]


def test_dead_code_goes_but_its_index_check_stays(backend):
    assert names(lambda x: (ta.sin(x) @ x.T, x + 1)[1]) == ["add"]
    f = ta.compile(lambda x, i: (x[i], x + 1)[1], backend=backend)
    f(ta.tensor(X), ta.tensor([2]))
    with pytest.raises(IndexError, match="3 is out of bounds"):
        f(ta.tensor(X), ta.tensor([3]))


def test_constants_are_folded_and_views_composed():
    assert names(lambda x: x + ta.sqrt(ta.ones(4) * 4).sum()) == ["add"]
    assert names(lambda x: ta.stop_gradient(x.T).T[1:].copy()[1] + 1) == ["view", "add"]


def test_lookalikes_are_not_merged(backend):
    def f(x, flag):
        return ta.log(x), ta.log2(x), x * 0.0, x * -0.0, flag + 1, flag + True, x.sum(0), x.sum(1)

    flag = np.array([True])
    with ta.no_grad():
        expected = (
            np.log(X),
            np.log2(X),
            X * 0.0,
            X * -0.0,
            flag + 1,
            flag + True,
            X.sum(0),
            X.sum(1),
        )
    for ours, theirs in zip(replayed(f, X, flag, backend=backend), expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, 1e-14, strict=True)
        np.testing.assert_array_equal(np.signbit(ours.numpy()), np.signbit(theirs))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_simplifications_keep_nan_and_infinity(backend):
    def f(x):
        return x * 0, x - x, x / x, x * 1, x + 0, x**0, x**1, x**2, x**3, x**4, x**0.5, x**-1

    x = np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, -2.0])
    for ours, theirs in zip(replayed(f, x, backend=backend), f(x), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs)


def test_a_chain_and_its_reduction_are_one_kernel_with_no_temporary(c_compiler):
    plan = program(lambda x: (ta.tanh(x * 2 + x[0]) ** 2).sum(1), X)
    assert (len(plan.steps), plan.arena_bytes) == (1, {})


def test_a_loop_reuses_its_kernels_and_its_buffers(c_compiler):
    def loop(x, steps):
        for step in range(steps):
            x = ta.tanh(x @ x + 0.5 * step + 0.25)
        return x

    x = np.eye(8) / 2
    short, long = (ta.compile(loop).source(x, steps) for steps in (5, 200))
    assert short == long
    assert sum(program(loop, x, 200).arena_bytes.values()) <= 3 * x.nbytes
    np.testing.assert_allclose(replayed(loop, x, 7).numpy(), loop(x, 7).numpy())


def test_a_loop_of_writes_runs_in_place_forward_and_backward(c_compiler):
    def f(x):
        y = x * 1
        for i in range(1, len(x)):
            old = y[i]
            y[i] = 0
            y[i] = ta.sin(y[i - 1]) * old
        return y.sum()

    x = np.linspace(1, 2, 300)
    steps = program(ta.grad(f), x).steps
    whole = [s for s in steps if any(n.shape == x.shape and not n.op.overwrites for n in s.nodes)]
    assert len(whole) < 10
    np.testing.assert_allclose(replayed(ta.grad(f), x).numpy(), ta.grad(f)(x).numpy())


def test_an_element_of_large_state_is_updated_without_a_copy(c_compiler):
    state = ta.zeros(1000)
    plan = program(lambda: state.__setitem__(3, state[3] + 1))
    assert [step.nodes[-1].op.name for step in plan.steps] == ["copy", "put_view"]


def test_the_validator_finds_disorder_and_a_wrong_shape():
    tape = ta.compile(lambda x: ta.exp(x) + 1).tape(X)
    with pytest.raises(AssertionError, match="before one of its inputs"):
        validate(Tape(tape.nodes[::-1], tape.inputs, tape.outputs))
    tape.outputs[0].shape = (4,)
    with pytest.raises(AssertionError, match="its rule gives"):
        validate(tape)


def test_a_tape_lists_one_node_a_line():
    assert str(ta.compile(lambda x: ta.exp(x) + 1).tape(X)).splitlines() == [
        "v0: float64[3, 4] = input()",
        "v1: float64[3, 4] = exp(v0)",
        "v2: float64[] = constant(value=1.0)",
        "v3: float64[3, 4] = add(v1, v2)",
        "return v3",
    ]
