"""No op or public function lacks a record, and no op lacks a derivative."""

import sys
from functools import update_wrapper
from inspect import unwrap

import numpy as np
import pytest

import tensorad as ta
from tensorad import _linalg, _routines
from tensorad._core.mode import Reader, switch
from tensorad._core.op import OPS, Op
from tensorad._ops import creation, elementwise, masks, matmul, reduction, shape
from tests.ops.record import as_tensors, quietly
from tests.ops.table import RECORDS

# Floating results that are constant by definition, or constant wherever they are continuous. The
# ops that take the factors from "lu" take the matrix too, and carry its derivative.
WITHOUT_DERIVATIVE = {"lu", "draw", "recall", "share", "stop_gradient"}


class Census(Reader):
    """Notes each op that runs, with the dtype kinds of its results."""

    def __init__(self):
        self.kinds = {}

    def read(self, op, operands, params, results):
        self.kinds.setdefault(op.name, set()).update(result.dtype.kind for result in results)


@pytest.fixture(scope="module")
def ops_run():
    census = Census()
    with switch(readers=(census,)), quietly():
        for record in RECORDS:
            for args in record.samples():
                record.ours(*as_tensors(args))
            if args := next(record.smooth_samples(), None):
                ta.grad(ta.checkpoint(lambda xs, record=record: record.ours(*xs).sum()))(args)
    return census.kinds


def ops_held_by(package):
    modules = [module for name, module in sys.modules.items() if name.startswith(package)]
    return {op.name for module in modules for op in vars(module).values() if isinstance(op, Op)}


def test_every_op_has_a_record(ops_run):
    """An op that only the compiler's modules hold is the compiler's own, and is tested with it."""
    from_compiler = ops_held_by("tensorad._compiler") - ops_held_by("tensorad._ops")
    from_compiler |= {n for n, op in OPS.items() if "._compiler" in type(op).__module__}
    assert set(OPS) - from_compiler - set(ops_run) == set()


def test_every_floating_op_has_a_derivative(ops_run):
    floating = [OPS[name] for name, kinds in ops_run.items() if "f" in kinds]
    lacking = {op.name for op in floating if not op.differentiable and op.composite is None}
    assert lacking == WITHOUT_DERIVATIVE


def test_every_op_has_its_forward_and_batching_rules(ops_run):
    ops = [OPS[name] for name in ops_run]
    assert [op for op in ops if op.differentiable and not hasattr(op, "pushforward")] == []
    assert [op for op in ops if not op.fused and not hasattr(op, "batch")] == []


def public_functions():
    """Return each public function of arrays, by its module and name."""
    families = (creation, elementwise, masks, matmul, reduction, shape, _linalg, _routines)
    places = [(ta, name) for family in families for name in family.__all__]
    places += [
        (module, name) for module in (ta.linalg, ta.fft, ta.special) for name in module.__all__
    ]
    return {place: f for place in places if not isinstance(f := getattr(*place), type)}


def test_every_public_function_has_a_record(monkeypatch):
    functions, called = public_functions(), set()
    for place, function in functions.items():

        def spy(*args, function=function, **kwargs):
            called.add(unwrap(function))  # one record serves every name of a function
            return function(*args, **kwargs)

        monkeypatch.setattr(*place, update_wrapper(spy, function))
    with quietly():
        for record in RECORDS:
            if (args := next(record.samples(), None)) is not None:
                record.ours(*as_tensors(args))
    assert [name for (_, name), f in functions.items() if unwrap(f) not in called] == []


def test_an_alias_is_an_alias_in_numpy_too():
    for name in elementwise.__all__ + shape.__all__:
        assert getattr(np, name) is getattr(np, getattr(ta, name).__name__), name


def test_record_names_are_unique():
    assert len({record.name for record in RECORDS}) == len(RECORDS)
