"""`ta.compile`. The rest of the compiler is imported when it is first called."""

import operator
from collections.abc import Callable
from typing import Any


def compile(
    f: Callable[..., Any] | None = None,
    backend: str = "auto",
    check: bool = False,
    max_recordings: int = 8,
) -> Any:
    """Return a function that does what `f` does, by replaying a recording of it.

    The first call runs `f` and records every op, through `backward` and the optimizer too. Later
    calls replay that as generated C, or as a CUDA graph, while everything that it relied on still
    holds; otherwise `f` is recorded again. What cannot be replayed runs eagerly, after one
    `CompileWarning`. `print` and the like happen only while recording.

    Parameters
    ----------
    f : callable
        A function, method or module. Leave it out to get a decorator with the other options.
    backend : {"auto", "native", "replay"}
        "native" insists on generated C or CUDA, and "replay" on NumPy or CuPy calls.
    check : bool
        Whether to compare every replay with an eager call, and raise if they differ.
    max_recordings : int
        How many recordings to make, for each instance if `f` is a method. After that, a call that
        fits none of them runs eagerly.

    Returns
    -------
    callable
        It also has `stats`, `tape(*args)` and `source(*args)`.

    Examples
    --------
    >>> f = ta.compile(lambda x: x * x if x > 0 else -4 * x)
    >>> [f(ta.tensor(x)).item() for x in (3.0, -2.0, 5.0)]
    [9.0, 8.0, 25.0]
    >>> f.stats
    CompileStats(recordings=2, replays=1, eager_calls=0, reasons=[])
    """
    if backend not in ("auto", "native", "replay"):
        raise ValueError(f'compile: backend is {backend!r}, expected "auto", "native" or "replay".')
    if operator.index(max_recordings) < 1:
        raise ValueError(f"compile: max_recordings is {max_recordings}, but must be at least 1.")
    if f is None:
        return lambda f: compile(f, backend, check, max_recordings)
    if not callable(f):
        raise TypeError(f"compile: got a {type(f).__name__}, expected a function or a module.")
    from tensorad._compiler.function import Compiled
    from tensorad._compiler.wrappers import CompiledModule

    is_module = not isinstance(f, type) and hasattr(f, "named_parameters")
    compiled = Compiled(f, backend, check, max_recordings)
    return CompiledModule(compiled) if is_module else compiled
