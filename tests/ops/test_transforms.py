"""Every record under forward mode, vmap, Taylor mode, the Laplacian, Jacobians and checkpoints."""

import numpy as np
import pytest

import tensorad as ta
from tensorad._autodiff.arguments import Inputs
from tensorad._autodiff.graph import Graph
from tensorad._autodiff.sparsity import pattern_of
from tests.ops import differences
from tests.ops.record import FLOATS, as_tensors, assert_matches, quietly
from tests.ops.table import RECORDS
from tests.ops.test_derivatives import finite_samples, smooth_records, weighted

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def directions_for(args, seed=3):
    rng = np.random.default_rng(seed)
    return tuple(rng.uniform(-1, 1, x.shape) for x in args)


def close(actual, expected, tolerance=1e-7):
    actual = actual.numpy() if isinstance(actual, ta.Tensor) else actual
    expected = expected.numpy() if isinstance(expected, ta.Tensor) else expected
    assert np.isfinite(expected).all()
    scale = max(np.abs(expected).max(initial=0), 1)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, strict=True)


def flat_form(record, args):
    """Return the record as a function of one vector, and that vector."""
    vector, unravel = ta.ravel_tree(args)
    return lambda v: record.ours(*unravel(v)), vector.numpy()


@smooth_records
def test_forward_mode(record, device):
    for args in finite_samples(record):
        directions = directions_for(args)
        value, tangent = ta.jvp(record.ours, args, directions)
        assert_matches(value, record.expected(*args))
        close(tangent, np.asarray(differences.slope(record.expected, args, directions)))


@smooth_records
def test_forward_mode_in_each_argument_alone(record, poisoned_pool):
    for args in finite_samples(record)[:2]:
        for at, direction in enumerate(directions_for(args) if len(args) > 1 else ()):

            def of_one(f, x, args=args, at=at):
                return f(*args[:at], x, *args[at + 1 :])

            def ours(*args):
                return record.ours(*map(ta.asarray, args))

            tangent = ta.jvp(lambda x: of_one(ours, x), [args[at]], [direction])[1]
            slope = differences.slope(lambda x: of_one(record.expected, x), [args[at]], [direction])
            close(tangent, np.asarray(slope))


@smooth_records
def test_tangent_has_its_results_dtype_and_shape(record):
    for args in record.samples():
        if args and all(x.dtype.name in FLOATS for x in args):
            with quietly():
                value, tangent = ta.jvp(
                    lambda *xs: ta.real(record.ours(*xs)), as_tensors(args), directions_for(args)
                )
            assert (tangent.shape, tangent.dtype) == (value.shape, value.dtype)


@smooth_records
def test_second_order_in_mixed_modes(record):
    """Forward over reverse and reverse over forward are the same Hessian times a vector."""
    for args in finite_samples(record)[:2]:
        f, directions = weighted(record.ours, record.expected(*args).shape), directions_for(args)
        gradient = ta.grad(lambda xs, f=f: f(*xs))
        expected = differences.slope(
            lambda *xs, g=gradient: ta.ravel_tree(g(xs))[0].numpy(), args, directions
        )
        close(ta.ravel_tree(ta.hvp(lambda xs, f=f: f(*xs), args, directions))[0], expected)
        slope = ta.grad(lambda xs, f=f, d=directions: ta.jvp(f, xs, d)[1])
        close(ta.ravel_tree(slope(args))[0], expected)


@smooth_records
def test_taylor_mode_agrees_with_nested_jvp(record, device):
    for args in finite_samples(record)[:2]:
        f, x = flat_form(record, args)
        (direction,) = directions_for([x])

        def curved(t, f=f, x=x, direction=direction):  # so that every coefficient is in use
            return f(x + direction * ta.expm1(t))

        series, nested = ta.derivatives(curved, 0.0, 3), curved
        for derivative in series[1:]:
            nested = lambda t, g=nested: ta.jvp(g, (t,), (1.0,))[1]  # noqa: E731
            close(derivative, nested(0.0), 1e-8)


@smooth_records
def test_jacobians_and_laplacian(record, device):
    for args in finite_samples(record)[:2]:
        f, x = flat_form(record, args)
        mixing = np.stack([directions_for([x], seed)[0] for seed in (4, 5)], 1)

        def g(t, f=f, x=x, mixing=mixing):
            return f(x + mixing @ ta.expm1(t))

        at = np.zeros(2)
        expected = np.stack(
            [differences.slope(lambda t, g=g: g(t).numpy(), [at], [e]) for e in np.eye(2)], -1
        )
        for mode in ("forward", "reverse"):
            close(ta.jacobian(g, mode=mode)(at), expected)
        close(ta.laplacian(g)(at), ta.trace(ta.hessian(g)(at), axis1=-2, axis2=-1), 1e-8)


@smooth_records
def test_sparsity_pattern_covers_the_jacobian(record):
    for args in finite_samples(record)[:2]:
        f, x = flat_form(record, args)
        for g in (f, ta.grad(weighted(f, record.expected(*args).shape))):
            starts, columns = pattern_of("test", Graph("test", g, Inputs("test", {"x": x})))
            dense = ta.jacobian(g, mode="forward")(x).numpy().reshape(len(starts) - 1, x.size)
            dense[np.repeat(np.arange(len(starts) - 1), np.diff(starts)), columns] = 0
            assert not dense.any()


@smooth_records
def test_checkpoint_changes_no_gradient(record, poisoned_pool):
    for args in finite_samples(record)[:2]:
        f = weighted(record.ours, record.expected(*args).shape)
        everything = tuple(range(len(args)))
        plain, saving = (ta.grad(g, everything)(*args) for g in (f, ta.checkpoint(f)))
        for ours, expected in zip(saving, plain, strict=True):
            assert_matches(ours, expected.numpy())


# Their result is a Python value, or has a shape that depends on values.
BY_VALUE = {
    "x[x > 0]", "nonzero", "argwhere", "flatnonzero", "unique", "unique rows", "unique_all",
    "unique_counts", "unique_inverse", "unique_values", "array_equal", "compress",
}  # fmt: skip
DRAWS = {"normal"}  # these differ from a loop by design, and are tested with vmap


def batches_of(record):
    """Yield two or three examples for each list of shapes, with which arguments vary."""
    groups = {}
    for args in record.samples():
        groups.setdefault(tuple((x.shape, x.dtype) for x in args), []).append(args)
    for first, *others in list(groups.values())[: len(record.shapes) + 1]:
        rolled = tuple(np.roll(x, 1) for x in first)
        choices = [range(len(first)), *([[at] for at in range(len(first))] * (len(first) > 1))]
        for varied in choices if first else ():
            examples = [
                tuple(x if at in varied else first[at] for at, x in enumerate(args))
                for args in (first, rolled, *others[-1:])
            ]
            if not any(map(record._error, examples)):
                yield examples, [0 if at in varied else None for at in range(len(first))]


@pytest.mark.parametrize(
    "record", [r for r in RECORDS if r.name not in DRAWS], ids=lambda record: record.name
)
def test_vmap_agrees_with_a_loop(record, device):
    for examples, axes in batches_of(record):
        batch = [np.stack(xs) if axis == 0 else xs[0] for xs, axis in zip(zip(*examples), axes)]
        mapped = ta.vmap(record.ours, axes)
        with quietly():
            if record.name in BY_VALUE:
                if all(axis == 0 for axis in axes):
                    with pytest.raises(TypeError, match="differs by example"):
                        mapped(*map(ta.tensor, batch))
                    return
                continue
            result = mapped(*map(ta.tensor, batch))
        assert_matches(result, np.stack([record.expected(*args) for args in examples]))
