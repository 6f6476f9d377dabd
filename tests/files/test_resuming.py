"""A run that goes on from a checkpoint ends with the bits of one that never stopped."""

import subprocess
import sys
from pathlib import Path

import pytest

import tensorad as ta
from tests.files.resuming import PARTS, Run, finish
from tests.files.trees import assert_same


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_from_every_step_in_a_new_process(is_compiled, tmp_path):
    run = Run(seed=0, is_compiled=is_compiled)
    for number, _ in enumerate(run.stops()):
        ta.save(run.state(), tmp_path / f"{number:02}")
    assert len(set(run.losses)) == 9
    command = [sys.executable, "-m", "tests.files.resuming", tmp_path, str(is_compiled)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    for number in range(12):
        assert_same(ta.load(tmp_path / f"{number:02}"), run.state())


def test_a_compiled_run_can_be_wound_back(path):
    run = Run(seed=0, is_compiled=True)
    for _ in run.stops():
        if len(run.losses) == 4:
            ta.save(run.state(), path)
    end = run.state()
    run.restore(ta.load(path), PARTS)
    list(run.stops())
    assert_same(run.state(), end)


def test_on_each_device(path, device):
    run = Run(seed=0, is_compiled=False)
    for _ in run.stops():
        if len(run.losses) == 7:
            ta.save(run.state(), path)
    end = run.state()
    finish(path, PARTS, is_compiled=False)
    assert_same(ta.load(path)["model"], end["model"])
