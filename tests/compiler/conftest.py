"""Fixtures for the compiler's tests."""

import pytest

from tensorad._compiler import function, passes, toolchain
from tensorad._compiler.errors import ToolchainError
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
    monkeypatch.setattr(function, "_toolchain_faults", set())


@pytest.fixture
def c_compiler():
    try:
        return toolchain.find_compiler()
    except ToolchainError as fault:
        missing(str(fault))


@pytest.fixture(params=["native", "replay"])
def backend(request):
    if request.param == "native":
        request.getfixturevalue("c_compiler")
    return request.param
