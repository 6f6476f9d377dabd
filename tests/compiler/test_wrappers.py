"""A compiled module passes for the module, and a compiled method for a method."""

import copy
import types

import pytest

import tensorad as ta
from tensorad import nn
from tests.compiler.support import counts


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self._scale, self._check, self.source = 1, 1, "data"

    def forward(self, x):
        return x * self._scale * self._check * getattr(self, "gain", 1)


def test_assignments_reach_the_module():
    module = Scaled()
    compiled = ta.compile(module, backend="replay")
    assert compiled(ta.tensor(1.0)).item() == 1
    compiled._scale, compiled._check, compiled.gain, compiled.head = 5, 3, 2, nn.Linear(1, 1)
    assert [compiled(ta.tensor(1.0)).item() for _ in range(2)] == [30, 30]
    assert list(module.state_dict()) == ["head.weight", "head.bias"]
    del compiled.gain
    assert copy.deepcopy(compiled)(ta.tensor(1.0)).item() == 15
    assert (compiled.source, counts(compiled)) == ("data", (2, 1, 0))


def test_a_compiled_module_stays_compiled_and_is_a_container():
    layers = [nn.Tanh(), nn.ReLU()]
    compiled = ta.compile(nn.Sequential(*layers))
    assert compiled.eval() is compiled.to(dtype=ta.float64) is compiled
    assert (len(compiled), list(compiled), bool(ta.compile(Scaled()))) == (2, layers, True)
    with pytest.raises(TypeError, match="len"):
        len(ta.compile(Scaled()))


class Stepper:
    k = 3

    @ta.compile(backend="replay")
    def step(self, x):
        return ta.exp(x) * self.k

    @ta.compile(backend="replay")
    @ta.custom_jvp
    def ruled(self, x):
        return x * self.k

    @ta.compile(backend="replay")
    @ta.compile
    def twice(self, x):
        return x * self.k

    @ta.compile(backend="replay")
    @staticmethod
    def unbound(x):
        return x * 3


def test_tape_and_source_of_a_method_are_bound():
    stepper, x = Stepper(), ta.ones(2)
    assert [node.op.name for node in stepper.step.tape(x)] == ["exp", "multiply"]
    assert "ta_exp(" in stepper.step.source(x)
    assert stepper.step == stepper.step != Stepper().step


@pytest.mark.parametrize("name", ["ruled", "twice", "unbound"])
def test_a_descriptor_binds_as_it_would_uncompiled(name):
    stepper = Stepper()
    assert [getattr(stepper, name)(ta.tensor(x)).item() for x in (1.0, 2.0)] == [3, 6]
    assert counts(getattr(stepper, name)) == (1, 1, 0)


def test_the_source_of_a_function_that_rebinds_a_tensor():
    state = types.SimpleNamespace(h=ta.zeros(1))

    @ta.compile
    def f(x):
        state.h = ta.exp(state.h + x)

    assert "ta_exp(" in f.source(ta.ones(1))
    assert state.h.item() == 0
