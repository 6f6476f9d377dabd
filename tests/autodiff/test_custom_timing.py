"""When a user's rule runs, and what becomes of one that is not linear or leaves tensors."""

import numpy as np
import pytest

import tensorad as ta
from tests.autodiff.modes import MODES

X = np.array([0.5, 1.0])
pytestmark = pytest.mark.filterwarnings("ignore:compile. .*C compiler")


def by_vjp(settings):
    f = ta.custom_vjp(lambda x: ta.sin(settings["k"] * x))
    f.defvjp(
        lambda x: (f(x), settings["k"] * ta.cos(settings["k"] * x)), lambda slope, g: (g * slope,)
    )
    return f


def by_jvp(settings):
    f = ta.custom_jvp(lambda x: ta.sin(settings["k"] * x))
    f.defjvp(lambda p, t: (f(*p), t[0] * settings["k"] * ta.cos(settings["k"] * p[0])))
    return f


def mixed(settings):
    return ta.forward(lambda x: ta.sin(settings["k"] * x))


@pytest.mark.parametrize("make", [by_vjp, by_jvp, mixed])
def test_a_first_derivative_has_the_state_of_the_call_and_a_second_says_it_has_changed(make):
    f = make(settings := {})

    def steps(x):
        for settings["k"] in (2.0, 3.0):
            x = f(x)
        return x

    def close(slope):
        np.testing.assert_allclose(slope.item(), 6 * np.cos(1) * np.cos(3 * np.sin(1)))

    for mode in (ta.grad, MODES["forward"]):
        close(mode(steps)(ta.tensor(0.5, requires_grad=True)))
    with pytest.raises(RuntimeError, match="other values than before"):
        ta.grad(ta.grad(steps))(0.5)
    for late in (MODES["sweep"](steps), ta.grad(lambda x: ta.vmap(steps)(x * np.ones(1))[0])):
        if make is by_jvp:  # its rule has to run again for these
            with pytest.raises(RuntimeError, match="other values than before"):
                late(0.5)
        else:
            close(late(0.5))


def test_noise_in_fwd_is_drawn_once():
    rng = ta.random.default_rng(0)
    noisy = ta.custom_vjp(lambda x: x)
    noisy.defvjp(
        lambda x: (x * (noise := rng.normal(size=2)), noise), lambda noise, g: (g * noise,)
    )
    value, slope = ta.value_and_grad(lambda x: noisy(x).sum())(ta.ones(2).requires_grad_())
    np.testing.assert_allclose(slope.sum().item(), value.item())


def passing(bwd):
    f = ta.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (bwd(g),))
    return lambda x: ta.concatenate([5 * f(x), 5 * f(x)])


NOT_LINEAR = {
    "clip": lambda g: ta.clip(g, -1, 1),
    "normalise": lambda g: g / (ta.linalg.norm(g) + 1e-12),
    "sign": ta.sign,
    "mask": lambda g: ta.where(g > 0, g / 5, 0),
    "clip by a detached norm": lambda g: g * ta.minimum(1, 1 / ta.linalg.norm(g.detach())),
    "primitive": ta.primitive(lambda g: g / 5),
}


@pytest.mark.parametrize("bwd", NOT_LINEAR.values(), ids=NOT_LINEAR)
def test_a_bwd_with_no_transpose_serves_jacobians_and_refuses_forward_mode(bwd):
    f, expected = passing(bwd), np.tile(np.eye(2), (2, 1))
    np.testing.assert_allclose(ta.jacobian(f)(X).numpy(), expected)
    np.testing.assert_allclose(ta.sparse_jacobian(f)(X).toarray(), expected)
    with pytest.raises(TypeError, match=r"cannot be transposed.*defjvp"):
        ta.jvp(f, (X,), (X,))


def test_a_jvp_rule_that_forgets_its_tangent():
    f = ta.custom_jvp(ta.sin)
    f.defjvp(lambda p, t: (f(*p), ta.cos(*p)))
    with pytest.raises(TypeError, match="is not linear"):
        ta.grad(f)(1.0)


def test_a_rule_that_applies_its_function_to_the_tangent():
    solve = ta.custom_jvp(ta.linalg.solve)
    solve.defjvp(lambda p, t: (x := solve(*p), solve(p[0], t[1] - t[0] @ x)))
    ta.check_grads(solve, (np.array([[2.0, 1.0], [0.0, 3.0]]), X))
    doubled = ta.primitive(lambda x: 2 * x)
    doubled.defjvp(lambda p, t: (doubled(*p), doubled(*t)))
    assert ta.jvp(doubled, (1.0,), (1.0,))[1].item() == 2
    with pytest.raises(TypeError, match="no rule from defvjp"):
        ta.grad(doubled)(1.0)


def test_a_captured_parameter_never_bypasses_the_rule():
    w = ta.ones(2).requires_grad_()
    rounded = ta.custom_vjp(lambda x: ta.round(w) * x)
    with pytest.raises(TypeError, match="captures a tensor"):
        rounded(X)
    with ta.no_grad():
        assert rounded(X).tolist() == X.tolist()


