"""Runs as a Markdown page, with the losses first."""

from collections.abc import Iterable, Sequence

from fusewright.bench.results import Result, baseline_names, cells, headings
from fusewright.bench.stored import Run
from fusewright.bench.sweep import NAME as SWEEP


def markdown(runs: Sequence[Run]) -> str:
    blocks = ["# Results", "Written by `fusewright bench --markdown`. A speed-up is over the best rival."]
    titles = [run.title for run in runs]
    for run in runs:
        title = run.title if titles.count(run.title) == 1 else f"{run.title}; commit {run.commit}"
        blocks += [f"## {title}", f"{run.software}. {run.ceilings}."]
        if losses := [r for r in run.results if r.met is False or (r.is_behind and r.name != SWEEP)]:
            blocks += ["### Behind a rival, or short of a target", _table(losses)]
        for name in dict.fromkeys(r.name for r in run.results):
            results = [r for r in run.results if r.name == name]
            blocks += [
                f"### {name}",
                *(_sweep(results) if name == SWEEP else [_table(results, skip_columns=1)]),
            ]
    return "\n\n".join(blocks)


def _sweep(results: Sequence[Result]) -> list[str]:
    """The sweep has hundreds of rows, so show only each op's worst."""
    by_op: dict[str, list[Result]] = {}
    for result in results:
        by_op.setdefault(result.case.partition(" ")[0], []).append(result)
    worst = [
        max(op_results, key=lambda r: r.ours / (r.target or min(r.rivals.values(), default=1)))
        for op_results in by_op.values()
    ]
    behind, missed = sum(r.is_behind for r in results), sum(r.met is False for r in results)
    summary = f"Of {len(results):,} timings, {behind:,} are behind eager PyTorch"
    summary += f", and {missed:,} miss their target." if any(r.target for r in results) else "."
    return [f"{summary} Each op's worst against it:", _table(worst, skip_columns=1)]


def _table(results: Sequence[Result], skip_columns: int = 0) -> str:
    """Leaves out the first `skip_columns` columns, and empty ones."""
    baselines = baseline_names(results)
    rows, alignments = [cells(result, baselines) for result in results], headings(baselines)
    titles = list(alignments)
    kept = [i for i in range(skip_columns, len(titles)) if any(row[i] for row in rows)]
    head = [
        _line(titles[i] for i in kept),
        _line("--:" if alignments[titles[i]] == "right" else "---" for i in kept),
    ]
    return "\n".join([*head, *[_line(row[i] for i in kept) for row in rows]])


def _line(texts: Iterable[str]) -> str:
    return f"| {' | '.join(texts)} |"
