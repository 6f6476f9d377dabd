"""Draws a report of `train_step.py`: a bar for each workload, with its target marked."""

from statistics import geometric_mean

import targets
from matplotlib.figure import Figure

TITLES = {
    "compiled": "ta.compile: times the fastest peer's speed",
    "eager": "Eager: times eager PyTorch's speed",
}


def draw(report: dict, path) -> None:
    """Write the chart in the format that the path's suffix names. A longer bar is faster."""
    panels = [key for key in TITLES if targets.column(report, key)]
    if not panels:
        raise SystemExit("--chart: nothing to draw, since no step was timed beside a peer's.")
    figure = Figure(figsize=(4.6 * len(panels), 3.2), dpi=110, layout="constrained")
    for axes, key in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels):
        measure = targets.MEASURES[key]
        power = 1 if measure.is_speed else -1
        speeds = {name: ratio**power for name, ratio in targets.column(report, key).items()}
        goals = {name: measure.targets[name] ** power for name in speeds}
        _panel(axes, TITLES[key], speeds, goals if targets.apply_to(report) else {})
    if targets.apply_to(report):
        marks = figure.axes[0].get_legend_handles_labels()
        figure.legend(*marks, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path)


def _panel(axes, title: str, speeds: dict[str, float], goals: dict[str, float]) -> None:
    rows = speeds | {"geometric mean": geometric_mean(speeds.values())}
    colours = ["#7fb2dd"] * len(speeds) + ["#3c78b0"]
    axes.barh(list(rows), list(rows.values()), 0.65, color=colours)
    for row, (name, value) in enumerate(rows.items()):
        end = max(value, goals.get(name, 0))
        axes.annotate(f"{value:.1f}", (end, row), (5, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="grey", linewidth=0.8, linestyle=":", label="level with the peer")
    axes.scatter(goals.values(), range(len(goals)), 220, "black", marker="|", label="target")
    axes.set_title(title, fontsize=11, loc="left")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
