"""Rules of the user's own, foreign code, and mixed mode."""

from itertools import product

import numpy as np
import pytest
import scipy.special

import tensorad as ta
from tensorad._core.node import ancestors
from tests.autodiff.modes import MODES

X = np.array([0.3, -1.2, 2.0])
pytestmark = pytest.mark.filterwarnings("ignore:compile. .*C compiler")


def close(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.numpy(), expected, 1e-11, 1e-13)


# Each is sin(a) * b. Those with a rule hide their values from autodiff, so only the rule can work.


@ta.custom_vjp
def by_vjp(a, b):
    return ta.stop_gradient(ta.sin(a) * b)


by_vjp.defvjp(
    lambda a, b: (by_vjp(a, b), {"of a": ta.cos(a) * b, "of b": ta.sin(a), "note": "text"}),
    lambda saved, g: (g * saved["of a"], (g * saved["of b"]).sum()),
)


@ta.custom_vjp
def by_closure(a, b):
    return ta.stop_gradient(ta.sin(a) * b)


by_closure.defvjp(lambda a, b: ta.vjp(lambda a, b: ta.sin(a) * b, a, b), lambda pull, g: pull(g))


@ta.custom_jvp
def by_jvp(a, b):
    return ta.stop_gradient(ta.sin(a) * b)


@by_jvp.defjvp
def rule(primals, tangents):
    (a, b), (of_a, of_b) = primals, tangents
    return by_jvp(a, b), of_a * by_jvp(a + np.pi / 2, b) + of_b * ta.sin(a)


@ta.primitive
def foreign(a, b):
    return np.sin(a.view(np.ndarray)) * b


foreign.defvjp(
    lambda a, b: (foreign(a, b), (a, b)),
    lambda saved, g: (g * foreign(saved[0] + np.pi / 2, saved[1]), (g * ta.sin(saved[0])).sum()),
)


@ta.forward
def mixed(a, b):
    return 2 * ta.sin(a / 2) * b * ta.cos(a / 2)


every_kind = pytest.mark.parametrize(
    "f", [by_vjp, by_closure, by_jvp, foreign, mixed], ids=lambda f: f.__name__
)


@every_kind
@pytest.mark.parametrize(("outer", "inner"), list(product(MODES, repeat=2)))
def test_second_derivatives_in_every_pair_of_modes(f, outer, inner):
    second = MODES[outer](MODES[inner](lambda t: f(t * X, t * t).sum()))(0.7)
    s, c = np.sin(0.7 * X), np.cos(0.7 * X)
    close(second, (2 * s + 4 * 0.7 * X * c - 0.49 * X * X * s).sum())


@every_kind
def test_high_orders(f):
    for k, derivative in enumerate(ta.derivatives(lambda x: f(x, 2.0), X, 6)):
        close(derivative, 2 * np.sin(X + k * np.pi / 2))
    close(ta.laplacian(lambda x: f(x, x[0]).sum())(X), 2 * np.cos(X[0]) - X[0] * np.sin(X).sum())


@every_kind
def test_under_vmap_on_either_side(f):
    rows = np.outer([1, 2], X)
    of_rows, of_b = ta.grad(lambda *args: ta.vmap(f, (0, None))(*args).sum(), (0, 1))(rows, 3.0)
    close(of_rows, 3 * np.cos(rows))
    close(of_b, np.sin(rows).sum())
    close(
        ta.vmap(ta.grad(lambda a, b: f(a, b).sum(), 1), (0, None))(rows, 3.0), np.sin(rows).sum(1)
    )
    close(
        ta.jvp(ta.vmap(f, (None, 0)), (X, X[:2]), (X, X[:2]))[1],
        np.outer(X[:2], X * np.cos(X) + np.sin(X)),
    )
    hessian = ta.hessian(lambda x: ta.vmap(lambda a: f(a, 3.0))(x).sum())(X)
    close(hessian, np.diag(-3 * np.sin(X)))


@every_kind
def test_compiled_and_sparse(f):
    compiled = ta.compile(ta.value_and_grad(lambda a, b: f(a, b).sum()))
    sparse = ta.sparse_jacobian(lambda x: f(x, 2.0))
    for x, b in ((X, 2.0), (X + 1, 3.0)):
        value, gradient = compiled(x, b)
        close(value, np.sin(x).sum() * b)
        close(gradient, np.cos(x) * b)
        np.testing.assert_allclose(sparse(x).data, 2 * np.cos(x))
    assert compiled.stats.replays == sparse.stats.replays == 1


@pytest.mark.parametrize("f", [by_vjp, by_jvp, mixed], ids=lambda f: f.__name__)
def test_backward_on_each_device(f, device):
    a, b = ta.tensor(X, requires_grad=True), ta.tensor(2.0, requires_grad=True)
    f(a, b).sum().backward()
    close(a.grad, 2 * np.cos(X))
    close(b.grad, np.sin(X).sum())


def test_a_primitive_gets_the_arrays_of_its_device(device):
    @ta.primitive
    def doubled(x, label):
        assert isinstance(x, np.ndarray) == (device == "cpu") and label == "text"
        x *= 2
        return {"x": x, "count": x.size}

    x = ta.tensor(X)
    result = doubled(x, "text")
    close(result["x"], 2 * X)
    close(x, X)
    assert result["count"].item() == 3 and result["count"].device == device


def test_a_compiled_function_follows_what_a_rule_reads():
    settings = {"limit": 1.0}
    clipped = ta.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (ta.minimum(g, settings["limit"]),))
    compiled = ta.compile(ta.grad(lambda x: 5 * clipped(x)))
    assert [compiled(2.0).item() for _ in range(2)] == [1, 1]
    settings["limit"] = 3.0
    assert compiled(2.0).item() == 3


