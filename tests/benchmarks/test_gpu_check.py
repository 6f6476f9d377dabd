"""`gpu_check.py` with no GPU: its sharing of time, its verdicts, and an emulated rehearsal."""

import json
import os
from time import monotonic

import gpu_check
import pytest
from gpu import machine, suite, timings
from gpu.job import Job
from gpu.table import REHEARSAL, Table

from tests.benchmarks.tiny import TINY
from tests.test_product import ROOT, run

MACHINE = {
    "emulated": False,
    "card": "Made up",
    "capability": "9.0",
    "l2_bytes": 1 << 15,
    "free_bytes": 1 << 36,
    "driver": "1",
    "cuda": "13.0",
    "cores": 2,
    "versions": dict.fromkeys(machine.PACKAGES, "1"),
}


def job(folder, lacking=(), **choices):
    found = MACHINE | {"versions": MACHINE["versions"] | dict.fromkeys(lacking)}
    usual = {"workers": 1, "parts": list(gpu_check.PARTS), "kernels": [], "workloads": {}}
    usual |= {"engines": None, "tests": None, "sanitizer_tools": ["memcheck"]}
    return Job(found, folder, **usual | choices)


def table(**parts):
    report = {"machine": MACHINE, "missing": {}, "parts": parts, "troubles": {}, "seconds": 1}
    return Table(json.loads(json.dumps(report)))


def outcomes(**changes):
    return {
        "passed": 5,
        "failures": {},
        "skipped": {},
        "unfinished": 0,
        "uncollected": {},
    } | changes


def test_with_no_gpu_it_says_so_and_writes_nothing(tmp_path):
    script, hidden = ROOT / "benchmarks/gpu_check.py", {"CUDA_VISIBLE_DEVICES": ""}
    done = run(script, "--out", tmp_path / "out", cwd=tmp_path, status=3, PYTHONPATH="", **hidden)
    assert done.stderr.startswith("No usable GPU") and not done.stdout
    assert "driver" in done.stderr or "CuPy" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", ["--seconds 5", "--workers 0", "--kernels sofmax"])
def test_bad_options_are_refused(options):
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main(options.split())


def test_parts_pass_on_their_time_and_outlive_a_crash(tmp_path, monkeypatch):
    now, allowed, saved = [0], {}, []

    def part(name, seconds, results):
        def work(job, deadline):
            allowed[name] = deadline - now[0]
            now[0] += seconds
            yield results
            saved.append(json.loads(job.path(".json").read_text()))
            if name == "kernels":
                raise OSError("no more processes")

        return work

    parts = {
        "kernels": (part("kernels", 10, {"adam": {"not_run": "late"}}), 1),
        "sanitizer": (part("sanitizer", 30, {"memcheck": outcomes()}), 1),
        "tests": (part("tests", 0, outcomes()), 2),
    }
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    monkeypatch.setattr(gpu_check, "monotonic", lambda: now[0])
    result = gpu_check.check(job(tmp_path), deadline=100)
    assert allowed == {"kernels": 25, "sanitizer": 30, "tests": 60}
    assert [report["verdict"] for report in saved] == ["INCOMPLETE", "FAILED", "FAILED"]
    assert "kernels: FAILED: OSError('no more processes')" in result.lines
    assert "tests: 5 passed, 0 failed, 0 skipped, 0 not run" in result.lines
    assert (tmp_path / "gpu_check.txt").read_text() == f"{result}\n"


def test_waves_are_even_and_the_last_gets_what_is_left(tmp_path, monkeypatch):
    waves = []
    monkeypatch.setattr(timings, "monotonic", lambda: 0)
    monkeypatch.setattr(timings, "hold", lambda each, _, __, end: waves.append((len(each), end)))
    workloads = dict.fromkeys("abcdefg", TINY["mlp"])
    task = job(tmp_path, lacking=["jax"], workloads=workloads, workers=8)
    *_, results = timings.training(task, deadline=120)
    assert waves == [(3 * 4, 60), (2 * 4, 90), (2 * 4, 120)]
    assert results["g"]["jax.jit"] == {"not_run": "jax is not installed"}
    assert table(training=results).counts == {"not_run": 7 * 5}


def test_each_figure_is_set_against_its_target():
    row = {"pass": "forward", "op": "adam", "bytes": 6e6, "seconds": 1e-3}
    row |= {"composite_seconds": 2.5e-3, "pytorch_seconds": None}
    times = {"ta.compile": 1, "pytorch": 4, "pytorch graph": 0.8, "jax.jit": 2}
    engines = {name: {"step_ms": time} for name, time in times.items()}
    result = table(
        kernels={"adam": {"copy_bytes_a_second": 1e10, "rows": [row]}},
        training={"all": engines, "some": engines | {"pytorch graph": {"not_run": "late"}}},
    )
    lines = [" ".join(line.split()) for line in result.lines]
    assert "adam forward adam 6 10 1.000 2.500 - 0.60 missed 2.50 met" in lines
    assert "all 1.000 4.000 0.800 2.000 4.00 met 0.80 missed" in lines
    assert "some 1.000 4.000 - 2.000 4.00 met -" in lines  # the absent peer may be the fastest
    assert lines[-1] == "INCOMPLETE: 0 failed, 1 not run; 3 targets met, 2 missed; 1 s."


