"""The compile cache and the C compiler under faults: a right result, or a clear error."""

import ctypes
import errno
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import tensorad as ta
from tensorad._compiler import cache, toolchain
from tensorad._compiler.errors import ToolchainError

ROOT = Path(__file__).parents[2]


class Bench:
    """An empty cache, and a compiler that counts its runs."""

    def __init__(self, root, compiler):
        self.root, self.folder, self.script = root, root / "cache", root / "cc"
        self._compiler, self._log = compiler, root / "log"
        self._log.touch()
        self.before_compiling("")

    def before_compiling(self, shell):
        """Have the compiler run `shell` first, with its output's path in $out."""
        lines = ["#!/bin/sh", f'echo "$*" >> "{self._log}"', "for out; do :; done", shell]
        self.script.write_text("\n".join([*lines, f'exec "{self._compiler}" "$@"\n']))
        self.script.chmod(0o700)

    @property
    def runs(self):
        return self._log.read_text().splitlines()

    def files(self):
        return set(self.folder.iterdir())

    def plant(self, number):
        """Put a library in the cache that this process has not loaded, and return its file."""
        elsewhere = self.root / f"elsewhere{number}"
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TENSORAD_CACHE_DIR", str(elsewhere))
            answer(number)
        (built,) = elsewhere.iterdir()
        self.folder.mkdir(0o700, exist_ok=True)
        (self.folder / built.name).write_bytes(built.read_bytes())
        return self.folder / built.name


@pytest.fixture
def bench(tmp_path, monkeypatch, c_compiler):
    bench = Bench(tmp_path, c_compiler[0])
    monkeypatch.setenv("TENSORAD_CACHE_DIR", str(bench.folder))
    monkeypatch.setenv("CC", str(bench.script))
    return bench


def answer(number, *flags):
    """Return what a library gives that is written to give `number`."""
    (library,) = toolchain.load([toolchain.Unit(f"int f(void) {{ return {number}; }}", flags)])
    return library.f()


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, lambda data: data[:5000], lambda data: b"", lambda data: bytes(len(data))],
    ids=["one bit", "half written", "empty", "zeroed"],
)
def test_a_damaged_library_is_rebuilt_once(damage, bench):
    path = bench.plant(7)
    path.write_bytes(damage(path.read_bytes()))
    assert [answer(7), answer(7)] == [7, 7]
    assert len(bench.runs) == 2
    assert bench.files() == {path}


def test_a_whole_library_under_another_name_is_not_used(bench):
    bench.plant(7).write_bytes(bench.plant(8).read_bytes())
    assert answer(7) == 7


def test_a_folder_in_a_librarys_place_is_passed_over(bench):
    path = bench.plant(7)
    path.unlink()
    path.mkdir()
    assert answer(7) == 7
    assert bench.files() == {path}


