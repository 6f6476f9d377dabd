"""Checks that a compiled call makes each exchange once, whatever route each rank takes."""

import warnings

import numpy as np
import pytest

import tensorad as ta
from tensorad.distributed import all_reduce, rank
from tests.distributed.on_collectives import gathered

RANK = rank()


def twice(x, sign):
    """Reduce, branch on something of this rank's own, and reduce again."""
    first = all_reduce(x * 1)
    return all_reduce(first + x if sign > 0 else first - x)


def expected_twice(x, sign):
    return sum(2 * each + np.sign(s) * each for each, s in gathered((x, sign)))


def check_ranks_record_replay_and_miss_at_different_calls():
    for options in ({}, {"backend": "replay"}, {"check": True}):
        f = ta.compile(twice, **options)
        for call, sign in enumerate([1, 1, -1, 1, -1, -1] if RANK else [1, -1, -1, -1, 1, 1]):
            x = 10.0**RANK + call
            assert f(ta.tensor(x), ta.tensor(sign)).item() == expected_twice(x, sign)
        assert (f.stats.recordings, f.stats.replays) == (2, 4)


def check_a_plan_for_another_path_sends_nothing():
    f = ta.compile(lambda x: all_reduce(x * 2 if x > 0 else x * 100))
    for x in (1.0, 2.0, 3.0 if RANK else -3.0, 4.0):
        assert f(ta.tensor(x)).item() == sum(v * (2 if v > 0 else 100) for v in gathered(x))


def check_exchanges_are_never_dropped_merged_or_folded():
    @ta.compile
    def f(x):
        all_reduce(x * 1)
        ta.distributed.barrier()
        return all_reduce(ta.ones(())) + all_reduce(ta.ones(()))

    for _ in range(3):
        assert (f if RANK else f.__wrapped__)(ta.ones(2)).item() == 4


def check_a_refused_recording_on_one_rank():
    log = []

    def f(x):
        total = all_reduce(x * 1)
        if RANK:
            log.append(total.sum().item())
        return all_reduce(total)

    compiled = ta.compile(f)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ta.CompileWarning)
        assert [compiled(np.full(1, x)).item() for x in (1.0, 2.0, 3.0)] == [4, 8, 12]
    assert log == [2, 4, 6] * RANK
    assert compiled.stats.eager_calls == 3 * RANK


def check_a_compiled_call_inside_one_that_runs_eagerly():
    inner = ta.compile(twice)

    @ta.compile
    def outer(x, sign):
        return all_reduce(inner(all_reduce(x * 1), sign)).item()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ta.CompileWarning)
        for sign in (1, -1, 1) if RANK else (1, 1, -1):
            assert outer(np.ones(1), ta.tensor(sign)) == 2 * expected_twice(2.0, sign)


def check_one_rank_alone_can_look_at_a_tape():
    f = ta.compile(twice)
    if RANK == 0:
        assert str(f.tape(ta.ones(()), ta.ones(()))).count("all_reduce") == 2
    tape = ta.record(lambda x: all_reduce(x * 1), ta.ones(()))
    assert tape(ta.tensor(3.0)).item() == 6


def check_a_checkpoint_does_not_exchange_again():
    def f(x):
        return ta.sin(x * all_reduce(x.detach()))

    slope = ta.grad(ta.checkpoint(f) if RANK else f)(np.array(1.0 + RANK))
    assert slope.item() == pytest.approx(3 * np.cos(3 * (1 + RANK)))


def check_a_disagreement_in_a_replay_is_raised_once():
    f = ta.compile(lambda x: all_reduce(x * 1))
    f(ta.ones(2))
    with pytest.raises(RuntimeError, match=r"float64\[2\].*float64\[3\]"):
        f(ta.ones(2 + RANK))
    assert f(ta.ones(2)).tolist() == [2, 2]
