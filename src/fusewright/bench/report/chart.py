"""Results as a bar chart: a group of bars for each, scaled to its longest."""

import importlib.util
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fusewright.bench.report.labels import SECOND_CONTEXT, Row, format_value, rival_with_version
from fusewright.bench.report.verdict import verdict

SUFFIXES = (".png", ".svg", ".pdf")
OURS, BEHIND, RIVAL = "#0b6e99", "#c2410c", "#b8bec6"
WIDTH, LINE, GAP = 9.0, 0.2, 0.7  # inches, inches a bar, and bars between groups
LEFT, RIGHT = -1.18, 1.95  # the edges, where the bars run from 0 to 1
LABEL_CHARACTERS = 48
MAX_PIXELS = 60_000  # per side


def check_destination(path: Path) -> None:
    """Fail early, before minutes of measuring."""
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"--plot takes a file whose name ends in {', '.join(SUFFIXES)}, got {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--plot: there is no folder {path.parent}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs Matplotlib: pip install matplotlib")


def draw(rows: Sequence[Row], path: Path, strongest_only: bool = False) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Keep SVG text as text, and make the file deterministic.
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False}):
        canvas = Figure()
        axes, line, hardware = canvas.add_axes((0.015, 0, 0.97, 1)), 0.0, None
        for row in rows:
            if hardware != (hardware := f"{row.run.hardware}; {row.run.machine['dtype']}"):
                axes.text(LEFT, line, hardware, va="center", color="dimgray")
                axes.text(RIGHT, line, "speed-up", ha="right", va="center", color="dimgray")
                line += 1 + GAP
            line = _draw_group(axes, row, line, strongest_only) + GAP
        if any(row.run.had_second_context for row in rows):
            axes.text(LEFT, line, f"Taken with {SECOND_CONTEXT}.", va="center", color="dimgray")
            line += 1
        axes.set(xlim=(LEFT, RIGHT), ylim=(line, -1))
        axes.set_axis_off()
        canvas.set_size_inches(WIDTH, height := LINE * (line + 1))
        undated = {"Date": None} if path.suffix.lower() == ".svg" else None
        canvas.savefig(path, dpi=min(150, MAX_PIXELS / height), metadata=undated)


def _draw_group(axes: Any, row: Row, line: float, strongest_only: bool) -> float:
    """Draws from `line` down, and returns the next free one."""
    result, judged = row.result, verdict(row.result)
    title = textwrap.wrap(row.label, LABEL_CHARACTERS)
    for i, text in enumerate(title):
        axes.text(LEFT, line + i, text, va="center")
    scale = f"{result.unit}, {'more' if result.is_rate else 'less'} is better"
    axes.text(LEFT, line + len(title), scale, va="center", color="dimgray", size=8)
    colour = BEHIND if judged.is_loss else OURS
    bars = [("Fusewright", result.ours, colour)]
    rivals = [name for name in result.rivals if name == judged.rival or not strongest_only]
    bars += [(rival_with_version(row, name), result.rivals[name], RIVAL) for name in rivals]
    longest = max(value for _, value, _ in bars) or 1
    for i, (name, value, fill) in enumerate(bars):
        axes.barh(line + i, value / longest, color=fill)
        axes.text(value / longest + 0.02, line + i, f"{format_value(value)} {name}", va="center")
    axes.text(RIGHT, line, str(judged), ha="right", va="center", color=colour, weight="bold")
    return line + max(len(bars), len(title) + 1)
