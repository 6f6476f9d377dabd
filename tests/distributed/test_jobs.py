"""Real jobs of several ranks. The checks that they run are in the `on_` modules."""

import signal

import pytest

from tests.distributed.launch import PATIENCE, finished, passes, started


@pytest.mark.parametrize("ranks", [2, 3])
def test_collectives_and_shards(ranks):
    passes("on_collectives", ranks)


def test_exchanges_in_compiled_functions(c_compiler):
    passes("on_compiling")


def test_training(c_compiler):
    passes("on_training")


@pytest.mark.emulated
def test_cuda_tensors(emulated_cuda, c_compiler):
    passes("on_cuda")


PROGRAM = """
import os, sys, time
import tensorad as ta
ta.distributed.init()
if ta.distributed.rank() == 1:
    {}
else:
    {}
"""
WAIT = "ta.distributed.all_reduce(ta.ones(3))"


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ("raise ValueError('a bad batch')", WAIT, "ValueError: a bad batch"),
        ("raise ValueError('a bad batch')", "time.sleep(1000)", "rank 1 has failed"),
        ("sys.excepthook = sys.__excepthook__; {}['key']", WAIT, "KeyError: 'key'"),
        ("sys.exit('no data')", WAIT, "no data"),
        ("pass", WAIT, "calls all_reduce(float64[3], op='sum'), but rank 1 has exited"),
        ("os.kill(os.getpid(), 9)", WAIT, ""),
    ],
)
def test_a_rank_that_ends_early_ends_the_job(one, other, message):
    status, printed = finished("-c", PROGRAM.format(one, other))
    assert status != 0 and message in printed, printed


def test_an_exception_before_init_ends_the_job():
    early = "import os\nif os.environ['PMI_RANK'] == '1': raise ValueError('too early')"
    status, printed = finished("-c", early + PROGRAM.replace("init()", "init(timeout=1)"))
    assert status != 0 and "too early" in printed and "every_rank_to_call_init" in printed, printed


def test_ranks_may_end_at_different_times():
    assert finished("-c", PROGRAM.format("pass", "time.sleep(0.3); print('late')")) == (0, "late\n")


def test_ctrl_c_ends_a_job_that_is_waiting():
    other = f"print('waiting', flush=True); {WAIT}"
    with started("-c", PROGRAM.format("time.sleep(1000)", other)) as job:
        assert "waiting" in job.stdout.readline()
        job.send_signal(signal.SIGINT)
        printed, _ = job.communicate(timeout=PATIENCE)
    assert job.returncode != 0 and "KeyboardInterrupt" in printed
