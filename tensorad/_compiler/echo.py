"""Keeps a call that has to be made twice from printing twice."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any


class Echo:
    """Stands for `sys.stdout`: counts the lines that one thread prints, or drops as many."""

    def __init__(self, lines_to_drop: int = 0) -> None:
        self.lines = 0
        self._to_drop, self._stream = lines_to_drop, sys.stdout
        self._thread: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        rest = text
        if get_ident() == self._thread:
            while self._to_drop and rest:
                _, newline, rest = rest.partition("\n")
                self._to_drop -= len(newline)
            self.lines += rest.count("\n")
        self._stream.write(rest)
        return len(text)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Be `sys.stdout` for a block. Whoever keeps hold of it later writes straight through."""
        self._stream, self._thread = sys.stdout, get_ident()
        try:
            if self._stream is not None:
                sys.stdout = self
            yield
        finally:
            self._thread = None
            # Another thread's may lie over this one, and then takes both away.
            while type(sys.stdout) is Echo and sys.stdout._thread is None:
                sys.stdout = sys.stdout._stream
