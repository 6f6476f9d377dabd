"""Fixtures that make "cuda" usable."""

import os
import sys
import tempfile

import pytest

import tensorad as ta
from tensorad._backend import cuda
from tests.cuda import emulator, standin
from tests.cuda.standin.runtime import machine
from tests.tools import missing


def pytest_configure(config):
    """Give the run one folder of emulator builds, which its workers and subprocesses inherit."""
    if emulator.CACHE not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="tensorad_emulator")
        os.environ[emulator.CACHE] = folder.name
        config.add_cleanup(folder.cleanup)
        config.add_cleanup(lambda: os.environ.pop(emulator.CACHE))


@pytest.fixture
def emulated_cuda(monkeypatch):
    """Put the stand-in in CuPy's place, with fresh backends. Gives the pretended machine."""
    if emulator.compiler() is None:
        missing("the CUDA emulator needs Linux and a C++ compiler (g++, clang++ or $CXX)")
    monkeypatch.setitem(sys.modules, "cupy", standin.new_cupy())
    for name, module in standin.new_cupyx().items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(cuda, "_probe", cuda.Probe())
    return machine


@pytest.fixture
def real_cuda():
    """Skip the test unless there is a real device."""
    try:
        ta.device("cuda")
    except ta.DeviceError as error:
        pytest.skip(f"needs a GPU ({str(error).removeprefix('device: ').partition('. ')[0]})")
    assert sys.modules["cupy"].ndarray is not standin.arrays.ndarray, "the stand-in is no GPU"


@pytest.fixture(
    params=[
        pytest.param("ascending", marks=pytest.mark.emulated),
        pytest.param("descending", marks=pytest.mark.emulated),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def cuda_backend(request):
    """The backend of "cuda:0": on the stand-in in both thread orders, and on a GPU."""
    if request.param == "gpu":
        request.getfixturevalue("real_cuda")
    else:
        request.getfixturevalue("emulated_cuda").descending = request.param == "descending"
    return cuda.backend(0)


@pytest.fixture(
    params=[
        pytest.param("emulated_cuda", marks=pytest.mark.emulated),
        pytest.param("real_cuda", marks=pytest.mark.gpu),
    ]
)
def on_cuda(request):
    """Make "cuda" the current device: the stand-in, and a GPU."""
    request.getfixturevalue(request.param)
    with ta.device("cuda"):
        yield


@pytest.fixture
def on_standin(emulated_cuda):
    """Make the stand-in the current device. Gives the pretended machine."""
    with ta.device("cuda"):
        yield emulated_cuda
