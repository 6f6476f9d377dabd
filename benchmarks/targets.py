"""The ratios that are drawn from the engines' medians, and the target for each on the CPU."""

from typing import NamedTuple

from engines import OURS
from steps import speed
from workloads import WORKLOADS


class Measure(NamedTuple):
    label: str
    targets: dict[str, float]
    """By workload."""
    is_speed: bool = False
    """Whether more is better."""

    def verdict(self, workload: str, ratio: float) -> str:
        if (target := self.targets.get(workload)) is None:
            return ""
        is_met = ratio >= target if self.is_speed else ratio <= target
        return (
            f"at {'least' if self.is_speed else 'most'} {target}: {'met' if is_met else 'MISSED'}"
        )


def _all(target: float) -> dict[str, float]:
    return dict.fromkeys(WORKLOADS, target)


MEASURES = {
    "compiled": Measure(
        "compiled step, times the speed of the fastest peer",
        _all(1.5) | {"mlp-small": 2.5, "mlp": 1.1, "cnn": 2, "ode": 3},
        is_speed=True,
    ),
    "first": Measure("first three steps, time over jax.jit's", _all(1.5) | {"mlp-small": 1}),
    "eager": Measure(
        "eager step, time over eager PyTorch's", _all(2) | {"mlp-small": 1, "lstm": 1, "ode": 1}
    ),
    "eager, whole": Measure("eager step with the cell written out, time over nn.LSTM's", {}),
    "compiled memory": Measure("peak memory when compiled, over eager PyTorch's", _all(1)),
    "eager memory": Measure("peak memory when eager, over eager PyTorch's", _all(1)),
    "compiled busy": Measure("compiled step beside a busy process, times slower", _all(3)),
    "eager busy": Measure("eager step beside a busy process, times slower", _all(3)),
}


def ratios(engines: dict[str, dict]) -> dict[str, float]:
    """Return those of the `MEASURES` that the timed engines give."""

    def cost(ours: str, peer: str, key: str = "step_ms") -> float | None:
        return speed(engines, peer, [ours], key)

    def slowing(ours: str) -> float | None:
        row = engines.get(ours, {})
        return row["busy_ms"] / row["step_ms"] if "busy_ms" in row else None

    peers = [name for name, row in engines.items() if name not in OURS and "step_ms" in row]
    has_cell = "pytorch cell" in engines
    found = {
        "compiled": speed(engines, "ta.compile", peers),
        "first": cost("ta.compile", "jax.jit", "first_three_s"),
        "eager": cost("tensorad", "pytorch cell" if has_cell else "pytorch"),
        "eager, whole": cost("tensorad", "pytorch") if has_cell else None,
        "compiled memory": cost("ta.compile", "pytorch", "peak_mb"),
        "eager memory": cost("tensorad", "pytorch", "peak_mb"),
        "compiled busy": slowing("ta.compile"),
        "eager busy": slowing("tensorad"),
    }
    return {key: ratio for key, ratio in found.items() if ratio is not None}


def column(report: dict, key: str) -> dict[str, float]:
    """Return one measure's ratio for each workload that has it."""
    rows = report["workloads"].items()
    return {name: row["ratios"][key] for name, row in rows if key in row["ratios"]}


def apply_to(report: dict) -> bool:
    """Whether the targets were set for the report's device and batches."""
    return (report["setting"]["device"], report["setting"]["batch times"]) == ("cpu", 1)
