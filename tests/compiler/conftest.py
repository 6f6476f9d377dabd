"""Fixtures for the compiler's tests."""

import os
import shutil

import pytest

from tensorad._compiler import building, passes
from tensorad._compiler.tape import validate
from tests.tools import missing


@pytest.fixture(autouse=True)
def validated_passes(monkeypatch):
    """Run the validator after every pass."""

    def validated(step):
        def run(tape):
            tape = step(tape)
            validate(tape)
            return tape

        return run

    monkeypatch.setattr(passes, "PASSES", [validated(step) for step in passes.PASSES])
    monkeypatch.setattr(building, "toolchain_faults", set())


@pytest.fixture(params=["native", "replay"])
def backend(request):
    if request.param == "native":
        request.getfixturevalue("c_compiler")
    return request.param


@pytest.fixture(params=["gcc", "clang", "gcc -mno-avx"])
def each_compiler(request, monkeypatch):
    """The last builds as for a processor with narrow vectors and no fused multiply-add."""
    name, *flags = request.param.split()
    if flags and os.uname().machine != "x86_64":
        pytest.skip("the flag is for x86")
    if not shutil.which(name):
        missing(f"needs {name}")
    monkeypatch.setenv("CC", request.param)
    return request.param
