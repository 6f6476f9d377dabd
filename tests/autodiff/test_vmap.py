"""`vmap`: axes, writes, random draws, nesting with derivatives, and what it refuses."""

import numpy as np
import pytest

import tensorad as ta
from tensorad import nn
from tensorad.nn import functional as F

rng = np.random.default_rng(0)
X, W = rng.normal(size=(5, 3)), rng.normal(size=(3, 4))


def close(actual, expected, rtol=1e-12):
    np.testing.assert_allclose(actual.numpy(), expected, rtol, 1e-14 if rtol < 1e-9 else rtol)
    assert actual.shape == np.shape(expected)


def test_axes(device):
    close(ta.vmap(ta.matmul, (0, None))(X, W), X @ W)
    close(ta.vmap(ta.matmul, (None, -1), out_axes=1)(X, W), X @ W)
    close(ta.vmap(ta.vmap(ta.dot, (None, 1)), (0, None))(X, W), X @ W)
    result = ta.vmap(
        lambda p, *, shift: {"y": p["x"] @ p["w"] + shift, "same": (p["w"][0], 2.0), "no": None},
        in_axes=({"x": 0, "w": None},),
        out_axes={"y": -1, "same": (None, 0), "no": 0},
    )({"x": X, "w": W}, shift=np.arange(5.0))
    close(result["y"], (X @ W).T + np.arange(5))
    close(result["same"][1], np.full(5, 2.0))
    assert result["no"] is None and result["same"][0].tolist() == W[0].tolist()


def test_an_empty_batch(device):
    result = ta.vmap(lambda a: ta.linalg.inv(a)[0] + ta.convolve(a[0], [1.0]))(np.ones((0, 2, 2)))
    assert result.shape == (0, 2)


def test_writes_and_integers_that_differ_by_example(device):
    def f(x, i, table):
        y = np.zeros_like(x)
        y[i] = x[2 - i]
        y[1:] += table[i][:2]
        table[i] = table[i] + 1
        y[x > 0] = -1
        x *= 2
        return y + x + table[:, 0]

    where, x = np.array([0, 2, 1, 1, 0]), X.copy()
    expected = [f(row.copy(), i, W.copy()) for row, i in zip(X, where)]
    close(ta.vmap(f, (0, 0, None))(x, where, ta.tensor(W)), expected)
    np.testing.assert_array_equal(x, X)


def test_stopping_a_derivative_does_not_stop_batching():
    def f(x):
        with ta.no_grad():
            doubled = x * 2
        return doubled + x.detach() + x.data + (x > 0) + x.argmax()

    close(ta.vmap(f)(X), 4 * X + (X > 0) + X.argmax(1)[:, None])
    close(ta.grad(lambda xs: (ta.vmap(f)(xs) * xs).sum())(X), ta.vmap(f)(X).numpy())


def test_gradients_for_each_example_of_a_model(device):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(dtype=ta.float64)
    labels, params = np.array([0, 1, 1, 0, 1]), model.state_dict()

    def loss(params, x, label):
        return F.cross_entropy(ta.functional_call(model, params, x), label)

    each = ta.vmap(ta.grad(loss), (None, 0, 0))(params, X, labels)
    for number in range(5):
        model.zero_grad()
        F.cross_entropy(model(X[number]), labels[number]).backward()
        for name, parameter in model.named_parameters():
            close(each[name][number], parameter.grad.numpy())


def test_a_mapped_gradient_trains(device):
    w = ta.tensor(W[:, 0], requires_grad=True)
    ta.vmap(ta.grad(lambda x: ta.sin(x @ w)))(X).sum().backward()
    angles = X @ W[:, 0]
    close(w.grad, np.cos(angles).sum() - W[:, 0].sum() * np.sin(angles) @ X)


