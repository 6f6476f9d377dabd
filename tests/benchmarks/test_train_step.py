"""The training benchmark: every engine computes the same thing, and only then is it timed."""

import json
import os
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from math import inf, nan
from unittest.mock import Mock

import engines
import growth
import import_time
import pytest
import steps
import targets
import train_step
from contest import Entrant
from workloads import RECIPES, SECOND_SIZES, WORKLOADS

from tests.benchmarks.tiny import TINY

pytestmark = pytest.mark.usefixtures("peer")


@cache
def losses(model, engine, dtype="float32"):
    """Take one batch thrice, so that the losses show the updates, and then another."""
    workload = replace(TINY[model], dtype=dtype)
    step, put = engines.ENGINES[engine](workload, "cpu")
    first, second = workload.batches(2)
    return [step(*map(put, batch)) for batch in (first, first, first, second)]


@pytest.mark.parametrize("engine", ["tensorad", "ta.compile", "jax.jit"])
@pytest.mark.parametrize("model", RECIPES)
def test_an_engine_trains_as_pytorch_does(model, engine):
    if engine == "jax.jit":
        pytest.importorskip("jax").config.update("jax_disable_most_optimizations", True)
    expected = losses(model, "pytorch")
    assert expected[2] < (1 - 1e-3) * expected[0]
    assert losses(model, engine) == pytest.approx(expected, rel=2e-5)


def test_pytorch_trains_alike_with_the_cell_written_out():
    assert losses("lstm", "pytorch cell") == pytest.approx(losses("lstm", "pytorch"), rel=2e-5)


@pytest.mark.parametrize("model", RECIPES)
def test_float64_is_kept_throughout(model):
    expected = losses(model, "pytorch", "float64")
    assert losses(model, "tensorad", "float64") == pytest.approx(expected, rel=1e-10)


