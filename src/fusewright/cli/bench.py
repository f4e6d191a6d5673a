"""The `bench` command."""

import argparse
from collections.abc import Sequence
from dataclasses import fields, replace
from fnmatch import fnmatchcase

from fusewright.bench import catalog, stored
from fusewright.bench.report import chart, labels, page, summary, terminal
from fusewright.cli import bench_save
from fusewright.cli.bench_session import Session
from fusewright.cli.errors import report
from fusewright.cli.selection import select_device, select_names
from fusewright.webgpu import ComputeEngine


def bench(args: argparse.Namespace) -> int:
    _check_flags(args)
    options = catalog.Options(**{field.name: getattr(args, field.name) for field in fields(catalog.Options)})
    if args.save:
        return bench_save.save(args.save, args.names, args.device, options, args.force)
    if args.stored:
        _show(_stored_runs(args), args)
        return 0
    device = select_device("bench", args, catalog.webgpu_names())
    select_names(args, catalog.webgpu_names() if isinstance(device, ComputeEngine) else catalog.names())
    session = Session(device, options.dtype_name(device))
    try:
        session.measure(catalog.jobs(args.names, device, options))
    finally:  # keep partial results after an interruption
        if session.results:
            _show([session.run()], args)
    return int(session.has_failed)


def _check_flags(args: argparse.Namespace) -> None:
    times_speculation = args.all or any(name.startswith("speculation") for name in args.names)
    mistakes = {
        "--all needs --save FILE, which keeps each part as it ends": args.all and not args.save,
        "--force needs --save": args.force and not args.save,
        "--save takes either --all or the names of parts": args.save and args.all == bool(args.names),
        "--save takes no --shape, --from, --json, --markdown or --plot": args.save
        and (args.shape or args.stored or args.json or args.markdown or args.plot),
        "--from measures nothing, so it takes no --json, --shape or --dtype": args.stored
        and (args.json or args.shape or args.dtype),
        "--case chooses among stored results, so it needs --from": args.cases and not args.stored,
        "--headline draws stored results, so it needs --from and --plot": args.headline
        and not (args.stored and args.plot),
        "--model and --draft are for `bench speculation`; for other sizes, see --shape": (
            args.model or args.draft
        )
        and not times_speculation,
    }
    for message, is_made in mistakes.items():
        if is_made:
            raise ValueError(message)
    if args.plot:
        chart.check_destination(args.plot)


def _stored_runs(args: argparse.Namespace) -> list[stored.Run]:
    """The `--from` runs, filtered by NAME and `--case`. `decode` results are named after their model."""
    known = list(dict.fromkeys([*catalog.names(), *catalog.webgpu_names()]))
    names, runs = select_names(args, known), []
    for run in (run for path in args.stored for run in stored.read(path)):
        named = [r for r in run.results if (r.name if r.name in known else "decode") in names]
        if kept := [
            r for r in named if any(fnmatchcase(f"{r.name}: {r.case}", p) for p in args.cases or ["*"])
        ]:
            runs.append(replace(run, results=kept))
    if not runs:
        raise ValueError(
            f"there are no stored results of {', '.join(args.cases or args.names) or 'anything'}"
        )
    return runs


def _show(runs: Sequence[stored.Run], args: argparse.Namespace) -> None:
    if args.json:
        print(stored.document(runs[0]))
    elif args.markdown:
        print(page.markdown(runs))
    elif not args.headline:
        for run in runs:
            terminal.show(run)
    if args.plot:
        chart.draw(_chart_rows(labels.rows(runs), args.headline), args.plot, args.headline)
        report(f"the chart is in {args.plot}", "note")


def _chart_rows(rows: list[labels.Row], headline: bool) -> list[labels.Row]:
    if not headline:
        return [row._replace(label=f"{row.result.name}: {row.label}") for row in rows]
    if not (chosen := summary.beside_engines(rows)):
        raise ValueError("--headline found no stored results of generation beside vLLM or llama.cpp")
    return chosen
