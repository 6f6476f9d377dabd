"""Check tensorad on a real GPU, from a bare checkout, within 8 minutes.

It measures each hand-written kernel and each training workload beside its peers, and runs the `gpu`
tests. Every part has a share of the time, and passes on what it leaves. The JSON report, the table
and the log are written as it goes.

Exit status: 0 if all ran and all was right, whether or not the speed targets were met; 1 after a
failure; 3 with no GPU; 4 if something did not fit in the time, or lacked a package.
"""

import argparse
import json
import signal
import sys
import traceback
from pathlib import Path
from time import monotonic

from engines import ENGINES
from gpu import machine, suite, timings
from gpu.entries import ENTRIES
from gpu.job import Job
from gpu.table import Table
from processes import ROOT
from workloads import WORKLOADS

SECONDS = 480
RESERVE_SECONDS = 15  # to kill what is late, and to write the report
PROBE_SECONDS = 60

PARTS = {
    "kernels": (timings.kernels, 3),
    "training": (timings.training, 4),
    "sanitizer": (suite.sanitizer, 3),
    "tests": (suite.tests, 3),
}
"""Each part, and its weight in the sharing of time. The tests come last, and get all the rest."""

STATUS = {"OK": 0, "FAILED": 1, "no GPU": 3, "REHEARSAL": 3, "INCOMPLETE": 4}
SANITIZER_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")


def check(job: Job, deadline: float) -> Table:
    """Run the job's parts, whatever befalls each, and keep its files up to date."""
    names = [name for name in PARTS if name in job.parts]
    report = {
        "machine": job.machine,
        "missing": {name: use for name, use in machine.PACKAGES.items() if not job.has(name)},
        "parts": {name: {} for name in names},
        "troubles": {name: {"not_run": "the run stopped before this part ended"} for name in names},
    }

    def save() -> Table:
        report["seconds"] = monotonic() - job.start
        table = Table(report)
        files = {".json": json.dumps({"verdict": table.verdict, **report}, indent=1), ".txt": table}
        for suffix, text in files.items():  # a kill never leaves half a file
            job.path(".new").write_text(f"{text}\n", encoding="utf-8")
            job.path(".new").replace(job.path(suffix))
        return table

    job.path(".log").write_text("")
    save()
    for number, name in enumerate(names):
        part, weight = PARTS[name]
        seconds = (deadline - monotonic()) * weight / sum(PARTS[n][1] for n in names[number:])
        job.say(f"{name}, for at most {seconds:.0f} s")
        progress = part(job, monotonic() + seconds)
        try:
            for so_far in progress:
                report["parts"][name] = so_far
                save()
            del report["troubles"][name]
        except KeyboardInterrupt:
            break
        except Exception as error:
            report["troubles"][name] = {"error": repr(error)}
            job.write_log(name, traceback.format_exc())
        finally:
            progress.close()
    return save()


def _options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def some_of(option: str, choices, default, said: str = "all") -> None:
        text = f"any of: {', '.join(choices)}; default: {said}"
        parser.add_argument(
            option, nargs="+", choices=choices, default=default, metavar="NAME", help=text
        )

    some_of("--parts", PARTS, ["kernels", "training", "tests"], "all but the sanitizer")
    some_of("--kernels", ENTRIES, list(ENTRIES))
    some_of("--workloads", WORKLOADS, list(WORKLOADS))
    some_of("--engines", ENGINES, None, "all but torch.compile")
    some_of("--sanitizer-tools", SANITIZER_TOOLS, list(SANITIZER_TOOLS[:2]), "the first two")
    add, usually = parser.add_argument, "default: %(default)s"
    add("--batch-times", nargs="+", type=int, default=[1, 16], metavar="N", help=usually)
    add("--tests", nargs="+", metavar="PATH", help="for pytest, from the root of the checkout")
    add("--out", type=Path, default=ROOT / "build/gpu_check", metavar="FOLDER", help=usually)
    add("--seconds", type=int, default=SECONDS, help=f"for the whole run; {usually}")
    add("--workers", type=int, default=min(machine.cores(), 16), help=f"at work at once; {usually}")
    options = parser.parse_args(arguments)
    if min(options.workers, *options.batch_times) < 1:
        parser.error("--workers and --batch-times must be at least 1")
    if options.seconds < 2 * RESERVE_SECONDS:
        parser.error(f"--seconds must be at least {2 * RESERVE_SECONDS}")
    return options


def main(arguments: list[str] | None = None) -> int:
    start, options = monotonic(), _options(arguments)
    deadline = start + options.seconds - RESERVE_SECONDS
    try:
        found = machine.probe(min(start + PROBE_SECONDS, deadline))
    except machine.NoGpu as error:
        print(f"No usable GPU, so nothing was checked: {error}", file=sys.stderr)
        return STATUS["no GPU"]
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"--out: cannot make the folder ({error}). Name another.")
    workloads = {
        f"{name} x{factor}": WORKLOADS[name].times(factor)
        for name in options.workloads
        for factor in options.batch_times
    }
    chosen = ("workers", "parts", "kernels", "engines", "tests", "sanitizer_tools")
    choices = {name: getattr(options, name) for name in chosen}
    job = Job(found, options.out, workloads=workloads, start=start, **choices)
    table = check(job, deadline)
    print(f"{table}\nThe report is {job.path('.json')}, and the log is beside it.")
    return STATUS[table.verdict]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children are killed
    sys.exit(main())
