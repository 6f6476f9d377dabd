"""A save replaces a file whole, or not at all."""

import errno
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import tensorad as ta

resource = pytest.importorskip("resource", reason="needs POSIX")


@pytest.fixture(params=["unnamed", "named", "unlinkable"])
def temporary_files(request, monkeypatch):
    """Each way of writing: as on Linux, as elsewhere, and where a file cannot be given a name."""

    def refuse(*args, **kwargs):
        raise OSError(errno.EXDEV, "no links here")

    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    elif request.param == "unlinkable":
        monkeypatch.setattr(os, "link", refuse)


def assert_alone(path, value):
    assert ta.load(path) == value
    assert list(path.parent.iterdir()) == [path]


def has_unnamed_files(folder):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
    except (AttributeError, OSError):
        return False
    return True


KILLED_HALFWAY = """
import os, resource, signal, sys
import tensorad as ta
ta.save("old", sys.argv[1])
signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
ta.save(ta.ones(100_000), sys.argv[1])
"""


def test_a_save_that_is_killed_halfway(path):
    done = subprocess.run(
        [sys.executable, "-c", KILLED_HALFWAY, path], cwd=Path(__file__).parents[2]
    )
    assert done.returncode == -signal.SIGKILL
    assert ta.load(path) == "old"
    if has_unnamed_files(path.parent):
        assert_alone(path, "old")


def test_a_write_that_fails_halfway(path, temporary_files):
    ta.save("old", path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"save: File too large.*run\.safetensors") as caught:
            ta.save(ta.ones(100_000), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert_alone(path, "old")


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_an_interrupt(call, path, temporary_files, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    ta.save("old", path)
    monkeypatch.setattr(os, call, interrupt)
    with pytest.raises(KeyboardInterrupt):
        ta.save("new", path)
    assert_alone(path, "old")


def test_permissions_follow_the_umask_and_then_the_old_file(path, temporary_files):
    umask = os.umask(0o027)
    try:
        ta.save("old", path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o606)
        ta.save("new", path)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o606
    assert_alone(path, "new")


def test_a_read_only_file_is_kept(path, monkeypatch):
    ta.save("old", path)
    path.chmod(0o444)
    if os.geteuid() == 0:  # who may write any file
        monkeypatch.setattr(os, "access", lambda *args: False)
    with pytest.raises(PermissionError, match=path.name):
        ta.save("new", path)
    assert_alone(path, "old")


def test_a_link_is_followed_even_before_its_target_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("store")
    os.symlink(target := Path("store", "é" * 127), "latest")
    for value in ("first", "second"):
        ta.save(value, "latest")
        assert os.path.islink("latest")
        assert_alone(target, value)


def test_a_pipe_is_written_and_not_replaced(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        ta.save("through", pipe)
        path.write_bytes(reader.read())
    assert (ta.load(path), pipe.is_fifo()) == ("through", True)


@pytest.mark.parametrize(
    ("name", "error"),
    [("", IsADirectoryError), ("new/", IsADirectoryError), ("no/file", FileNotFoundError)],
)
def test_a_path_that_cannot_be_a_file(name, error, tmp_path):
    with pytest.raises(error) as caught:
        ta.save(1, f"{tmp_path}/{name}")
    assert caught.value.filename == f"{tmp_path}/{name}"
    assert not list(tmp_path.iterdir())
