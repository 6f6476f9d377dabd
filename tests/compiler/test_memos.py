"""A function's cache is filled by eager calls alone, and a replay follows what it holds."""

import functools

import pytest

import tensorad as ta
from tests.compiler.support import counts

compile = functools.partial(ta.compile, backend="replay")
caches = pytest.mark.parametrize(
    "cache", [functools.cache, functools.lru_cache(1)], ids=["unbounded", "bounded"]
)


@caches
def test_a_cached_draw_is_made_once(cache):
    ta.random.seed(0)
    expected = ta.random.normal(size=3).tolist()
    ta.random.seed(0)
    projection = cache(lambda n: ta.random.normal(size=n))
    f = compile(lambda x, k: x * projection(3) * k)
    assert [f(ta.ones(3), 1.0).tolist() for _ in range(4)] == [expected] * 4
    assert counts(f) == (1, 2, 1)


@caches
@pytest.mark.parametrize("refill", [False, True])
def test_a_cleared_cache_is_noticed(cache, refill):
    held = {"k": 1}
    k = cache(lambda: held["k"])
    f, x = compile(lambda x: x * k()), ta.tensor(1.0)
    f(x)
    held["k"] = 5
    assert [f(x).item() for _ in range(3)] == [1, 1, 1]
    k.cache_clear()
    if refill:
        k()
    assert [f(x).item() for _ in range(3)] == [5, 5, 5]


def test_an_entry_that_is_evicted_and_made_again_is_noticed():
    w = ta.tensor(1.0)
    scaled = functools.lru_cache(1)(lambda n: w * n)
    f, x = compile(lambda x: x * scaled(2)), ta.tensor(1.0)
    assert [f(x).item() for _ in range(3)] == [2, 2, 2]
    w += 1
    scaled(3), scaled(2)
    assert f(x).item() == 4


@caches
@pytest.mark.filterwarnings("ignore::tensorad.CompileWarning")
def test_no_stand_in_is_kept(cache):
    same = cache(lambda t: t)
    f = compile(lambda x, t: x * same(t))
    for t in (1.0, 1.0, 2.0, 1.0):
        assert f(ta.ones(()), t).item() == t
        assert type(same(t)) is float