# Permissions do not bind the superuser, so these make the calls themselves fail.
@pytest.mark.parametrize(
    ("module", "call", "code"), [(tempfile, "mkstemp", errno.EROFS), (os, "replace", errno.ENOSPC)]
)
def test_a_cache_that_cannot_be_written_is_still_read(module, call, code, bench, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    path = bench.plant(7)
    monkeypatch.setattr(module, call, refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [answer(7), answer(8)] == [7, 8]
    assert len(bench.runs) == 2
    assert bench.files() == {path}


@pytest.mark.parametrize("in_cache", [True, False], ids=["the cache", "the temporary folder"])
def test_one_folder_may_forbid_running_code(in_cache, bench, monkeypatch):
    def load(path, real=ctypes.CDLL):
        if (Path(path).parent == bench.folder.resolve()) == in_cache:
            raise OSError(f"{path}: failed to map segment from shared object")
        return real(path)

    monkeypatch.setattr(ctypes, "CDLL", load)
    assert answer(7) == 7


def test_a_library_is_not_taken_from_a_folder_that_others_can_write(bench):
    bench.plant(7)
    bench.folder.chmod(0o777)
    with pytest.warns(ta.CompileWarning, match="chmod 700") as caught:
        assert (answer(7), answer(8)) == (7, 8)
    assert (len(bench.runs), len(caught)) == (3, 1)


@pytest.mark.parametrize(
    ("ours", "theirs", "shared"),
    [
        ("flags : sse2 avx2", "flags : sse2 avx2 avx512f", False),
        ("Features : fp asimd", "Features : fp asimd sve", False),
        ("model : 85\nflags : sse2", "model : 1\nflags : sse2", False),
        ("cpu : unknown", "cpu : unknown", False),
        ("cpu MHz : 2000\nflags : sse2", "cpu MHz : 3100\nflags : sse2", True),
    ],
)
def test_hosts_share_a_library_only_if_their_processors_are_alike(
    ours, theirs, shared, bench, monkeypatch
):
    monkeypatch.setattr(toolchain, "_machine", toolchain._machine.__wrapped__)
    monkeypatch.setattr(toolchain, "_CPU_INFO", bench.root / "cpuinfo")
    for host, processor in [("a", ours), ("b", theirs), ("a", ours)]:
        (bench.root / "cpuinfo").write_text(f"processor : 0\n{processor}\n\n")
        monkeypatch.setattr(toolchain.platform, "node", lambda host=host: host)
        assert answer(7) == 7
    assert len(bench.runs) == len(bench.files()) == (1 if shared else 2)


def test_other_flags_or_another_compiler_build_anew(bench):
    assert [answer("N", "-DN=1"), answer("N", "-DN=2")] == [1, 2]
    bench.before_compiling('set -- "$@" -UN -DN=3')
    assert answer("N", "-DN=2") == 3


def test_the_longest_unused_libraries_make_room(bench, monkeypatch):
    paths = [bench.plant(number) for number in range(3)]
    notes = bench.folder / "notes.so"
    notes.write_bytes(bytes(100_000))
    for age, path in enumerate([notes, *paths]):
        os.utime(path, (age, age))
    monkeypatch.setattr(cache, "MOST_BYTES", int(3.5 * paths[0].stat().st_size))
    assert [answer(0), answer(3)] == [0, 3]
    assert [path.exists() for path in [notes, *paths]] == [True, True, False, True]
    assert sum(path.stat().st_size for path in bench.files() - {notes}) <= cache.MOST_BYTES


def test_a_loaded_library_outlives_its_file(bench, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 0)
    f = ta.compile(lambda x: x + 1, backend="native")
    f(np.ones(2))
    (library,) = bench.files()
    answer(7)
    assert not library.exists()
    assert (f(np.zeros(2)).tolist(), f.stats.replays) == ([1, 1], 1)


def test_what_a_killed_writer_left_is_cleared_but_not_a_live_ones_file(bench):
    bench.folder.mkdir(0o700)
    dead, live = (bench.folder / f"{'a' * 40}.so.{name}.part" for name in ("dead", "live"))
    dead.touch()
    live.touch()
    os.utime(dead, (time.time() - 86_400,) * 2)
    answer(7)
    assert (dead.exists(), live.exists()) == (False, True)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ('echo "cannot write $out" >&2; exit 3', "failed with status 3: cannot write"),
        ('echo half > "$out"; kill -9 $$', "failed with status -9"),
        ("exit 0", "wrote no library"),
        ('echo junk > "$out"; exit 0', "cannot be loaded"),
        ("exec sleep 30", "did not finish"),
    ],
)
def test_a_failing_compiler_is_named_and_leaves_nothing(fault, complaint, bench, monkeypatch):
    if "sleep" in fault:
        monkeypatch.setattr(toolchain, "MOST_SECONDS", 0.2)
    bench.before_compiling(fault)
    with pytest.raises(RuntimeError, match=complaint):
        ta.compile(ta.exp, backend="native")(np.ones(2))
    f = ta.compile(lambda x: x + 1)
    with pytest.warns(ta.CompileWarning, match=f"{bench.script}.*{complaint}") as caught:
        results = [f(np.full(size, 2.0)).tolist() for size in (1, 1, 2)]
    assert (results, f.stats.replays, len(caught)) == ([[3], [3], [3, 3]], 1, 1)
    assert not bench.files()


def test_a_compiler_that_cannot_start_is_named(bench, monkeypatch):
    bench.script.write_bytes(b"\0 not a program")
    with pytest.raises(ToolchainError, match="cc could not be run"):
        answer(7)
    monkeypatch.setenv("CC", 'gcc "-O2')
    with pytest.raises(ToolchainError, match=r"CC is .* no command"):
        answer(7)


def test_tuning_is_dropped_only_if_the_compiler_objects_to_it(bench):
    bench.before_compiling('case "$*" in *-march*) echo "bad option -march" >&2; exit 1; esac')
    assert answer(7) == 7
    bench.before_compiling('case "$*" in *-march*) echo "out of memory" >&2; exit 1; esac')
    with pytest.raises(ToolchainError, match="out of memory"):
        answer(7)


PROGRAM = """
import sys
started = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(args))
import tensorad as ta
f = ta.compile(lambda x: x * x + 1, backend="native")
print([f(ta.full(2, x)).sum().item() for x in (2.0, 3.0)], f.stats.replays, len(started))
"""


def test_two_processes_build_at_once_and_a_third_starts_no_program(bench):
    # Neither compiler goes on until both have started.
    both = f'[ "$(wc -l < "{bench.root}/log")" -ge 2 ]'
    bench.before_compiling(f"for i in $(seq 600); do {both} && break; sleep 0.05; done")

    def start():
        command = [sys.executable, "-W", "error", "-c", PROGRAM]
        return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)

    racers = [start(), start()]
    assert [racer.communicate()[0] for racer in racers] == ["[10.0, 20.0] 1 1\n"] * 2
    assert start().communicate()[0] == "[10.0, 20.0] 1 0\n"
    assert (len(bench.runs), len(bench.files())) == (2, 1)
