"""What one run of the check is to do, and where its output goes."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from processes import Child
from workloads import Workload


@dataclass
class Job:
    machine: dict
    """From `machine.probe`."""
    folder: Path
    workers: int
    parts: list[str]
    kernels: list[str]
    workloads: dict[str, Workload]
    engines: list[str] | None
    tests: list[str] | None
    """The files and folders that pytest is given, or None for each part's own."""
    sanitizer_tools: list[str]
    start: float = field(default_factory=monotonic)

    def has(self, package: str) -> bool:
        return self.machine["versions"][package] is not None

    def path(self, suffix: str) -> Path:
        """Return the file of the report, table or log. An emulated run's has another name."""
        return self.folder / f"{'rehearsal' if self.machine['emulated'] else 'gpu_check'}{suffix}"

    def say(self, progress: str) -> None:
        print(f"[{monotonic() - self.start:3.0f} s] {progress}", file=sys.stderr, flush=True)

    def keep_log(self, title: str, child: Child | None) -> None:
        if child and child.log:
            self.write_log(title, "\n".join(child.log))

    def write_log(self, title: str, text: str) -> None:
        with self.path(".log").open("a", encoding="utf-8") as log:
            log.write(f"===== {title}\n{text}\n\n")
