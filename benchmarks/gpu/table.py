"""Sets the figures of a report against the targets, and gives the verdict."""

from collections import Counter

from steps import speed

TIMES_EAGER_PYTORCH = 3  # a compiled step's speed
TIMES_FASTEST_PEER = 1
SHARE_OF_COPY = 0.7  # a kernel's bandwidth
TIMES_COMPOSITE = 2  # a kernel's speed

PEERS = ["pytorch", "pytorch graph", "jax.jit"]
NAMED_FAILURES = 30  # in the table; the JSON has them all
REHEARSAL = "REHEARSAL ON AN EMULATOR: no figure here is a GPU result."


class Table:
    """The table's lines, and counts of what failed, did not run, or met or missed a target."""

    def __init__(self, report: dict) -> None:
        self.lines: list[str] = []
        self.counts: Counter[str] = Counter()
        self._is_emulated = report["machine"]["emulated"]
        self._heading(report)
        sections = {
            "kernels": self._kernels,
            "training": self._training,
            "tests": lambda results: self._tests("tests", results),
            "sanitizer": lambda results: [self._tests(*each) for each in results.items()],
        }
        for part, results in report["parts"].items():
            self.lines += ["", f"== {part}"]
            if not self._trouble(part, report["troubles"].get(part, {})) or results:
                sections[part](results)
        counts = self.counts
        self.verdict = "FAILED" if counts["error"] else "INCOMPLETE" if counts["not_run"] else "OK"
        totals = f"{counts['error']} failed, {counts['not_run']} not run"
        if self._is_emulated:
            self.verdict = "REHEARSAL"
            self.lines += ["", f"{REHEARSAL} {totals}."]
        else:
            targets = f"{counts['met']} targets met, {counts['missed']} missed"
            self.lines += ["", f"{self.verdict}: {totals}; {targets}; {report['seconds']:.0f} s."]

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def _heading(self, report: dict) -> None:
        machine = report["machine"]
        card = "{card} (sm {capability}), driver {driver}, CUDA {cuda}, {cores} cores"
        self.lines.append(REHEARSAL if self._is_emulated else card.format(**machine))
        versions = machine["versions"].items()
        self.lines.append(", ".join(f"{name} {version}" for name, version in versions if version))
        self.lines += [
            f"{name} is missing; it serves {use}" for name, use in report["missing"].items()
        ]

    def _trouble(self, name: str, result: dict) -> bool:
        """Note a result that failed or did not run, and return whether it is one."""
        for key, word in (("error", "FAILED"), ("not_run", "not run")):
            if key in result:
                self.counts[key] += 1
                self.lines.append(f"{name}: {word}: {result[key][:200]}")
                return True
        return False

    def _judged(self, ratio: float | None, target: float) -> str:
        if ratio is None or self._is_emulated:
            return f"{'-':>7}{'':7}"
        word = "met" if ratio >= target else "missed"
        self.counts[word] += 1
        return f"{ratio:>7.2f} {word:<6}"

    def _kernels(self, entries: dict) -> None:
        self.lines += [
            f"Targets: {SHARE_OF_COPY} of a copy's bandwidth, and {TIMES_COMPOSITE} times the "
            "composite's speed. PyTorch's time is for the whole pass.",
            f"{'entry':<16}{'pass':<8}{'op':<24}{'GB/s':>6}{'copy':>6}{'ms':>7}{'composite':>10}"
            f"{'PyTorch':>8}{'of copy':>9}{'x composite':>16}",
        ]
        for name, entry in entries.items():
            for row in [] if self._trouble(name, entry) else entry["rows"]:
                ours, composite = row["seconds"], row["composite_seconds"]
                rate, copy = row["bytes"] / ours, entry["copy_bytes_a_second"]
                times = [(ours, 7), (composite, 10), (row["pytorch_seconds"], 8)]
                self.lines.append(
                    f"{name:<16}{row['pass']:<8}{row['op']:<24}{rate / 1e9:>6.0f}{copy / 1e9:>6.0f}"
                    + "".join(_milliseconds(time and 1e3 * time, width) for time, width in times)
                    + self._judged(rate / copy, SHARE_OF_COPY)
                    + self._judged(composite and composite / ours, TIMES_COMPOSITE).rstrip()
                )

    def _training(self, workloads: dict) -> None:
        names = list(next(iter(workloads.values())))
        self.lines += [
            f"Targets for ta.compile: {TIMES_EAGER_PYTORCH} times the speed of eager PyTorch, and "
            f"{TIMES_FASTEST_PEER} times that of the fastest of all three peers.",
            f"{'ms a step':<16}{''.join(f'{name:>14}' for name in names)}"
            f"{'x pytorch':>11}{'x fastest':>14}",
        ]
        for label, engines in workloads.items():
            self.lines.append(
                f"{label:<16}"
                + "".join(_milliseconds(engines[name].get("step_ms"), 14) for name in names)
                + self._judged(speed(engines, "ta.compile", ["pytorch"]), TIMES_EAGER_PYTORCH)
                + self._judged(speed(engines, "ta.compile", PEERS), TIMES_FASTEST_PEER).rstrip()
            )
        for label, engines in workloads.items():
            for name, result in engines.items():
                self._trouble(f"{label}, {name}", result)

    def _tests(self, title: str, results: dict) -> None:
        self._trouble(title, results)
        if "passed" not in results:
            return
        failures, skipped = results["failures"], results["skipped"]
        self.counts.update(error=len(failures), not_run=results["unfinished"])
        self.lines.append(
            f"{title}: {results['passed']} passed, {len(failures)} failed, "
            f"{sum(skipped.values())} skipped, {results['unfinished']} not run"
        )
        self.lines += [f"{count} skipped: {why[:100]}" for why, count in list(skipped.items())[:10]]
        # A test skips for want of a GPU if another process has filled or wedged it.
        self.counts["not_run"] += sum(n for why, n in skipped.items() if why.startswith("needs "))
        for path, why in results["uncollected"].items():
            self._trouble(path, {"not_run": why})
        for name, why in list(failures.items())[:NAMED_FAILURES]:
            self.lines.append(f"FAILED {name}: {why[:80]}")
        if len(failures) > NAMED_FAILURES:
            self.lines.append(f"and {len(failures) - NAMED_FAILURES} more, which the JSON names")


def _milliseconds(time: float | None, width: int) -> str:
    return f"{'-' if time is None else f'{time:.3f}':>{width}}"
