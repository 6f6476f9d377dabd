"""`functools.cache` and `lru_cache`: what one holds, and how a recording is kept from filling it.

An entry cannot be taken out again. One made while recording might hold a stand-in, or a draw that
is then undone, and a replay would compute afresh what eager code looks up.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

MEMO: type = type(cache(int))


def contents_of(memo: Any) -> tuple[dict[Any, Any], list[Any]] | None:
    """Return a cache's table and the results in it, or None if this Python does not show them."""
    parts = [part for part in gc.get_referents(memo) if part is not vars(memo)]
    tables = [at for at, part in enumerate(parts) if type(part) is dict]
    info = memo.cache_info()
    if not tables or len(table := parts[tables[-1]]) != info.currsize:
        return None
    if info.maxsize is None:
        return table, list(table.values())
    # A bounded cache's table holds links, whose keys and results come before it.
    return table, [part for part in parts[: tables[-1]] if not isinstance(part, type)]


@contextmanager
def on_miss(memos: Sequence[Any], stop: Callable[[Any], None]) -> Iterator[None]:
    """Call `stop(memo)`, which must raise, as this thread enters a function to fill its cache."""
    if not memos:
        yield
        return
    misses = [memo.cache_info().misses for memo in memos]
    codes = {getattr(memo.__wrapped__, "__code__", None) for memo in memos}

    def hook(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and frame.f_code in codes:
            for memo, before in zip(memos, misses):
                if memo.cache_info().misses != before:
                    stop(memo)

    # Tracing is cheaper, but a debugger or a coverage tool may be using it.
    install: Any = sys.settrace if sys.gettrace() is None else sys.setprofile
    previous = None if install is sys.settrace else sys.getprofile()
    try:
        install(hook)
        yield
    finally:
        getattr(previous, "enable", lambda: install(previous))()  # cProfile installs itself