@pytest.mark.parametrize(
    ("results", "status"),
    [
        (outcomes(), 0),
        (outcomes(skipped={"the flag is for x86": 1}), 0),
        (outcomes(failures={"a::b": "wrong"}, unfinished=1), 1),
        (outcomes(error="pytest did not finish"), 1),
        (outcomes(unfinished=1), 4),
        (outcomes(skipped={"needs a GPU (busy)": 1}), 4),
        (outcomes(uncollected={"a.py": "pandas is not installed"}), 4),
        ({"not_run": "pytest is not installed"}, 4),
    ],
)
def test_only_a_whole_and_right_run_exits_with_zero(results, status):
    assert gpu_check.STATUS[table(tests=results).verdict] == status


@pytest.fixture
def project(tmp_path):
    """Return a function that writes a file of `gpu` tests, in a folder of their own."""
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu\npython_files = check_*.py\n")

    def write(name, code):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(
            f"import os, pytest, time\npytestmark = pytest.mark.gpu\n{code}"
        )
        return str(tmp_path / name)

    return write


def test_the_tests_go_on_past_a_crash_and_a_spoilt_context(tmp_path, project):
    code = (
        "import tensorad as ta\n"
        "def test_crash(): os._exit(1)\n"
        "def test_fault(): ta.cuda.synchronize = None; raise OSError('illegal address')\n"
        "def test_after(): ta.cuda.synchronize()\n"
        "def test_skip(): pytest.skip('no reason')\n"
    )
    project("check_faults.py", code)
    project("check_lacking.py", "import no_such_package")
    (tmp_path / "check_elsewhere.py").write_text("import no_such_package")
    *_, results = suite.tests(job(tmp_path, tests=[str(tmp_path)]), monotonic() + 1000)
    failures = results.pop("failures")
    assert list(failures) == ["check_faults.py::test_crash", "check_faults.py::test_fault"]
    assert failures["check_faults.py::test_fault"] == "OSError: illegal address"
    uncollected = {"check_lacking.py": "no_such_package is not installed"}
    expected = outcomes(passed=1, skipped={"no reason": 1}, uncollected=uncollected)
    assert results | {"failures": {}} == expected


def test_important_tests_come_first_and_late_ones_are_not_run(tmp_path, project, monkeypatch):
    project("tests/autodiff/check_slow.py", "def test_slow(): time.sleep(600)\ndef test_b(): pass")
    project("tests/cuda/check_kernels.py", "def test_kernel(): pass")
    monkeypatch.setattr(suite, "SAVE_SECONDS", 0.1)
    deadline = monotonic() + 60
    for results in suite.tests(job(tmp_path, ["pytest-xdist"], tests=[str(tmp_path)]), deadline):
        if results.get("passed"):
            monkeypatch.setattr(suite, "monotonic", lambda: deadline)
    assert results == outcomes(passed=1, unfinished=2)


def test_a_finding_of_the_sanitizer_is_a_failure(tmp_path, project, monkeypatch):
    task = job(tmp_path, ["pytest-xdist"], tests=[project("check_a.py", "def test_a(): pass")])
    monkeypatch.setenv("PATH", str(tmp_path))
    assert list(suite.sanitizer(task, monotonic() + 1000)) == [
        {"memcheck": {"not_run": "compute-sanitizer is not installed"}}
    ]
    lines = [
        "COMPUTE-SANITIZER",
        "Invalid __global__ write",
        "    at adam",
        "ERROR SUMMARY: 1 error",
    ]
    echoes = "".join(f"echo '========= {line}'\n" for line in lines)
    (tmp_path / "compute-sanitizer").write_text(f'#!/bin/sh\nshift 6\n"$@"\n{echoes}')
    (tmp_path / "compute-sanitizer").chmod(0o755)
    *_, results = suite.sanitizer(task, monotonic() + 1000)
    error = "1 findings, of which the first is: Invalid __global__ write"
    assert results == {"memcheck": outcomes(passed=1, error=error)}


@pytest.mark.emulated
@pytest.mark.usefixtures("peer", "emulated_cuda")
def test_a_rehearsal_runs_through_and_never_looks_like_a_gpu_report(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(
        "from tests.benchmarks import pretence; pretence.install()"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(gpu_check.WORKLOADS, "mlp", TINY["mlp"])
    options = "--parts kernels training --kernels embedding --workloads mlp --batch-times 2"
    options += " --engines ta.compile pytorch --workers 1 --out"
    assert gpu_check.main([*options.split(), str(tmp_path / "out")]) != 0
    assert sorted(os.listdir(tmp_path / "out")) == [
        f"rehearsal.{x}" for x in ("json", "log", "txt")
    ]
    printed = capsys.readouterr().out
    assert printed.startswith(REHEARSAL) and f"{REHEARSAL} 0 failed, 0 not run." in printed
    assert " met" not in printed and "missed" not in printed and "Pretended" not in printed
    report = json.loads((tmp_path / "out/rehearsal.json").read_text())
    assert report["verdict"] == "REHEARSAL"
    rows = report["parts"]["kernels"]["embedding"]["rows"]
    assert [row["op"] for row in rows] == ["embedding", "embedding_adjoint"]
    ours, theirs = report["parts"]["training"]["mlp x2"].values()
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-5)
