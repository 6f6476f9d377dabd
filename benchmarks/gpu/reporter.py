"""A pytest plugin: runs the most important tests first, and reports each outcome as it comes."""

import faulthandler
import os
import re
from pathlib import Path

import pytest
from processes import report

import tensorad as ta

FIRST = ("tests/cuda/test_kernels", "tests/cuda/", "tests/nn/", "tests/optim/", "tests/compiler/")
LAST = "tests/ops/"  # thousands of like tests
PATIENCE_SECONDS = 100  # for one test, before its worker is given up

_GPU_FIXTURES = re.compile(r"real_cuda|cuda_backend|mark\.gpu|def \w+\([^)]*\bdevice\b")
_is_worker = _has_failed = False
_root, _stderr = Path(), 2


def pytest_configure(config):
    global _is_worker, _root, _stderr
    _is_worker, _root, _stderr = hasattr(config, "workerinput"), config.rootpath, os.dup(2)


def _rank(item) -> int:
    ranks = (rank for rank, start in enumerate(FIRST) if item.nodeid.startswith(start))
    return next(ranks, len(FIRST) + item.nodeid.startswith(LAST))


def _send(**facts):
    if not _is_worker:  # xdist hands a worker's reports to its controller
        report(**facts)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=_rank)
    _send(collected=len(items))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(ids):
    _send(collected=len(ids))


def pytest_collectreport(report):
    if report.failed:
        lacks = re.search(r"ModuleNotFoundError: No module named '(\w+)", report.longreprtext)
        path = _root / report.nodeid
        if not lacks or lacks[1] in ("tensorad", "tests") or not path.is_file():
            _send_failure(report)
        elif _GPU_FIXTURES.search(path.read_text(encoding="utf-8")):
            _send(uncollected=report.nodeid, why=f"{lacks[1]} is not installed")


def _send_failure(outcome):
    text = outcome.longreprtext
    lines = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
    why = " ".join(lines or text.splitlines()[-1:])[:300]
    _send(test=outcome.nodeid, outcome="failed", why=why, details=text[-4000:])


def pytest_runtest_logreport(report):
    global _has_failed
    if report.failed:
        _has_failed = True
        _send_failure(report)
    elif report.skipped:
        why = getattr(report, "wasxfail", None) or str(report.longrepr[-1])
        _send(test=report.nodeid, outcome="skipped", why=why.removeprefix("Skipped: "))
    elif report.when == "call":
        _send(test=report.nodeid, outcome="passed")


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report):
    return report.outcome, "", ""  # or the log would get a line for each test


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """End a worker that hangs, or whose context a fault has spoilt. xdist then starts another."""
    global _has_failed
    _has_failed = False
    faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True, file=_stderr)
    try:
        return (yield)
    finally:
        if _has_failed and _is_spoilt():
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()


def _is_spoilt() -> bool:
    """After an illegal access every call to CUDA fails, and so would every later test."""
    try:
        ta.cuda.synchronize()
    except Exception:
        return True
    return False
