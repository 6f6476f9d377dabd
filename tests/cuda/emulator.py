"""Builds CUDA source against emulator.h, and runs its kernels on the host."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

_FLAGS = (
    "-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic",
    "-fno-strict-aliasing", "-U_FORTIFY_SOURCE",  # its longjmp refuses to change stacks
    "-fsanitize=bounds,alignment", "-fsanitize-undefined-trap-on-error",
)  # fmt: skip
_SLOTS, _SLOT_BYTES = 64, 16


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
def _build(source):
    entries = "".join(f"EMULATE({name})\n" for name in kernel_names(source))
    header = Path(__file__).with_suffix(".h")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        built = subprocess.run(
            [*compiler(), *_FLAGS, "-include", header, "-x", "c++", "-", "-o", library],
            input=f"{source}\n{entries}",
            capture_output=True,
            text=True,
        )
        if built.returncode:
            raise RuntimeError(f"the kernel source does not compile:\n{built.stderr}")
        return ctypes.PyDLL(os.fspath(library))  # keeps the GIL, so launches never overlap


def run(source, name, grid, block, arguments, descending=False):
    """Run a kernel on the bytes of its `arguments`. Bytes that are not supplied are garbage."""
    entry = getattr(_build(source), f"emulate_{name}")
    entry.restype = ctypes.c_char_p
    padded = [argument.ljust(_SLOT_BYTES, b"\xa5") for argument in arguments]
    padded += [b"\xa5" * _SLOT_BYTES] * (_SLOTS - len(padded))
    sizes = (ctypes.c_uint * 6)(*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3])
    if fault := entry(sizes, (ctypes.c_char_p * len(padded))(*padded), ctypes.c_bool(descending)):
        raise KernelFault(f"{name}: {fault.decode()}")
