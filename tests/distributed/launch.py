"""Starts real ranks on this machine."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from tests.tools import missing

ROOT = Path(__file__).parents[2]
PATIENCE = 150  # seconds, after which a job has hung


@contextmanager
def started(*arguments, ranks=2, cwd=ROOT):
    """Give a running job of Python processes, and leave none behind."""
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    if find_spec("mpi4py") is None or not (mpiexec := shutil.which("mpiexec", path=folders)):
        missing("needs MPI: pip install mpi4py mpich")
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    job = subprocess.Popen(
        [mpiexec, "-n", str(ranks), sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment | {"PYTHONPATH": str(ROOT)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    with job:
        try:
            yield job
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def finished(*arguments, **options):
    """Return a job's exit status and all that it printed."""
    with started(*arguments, **options) as job:
        printed, _ = job.communicate(timeout=PATIENCE)
    return job.returncode, printed


def passes(module, ranks=2):
    """Run the `check_` functions of a module in one job, which spares each the start."""
    status, printed = finished("-m", "tests.distributed.launch", module, ranks=ranks)
    assert status == 0 and "checks passed" in printed, printed


if __name__ == "__main__":
    import importlib
    import warnings

    import tensorad as ta

    warnings.simplefilter("error")
    ta.distributed.init()
    module = importlib.import_module(f"tests.distributed.{sys.argv[1]}")
    checks = [check for name, check in vars(module).items() if name.startswith("check_")]
    for check in checks:
        ta.random.seed(0)
        check()
        ta.distributed.barrier()  # which raises if a check has left a rank one exchange ahead
    if checks:
        print(len(checks), "checks passed")
