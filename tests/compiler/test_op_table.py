"""Every record of the op table, replayed: NumPy's values, and the eager gradients."""

import numpy as np
import pytest

import tensorad as ta
from tests.ops.record import as_tensors, assert_matches, quietly
from tests.ops.table import RECORDS
from tests.ops.test_derivatives import SMOOTH

# NumPy compares an integer that does not fit the dtype without converting it, which C cannot.
EAGER = {"x < -1"}
SAMPLED = [record for record in RECORDS if next(record.samples(), None) is not None]
every_record = pytest.mark.parametrize(
    "record", [r for r in SAMPLED if r.name not in EAGER], ids=lambda record: record.name
)


def check_replay(record, backend):
    samples, smooth = list(record.samples()), list(record.smooth_samples())
    ours = record.ours  # the record itself leads to a NumPy generator, which forces eager calls

    def gradient(args):
        return ta.grad(lambda xs: ta.sin(ours(*xs)).sum())(args)

    # A view of an argument that is itself a view cannot come from a replay, so those are copied.
    has_views = [any(x._view for x in as_tensors(args)) for args in samples]

    def everything(samples, smooth):
        values = [ours(*args) for args in samples]
        values = [value.copy() if flag else value for value, flag in zip(values, has_views)]
        return values, [gradient(args) for args in smooth]

    def tensors(change):
        return [[as_tensors(change(args)) for args in group] for group in (samples, smooth)]

    def shuffled(args):
        copies = {id(array): array.copy() for array in args}
        for array in copies.values():
            array[...] = np.flip(array)
        return [copies[id(a)] if a.flags.c_contiguous else a for a in args]

    compiled = ta.compile(everything, backend=backend)
    with quietly():
        compiled(*tensors(shuffled))  # other values, so that a frozen one would show
        while not compiled.stats.replays:
            values, gradients = compiled(*tensors(tuple))
        for args, result in zip(samples, values, strict=True):
            assert_matches(result, record.expected(*args), f"{record.name} of {args}")
        for args, parts in zip(smooth, gradients, strict=True):
            for part, eager in zip(parts, gradient(as_tensors(args)), strict=True):
                assert_matches(part, eager.numpy(), f"gradient of {record.name}")


@every_record
def test_native(record, c_compiler, poisoned_pool):
    check_replay(record, "native")


@every_record
def test_replay(record, device, poisoned_pool):
    check_replay(record, "replay")


@pytest.mark.parametrize("record", [r for r in SAMPLED if r.name in EAGER], ids=lambda r: r.name)
def test_the_rest_runs_eagerly_with_a_warning(record):
    ours = record.ours
    compiled = ta.compile(lambda samples: [ours(*args) for args in samples], "replay")
    samples = list(record.samples())
    with pytest.warns(ta.CompileWarning), quietly():
        for _ in range(2):
            values = compiled([as_tensors(args) for args in samples])
    for args, value in zip(samples, values, strict=True):
        assert_matches(value, record.expected(*args))


@pytest.mark.parametrize("record", SMOOTH, ids=lambda record: record.name)
def test_forward_transforms_replay(record, poisoned_pool):
    ours, args = record.ours, next(record.smooth_samples())

    def everything(args, directions):
        batch = ta.vmap(lambda tangents: ta.jvp(ours, args, tangents)[1])(directions)
        return batch, ta.derivatives(lambda xs: ours(*xs), args, 2)[2]

    compiled = ta.compile(everything, "replay")
    directions = [np.stack([x, 1 - x]) for x in args]
    with quietly():
        compiled([np.flip(x).copy() for x in args], [-each for each in directions])
        while not compiled.stats.replays:
            results = compiled(args := list(args), directions)
        for result, eager in zip(results, everything(args, directions), strict=True):
            assert_matches(result, eager.numpy())
