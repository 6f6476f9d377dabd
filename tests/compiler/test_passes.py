"""What the passes, fusion and memory planning make of a tape."""

import numpy as np
import pytest

import tensorad as ta
from tensorad._backend.cpu import CPU
from tensorad._compiler.passes import merge_duplicates
from tensorad._compiler.tape import INPUT, Builder, Tape, validate
from tensorad._core.op import OPS
from tensorad._ops.pointwise import scale
from tests.compiler.support import program, replayed

X = np.linspace(0.5, 2, 12).reshape(3, 4)


def names(f, *args):
    return [node.op.name for node in ta.compile(f).tape(*args or [X])]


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


def test_a_dead_integer_power_still_refuses_a_negative_exponent(backend):
    f = ta.compile(lambda n: (2**n, n + 1)[1], backend=backend)
    f(ta.tensor([2]))
    with pytest.raises(ValueError, match="negative integer powers"):
        f(ta.tensor([-2]))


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


AWKWARD = np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, -2.0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("factor", "ops"),
    [
        (0.0, ["view", "copy"]),
        (np.zeros(6), ["view", "copy"]),
        (-2.5, ["multiply"]),
        (np.arange(1.0, 7), ["multiply"]),
        (np.arange(6.0), ["scale"]),
        (np.inf, ["scale"]),
        (np.nan, ["scale"]),
    ],
)
def test_scale_by_a_constant(factor, ops, backend):
    expected = np.where((factor == 0) | (AWKWARD == 0), 0, factor * AWKWARD)
    for f in (lambda x: scale(factor, x), lambda x: scale(x, factor)):
        assert names(f, AWKWARD) == ops
        np.testing.assert_array_equal(replayed(f, AWKWARD, backend=backend).numpy(), expected)


def test_a_zero_cotangent_removes_the_work_behind_it():
    f = ta.grad(lambda x: (ta.exp(ta.sin(x)) * ta.zeros((30, 40))).sum())
    assert set(names(f, np.ones((30, 40)))) <= {"view", "copy", "sum"}


def test_work_on_a_broadcast_is_done_once(backend):
    def f(xp, row, column):
        wide = xp.exp(xp.broadcast_to(row, (30, 40)) * xp.full((30, 40), 2.0)).astype("f")
        return wide + xp.sin(xp.broadcast_to(column, (30, 40)))

    row, column = np.linspace(0, 1, 40), np.linspace(0, 1, 30)[:, None]
    tape = ta.compile(f).tape(ta, row, column)
    assert [node.op.name for node in tape if node.shape == (30, 40)] == ["add"]
    ours = replayed(f, ta, row, column, backend=backend).numpy()
    np.testing.assert_allclose(ours, f(np, row, column), 1e-7, strict=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_power_of_minus_infinity_is_numpys_for_any_form_of_exponent(backend):
    def f(x, half):
        return x**0.5, x ** np.full(6, 0.5), x**half

    for ours, theirs in zip(replayed(f, AWKWARD, 0.5, backend=backend), f(AWKWARD, 0.5)):
        np.testing.assert_array_equal(ours.numpy(), theirs)


def test_the_gradient_of_a_summed_product_multiplies_only_vectors(backend):
    f = ta.grad(lambda a, b: (a.T @ b + a @ b.T).sum(), (0, 1))
    a, b = np.random.default_rng(0).normal(size=(2, 20, 20))
    shapes = [node.shape for node in ta.compile(f).tape(a, b) if node.op.name == "matmul"]
    assert shapes and all(1 in shape for shape in shapes)
    for ours, other in zip(replayed(f, a, b, backend=backend), (b, a), strict=True):
        np.testing.assert_allclose(ours.numpy(), other.sum(1)[:, None] + other.sum(0), atol=1e-13)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", [(1, 3), (3, 1), (), (2, 1, 3), (1, 3, 3)])
def test_a_product_with_a_broadcast_keeps_nan_and_infinity(shape, backend):
    def f(xp, small, b):
        a = xp.broadcast_to(small, (2, 3, 3))
        return a @ b, b @ a, a @ b.T, b @ a.mT, a @ a, a[0] @ b, b @ a[0]

    small = np.resize([np.inf, 0.0, 2.0, 1.0], shape)
    b = np.array([[2, 1, np.inf], [-1, 1, 1], [1, 1, 0]])  # inf * (2 - 1 + 1) would not be NaN
    for ours, theirs in zip(replayed(f, ta, small, b, backend=backend), f(np, small, b)):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)


def test_parameters_that_are_merely_equal_are_not_merged():
    builder = Builder()
    x = builder.add(INPUT, (), {}, (), X.dtype, CPU)
    tags = [1, True, 1.0, 0.0, -0.0, (0.0,), (-0.0,), np.float32(0), -np.float32(0), 0j, -0j, 1]
    nodes = [builder.add(OPS["exp"], (x,), {"tag": tag}, (), X.dtype, CPU) for tag in tags]
    assert len(merge_duplicates(Tape(builder.nodes, [x], nodes))) == len(tags) - 1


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
    tape = ta.compile(lambda x: ta.exp(x) + 1).tape(X)._playback.tape
    with pytest.raises(AssertionError, match="before one of its inputs"):
        validate(Tape(tape.nodes[::-1], tape.inputs, tape.outputs))
    tape.outputs[0].shape = (4,)
    with pytest.raises(AssertionError, match="its rule gives"):
        validate(tape)


def test_a_power_of_zero_is_one_without_a_call():
    f, x = ta.compile(lambda x: x**0.0, "replay"), np.array([np.nan, -np.inf, 0.0, 2.0])
    assert "power" not in [node.op.name for node in f.tape(x)]
    for _ in range(2):
        np.testing.assert_array_equal(f(x).numpy(), x**0.0, strict=True)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_power_of_one_half_is_numpys_in_each_dtype(dtype, backend):
    x, f = np.array([-np.inf, 4], dtype), ta.compile(lambda x: x**0.5, backend=backend)
    for _ in range(2):
        np.testing.assert_array_equal(f(ta.tensor(x)).numpy(), np.power(x, 0.5))
