"""The thread pool, and the bound on threads."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import tensorad as ta
from tensorad._backend import threads
from tensorad._backend.sources import kernel_source

LIFE = """
import os, time, numpy as np, tensorad as ta, threadpoolctl
from tensorad._compiler import linking

def count():
    return len(os.listdir("/proc/self/task"))

def workers():
    time.sleep(0.01)
    assert (f(x).numpy() == 2).all()
    time.sleep(0.05)
    return count() - alone

f, x, cores = ta.compile(lambda x: x + 1), ta.ones(2**20), os.sched_getaffinity(0)
f(ta.ones(100)), f(ta.ones(100))
assert not linking._pool
alone, most = count(), ta.get_num_threads()
f(x)
assert workers() == most - 1
if not (child := os.fork()):
    os._exit(workers() != most - 1)
assert os.waitpid(child, 0)[1] == 0 and workers() == most - 1
os.sched_setaffinity(0, [min(cores)])
assert (workers(), ta.get_num_threads()) == (0, 1)
os.sched_setaffinity(0, cores)
for n in (2, 1, 2):
    ta.set_num_threads(n)
    assert {each["num_threads"] for each in threadpoolctl.threadpool_info()} <= {n}
    if n == 1:
        before = workers()
assert (workers(), ta.get_num_threads()) == (before + 1, 2)
"""


def test_the_pool_starts_late_and_follows_forks_affinity_and_the_bound(c_compiler):
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs Linux and two cores")
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "3"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", LIFE], env=environment, cwd=root, check=True, timeout=120)


def test_every_part_runs_once_in_the_callers_rounding_mode(c_compiler, tmp_path):
    source = kernel_source("cpu", "pool.c") + Path(__file__).with_name("pool_stress.c").read_text()
    command = [*c_compiler, "-O1", "-pthread", "-x", "c", "-", "-lm", "-o", tmp_path / "stress"]
    subprocess.run(command, input=source, text=True, check=True)
    assert subprocess.check_output([tmp_path / "stress"], timeout=120).split() == [b"0", b"1"]


@pytest.mark.parametrize(
    ("files", "variable", "expected"),
    [
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, "", 3),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, "4", 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "4,2", 4),
        ({"cpu.max": "700000 100000"}, "many", 7),
    ],
)
def test_the_default_bound(files, variable, expected, tmp_path, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    for name, text in {**files, "own": "1:cpu:/\n0::/a/b"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(threads, "_GROUPS", tmp_path)
    monkeypatch.setattr(threads, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert threads.bound.__wrapped__().value == expected


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_a_bad_bound_changes_nothing(n, error):
    before = ta.get_num_threads()
    with pytest.raises(error, match="set_num_threads: got"):
        ta.set_num_threads(n)
    assert ta.get_num_threads() == before
