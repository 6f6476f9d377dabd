"""Every record of the op table, on a public tape: it can be read, and replays NumPy's values."""

from itertools import islice

import pytest

import tensorad as ta
from tests.compiler.test_op_table import EAGER, SAMPLED
from tests.ops.record import as_tensors, assert_matches, quietly


@pytest.mark.parametrize(
    "record", [r for r in SAMPLED if r.name not in EAGER], ids=lambda r: r.name
)
def test_a_tape_lists_and_replays(record, poisoned_pool):
    ours = record.ours  # the record itself leads to a NumPy generator, which has no tape
    gradient = ta.grad(lambda xs: ta.sin(ours(*xs)).sum())
    with quietly():
        cases = [
            (lambda xs: ours(*xs), a, [record.expected(*a)]) for a in islice(record.samples(), 1)
        ]
        for args in islice(record.smooth_samples(), 1):
            cases.append((gradient, args, [part.numpy() for part in gradient(as_tensors(args))]))
        for f, args, expected in cases:
            recorded = ta.record(f, as_tensors(args))
            for tape in (recorded, recorded.optimize()):
                result = tape(as_tensors(args))
                for part, value in zip(
                    result if f is gradient else [result], expected, strict=True
                ):
                    assert_matches(part, value, record.name)
                lines = str(tape).splitlines()
                assert sum(line[0] == "v" for line in lines) == len(tape)
                assert tape.to_dot().count("[label=") == len(lines)
            assert tape.buffer_plan().splitlines()[-1].startswith("arena")
