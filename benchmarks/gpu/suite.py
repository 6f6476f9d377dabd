"""The two parts that run the `gpu` tests. Each yields its results so far, every few seconds."""

import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from time import monotonic

from processes import Child, stop

from gpu.job import Job

KERNEL_TESTS = ["tests/cuda/test_kernels.py"]
SANITIZED_WORKERS = 4  # the tool itself needs cores and memory
SAVE_SECONDS = 5
LOGGED_FAILURES = 200

_FINDING = re.compile(r"(?<!=)={9} (?!COMPUTE-SANITIZER|\w+ SUMMARY|Target application)\S.*")


def tests(job: Job, deadline: float) -> Iterator[dict]:
    """Run every test that is marked `gpu`."""
    yield from _pytest(job, "tests", [], job.tests or ["tests"], job.workers, deadline)


def sanitizer(job: Job, deadline: float) -> Iterator[dict]:
    """Run the kernels' tests under each tool of compute-sanitizer."""
    program = shutil.which("compute-sanitizer")
    why = "the time ran out before it started" if program else "compute-sanitizer is not installed"
    results = {tool: {"not_run": why} for tool in job.sanitizer_tools}
    yield results
    for done, tool in enumerate(job.sanitizer_tools if program else ()):
        # Some tests make a call to CUDA fail on purpose.
        prefix = [program, "--tool", tool, "--target-processes", "all", "--report-api-errors", "no"]
        now, workers = monotonic(), min(job.workers, SANITIZED_WORKERS)
        end = now + (deadline - now) / (len(results) - done)
        for so_far in _pytest(job, tool, prefix, job.tests or KERNEL_TESTS, workers, end):
            results[tool] = so_far
            yield results


class _Tally:
    def __init__(self) -> None:
        self.collected: int | None = None
        self.outcomes: dict[str, dict] = {}
        self.uncollected: dict[str, str] = {}

    def add(self, report: dict) -> None:
        if "collected" in report:
            self.collected = report["collected"]
        elif "uncollected" in report:
            self.uncollected[report["uncollected"]] = report["why"]
        elif (
            self.outcomes.get(report["test"], {}).get("outcome") != "failed"
        ):  # the first tells why
            self.outcomes[report["test"]] = report

    def having(self, outcome: str) -> dict[str, dict]:
        return {name: each for name, each in self.outcomes.items() if each["outcome"] == outcome}

    def summary(self) -> dict:
        if self.collected is None:
            return {"not_run": "the time ran out while the tests were collected"}
        ran = sum("::" in name for name in self.outcomes)  # the others are files
        return {
            "passed": len(self.having("passed")),
            "failures": {name: each["why"] for name, each in self.having("failed").items()},
            "skipped": Counter(each["why"] for each in self.having("skipped").values()),
            "unfinished": self.collected - ran,
            "uncollected": self.uncollected,
        }


def _pytest(
    job: Job, title: str, prefix: list[str], paths: list[str], workers: int, deadline: float
) -> Iterator[dict]:
    if not job.has("pytest"):
        yield {"not_run": "pytest is not installed"}
        return
    marker = "emulated" if job.machine["emulated"] else "gpu"
    command = [*prefix, sys.executable, "-m", "pytest", *paths, "-m", marker, "-qq", "-rN"]
    command += ["--tb=short", "--no-summary", "--continue-on-collection-errors"]
    command += ["-p", "gpu.reporter", "-p", "no:cacheprovider"]
    command += ["-o", "console_output_style=classic"]
    if job.has("pytest-xdist"):  # small chunks keep the order
        command += ["-p", "xdist.plugin", f"-n{workers}", "--maxschedchunk=4"]
        command += ["--max-worker-restart=1000"]
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    child = Child(command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", **threads)
    tally, error, has_ended = _Tally(), None, False
    try:
        while not has_ended and monotonic() < deadline:
            has_ended = _listen(child, tally, min(monotonic() + SAVE_SECONDS, deadline))
            yield tally.summary()
        if has_ended and child.status() not in (0, 1, 5):  # passes, failures, and no tests
            error = f"pytest did not finish: {child.last_words()}"
        elif has_ended and not tally.outcomes:
            error = f"pytest ran no test: {child.last_words()}"
    finally:
        stop([child])
        job.keep_log(title, child)
        for name, failure in list(tally.having("failed").items())[:LOGGED_FAILURES]:
            job.write_log(name, failure["details"])
    if prefix and (findings := _FINDING.findall("\n".join(child.log))):
        error = f"{len(findings)} findings, of which the first is: {findings[0].strip('= ')}"
    yield tally.summary() | ({"error": error} if error else {})


def _listen(child: Child, tally: _Tally, until: float) -> bool:
    """Count the outcomes until that time. Return whether pytest has ended."""
    try:
        while monotonic() < until:
            if (report := child.read(until)) is None:
                return True
            tally.add(report)
    except TimeoutError:
        pass
    return False
