"""Every kernel compiles with the real CUDA compiler, as CuPy would compile it. It takes no GPU."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tensorad._backend.cuda_launch import REALS, hand_written
from tests.cuda.emulator import kernel_names
from tests.tools import installed_cupy, missing

pytestmark = pytest.mark.nvrtc

KERNELS = {
    path.name: kernel_names(path.read_text())
    for path in sorted(Path(__file__).parents[2].glob("kernels/cuda/*.cu"))
}
assert KERNELS and all(KERNELS.values())

USES_DOUBLE = {"updates.cu": "the rate, the momentum and the step counts are float64"}

REGISTERS_OF_A_BLOCK = 65536
PTX_TYPES = {
    "bool": "u8",
    "uint64": "u64",
    "int32": "u32",
    "int64": "u64",
    "float32": "f32",
    "float64": "f64",
}


@pytest.fixture(scope="module")
def build():
    """Gives the function from source and architecture to PTX and the compiler's log."""
    installed_cupy()
    from cupy.cuda import nvrtc  # CuPy's own compile function asks for a device; this does not

    try:
        nvrtc.getVersion()
    except Exception as error:
        missing(f'needs NVRTC ({type(error).__name__}): pip install ".[nvrtc]"')

    @cache
    def compiled(source, architecture, *options):
        flags = ("--std=c++17", "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v")
        program = nvrtc.createProgram(source, "kernel.cu", (), ())
        try:
            nvrtc.compileProgram(program, options + flags)
            assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
            return nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program)
        except nvrtc.NVRTCError:
            raise RuntimeError(nvrtc.getProgramLog(program)) from None
        finally:
            nvrtc.destroyProgram(program)

    return compiled


def resources(log, name):
    """Return the bytes spilled and the registers used by one kernel."""
    pattern = rf"properties for {name}\n.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    return tuple(map(int, re.search(pattern, log, re.DOTALL).groups()))


# One test to a build, since parallel workers share none.
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", REALS, ids=str)
@pytest.mark.parametrize("file", KERNELS)
def test_kernels_compile_cleanly_and_never_widen_float32(build, file, dtype, architecture):
    kernels = [hand_written(file, name, dtype) for name in KERNELS[file]]
    ptx, log = build(kernels[0].source, architecture)
    assert "warning" not in log
    assert not re.search(r"\b(atom|red)\.", ptx)  # the order of atomic sums varies
    assert (".f64" in ptx) == (dtype == np.float64 or file in USES_DOUBLE)
    assert set(re.findall(r"(\d+) bytes stack frame", log)) == {"0"}  # no array in local memory
    for kernel in kernels:
        spilled, registers = resources(log, kernel.name)
        assert spilled == 0, kernel.name
        assert registers * kernel.most_threads <= REGISTERS_OF_A_BLOCK, kernel.name
        assert_has_its_signature(kernel, ptx)


def assert_has_its_signature(kernel, ptx):
    declared = re.search(rf"\.entry {kernel.name}\((.*?)\)", ptx, re.DOTALL)[1]
    assert re.findall(r"\.param (?:\.align \d+ )?\.(\w+)", declared) == [
        "b8"
        if parameter.is_table
        else "u64"
        if parameter.is_pointer
        else PTX_TYPES[parameter.dtype.name]
        for parameter in kernel.parameters
    ]


def test_a_spill_shows_in_the_log(build):
    source = """
    extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
        float kept[96];
        _Pragma("unroll") for (int i = 0; i < 96; ++i) kept[i] = x[i];
        _Pragma("unroll") for (int i = 0; i < 96; ++i) x[i] = kept[95 - i];
    }"""
    assert resources(build(source, "sm_90")[1], "crowded")[0] > 0


def test_a_name_that_only_the_host_has_is_refused(build):
    with pytest.raises(RuntimeError, match="INFINITY"):
        build('extern "C" __global__ void f(float* x) { *x = INFINITY; }', "sm_90")
