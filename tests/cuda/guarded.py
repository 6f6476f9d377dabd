"""Runs kernel cases with each buffer against a page that may not be touched.

A fault kills the process, so test_emulator.py runs this as a program:

    python -m tests.cuda.guarded [FILE OLD NEW]

It prints the kernels that it has launched. Given a kernel file, it runs only the cases of that,
with OLD replaced by NEW in the sources.
"""

import ctypes
import mmap
import resource
import sys

import numpy as np

from tensorad._backend import cuda, cuda_launch
from tests.cuda import standin
from tests.cuda.case import check
from tests.cuda.cases import BY_FILE, CASES
from tests.cuda.standin.runtime import machine

PAGE = mmap.PAGESIZE
_libc = ctypes.CDLL(None)


def guarded_pointer(cupy, nbytes, at_end):
    """A buffer can touch only one of its two guard pages, so each side needs its own run."""
    inner = -(-nbytes // PAGE) * PAGE
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), np.uint8)
    pages.fill(0xFF)
    first = pages.ctypes.data + PAGE
    for guard in (first - PAGE, first + inner):
        assert _libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(PAGE), 0) == 0
    start = first + inner - nbytes if at_end else first
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(start, nbytes, pages), 0)


def main(file=None, *edit):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    cupy = sys.modules["cupy"] = standin.new_cupy()
    read = cuda_launch.kernel_source
    if edit:
        cuda_launch.kernel_source = lambda *path: read(*path).replace(*edit)
    backend = cuda.backend(0)
    for name, make in BY_FILE.get(file, CASES).items():
        print(name, file=sys.stderr, flush=True)
        case = make(np.float32)
        for at_end in (True, False):
            backend._lend = lambda nbytes, at_end=at_end: guarded_pointer(cupy, nbytes, at_end)
            check(backend, case)
    print(*set(machine.launches))


if __name__ == "__main__":
    main(*sys.argv[1:])
