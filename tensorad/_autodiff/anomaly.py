"""`detect_anomaly`: finds the op that makes the first NaN."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tensorad._autodiff.taylor import Series
from tensorad._core.frames import users_frame
from tensorad._core.mode import Reader, current_mode, switch
from tensorad._core.node import Node
from tensorad._core.op import Op, Patch
from tensorad._core.protocols import whole_batch
from tensorad._core.registry import LIBRARY_STATE
from tensorad._core.tensor import Tensor

# These only move values, so a NaN that is there on purpose may pass, on its way to being masked.
_MOVES = {
    "identity", "stop_gradient", "recall", "copy", "transfer", "view", "put_view", "gather",
    "scatter", "concatenate", "where", "sort", "real", "imag", "complex",
}  # fmt: skip


def _has_nan(value: Any) -> bool:
    if isinstance(value, Tensor):
        value = whole_batch(value)
        value = value._backend.to_host(value._array) if value.dtype.kind in "fc" else 0
    if isinstance(value, Patch | Series):
        return _has_nan(value.operands if isinstance(value, Patch) else value.terms)
    if isinstance(value, tuple | list | dict):
        return any(map(_has_nan, value.values() if isinstance(value, dict) else value))
    return isinstance(value, np.ndarray | float | complex) and bool(np.isnan(value).any())


def _line() -> str:
    frame, _ = users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class _Detector(Reader):
    """Checks the result of each op and of each rule.

    The steps inside a rule are not checked: a NaN there is harmless if a zero multiplies it.
    """

    inspects = True

    def __init__(self) -> None:
        self._lines: WeakKeyDictionary[Node, str] = WeakKeyDictionary()
        self._rules_running = 0

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> None:
        if not self._rules_running and op.name not in _MOVES and _has_nan(results):
            cause = "was given a NaN" if _has_nan(operands[op.overwrites :]) else "made a NaN"
            raise FloatingPointError(f"detect_anomaly: {op.name} {cause}, at {_line()}.")

    def noted(self, node: Node) -> None:
        self._lines[node] = _line()

    def run_rule(self, subject: Node | Op, rule: Callable[[], Any]) -> Any:
        self._rules_running += 1
        try:
            result = rule()
        finally:
            self._rules_running -= 1
        if self._rules_running or not _has_nan(result):
            return result
        if isinstance(subject, Op):
            name, line = subject.name, _line()
        else:
            name = subject.op.name
            line = self._lines.get(subject, "a line that ran outside detect_anomaly")
        raise FloatingPointError(f"detect_anomaly: the derivative of {name} is NaN, at {line}.")


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raise `FloatingPointError` at the first NaN in a block, forward or backward.

    The message names the op and your line. For a NaN in a backward pass, that is the line where
    the op ran. Ops that only move or select values let a NaN pass. Everything is slower inside the
    block, and compiled functions run eagerly.

    Examples
    --------
    >>> with ta.detect_anomaly():  # doctest: +ELLIPSIS
    ...     ta.grad(lambda b: (-2.0) ** b)(2.0)
    Traceback (most recent call last):
    FloatingPointError: detect_anomaly: the derivative of power is NaN, at ...
    """
    readers = current_mode().readers
    for reader in readers:  # a replay would check nothing
        reader.escaped(LIBRARY_STATE[0], "detect_anomaly()")
    with switch(readers=(*readers, _Detector())):
        yield
