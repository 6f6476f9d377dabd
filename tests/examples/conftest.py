"""Runs the examples in this process, which spares each test the imports."""

import importlib
import signal
import sys
from pathlib import Path

import pytest


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Give a function that imports an example by name. The test runs in an empty folder."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGINT)
    yield importlib.import_module
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def run(example, monkeypatch, capsys):
    """Give a function that runs an example, checks its exit status and returns what it printed."""

    def run(name, *options, status=None):
        monkeypatch.setattr(sys, "argv", [name, "--device=cpu", *map(str, options)])
        try:
            actual = example(name).main()
        except SystemExit as stop:
            actual = stop.code
        printed = capsys.readouterr()
        assert actual == status, printed.err
        return printed

    return run
