"""Runs as a Markdown page, with the losses first."""

from collections.abc import Iterable, Sequence

from fusewright.bench.results import Result, cells, headings, rivals_of
from fusewright.bench.stored import Run


def markdown(runs: Sequence[Run]) -> str:
    blocks = ["# Results", "Written by `fusewright bench --markdown`. A speed-up is over the best rival."]
    for run in runs:
        blocks += [f"## {run.title}", f"{run.software}. {run.ceilings}."]
        if short := [r for r in run.results if r.loses or r.met is False]:
            blocks += ["### Behind a rival, or short of a target", _table(short)]
        for name in dict.fromkeys(r.name for r in run.results):
            blocks += [f"### {name}", _table([r for r in run.results if r.name == name], skipped=1)]
    return "\n\n".join(blocks)


def _table(results: Sequence[Result], skipped: int = 0) -> str:
    """Without the first `skipped` columns, and those that would be empty."""
    rivals = rivals_of(results)
    rows, titles = [cells(result, rivals) for result in results], list(headings(rivals).items())
    kept = [i for i in range(skipped, len(titles)) if any(row[i] for row in rows)]
    head = [
        _line(titles[i][0] for i in kept),
        _line("--:" if titles[i][1] == "right" else "---" for i in kept),
    ]
    return "\n".join([*head, *[_line(row[i] for i in kept) for row in rows]])


def _line(texts: Iterable[str]) -> str:
    return f"| {' | '.join(texts)} |"
