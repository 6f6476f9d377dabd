"""Runs random programs with generated C built under the address and undefined-behaviour sanitizers.

python -m tests.compiler.sanitized [--programs N] [--fault NAME]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

COMPILER = "gcc -fsanitize=address,undefined -fno-sanitize-recover=all"

# Edits to the generated source, which show that the run can fail.
FAULTS = {
    "overrun": (r"i0 < (\d+)", r"i0 <= \1"),
    "misaligned": (r"ta_operand\(row, arrays, 0\)", r"(void *)((char *)\g<0> + 1)"),
}


def runtime():
    """Return gcc's library for the address sanitizer, or None if there is none to preload."""
    try:
        path = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
    return path if sys.platform == "linux" and os.path.isabs(path) else None


def launch(*options):
    """Run this file in a process that loads the sanitizer first, as that requires."""
    with tempfile.TemporaryDirectory() as cache:
        settings = {
            "CC": COMPILER,
            "LD_PRELOAD": runtime(),
            "ASAN_OPTIONS": "detect_leaks=0",  # Python does not free everything when it exits
            "TENSORAD_CACHE_DIR": cache,
        }
        return subprocess.run(
            [sys.executable, "-m", "tests.compiler.sanitized", "--inside", *options],
            cwd=Path(__file__).parents[2],
            env=os.environ | settings,
            capture_output=True,
            text=True,
            check=False,
        )


def separate_buffers():
    """Give every value an allocation of its own. Inside an arena, an overrun would go unseen."""
    import numpy as np

    from tensorad._compiler.native import NativeExecutor
    from tensorad._compiler.placement import Place
    from tensorad._compiler.tape import CONSTANT

    initialise, bind = NativeExecutor.__init__, NativeExecutor._bind

    def initialise_apart(self, program):
        self.extras, moved = [], {}  # an update has the very `Place` of the value that it replaces
        for node, place in program.places.items():
            if place.array < 0 and id(place) not in moved:
                moved[id(place)] = Place(program.arrays + len(self.extras))
                self.extras.append(np.empty(node.shape, node.dtype))
                if node.op is CONSTANT:
                    self.extras[-1][...] = node.params["value"]
        places = {node: moved.get(id(place), place) for node, place in program.places.items()}
        initialise(self, replace(program, places=places))

    def bind_apart(self, arenas):
        stage = bind(self, arenas)
        return lambda arrays: stage([*arrays, *self.extras])

    NativeExecutor.__init__, NativeExecutor._bind = initialise_apart, bind_apart


def run(count, fault, calls):
    import numpy as np

    import tensorad as ta
    from tensorad._compiler.listing import Listing

    del os.environ["LD_PRELOAD"]  # the compiler itself needs no checking
    separate_buffers()
    if fault is not None:
        kernels = Listing.kernels
        Listing.kernels = lambda self: re.sub(*FAULTS[fault], kernels(self), count=1)
        g = ta.compile(lambda x: (x[:5] + 1)[::-1].sum(), backend="native")
        for _ in range(2):
            g(np.ones(8))  # the first loop stays within its argument, and overruns a temporary
        return

    from tests.compiler.agreement import check_many
    from tests.compiler.calls import CASES, check_calls
    from tests.compiler.support import SHARED_PRODUCTS, SMALL_PRODUCTS, check_products, tiny_bands

    for dtype in (np.float32, np.float64):
        check_products(SMALL_PRODUCTS + SHARED_PRODUCTS, dtype)
    for family in CASES if calls else ():
        check_calls(family, np.float32)
    check_many(count - count // 2, 5, "native", shrink=False)
    with tiny_bands():
        check_many(count // 2, 6, "native", shrink=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--fault", choices=FAULTS, help="plant a fault in the generated C")
    parser.add_argument("--calls", action="store_true", help="also run the C of the fused ops")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        return run(args.programs, args.fault, args.calls)
    if runtime() is None:
        return "This needs Linux, gcc and its libasan."
    done = launch(*sys.argv[1:])
    print(done.stdout + done.stderr or f"{args.programs} programs ran clean under the sanitizers.")
    return done.returncode


if __name__ == "__main__":
    sys.exit(main())
