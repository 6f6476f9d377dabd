"""The training benchmark."""

import json

import pytest

from tests.test_product import ROOT, run
from tests.tools import installed_torch


def test_the_benchmark_compares_losses_before_it_reports(tmp_path, monkeypatch):
    installed_torch()
    options = ["--workloads", "mlp-small", "--engines", "tensorad", "pytorch", "--json"]
    done = run(ROOT / "benchmarks/train_step.py", *options, "--rounds=1", "--turns=1", cwd=tmp_path)
    engines = json.loads(done.stdout)["workloads"]["mlp-small"]["engines"]
    assert engines["tensorad"]["losses"] == pytest.approx(engines["pytorch"]["losses"], rel=1e-5)

    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from train_step import summarise

    def timed(*losses):
        return {"losses": list(losses), "first_three_s": 1, "turns_ms": [1]}

    for wrong in (1.002, float("nan")):
        report = summarise([{"tensorad": timed(3, 2, wrong), "pytorch": timed(3, 2, 1)}])
        assert "losses" in report["engines"]["tensorad"]["error"]
        assert not report["ratios"]