@pytest.fixture
def graphs_on_the_cpu(peer, monkeypatch):
    """Imitate a CUDA graph: a capture changes no tensor, and a replay runs no Python of ours."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Graph(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.calls = []

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function is not peer.ops.aten._local_scalar_dense.default  # it would wait
            if not function._schema.is_mutable:
                out = function(*args, **kwargs)
            else:
                out = args[0] if function._schema.returns else None
            if function.namespace == "aten":
                self.calls.append((function, args, kwargs, out))
            return out

        def replay(self):
            with peer.no_grad():
                for function, args, kwargs, out in self.calls:
                    new = function(*args, **kwargs)
                    if not function.is_view:
                        for target, value in zip(tree_leaves(out), tree_leaves(new)):
                            if peer.is_tensor(target) and target.data_ptr() != value.data_ptr():
                                target.data.copy_(value)

    @contextmanager
    def capturing(graph):
        with graph:
            yield

    monkeypatch.setattr(peer.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(peer.cuda, "graph", capturing)
    monkeypatch.setattr(peer.cuda, "stream", nullcontext)
    stream = Mock(peer.cuda.Stream)
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(peer.cuda, name, lambda: stream)


@pytest.mark.usefixtures("graphs_on_the_cpu")
@pytest.mark.parametrize("model", ["cnn", "pinn"])
def test_the_warm_up_of_a_graph_leaves_no_trace(model):
    assert losses(model, "pytorch graph") == pytest.approx(losses(model, "pytorch"), rel=1e-6)


def test_a_larger_batch_keeps_the_weights():
    for workload in (*WORKLOADS.values(), *SECOND_SIZES.values()):
        larger = workload.times(2)
        assert larger.batches(1)[0][0].size == 2 * workload.batches(1)[0][0].size
        for ours, theirs in zip(workload.weights().values(), larger.weights().values()):
            assert ours.dtype == "float32" and (ours == theirs).all()


def timed(*losses, ms=1.0):
    return Entrant([], first={"losses": list(losses), "first_three_s": 1}, turns=[{"step_ms": ms}])


@pytest.mark.parametrize(("ours", "theirs"), [(1.002, 1), (nan, 1), (nan, nan), (inf, inf)])
def test_a_step_with_other_losses_gets_no_time(ours, theirs):
    summary = steps.summarise([{"tensorad": timed(3, 2, ours), "pytorch": timed(3, 2, theirs)}])
    assert list(summary["tensorad"]) == ["error"]
    assert not targets.ratios(summary)


def test_a_step_that_no_peer_confirms_gets_no_time():
    summary = steps.summarise([{"tensorad": timed(3, 2, 1), "ta.compile": timed(3, 2, 1)}])
    assert [list(row) for row in summary.values()] == [["not_run"]] * 2


def test_the_compiled_step_is_set_against_the_fastest_peer():
    times = {"ta.compile": 2, "tensorad": 1, "pytorch": 6, "jax.jit": 8}
    summary = steps.summarise([{name: timed(3, 2, 1, ms=ms) for name, ms in times.items()}])
    assert targets.ratios(summary) == {"compiled": 3, "first": 1, "eager": 1 / 6}


def test_the_eager_lstm_is_set_against_the_same_cell():
    names = engines.engines_for(WORKLOADS["lstm"], ["tensorad", "pytorch"])
    summary = steps.summarise([{n: timed(3, 2, 1, ms=ms) for n, ms in zip(names, (8, 4, 16))}])
    assert targets.ratios(summary) == {"eager": 0.5, "eager, whole": 2}
    assert engines.engines_for(WORKLOADS["ode"], names) == ["tensorad", "pytorch"]


def test_a_target_is_a_floor_for_a_speed_and_a_ceiling_for_a_cost():
    compiled, eager = targets.MEASURES["compiled"], targets.MEASURES["eager"]
    assert compiled.verdict("ode", 3.1) == "at least 3: met"
    assert compiled.verdict("ode", 2.9) == "at least 3: MISSED"
    assert eager.verdict("mlp", 1.5) == "at most 2: met"
    assert eager.verdict("ode", 1.5) == "at most 1: MISSED"


def test_the_command_reports_in_json_and_in_a_table(monkeypatch, capsys, tmp_path):
    """Real processes are costly, and the rehearsal of the GPU check starts the same ones."""

    def hold(entrants, turns, at_once):
        for number, entrant in enumerate(entrants, 1):
            assert json.loads(entrant.command[-1])[0]["batch"] == 3 * 32
            assert not os.path.exists(entrant.environment["TENSORAD_CACHE_DIR"])
            entrant.first, entrant.turns = timed(3, 2, 1).first, [{"step_ms": number}] * turns

    options = "--workloads mlp-small --engines tensorad pytorch --batch-times 3 --json"
    monkeypatch.setattr("sys.argv", ["train_step.py", *options.split()])
    monkeypatch.setattr(train_step, "hold", hold)
    assert train_step.main() == 0
    saved = tmp_path / "saved.json"
    saved.write_text(capsys.readouterr().out)
    monkeypatch.setattr("sys.argv", ["train_step.py", "--load", str(saved)])
    assert train_step.main() == 0
    assert "PyTorch's\n  mlp-small         0.50" in capsys.readouterr().out


def test_the_chart_shows_each_ratio(tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    import chart

    results = {"ode": {"ratios": {"compiled": 7.3, "eager": 0.8}}, "cnn": {"ratios": {}}}
    setting = {"device": "cpu", "batch times": 1}
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        chart.draw({"setting": setting, "workloads": results}, tmp_path / "chart.svg")
    text = (tmp_path / "chart.svg").read_text()
    assert ">7.3<" in text and ">target<" in text and ">cnn<" not in text


def test_growth_is_the_larger_run_over_the_smaller(monkeypatch):
    def hold(entrants, turns):
        for entrant in entrants:
            workload = json.loads(entrant.command[-1])[0]
            cost = workload["batch"] * workload["sizes"]["steps"] ** 2
            entrant.first, entrant.turns = timed(3, 2, 1).first, [{"step_ms": cost, "gained_mb": 2}]

    monkeypatch.setattr(growth, "hold", hold)
    assert growth.measure(WORKLOADS["ode"], "tensorad", 1) == {
        "batch": {"step_ms": 10, "first_three_s": 1, "gained_mb": 1},
        "loop": {"step_ms": 100, "first_three_s": 1, "gained_mb": 1},
    }


def test_an_import_is_timed_in_a_process_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "drowsy.py").write_text("import time; time.sleep(0.05)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert import_time.seconds("drowsy", str(tmp_path)) >= 0.05
