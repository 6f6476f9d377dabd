"""Child processes that report in JSON, and that can be held to a deadline."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parent

_MARK = "@report "  # tells a report from what libraries print
_GRACE_SECONDS = 2  # for a killed process to go; one that is stuck in a driver may never

_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the children share one GPU
    "NVIDIA_TF32_OVERRIDE": "0",
    "CUPY_TF32": "0",
}


def report(**facts) -> None:
    """In a child, send one report to the parent."""
    print(f"\n{_MARK}{json.dumps(facts)}", file=sys.__stdout__, flush=True)


def serve(first: dict, turn: Callable[[], dict]) -> None:
    """In a child, report that it is ready, and then take a turn whenever it is asked to."""
    report(**first)
    for _ in sys.stdin:
        report(**turn())


def python(module: str, *arguments) -> list[str]:
    """Return the command that runs a module, which gets the `arguments` from `received`."""
    return [sys.executable, "-m", module, json.dumps(arguments)]


def received() -> list:
    return json.loads(sys.argv[1])


class Child:
    """A command in a process group of its own, which imports from this checkout.

    `log` holds the lines of its output that are no reports.
    """

    def __init__(self, command: Sequence[str], **environment: str) -> None:
        paths = [str(ROOT), str(FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=ROOT,
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(paths)} | environment,
            bufsize=0,
            start_new_session=True,
        )
        self.log: list[str] = []
        self._reports: SimpleQueue[dict | None] = SimpleQueue()
        self._is_killed = False
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        pipe = self._process.stdout
        with pipe, open(pipe.fileno(), encoding="utf-8", errors="replace", closefd=False) as lines:
            for line in lines:
                with suppress(ValueError):  # a report that a crash cut short goes to the log
                    if line.startswith(_MARK):
                        self._reports.put(json.loads(line.removeprefix(_MARK)))
                        continue
                if line.strip():
                    self.log.append(line.rstrip())
        self._reports.put(None)

    def read(self, deadline: float = inf) -> dict | None:
        """Return the next report, or None if the child has ended. Raise TimeoutError when late."""
        while True:
            has_ended = self._process.poll() is not None
            if has_ended:
                self.kill()  # what it started would keep the pipe open
            patience = _GRACE_SECONDS if has_ended else min(max(deadline - monotonic(), 0), 0.5)
            try:
                return self._reports.get(timeout=patience)
            except Empty:
                if has_ended:
                    return None
                if monotonic() >= deadline:
                    raise TimeoutError from None

    def ask(self) -> None:
        """Ask for a turn. If the child is dead, the next `read` tells."""
        with suppress(OSError):
            self._process.stdin.write(b"\n")

    def status(self) -> int | None:
        """Return the exit status of a child that is ending, or None if it takes too long."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_GRACE_SECONDS)

    def last_words(self) -> str:
        """Return why a child that has ended sent no report."""
        status = self.status()
        if status is not None and status < 0:
            return f"killed by signal {-status} ({signal.strsignal(-status)})"
        # An exception's message can span lines, and follows the last frame of its traceback.
        frames = [number for number, line in enumerate(self.log) if line.startswith('  File "')]
        after = self.log[frames[-1] :] if frames else self.log[-1:]
        return " ".join(line for line in after if line[0] != " ")[:500] or f"exit status {status}"

    def kill(self) -> None:
        """Kill the child and all that it started."""
        if not self._is_killed:
            self._is_killed = True
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.stdin.close()

    def wait(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - monotonic(), 0))


def stop(children: Iterable[Child]) -> None:
    """Kill the children, and wait a little until they have let go of the device."""
    children = list(children)
    for child in children:
        child.kill()
    deadline = monotonic() + _GRACE_SECONDS
    for child in children:
        child.wait(deadline)
