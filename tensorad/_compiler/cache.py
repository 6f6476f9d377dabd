"""The folder in which built libraries outlive their process.

It takes no lock, so a process that dies can block no other. A library appears by rename, and any
failure to read or write one is only a miss.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tensorad._compiler.errors import warn

MOST_BYTES = 128 << 20

_ABANDONED_AFTER = 3600  # seconds; a partial file that is younger may still have its writer
_DIGEST_BYTES = hashlib.sha256().digest_size
_OURS = re.compile(r"[0-9a-f]{40}\.so(\.\w+\.part)?")  # the folder may hold a user's files too
_refused: set[str] = set()  # the folders that this process has already warned of


def usable_folder() -> Path | None:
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
    if is_shared and folder not in _refused:
        _refused.add(folder)
        warn(
            f"compile: the cache {folder} is not used, since another user owns it or can write to "
            "it, so each process builds its code anew. Make it private with chmod 700, or set "
            "TENSORAD_CACHE_DIR."
        )
    return None if is_shared else Path(folder).resolve()


def _name(key: bytes) -> str:
    return f"{key.hex()[:40]}.so"


def _seal(key: bytes, library: bytes) -> bytes:
    """Return what a file ends in. It covers the key, so a library serves under no other name."""
    return hashlib.sha256(key + library).digest()


def fetch(key: bytes) -> ctypes.CDLL | None:
    """Load the library stored under `key`, if it is there and whole. Half of one can crash."""
    if (folder := usable_folder()) is None:
        return None
    path = folder / _name(key)
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if _seal(key, data[:-_DIGEST_BYTES]) != data[-_DIGEST_BYTES:]:
        return None
    try:
        library = ctypes.CDLL(str(path))
    except OSError:  # it is no library after all, or nothing on this mount may run
        with suppress(OSError):
            path.unlink()
        return None
    with suppress(OSError):
        os.utime(path)  # for `_trim`; many mounts keep no access times
    return library


def store(key: bytes, library: bytes) -> None:
    """Keep `library` under `key`, if the cache can be written."""
    if (folder := usable_folder()) is None:
        return
    with suppress(OSError):
        _trim(folder, MOST_BYTES - len(library) - _DIGEST_BYTES)
        handle, partial = tempfile.mkstemp(".part", f"{_name(key)}.", folder)
        try:
            with open(handle, "wb") as file:
                file.write(library + _seal(key, library))
            os.replace(partial, folder / _name(key))
        finally:
            Path(partial).unlink(missing_ok=True)


def _trim(folder: Path, room: int) -> None:
    """Delete abandoned partial files, and the longest unused libraries beyond `room` bytes.

    A process that has loaded a library keeps it when the file goes.
    """
    libraries = []
    for name in filter(_OURS.fullmatch, os.listdir(folder)):
        with suppress(OSError):  # another process may be trimming too
            status = os.stat(path := os.path.join(folder, name))
            if name.endswith(".so"):
                libraries.append((status.st_mtime_ns, status.st_size, path))
            elif time.time() - status.st_mtime > _ABANDONED_AFTER:
                os.unlink(path)
    for _, size, path in sorted(libraries, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                os.unlink(path)
