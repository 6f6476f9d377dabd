"""Builds C source into loaded libraries, unless the cache has them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tensorad._compiler import cache
from tensorad._compiler.errors import ToolchainError

# Never -ffast-math. These only drop errno and traps, which nothing reads, and make integers wrap.
_FLAGS = ("-O2", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-fopenmp-simd", "-pipe")
_LINK = ("-shared", "-fPIC", "-x", "c", "-", "-lm")

MOST_SECONDS = 600
"""How long a compiler may run before it is taken to hang."""

_CPU_INFO = "/proc/cpuinfo"
_INSTRUCTION_FIELDS = {"flags", "Features", "features", "isa"}
_MODEL_FIELDS = {"vendor_id", "cpu family", "model", "CPU implementer", "CPU part"}


class Unit(NamedTuple):
    """One library's source, and its flags beyond the usual ones."""

    source: str
    flags: tuple[str, ...]


def find_compiler() -> list[str]:
    """Return the command that `CC` names, or else the first C compiler on the path."""
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise ToolchainError(f"CC is {os.environ['CC']!r}, which is no command: {error}") from None
    for name, *options in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(name):
            return [path, *options]
    if chosen:
        raise ToolchainError(f"there is no C compiler called {chosen[0]!r}, which CC names")
    raise ToolchainError("no C compiler was found (install gcc or clang, or set CC)")


@functools.cache
def _machine() -> str:
    """Return what tells this machine from one that could not run its code."""
    fields = {}
    with suppress(OSError), open(_CPU_INFO, encoding="utf-8", errors="replace") as lines:
        for line in iter(lambda: lines.readline().strip(), ""):  # the first processor's
            name, _, value = map(str.strip, line.partition(":"))
            if name in _INSTRUCTION_FIELDS | _MODEL_FIELDS:
                fields[name] = value
    if _INSTRUCTION_FIELDS.isdisjoint(fields):  # nothing says what it can run, so share with none
        fields["host"] = platform.node()
    return repr((sys.platform, platform.machine(), platform.libc_ver(), fields))


def _key(command: list[str], source: str) -> bytes:
    """Return a library's key. The compiler is known by its file, so that a hit need not run it."""
    status = os.stat(command[0])
    facts = (command, _LINK, status.st_size, status.st_mtime_ns, _machine(), source)
    return hashlib.sha256(repr(facts).encode()).digest()


def _compile(command: list[str], source: str, path: Path) -> None:
    for tuning in (["-march=native"], []):
        try:
            done = subprocess.run(
                [*command, *tuning, *_LINK, "-o", str(path)],
                input=source.encode(),
                capture_output=True,
                timeout=MOST_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise ToolchainError(f"{command[0]} did not finish in {MOST_SECONDS} s") from None
        # Not every target has that flag. After any other failure, an untuned library would stay
        # in the cache for good.
        if done.returncode == 0 or not (b"march" in done.stderr or b"native" in done.stderr):
            break
    if done.returncode != 0:
        complaint = done.stderr.decode(errors="replace").replace(str(path), "out.so").strip()[:500]
        status = f"{command[0]} failed with status {done.returncode}"
        raise ToolchainError(f"{status}: {complaint}" if complaint else status)
    if not path.exists():
        raise ToolchainError(f"{command[0]} reported success, but wrote no library")


def _build(command: list[str], source: str, key: bytes) -> ctypes.CDLL:
    """Build outside the cache, which may be full or read-only, and load from wherever works."""
    with tempfile.TemporaryDirectory(prefix="tensorad", ignore_cleanup_errors=True) as scratch:
        path = Path(scratch, f"{key.hex()[:16]}.so")  # the loader knows a library by its path
        _compile(command, source, path)
        cache.store(key, path.read_bytes())
        try:
            return cache.fetch(key) or ctypes.CDLL(str(path))
        except OSError as error:
            reason = str(error).replace(f"{path}: ", "")  # without it, equal faults read the same
            raise ToolchainError(f"what {command[0]} built cannot be loaded: {reason}") from error


def load(units: Sequence[Unit]) -> list[ctypes.CDLL]:
    """Return a loaded library for each unit. Those not in the cache are built side by side."""
    compiler = find_compiler()

    def one(unit: Unit) -> ctypes.CDLL:
        command = [*compiler, *_FLAGS, *unit.flags]
        try:
            key = _key(command, unit.source)
            return cache.fetch(key) or _build(command, unit.source, key)
        except OSError as error:
            raise ToolchainError(f"{compiler[0]} could not be run: {error.strerror}") from error

    if len(units) <= 1:
        return list(map(one, units))
    cache.usable_folder()  # so that a warning comes from this thread, with the user's line
    with ThreadPoolExecutor(len(units)) as pool:
        return list(pool.map(one, units))