@pytest.mark.parametrize(
    ("fwd", "bwd"),
    [
        (lambda x: (ta.sin(x), ta.cos(x)), lambda slope, g: (g * slope.numpy(),)),
        (lambda x: (ta.sin(x), np.cos(x.numpy())), lambda slope, g: (g * slope,)),
        (lambda x: (ta.sin(x), ta.tensor(np.cos(x.numpy()))), lambda slope, g: (g * slope,)),
    ],
)
@pytest.mark.parametrize("outer", [ta.grad, MODES["forward"]])
def test_a_rule_that_leaves_tensors_has_no_second_derivative(fwd, bwd, outer):
    f = ta.custom_vjp(ta.sin)
    f.defvjp(fwd, bwd)
    np.testing.assert_allclose(ta.grad(f)(ta.tensor(1.0, requires_grad=True)).item(), np.cos(1))
    with pytest.raises(TypeError, match=r"numpy\(\), so it has no higher derivative"):
        outer(ta.grad(f))(1.0)


def test_rules_under_vmap_with_a_batched_option_noise_and_a_workspace():
    scaled = ta.custom_vjp(lambda k, x: x, nondiff_argnums=(0,))
    scaled.defvjp(lambda k, x: (x, None), lambda k, _, g: (k * g,))
    assert ta.grad(lambda x: ta.vmap(scaled)(X, x).sum())(X).tolist() == X.tolist()
    noisy = passing(lambda g: g * ta.random.normal(size=1))
    slope = ta.grad(lambda x: ta.vmap(noisy)(x).sum())(np.ones((3, 1)))
    assert len(set(slope.numpy().ravel())) == 3
    workspace = ta.zeros(2)

    def through_workspace(g):
        workspace[:] = g
        return workspace * 2

    assert ta.jacobian(passing(through_workspace))(X).tolist() == [[10, 0], [0, 10]] * 2


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_forward_gets_copies_in_every_mode(mode):
    @ta.forward
    def doubled(x):
        x *= 2
        return x

    def f(x):
        y = x * ta.ones(1)
        return (doubled(y) + y).sum()

    assert (f(1.0).item(), mode(f)(1.0).item()) == (3, 3)


def test_taylor_mode_does_not_expand_the_value_that_a_rule_computes():
    calls = []
    f = ta.custom_jvp(lambda x: calls.append(1) or ta.exp(x))
    f.defjvp(lambda p, t: (f(*p), f(*p) * t[0]))
    np.testing.assert_allclose([d.item() for d in ta.derivatives(f, 0.0, 10)], 1)
    assert len(calls) <= 2 * 10 + 1


@pytest.mark.parametrize("mode", [ta.grad, MODES["forward"]])
def test_an_affine_rule_has_no_transpose(mode):
    by_bwd, by_rule = passing(lambda g: g + 0.1), ta.custom_jvp(lambda x: x)
    by_rule.defjvp(lambda p, t: (p[0], t[0] + 1))
    with pytest.raises(TypeError, match="is not linear"):
        mode(by_rule if mode is ta.grad else lambda x: by_bwd(x * X)[0])(1.0)


def test_a_rule_may_print_its_seeds(capsys):
    f = ta.custom_jvp(ta.sin)
    f.defjvp(lambda p, t: print(t[0]) or (f(*p), t[0] * ta.cos(*p)))
    assert ta.grad(f)(0.0).item() == 1 and capsys.readouterr().out


def test_a_jvp_rule_that_captures_a_differentiated_tensor():
    def slope(w):
        f = ta.custom_jvp(lambda x: x)
        f.defjvp(lambda p, t: (p[0], t[0] * w * p[0]))
        return ta.grad(f)(2.0)

    with pytest.raises(TypeError, match="captures a tensor"):
        ta.grad(slope)(3.0)


def test_numpy_data_in_a_closure_has_no_second_derivative_but_an_integer_does_no_harm():
    f, count = ta.custom_vjp(ta.sin), ta.tensor(1)

    def fwd(x):
        slope = np.cos(x.numpy())
        return f(x), lambda g: g * slope

    f.defvjp(fwd, lambda pull, g: (pull(g),))
    with pytest.raises(TypeError, match="no higher derivative"):
        ta.grad(ta.grad(f))(1.0)
    f.defvjp(lambda x: (f(x), (ta.cos(x), count.item())), lambda kept, g: (g * kept[0] * kept[1],))
    np.testing.assert_allclose(ta.grad(ta.grad(f))(1.0).item(), -np.sin(1))


def test_a_changed_closure_is_noticed_where_the_values_agree():
    def f(x):
        total = 0
        for k in (1.0, 2.0):
            total = total + ta.forward(lambda y: k * y * y)(x)  # noqa: B023
        return total

    with pytest.raises(RuntimeError, match="other values than before"):
        ta.grad(ta.grad(f))(0.0)
