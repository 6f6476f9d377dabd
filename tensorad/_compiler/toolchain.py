"""Builds C source into loaded libraries, through a private cache on disk."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tensorad._compiler.errors import ToolchainError

# Never -ffast-math. These only drop errno and traps, which nothing reads, and make integers wrap.
_FLAGS = ("-O2", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-fopenmp-simd", "-pipe")
_LINK = ("-shared", "-fPIC", "-x", "c", "-", "-lm")
_DIGEST_BYTES = hashlib.sha256().digest_size


class Unit(NamedTuple):
    """One library's source, and its flags beyond the usual ones."""

    source: str
    flags: tuple[str, ...]


def find_compiler() -> list[str]:
    """Return the command that `CC` names, or else the first C compiler on the path."""
    chosen = shlex.split(os.environ.get("CC", ""))
    for name, *options in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(name):
            return [path, *options]
    if chosen:
        raise ToolchainError(f"there is no C compiler called {chosen[0]!r}, which CC names")
    raise ToolchainError("no C compiler was found (install gcc or clang, or set CC)")


@cache
def _processor() -> str:
    """Return what tells this processor from one that could not run its code."""
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return platform.machine() + line
    return f"{platform.machine()} {platform.node()}"


def _cache_folder() -> Path | None:
    """Return the cache, or None if it cannot be made or others could plant code in it."""
    try:
        if not (folder := os.environ.get("TENSORAD_CACHE_DIR")):
            folder = os.path.join(
                os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tensorad"
            )
        os.makedirs(folder, mode=0o700, exist_ok=True)
        status = os.stat(folder)
    except (OSError, RuntimeError):
        return None
    is_shared = hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022)
    return None if is_shared else Path(folder).resolve()


def _is_whole(path: Path) -> bool:
    """Whether the file ends in the digest of the rest. Loading half a library can crash."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]


def _compile(command: list[str], source: str, path: Path) -> None:
    """Build the library at `path`, which appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        for tuning in (["-march=native"], []):  # not every target has that flag
            arguments = [*command, *tuning, *_LINK, "-o", str(built)]
            done = subprocess.run(
                arguments, input=source.encode(), capture_output=True, check=False
            )
            if done.returncode == 0 and built.exists():
                break
        else:
            complaint = done.stderr.decode(errors="replace").strip()[:500]
            raise ToolchainError(f"{command[0]} failed with status {done.returncode}: {complaint}")
        data = built.read_bytes()
        built.write_bytes(data + hashlib.sha256(data).digest())
        os.replace(built, path)


def _load_from(folder: Path, compiler: list[str], unit: Unit) -> ctypes.CDLL:
    command = [*compiler, *_FLAGS, *unit.flags]
    status = os.stat(compiler[0])
    key = repr((command, status.st_size, status.st_mtime_ns, _processor(), unit.source))
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.so"
    if not _is_whole(path):
        _compile(command, unit.source, path)
    return ctypes.CDLL(str(path))


def _load(compiler: list[str], unit: Unit) -> ctypes.CDLL:
    if folder := _cache_folder():
        with suppress(OSError):  # full, read-only, or mounted so that nothing in it may run
            return _load_from(folder, compiler, unit)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            return _load_from(Path(scratch), compiler, unit)
    except OSError as error:
        raise ToolchainError(
            f"the generated library could not be built or loaded: {error}"
        ) from error


def load(units: Sequence[Unit]) -> list[ctypes.CDLL]:
    """Return a loaded library for each unit. Those not in the cache are built side by side."""
    compiler = find_compiler()
    with ThreadPoolExecutor(len(units)) as pool:
        return list(pool.map(lambda unit: _load(compiler, unit), units))
