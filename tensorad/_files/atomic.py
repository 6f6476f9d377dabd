"""Replaces a file so that, whatever happens, it holds all of its old contents or all of the new."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


def replace_file(path: str, data: bytes) -> None:
    """Give `path` these contents. A link is followed, and an old file keeps its permissions."""
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    if old is not None and not stat.S_ISREG(old.st_mode):  # renaming would destroy a device or pipe
        with open(path, "wb") as stream:
            stream.write(data)
        return
    if old is not None and not os.access(path, os.W_OK):  # renaming would not notice
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    if not os.path.basename(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))

    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".tensorad-{os.urandom(8).hex()}.tmp")
    try:
        if not _write_unnamed(temporary, data, old):
            with open(temporary, "xb") as file:
                _fill(file, data, old)
        os.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    with suppress(OSError), _opened(folder) as descriptor:  # not every system can sync a folder
        os.fsync(descriptor)


@contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _fill(file: BinaryIO, data: bytes, old: os.stat_result | None) -> None:
    """Write `data` through to the disk. The permissions come first, as the data may be private."""
    if old is not None and os.name == "posix":
        with suppress(OSError):  # only root may give a file away
            os.fchown(file.fileno(), old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
        with suppress(OSError):  # some file systems have no modes
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


def _write_unnamed(path: str, data: bytes, old: os.stat_result | None) -> bool:
    """Write a file that gets its name only once it is whole, so that a kill leaves no litter.

    Return False where the system or the file system cannot do that.
    """
    folder, name = os.path.split(path)
    try:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except (AttributeError, OSError):
        return False
    with open(descriptor, "wb") as file:
        _fill(file, data, old)
        try:
            with _opened(folder) as parent:  # with a folder's descriptor, the link is followed
                os.link(f"/proc/self/fd/{descriptor}", name, dst_dir_fd=parent)
        except OSError:
            return False
    return True
