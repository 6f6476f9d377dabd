"""PyTorch's spellings: the errors that name a replacement, and the page's silent differences."""

import numpy as np
import pytest

import tensorad as ta
from tensorad._interop.spellings import FUNCTIONS, METHODS
from tests.tools import installed_torch

X = np.array([[3.0, 1.0, 2.0], [0.0, 5.0, 4.0]])


def test_each_of_pytorchs_names_says_what_to_write():
    torch = installed_torch()
    for ours, theirs, hints in [(ta, torch, FUNCTIONS), (ta.ones(1), torch.ones(1), METHODS)]:
        for name, hint in hints.items():
            assert hasattr(theirs, name)
            with pytest.raises(AttributeError, match="PyTorch's") as caught:
                getattr(ours, name)
            assert hint in str(caught.value)
    with pytest.raises(AttributeError, match=r"has no attribute 'nothing'$"):
        ta.nothing  # noqa: B018


@pytest.mark.parametrize(
    ("same", "replacement"),
    [
        (lambda xp, x: x.transpose(0, 1), lambda x: x.swapaxes(0, 1)),
        (lambda xp, x: x.std(), lambda x: x.std(ddof=1)),
        (lambda xp, x: x.max(1)[1], lambda x: x.argmax(1)),
        (lambda xp, x: xp.sort(x)[1], ta.argsort),
        (lambda xp, x: x.repeat(2, 1), lambda x: ta.tile(x, (2, 1))),
        (lambda xp, x: xp.split(x.ravel(), 2)[0], lambda x: ta.split(x.ravel(), x.size // 2)[0]),
        (lambda xp, x: xp.median(x), lambda x: ta.quantile(x, 0.5, method="lower")),
    ],
)
def test_a_spelling_with_another_meaning_has_its_replacement(same, replacement):
    torch = installed_torch()
    expected = same(torch, torch.tensor(X)).numpy()
    np.testing.assert_allclose(replacement(ta.tensor(X)).numpy(), expected, 1e-15, strict=True)
    assert not np.array_equal(same(ta, ta.tensor(X)).numpy(), expected)
