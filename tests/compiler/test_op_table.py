"""Every record of the op table, replayed: NumPy's values, and the eager gradients."""

import numpy as np
import pytest

import tensorad as ta
from tests.ops.record import Record, as_tensors, assert_matches, quietly
from tests.ops.table import RECORDS
from tests.ops.test_derivatives import SMOOTH

# NumPy compares an integer that does not fit the dtype without converting it, which C cannot.
EAGER = {"x < -1"}
SAMPLED = [record for record in RECORDS if next(record.samples(), None) is not None]
REPLAYED = [record for record in SAMPLED if record.name not in EAGER]
every_record = pytest.mark.parametrize("record", REPLAYED, ids=lambda record: record.name)
every_batch = pytest.mark.parametrize(
    "records",
    [REPLAYED[start : start + 12] for start in range(0, len(REPLAYED), 12)],
    ids=lambda records: f"{records[0].name} to {records[-1].name}",
)


def check_replay(records, backend, most=None):
    """Replay records in one plan, each on all of its samples or on its `most` last ones."""
    start = -most if most else 0
    # A record itself leads to a NumPy generator, which forces eager calls.
    functions = [record.ours for record in records]
    samples, smooth = (
        [(n, args) for n, record in enumerate(records) for args in list(kind(record))[start:]]
        for kind in (Record.samples, Record.smooth_samples)
    )
    of_sample, of_smooth = ([functions[n] for n, _ in group] for group in (samples, smooth))

    def gradient(ours, args):
        return ta.grad(lambda xs: ta.sin(ours(*xs)).sum())(args)

    # A view of an argument that is itself a view cannot come from a replay, so those are copied.
    has_views = [any(x._view for x in as_tensors(args)) for _, args in samples]

    def everything(samples, smooth):
        values = [ours(*args) for ours, args in zip(of_sample, samples)]
        values = [value.copy() if flag else value for value, flag in zip(values, has_views)]
        return values, list(map(gradient, of_smooth, smooth))

    def tensors(change):
        return [[as_tensors(change(args)) for _, args in group] for group in (samples, smooth)]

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
        for (n, args), result in zip(samples, values, strict=True):
            assert_matches(result, records[n].expected(*args), f"{records[n].name} of {args}")
        for (n, args), parts in zip(smooth, gradients, strict=True):
            for part, eager in zip(parts, gradient(functions[n], as_tensors(args)), strict=True):
                assert_matches(part, eager.numpy(), f"gradient of {records[n].name}")


@every_record
def test_native(record, c_compiler, poisoned_pool):
    check_replay([record], "native")


@every_record
def test_replay(record, device, poisoned_pool, request):
    """The stand-in is slow, and `tests/ops` runs these same calls there on every sample."""
    check_replay([record], "replay", 2 if request.node.get_closest_marker("emulated") else None)


@pytest.mark.emulated
@every_batch
def test_emulated_cuda_executor(records, emulated_cuda):
    """On one sample a record, since each distinct kernel takes the emulator a while to build."""
    with ta.device("cuda"):
        check_replay(records, "native", most=1)


@pytest.mark.gpu
@every_batch
def test_cuda_executor(records, real_cuda):
    with ta.device("cuda"):
        check_replay(records, "native")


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
