"""Time `import tensorad`, which includes NumPy's import, beside `import numpy`."""

import argparse
import os
import subprocess
import sys
import tempfile
from statistics import median

from processes import ROOT

TARGET = 2


def seconds(module: str, cache: str) -> float:
    """Return the time of one import in a new process, which keeps byte code in `cache`."""
    code = f"from time import perf_counter as t; s = t(); import {module}; print(t() - s)"
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    rounds = range(parser.parse_args().rounds)
    with tempfile.TemporaryDirectory() as cache:
        seconds("tensorad", cache)  # an installed package has its byte code
        times = [(seconds("numpy", cache), seconds("tensorad", cache)) for _ in rounds]
    numpy, ours = map(median, zip(*times))
    verdict = "met" if ours <= TARGET * numpy else "MISSED"
    print(f"numpy {numpy:.3f} s, tensorad {ours:.3f} s")
    print(f"{ours / numpy:.2f} times NumPy's time; at most {TARGET}: {verdict}")


if __name__ == "__main__":
    main()