DRAWS = {
    "normal": lambda x: ta.random.normal(size=8),
    "normal about x": lambda x: ta.random.normal(x, x + 1, size=8),
    "uniform": lambda x: ta.random.uniform(size=8),
    "integers": lambda x: ta.random.integers(1000, size=8),
    "integers from x": lambda x: ta.random.integers(x.astype(int), 1000, size=8),
    "permutation": lambda x: ta.random.permutation(20),
    "choice": lambda x: ta.random.choice(20, 8, replace=False),
    "categorical": lambda x: ta.random.categorical(x + ta.zeros((8, 50))),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.filterwarnings("ignore:compile. .*C compiler")
def test_draws_differ_by_example_and_repeat_with_the_seed(draw):
    mapped = ta.vmap(ta.vmap(draw))
    compiled, results = ta.compile(mapped), []
    for function in (mapped, compiled):
        ta.random.seed(1)
        results.append(np.stack([function(np.zeros((2, 3))).numpy() for _ in range(2)]))
    assert len(np.unique(results[0].reshape(12, -1), axis=0)) == 12 and compiled.stats.replays
    np.testing.assert_array_equal(*results)


def test_a_mapped_draw_has_its_distribution():
    loc, scale = np.array([-5.0, 5.0]), np.array([0.5, 2.0])
    draws = ta.vmap(lambda m, s: ta.random.normal(m, s, size=20_000))(loc, scale).numpy()
    np.testing.assert_allclose([draws.mean(1), draws.std(1)], [loc, scale], atol=0.06)
    with pytest.raises(ValueError, match="negative"):
        ta.vmap(ta.random.normal)(loc, loc)


def test_directions_of_a_jacobian_share_their_draws():
    def f(x):
        mask = ta.random.uniform(size=6)
        return x * x * mask, mask

    slopes, mask = ta.jacobian(f, has_aux=True)(np.ones(6))
    close(slopes, np.diag(2 * mask.numpy()))
    ta.random.seed(0)
    close(ta.laplacian(lambda x: f(x)[0])(np.ones(6)), 2 * mask.numpy())


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x if x[0] > 0 else -x,
        lambda x: x.sum().item(),
        lambda x: float(x[0]),
        lambda x: x.numpy(),
        lambda x: np.asarray(x),
        lambda x: np.from_dlpack(x),
        lambda x: x[x > 0],
        lambda x: W[x.argmax()],
        lambda x: f"{x[0]:.2f}",
    ],
)
def test_reading_a_batched_value_suggests_where(read):
    with pytest.raises(TypeError, match=r"differs by example.*ta\.where"):
        ta.vmap(read)(X)


def test_printing_shows_the_shape():
    texts = []
    ta.vmap(lambda x: texts.extend([repr(x), f"{x[0]}"]) or x)(X)
    assert "each example" in texts[0] and "shape=(3,)" in texts[0] and "shape=()" in texts[1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: ta.vmap(ta.add)(X, W),
            ValueError,
            "argument 0 has 5 along axis 0, and argument 1 has 3",
        ),
        (lambda: ta.vmap(lambda p: p)({"a": X, "b": W}), ValueError, r"argument 0\['b'\] has 3"),
        (
            lambda: ta.vmap(ta.add)(X, 1.0),
            ValueError,
            r"argument 1 has shape \(\), so it has no axis 0",
        ),
        (lambda: ta.vmap(ta.add, (0,))(X, X), ValueError, "2 positional"),
        (lambda: ta.vmap(ta.sin, ((0, 0),))(X), ValueError, "does not fit argument 0"),
        (lambda: ta.vmap(ta.sin, None)(X), ValueError, "no argument is mapped"),
        (lambda: ta.vmap(ta.sin, out_axes=None)(X), ValueError, "differs by example"),
        (lambda: ta.vmap(ta.sin, out_axes=2)(X), np.exceptions.AxisError, "out_axes"),
        (lambda: ta.vmap(lambda x: "text")(X), TypeError, "cannot be stacked"),
        (
            lambda: ta.vmap(lambda x: x + np.ones(2))(X),
            ValueError,
            r"\(3,\) and \(2,\) do not broadcast",
        ),
        (lambda: ta.vmap(lambda i: ta.ones(2)[i])(np.arange(3)), IndexError, "2 is out of bounds"),
        (
            lambda: ta.vmap(lambda i: ta.eye(2)[i].fill(1))(np.arange(2)),
            ValueError,
            r"x\[i\] = x\[i\]",
        ),
        (
            lambda: ta.vmap(lambda x: (x @ ta.ones(3).requires_grad_()).backward())(X),
            RuntimeError,
            "ta.grad inside",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_write_to_outside_state_is_undone_and_refused():
    total = ta.ones(3)

    def f(x):
        total[:2] += x[:2]
        return x

    with pytest.raises(RuntimeError, match="outlives the call"):
        ta.vmap(f)(X)
    assert total.tolist() == [1, 1, 1]


def test_a_tensor_in_a_reference_cycle_is_not_taken_for_outside_state():
    def f(x):
        y = ta.zeros(3)

        def fill(i):
            y[i] = x[2 - i]
            return fill(i - 1) if i else y

        return fill(2)

    close(ta.vmap(f)(X), X[:, ::-1])


@pytest.mark.parametrize(
    "use",
    [lambda t: t + 1, lambda t: t.numpy(), lambda t: ta.vmap(lambda x: t)(X), ta.compile(ta.sin)],
)
def test_an_example_that_was_kept_cannot_be_used(use):
    kept = []
    ta.vmap(lambda x: kept.append(x * 2) or x)(X)
    with pytest.raises(RuntimeError, match="vmap that has ended"):
        use(kept[0])
