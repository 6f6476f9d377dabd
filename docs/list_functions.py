"""Prints functions.md, the table of array functions, from the code. `make docs` runs it."""

import inspect

import tensorad as ta
from tensorad._core.registry import FUNCTIONS

OTHER_LAYERS = tuple(
    f"tensorad.{layer}"
    for layer in ("_autodiff", "_backend", "_compiler", "_files", "_toolbox", "nn")
)
HEADER = """\
# Functions

Every array function in `ta`. `make docs` generates this page from the code.

Each follows NumPy and the array API standard (2024.12), or in `special` SciPy. Each differentiates
wherever its result is floating, runs on both devices and compiles. The last column says whether
NumPy's or SciPy's own function of that name takes tensors too. See [limits.md](limits.md) for where
they differ.

| Function | Does | Dispatched |
|---|---|---|"""


def is_array_function(value):
    return inspect.isfunction(value) and not value.__module__.startswith(OTHER_LAYERS)


def rows():
    dispatched = {inspect.unwrap(function) for function in FUNCTIONS.values()}
    for module in (ta, ta.linalg, ta.fft, ta.special):
        prefix, names = f"{module.__name__}.".removeprefix("tensorad."), {}
        for name in sorted(module.__all__):
            if is_array_function(function := inspect.unwrap(getattr(module, name))):
                names.setdefault(function, []).append(f"`{prefix}{name}`")
        for function, aliases in names.items():
            summary = inspect.getdoc(function).splitlines()[0].replace("|", r"\|")
            mark = "yes" if function in dispatched else ""
            yield f"| {', '.join(aliases)} | {summary} | {mark} |"


if __name__ == "__main__":
    print(HEADER, *rows(), sep="\n")
