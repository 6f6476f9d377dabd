"""Inputs for each hand-written kernel, with the results that NumPy gives in float64.

Each module is named after a file in `kernels/cuda/`. Its `CASES` holds, by name, functions from a
dtype to a `Case`.
"""

import pkgutil
from importlib import import_module

BY_FILE = {
    f"{module.name}.cu": import_module(f"{__name__}.{module.name}").CASES
    for module in pkgutil.iter_modules(__path__)
}
CASES = {name: make for cases in BY_FILE.values() for name, make in cases.items()}
