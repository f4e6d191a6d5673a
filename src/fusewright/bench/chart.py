"""Runs as a bar chart: a group of bars for each result, scaled to its longest."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fusewright.bench.results import Result, format_value
from fusewright.bench.stored import Run

SUFFIXES = (".png", ".svg", ".pdf")
OURS, BEHIND, BASELINE = "#0b6e99", "#c2410c", "#b8bec6"
WIDTH, LINE = 8, 0.22  # inches
MAX_PIXELS = 60_000  # per side


def check_destination(path: Path) -> None:
    """Fail early, before minutes of measuring."""
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"--plot takes a file whose name ends in {', '.join(SUFFIXES)}, got {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--plot: there is no folder {path.parent}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs Matplotlib: pip install matplotlib")


def draw(runs: Sequence[Run], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Keep SVG text as text, and make the file deterministic.
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False}):
        canvas = Figure()
        axes, line = canvas.add_axes((0.14, 0, 0.86, 1)), 0.0
        for run in runs:
            axes.text(-0.16, line, run.title, va="center", color="dimgray")
            line += 1.5
            for result in run.results:
                line = _draw_group(axes, result, line)
        axes.set(xlim=(0, 1.12), ylim=(line - 0.5, -1))
        axes.set_axis_off()
        canvas.set_size_inches(WIDTH, height := LINE * (line + 0.5))
        undated = {"Date": None} if path.suffix.lower() == ".svg" else None
        canvas.savefig(path, dpi=min(150, MAX_PIXELS / height), metadata=undated)


def _draw_group(axes: Any, result: Result, line: float) -> float:
    """Draws from `line` down, and returns the next free one."""
    better = "more" if result.is_rate else "less"
    heading = f"{result.name}: {result.case} ({result.unit}, {better} is better)"
    axes.text(-0.16, line, heading, va="center", weight="bold")
    values = {"Fusewright": result.ours, **result.rivals}
    longest = max(values.values()) or 1
    colours = [BEHIND if result.is_behind else OURS, *[BASELINE] * len(result.rivals)]
    for i, ((name, value), colour) in enumerate(zip(values.items(), colours, strict=True), 1):
        axes.barh(line + i, value / longest, color=colour)
        axes.text(-0.01, line + i, name, ha="right", va="center")
        axes.text(value / longest + 0.01, line + i, format_value(value), va="center")
    return line + len(values) + 1.5
