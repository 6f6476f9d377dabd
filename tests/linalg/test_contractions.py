"""`einsum`, and the views that it and `diagonal` give."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
from tensorad._core.mode import switch
from tests.ops import differences
from tests.ops.record import assert_matches
from tests.ops.test_completeness import Census


def random_case(rng):
    """Return an equation and operands, with repeats, ellipses, unit axes and empty axes."""
    sizes = dict(zip("abCd", rng.choice([0, 1, 2, 3], 4, p=[0.04, 0.16, 0.4, 0.4])))
    terms, operands = [], []
    for _ in range(rng.integers(1, 5)):
        own = {label: 1 if rng.random() < 0.15 else size for label, size in sizes.items()}
        labels = list(rng.choice(list(sizes), rng.integers(0, 4)))
        shape = [own[label] for label in labels]
        if rng.random() < 0.3:
            at = rng.integers(len(labels) + 1)
            labels.insert(at, "...")
            shape[at:at] = [(), (2,), (1,), (3, 1)][rng.integers(4)]
        terms.append("".join(labels))
        operands.append(rng.uniform(-1, 1, shape))
    equation = ",".join(terms)
    if rng.random() < 0.7:
        output = [label for label in sizes if label in equation and rng.random() < 0.5]
        equation += "->" + "".join(rng.permutation([*output, "..."]))
    return equation, operands


@pytest.mark.parametrize("seed", range(4))
def test_random_equations(seed, device):
    rng = np.random.default_rng(seed)
    for _ in range(50):
        equation, operands = random_case(rng)
        expected = np.einsum(equation, *operands)
        assert_matches(ta.einsum(equation, *operands), expected, equation)
        weights = rng.uniform(-1, 1, np.shape(expected))
        directions = [rng.uniform(-1, 1, x.shape) for x in operands]

        def loss(*xs, equation=equation, weights=weights):
            return (np.einsum(equation, *xs) * weights).sum()

        parts = ta.grad(loss, tuple(range(len(operands))))(*operands)
        actual = sum((part.numpy() * d).sum() for part, d in zip(parts, directions))
        assert_allclose(actual, differences.slope(loss, operands, directions), 1e-7, 1e-7)


def test_sublists_and_dtypes():
    a, b = np.arange(6).reshape(2, 3), np.arange(3, dtype=np.float32)
    for arguments in (a, [30, 1]), (a, [..., 1], b, [1]), (a, [0, 1], b, [2], [2, ..., 0]):
        assert_matches(ta.einsum(*arguments), np.einsum(*arguments))
    how = {"dtype": np.float32, "casting": "same_kind"}
    assert_matches(ta.einsum("ij, j", a, b, **how), np.einsum("ij, j", a, b, **how))
    with pytest.raises(TypeError, match="casting"):
        ta.einsum("ij,j", a, b, dtype=np.float32)


@pytest.mark.parametrize(
    "equation",
    ["i", "ijk", "ii", "ij,j", "ij->k", "ij->ii", "i...->i", "i1", "i..j", "...i...", "ij->i->j"],
)
def test_bad_equations(equation):
    for einsum in np.einsum, ta.einsum:
        with pytest.raises(ValueError):
            einsum(equation, np.ones((2, 3)))


def test_a_size_clash_names_its_label():
    with pytest.raises(ValueError, match="'j' has the sizes 3 and 4"):
        ta.einsum("ij,j", ta.ones((2, 3)), ta.ones(4))


def test_a_chain_is_contracted_from_its_cheap_end():
    class Sizes(Census):
        def read(self, op, operands, params, results):
            if op.name == "matmul":
                sizes.append(results[0].size)

    sizes, a, v = [], ta.ones((20, 20)), ta.ones(20)
    with switch(readers=(Sizes(),)):
        ta.einsum("ij,jk,kl,l", a, a, a, v)
        ta.linalg.multi_dot([a, a, a, v])
    assert sizes == [20] * 6


def test_einsum_gives_a_view_to_write_through(device):
    def f(x, xp):
        a = xp.ones((3, 3)) * x
        xp.einsum("ii->i", a[::-1])[...] *= x
        return a

    x = np.array([2.0, 3, 4])
    assert_matches(f(ta.tensor(x), ta), f(x, np))
    assert_allclose(ta.grad(lambda x: f(x, ta).sum())(x).numpy(), 2 + 2 * x)


def test_a_diagonal_follows_its_base_and_is_read_only(device):
    a = ta.zeros((3, 3))
    diagonal = ta.diagonal(a[:, ::-1])
    a[0, 2] = 5
    assert_array_equal(diagonal.numpy(), [5, 0, 0])
    with pytest.raises(ValueError, match="read-only"):
        diagonal[0] = 1


def test_a_product_is_independent_of_its_operands():
    a = ta.ones((1, 2))
    for result in ta.einsum("ij->j", a), ta.diagflat(a), ta.tril(a, 5), ta.kron(a, 1.0):
        result[...] = 7
    assert_array_equal(a.numpy(), [[1, 1]])
