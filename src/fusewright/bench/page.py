"""Runs as a Markdown page, with the losses first."""

from collections.abc import Iterable, Sequence

from fusewright.bench.results import Result, cells, headings, rivals_of
from fusewright.bench.stored import Run
from fusewright.bench.sweep import NAME as SWEEP


def markdown(runs: Sequence[Run]) -> str:
    blocks = ["# Results", "Written by `fusewright bench --markdown`. A speed-up is over the best rival."]
    titles = [run.title for run in runs]
    for run in runs:
        title = run.title if titles.count(run.title) == 1 else f"{run.title}; commit {run.commit}"
        blocks += [f"## {title}", f"{run.software}. {run.ceilings}."]
        if short := [r for r in run.results if r.met is False or (r.loses and r.name != SWEEP)]:
            blocks += ["### Behind a rival, or short of a target", _table(short)]
        for name in dict.fromkeys(r.name for r in run.results):
            results = [r for r in run.results if r.name == name]
            blocks += [f"### {name}", *(_sweep(results) if name == SWEEP else [_table(results, skipped=1)])]
    return "\n\n".join(blocks)


def _sweep(results: Sequence[Result]) -> list[str]:
    """It has hundreds of rows, and only the worst of each op tells anything."""
    by_op: dict[str, list[Result]] = {}
    for result in results:
        by_op.setdefault(result.case.partition(" ")[0], []).append(result)
    worst = [
        max(own, key=lambda r: r.ours / (r.target or min(r.rivals.values(), default=1)))
        for own in by_op.values()
    ]
    behind, missed = sum(r.loses for r in results), sum(r.met is False for r in results)
    summary = (
        f"Of {len(results):,} timings, {behind:,} are behind eager PyTorch, and {missed:,} miss their target."
    )
    return [f"{summary} Each op's worst against it:", _table(worst, skipped=1)]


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
