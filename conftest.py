"""Fixtures that every test and every docstring example shares."""

import os
import signal

import numpy as np
import pytest

import tensorad as ta
import tensorad.nn.functional as F
from tensorad._backend.cpu import CPU
from tensorad._compiler import toolchain
from tensorad._compiler.errors import ToolchainError
from tensorad._core.mode import Mode, current_mode
from tests.tools import missing

pytest_plugins = ["tests.cuda.fixtures"]


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORAD_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("compile_cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts a background job with Ctrl-C ignored, and some tests press it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session", autouse=True)
def doctest_names(doctest_namespace):
    doctest_namespace.update(np=np, ta=ta, nn=ta.nn, optim=ta.optim, F=F)


@pytest.fixture(autouse=True)
def no_leaked_mode():
    """Seed the draws, and fail a test that leaves a mode or a device switched on."""
    ta.random.seed(0)
    yield
    assert current_mode() == Mode()
    assert ta.current_device() == "cpu"


@pytest.fixture
def c_compiler():
    try:
        return toolchain.find_compiler()
    except ToolchainError as fault:
        missing(str(fault))


@pytest.fixture
def poisoned_pool(monkeypatch):
    """Send even tiny arrays through the pool, and fill each freed buffer with NaN."""
    monkeypatch.setattr(CPU, "small", 0)
    monkeypatch.setattr(CPU.pool, "poison", True)
    ta.memory.release()


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("emulated_cuda", marks=pytest.mark.emulated),
        pytest.param("real_cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    """Run the test on the CPU, on the CuPy stand-in and on a GPU. Gives the device's name."""
    if request.param != "cpu":
        request.getfixturevalue(request.param)
    with ta.device("cpu" if request.param == "cpu" else "cuda") as entered:
        yield str(entered)
