"""Finding CUDA: each way of not having it gets its own remedy."""

import subprocess
import sys
from pathlib import Path

import pytest

import tensorad as ta
from tests import tools
from tests.cuda.standin.runtime import CUDARuntimeError

emulated = pytest.mark.emulated
INSTALL = r'pip install "\.\[cuda13\]".*pip install "cupy-cuda13x\[ctk\]"'


def python(code):
    done = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", code],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def raising(error):
    def function(*args):
        raise error

    return function


def assert_unusable(message):
    for _ in range(2):  # the second answer is the cached one
        with pytest.raises(ta.DeviceError, match=message):
            ta.zeros(1, device="cuda")
    assert (ta.cuda.is_available(), ta.cuda.device_count(), ta.device("auto")) == (False, 0, "cpu")


def test_work_on_the_cpu_never_imports_cupy():
    code = """
import sys, tensorad as ta
ta.grad(lambda x: x * x)(2.0), ta.memory.release(), ta.cuda.synchronize()
print([name for name in sys.modules if name.startswith("cupy")])
"""
    assert python(code) == "[]\n"


@pytest.mark.nvrtc
def test_the_real_cupy_with_no_gpu_gives_the_cpu_quietly():
    tools.installed_cupy()
    code = """
import os
os.environ["CUDA_VISIBLE_DEVICES"] = ""
import tensorad as ta
print(ta.device("auto"))
try:
    ta.device("cuda")
except ta.DeviceError as error:
    print(error)
"""
    auto, message = python(code).splitlines()
    assert auto == "cpu"
    assert message.startswith(("device: no NVIDIA driver was found", "device: the NVIDIA driver"))


@emulated
def test_two_devices(emulated_cuda):
    assert (ta.cuda.is_available(), ta.cuda.device_count()) == (True, 2)
    assert ta.device("auto") == ta.device("cuda") == "cuda:0"
    with pytest.raises(ta.DeviceError, match="no cuda:2; only cuda:0 to cuda:1 are visible"):
        ta.device("cuda:2")


@emulated
def test_a_wrong_number_with_one_device(emulated_cuda):
    emulated_cuda.devices = 1
    with pytest.raises(ta.DeviceError, match=r"only cuda:0 is visible.*CUDA_VISIBLE_DEVICES"):
        ta.device("cuda:1")
    assert ta.cuda.device_count() == 1


@emulated
def test_synchronize_waits_for_the_devices_in_use(emulated_cuda):
    ta.zeros(1, device="cuda:1")
    ta.cuda.synchronize()
    assert emulated_cuda.synchronized == [1]


@emulated
def test_the_probe_asks_once(emulated_cuda):
    emulated_cuda.devices = 0
    assert not ta.cuda.is_available()
    emulated_cuda.devices = 2
    assert not ta.cuda.is_available()


@emulated
def test_no_cupy(emulated_cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_unusable(f"needs CuPy, which is not installed.*{INSTALL}")


@emulated
def test_a_cupy_that_fails_to_import(emulated_cuda, monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("import a_library_of_cupys")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy")
    assert_unusable(f"installed but fails to import.*a_library_of_cupys.*{INSTALL}")


@emulated
def test_an_old_cupy(emulated_cuda):
    sys.modules["cupy"].__version__ = "13.6.0"
    assert_unusable(f"version 13.6.0, but 14 or newer is needed.*{INSTALL}")


@emulated
@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("driver_version", 0, "no NVIDIA driver was found. Install one"),
        ("driver_version", 12040, "supports CUDA 12.4, which is too old.*cupy-cuda12x"),
        ("devices", 0, "sees no GPU.*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_no_driver_or_no_device(emulated_cuda, setting, value, message):
    setattr(emulated_cuda, setting, value)
    assert_unusable(message)


@emulated
def test_a_driver_that_fails_to_start(emulated_cuda):
    sys.modules["cupy"].cuda.runtime.getDeviceCount = raising(CUDARuntimeError(999))
    assert_unusable("failed to start.*cudaErrorUnknown.*nvidia-smi")


@emulated
@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        ("asarray", CUDARuntimeError(46), "cannot be opened.*busy.*nvidia-smi"),
        ("add", RuntimeError("no vector_types.h"), f"CUDA headers.*vector_types.h.*{INSTALL}"),
        ("matmul", ImportError("libcublas.so.13"), f"takes cuBLAS.*libcublas.so.13.*{INSTALL}"),
    ],
)
def test_a_visible_gpu_that_cannot_be_used_is_not_passed_over_silently(
    emulated_cuda, function, error, message
):
    setattr(sys.modules["cupy"], function, raising(error))
    with pytest.warns(RuntimeWarning, match=message):
        assert_unusable(message)


@pytest.mark.parametrize(("setting", "outcome"), [("1", pytest.fail), ("", pytest.skip)])
def test_missing_tools_fail_only_where_they_are_required(monkeypatch, setting, outcome):
    monkeypatch.setenv("TENSORAD_REQUIRE_TOOLS", setting)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="no hammer") as caught:
        tools.missing("no hammer")
    assert caught.type is outcome.Exception