def test_a_primitive_and_a_skipped_function_run_afresh_on_replay():
    positives = ta.primitive(lambda x: x[x > 0])
    compiled = ta.compile(lambda x: positives(x) * ta.skip(ta.max)(x))
    for x in (X, 2 * X, -X):
        close(compiled(x), x[x > 0] * x.max())
    assert (compiled.stats.recordings, compiled.stats.replays) == (2, 1)


def test_nondiff_argnums_keywords_defaults_and_methods():
    class Scaler:
        def apply(self, g, x, k=2.0):
            return g(x) * k

        apply = ta.custom_vjp(apply, nondiff_argnums=(0, 1))
        apply.defvjp(lambda self, g, x, k: (g(x) * k, k), lambda self, g, k, ct: (7 * k * ct, None))

    assert ta.grad(lambda x: Scaler().apply(ta.sin, x))(1.0).item() == 14
    assert [
        g.item() for g in ta.grad(lambda x, k: Scaler().apply(ta.sin, k=k, x=x), (0, 1))(1.0, 3.0)
    ] == [21, 0]


def test_several_results_of_which_one_is_unused():
    both = ta.custom_vjp(lambda x: (x * 2, x.argmax(), x * 3))
    both.defvjp(lambda x: (both(x), None), lambda _, gs: (20 * gs[0] + 30 * gs[2],))
    close(ta.grad(lambda x: both(x)[2].sum())(X), np.full(3, 30.0))
    close(ta.jvp(both, (X,), (X,))[1][0], 20 * X)


def test_a_rule_on_numpy_arrays_serves_reverse_mode_and_refuses_the_rest():
    j0 = ta.custom_vjp(lambda x: scipy.special.j0(np.asarray(x)))
    j0.defvjp(lambda x: (j0(x), x.numpy()), lambda x, g: (-g.numpy() * scipy.special.j1(x),))
    close(ta.jacobian(j0)(X), np.diag(-scipy.special.j1(X)))
    with pytest.raises(TypeError, match=r"numpy\(\), so it cannot be transposed.*defjvp"):
        ta.jvp(j0, (X,), (X,))


def with_bwd(bwd, fwd=lambda a, b: (a * b, None)):
    f = ta.custom_vjp(ta.multiply)
    f.defvjp(fwd, bwd)
    return ta.grad(lambda a: f(a, X).sum())(X)


def with_jvp(rule):
    f = ta.custom_jvp(ta.sin)
    f.defjvp(rule)
    return ta.jvp(f, (X,), (X,))


def capturing(w):
    f = ta.custom_jvp(lambda x: x * w)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * w))
    return f(w)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: with_bwd(lambda _, g: (g, g[:2])),
            ValueError,
            r"bwd's cotangent for argument 1 has shape \(2,\), but argument 1 has \(3,\)",
        ),
        (lambda: with_bwd(lambda _, g: g), TypeError, "no tuple, but must return a tuple of 2"),
        (lambda: with_bwd(lambda _, g: (g,)), TypeError, "1 values"),
        (
            lambda: with_bwd(lambda _, g: (g, g), ta.multiply),
            TypeError,
            r"expected \(result, residuals\)",
        ),
        (
            lambda: with_jvp(lambda p, t: (p[0], t[0].sum())),
            ValueError,
            r"rule's tangent has shape \(\), but the result has \(3,\)",
        ),
        (lambda: with_jvp(lambda p, t: t[0]), TypeError, r"expected \(result, tangent\)"),
        (lambda: ta.grad(ta.primitive(np.sin))(1.0), TypeError, "primitive sin: .* no rule"),
        (lambda: ta.jvp(ta.custom_vjp(ta.sin), (1.0,), (1.0,)), TypeError, "no rule"),
        (lambda: ta.grad(capturing)(1.0), TypeError, "captures a tensor"),
        (
            lambda: ta.grad(ta.custom_jvp(ta.sin, [0]))(1.0),
            TypeError,
            "nondiff_argnums is being differentiated",
        ),
        (lambda: ta.primitive(lambda x: ta.tensor(x))(X), TypeError, "returned a tensor"),
        (
            lambda: ta.grad(lambda x: ta.forward(lambda x: x - x.mean())(x)[0])(X),
            ValueError,
            "element by element, but it uses mean",
        ),
        (
            lambda: ta.grad(lambda x: ta.forward(lambda x: x[::-1])(x)[0])(X),
            ValueError,
            "element by element",
        ),
        (
            lambda: ta.grad(ta.grad(ta.forward(lambda x: x * x * ta.random.uniform())))(1.0),
            RuntimeError,
            "other values than before",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_forward_is_one_node_however_long():
    @ta.forward
    def root(a):
        x = a
        while abs(x * x - a).max() > 1e-14:
            x = (x + a / x) / 2
        return x

    a = ta.tensor([4.0, 9.0], requires_grad=True)
    y = root(a)
    assert [node.op.name for node in ancestors([y._node]) if node.saved] == ["forward"]
    y.sum().backward()
    close(a.grad, [1 / 4, 1 / 6])


def test_forward_with_a_captured_parameter_and_results_of_two_shapes():
    close(
        ta.hessian(lambda x: ta.forward(lambda a: a * a * x[1])(x[0]))(X[:2]),
        [[-2.4, 0.6], [0.6, 0]],
    )
    both = ta.forward(lambda a, b: (a * b, b * b, a > 0))
    of_a, of_b = ta.grad(lambda a, b: sum(part.sum() for part in both(a, b)), (0, 1))(X, 2.0)
    close(of_a, np.full(3, 2.0))
    close(of_b, X.sum() + 4)
