"""`ta.profile`: where the time goes, by op and by kernel.

Eager code has no hook to pay for. While any thread profiles, `evaluate` and `pullback` of every op
class are swapped for timed ones, which also catches the backward pass on raw arrays. A profile is
no reader, since a reader changes how that pass and compiled functions run.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from math import prod
from time import perf_counter
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

from tensorad._backend.cuda import open_backends
from tensorad._core.op import Op
from tensorad._ops.creation import Alias
from tensorad._ops.gather import index_shape
from tensorad._ops.views import Update, view

P = ParamSpec("P")
T = TypeVar("T")

running: list[profile] = []
"""The profiles that are running, in any thread."""

_swapped: list[tuple[type[Op], str, Any]] = []
_lock = threading.Lock()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.profiles: list[profile] = []
        self.bindings: dict[Any, Any] = {}
        """What executors have prepared for this thread's profiles. It goes when they end."""
        self.within: str | None = None
        """The kind of the innermost measurement."""
        self.inner = 0.0
        """The seconds that the measurements inside that one have taken."""


thread = _Thread()


@dataclass(frozen=True)
class Row:
    """The totals of one op, derivative rule or kernel. `profile` describes the fields."""

    kind: str
    name: str
    calls: int
    seconds: float
    bytes: int


class profile:
    """Measure what this thread runs in a block: time, calls and bytes, by op or kernel.

    Results are the same as without it, and compiled functions still replay. Printing the profile
    gives a table. On CUDA it waits for each op, so that the time is that op's own.

    Attributes
    ----------
    rows : list
        The slowest first. Each has `name`, `calls`, `seconds`, `bytes` (the size of its results)
        and `kind`: "op" for an eager op, "backward" for an op's derivative rule with all that it
        runs, or "kernel" for a step of a compiled function.
    compile_seconds : float
        The time of the calls that recorded and compiled. Their ops are in no row.
    seconds : float
        The time of the whole block, once it has ended.

    Examples
    --------
    >>> x = ta.ones(100).requires_grad_()
    >>> with ta.profile() as p:
    ...     ta.sin(ta.sin(x)).sum().backward()
    >>> sorted((row.kind, row.calls, row.bytes) for row in p.rows if row.name == "sin")
    [('backward', 2, 1600), ('op', 2, 1600)]
    """

    __module__ = "tensorad"

    def __init__(self) -> None:
        self.seconds = self.compile_seconds = self._start = 0.0
        self._totals: dict[tuple[str, str], tuple[int, float, int]] = {}

    def __enter__(self) -> profile:
        with _lock:
            if self in running:
                raise RuntimeError("profile: this one is already running. Make a new ta.profile().")
            if not running:
                _swap_in()
            running.append(self)
        thread.profiles.append(self)
        self._start = perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.seconds += perf_counter() - self._start
        thread.profiles.remove(self)
        if not thread.profiles:
            thread.bindings.clear()
        with _lock:
            running.remove(self)
            while _swapped and not running:
                setattr(*_swapped.pop())

    @property
    def rows(self) -> list[Row]:
        """The totals, the slowest first."""
        rows = [Row(*key + totals) for key, totals in list(self._totals.items())]
        return sorted(rows, key=lambda row: -row.seconds)

    def _add(self, kind: str, name: str, seconds: float, size: int) -> None:
        if kind == "compile":
            self.compile_seconds += seconds
        else:
            calls, old_seconds, old_size = self._totals.get((kind, name), (0, 0.0, 0))
            self._totals[kind, name] = calls + 1, old_seconds + seconds, old_size + size

    def __repr__(self) -> str:
        rows = self.rows
        total = self.seconds + (perf_counter() - self._start if self in running else 0)
        run = total - self.compile_seconds

        def line(seconds: float, calls: str, size: str, kind: str, name: str) -> str:
            share = seconds / run if run > 0 else 0
            return f"{1e3 * seconds:10.3f} {share:6.1%} {calls:>9} {size:>14}  {kind:8} {name}"

        other = run - sum(row.seconds for row in rows)
        return "\n".join([
            f"{'ms':>10} {'share':>6} {'calls':>9} {'bytes':>14}  {'kind':8} name",
            *[line(r.seconds, f"{r.calls:,}", f"{r.bytes:,}", r.kind, r.name) for r in rows],
            line(other, "", "", "other", "Python, and all that is no op or kernel"),
            f"{1e3 * run:10.3f} ms running, and {1e3 * self.compile_seconds:.3f} ms compiling",
        ])  # fmt: skip


def _now() -> float:
    for backend in open_backends():
        backend.synchronize()
    return perf_counter()


def measure(kind: str, name: str, work: Callable[[], T], size: Callable[[T], int]) -> T:
    """Return `work()`, and add it to this thread's profiles. No time is counted twice."""
    outer, inner = thread.within, thread.inner
    if not thread.profiles or outer == "compile" or (outer and kind in ("op", "backward")):
        return work()
    start, written = _now(), 0
    try:
        thread.within, thread.inner = kind, 0.0
        result = work()
        end = _now()
        written = size(result)
        return result
    except BaseException:
        end = perf_counter()
        raise
    finally:
        own = end - start - thread.inner
        thread.within, thread.inner = outer, inner + end - start
        for each in thread.profiles:
            each._add(kind, name, own, written)


def compiling(function: Callable[P, T]) -> Callable[P, T]:
    """Make a profile count the calls of `function` as compile time."""

    @wraps(function)
    def counted(*args: P.args, **kwargs: P.kwargs) -> T:
        return measure("compile", "", lambda: function(*args, **kwargs), lambda result: 0)

    return counted


def _size(values: Any) -> int:
    """Return the bytes in arrays, tensors or nodes. A patch has none: it runs later, as an op."""
    if type(values) in (list, tuple):
        return sum(map(_size, values))
    return prod(values.shape) * values.dtype.itemsize if hasattr(values, "dtype") else 0


def written_bytes(op: Op, operands: Sequence[Any], params: dict[str, Any], result: Any) -> int:
    """Return how many bytes an op writes. Operands and results are arrays or nodes."""
    if op is view or isinstance(op, Alias):
        return 0
    if isinstance(op, Update):
        indices = operands[2:]
        shape = index_shape(indices) + params["layout"].shape[len(indices) :]
        return prod(shape) * result.dtype.itemsize
    return _size(result)


def _timed_evaluate(evaluate: Callable[..., Any]) -> Callable[..., Any]:
    def timed(op: Op, backend: Any, /, *operands: Any, **params: Any) -> Any:
        return measure(
            "op",
            op.name,
            lambda: evaluate(op, backend, *operands, **params),
            lambda result: written_bytes(op, operands, params, result),
        )

    return timed


def _timed_pullback(pullback: Callable[..., Any]) -> Callable[..., Any]:
    def timed(op: Op, /, *args: Any, **kwargs: Any) -> Any:
        return measure("backward", op.name, lambda: pullback(op, *args, **kwargs), _size)

    return timed


def _swap_in() -> None:
    """Time the methods of every op class. An op need not be in `OPS`."""
    kinds: list[type[Op]] = [Op]
    for kind in kinds:
        kinds += [subclass for subclass in kind.__subclasses__() if subclass not in kinds]
        for name, timed in (("evaluate", _timed_evaluate), ("pullback", _timed_pullback)):
            if isinstance(method := vars(kind).get(name), FunctionType):
                _swapped.append((kind, name, method))
                setattr(kind, name, timed(method))
