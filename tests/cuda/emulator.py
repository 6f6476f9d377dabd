"""Builds CUDA source against emulator.h, and runs its kernels on the host."""

import atexit
import ctypes
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-Wl,-Bsymbolic", "-fno-strict-aliasing")
_SCHEDULER_FLAGS = ("-O1", "-U_FORTIFY_SOURCE")  # its longjmp refuses to change stacks
_KERNEL_FLAGS = (
    "-O0", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-nostdlib",
    "-ffp-contract=off", "-fsanitize=bounds,alignment", "-fsanitize-undefined-trap-on-error",
)  # fmt: skip
_SLOTS, _SLOT_BYTES = 64, 16
CACHE = "TENSORAD_EMULATOR_CACHE"  # the variable that names the folder of builds


class KernelFault(RuntimeError):
    """A kernel did something whose result CUDA leaves undefined."""


def compiler():
    """Return the command of a C++ compiler, or None if the emulator cannot be built here."""
    if sys.platform != "linux":  # it finds shared memory through the ELF loader
        return None
    commands = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["g++"], ["clang++"]]
    return next((command for command in commands if shutil.which(command[0])), None)


def kernel_names(source):
    return re.findall(r'extern "C" __global__ void (?:__launch_bounds__\(\d+\)\s+)?(\w+)', source)


@cache
def _own_folder():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _library(source, *flags):
    """Return the path of a build. The workers and subprocesses of a test run share their builds."""
    command = [*compiler(), *_FLAGS, "-x", "c++", "-", "-x", "none", *flags]
    folder = Path(os.environ.get(CACHE) or _own_folder())
    path = folder / f"{hashlib.sha256(repr((command, source)).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            fresh = Path(scratch, path.name)
            built = subprocess.run(
                [*command, "-o", fresh], input=source, capture_output=True, text=True
            )
            if built.returncode:
                raise RuntimeError(f"the kernel source does not compile:\n{built.stderr}")
            fresh.replace(path)
    return os.fspath(path)


@cache
def _scheduler():
    source = Path(__file__).with_suffix(".cpp").read_text()
    path = _library(source, *_SCHEDULER_FLAGS, "-Wl,--no-as-needed", "-lm")
    return path, ctypes.PyDLL(path)


@cache
def _separate_statics():
    """g++ would share a template's `__shared__` array between libraries, whatever its `real`."""
    version = subprocess.run([*compiler(), "--version"], capture_output=True, text=True).stdout
    return () if "clang" in version else ("-fno-gnu-unique",)


@cache
def _build(source):
    header = Path(__file__).with_suffix(".h").read_text()
    entries = "".join(f"EMULATE({name})\n" for name in kernel_names(source))
    flags = *_KERNEL_FLAGS, *_separate_statics(), _scheduler()[0]
    path = _library(f"{header}#line 1\n{source}\n{entries}", *flags)
    return ctypes.PyDLL(path)  # keeps the GIL, so launches never overlap


def entry(source, name):
    """Build `source`, and return the function that runs one of its kernels."""
    function = getattr(_build(source), f"emulate_{name}")
    function.restype = ctypes.c_char_p
    return function


def run(source, name, grid, block, arguments, descending=False):
    """Run a kernel on the bytes of its `arguments`. Bytes that are not supplied are garbage."""
    padded = [argument.ljust(_SLOT_BYTES, b"\xa5") for argument in arguments]
    padded += [b"\xa5" * _SLOT_BYTES] * (_SLOTS - len(padded))
    sizes = (ctypes.c_uint * 6)(*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3])
    values = (ctypes.c_char_p * len(padded))(*padded)
    if fault := entry(source, name)(sizes, values, ctypes.c_bool(descending)):
        raise KernelFault(f"{name}: {fault.decode()}")
