"""Keeps a call that has to be made twice from printing twice."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any


class Echo:
    """Stands for `sys.stdout`: measures what one thread prints, or drops as much as `first` saw.

    It goes by lines, since a tensor that stands in for an array prints at another length.
    """

    def __init__(self, first: Echo | None = None) -> None:
        self.lines = self.column = 0
        self._skipped = (0, 0) if first is None else (first.lines, first.column)
        self._stream = sys.stdout
        self._thread: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if get_ident() != self._thread:
            return self._stream.write(text)
        lines, column = self._skipped
        for part in text.splitlines(keepends=True):
            ends = part.endswith("\n")
            if self.lines > lines:
                self._stream.write(part)
            elif self.lines == lines:
                self._stream.write(part[max(column - self.column, 0) :] or "\n" * ends)
            self.lines, self.column = self.lines + ends, 0 if ends else self.column + len(part)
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
