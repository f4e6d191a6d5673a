"""A run as a table in the terminal. It shows each case's key, which `--case` matches."""

import sys

from rich import box
from rich.console import Console
from rich.table import Column, Table

from fusewright.bench.report.labels import format_value
from fusewright.bench.report.verdict import verdict
from fusewright.bench.stored import Run


def show(run: Run) -> None:
    rivals = list(dict.fromkeys(name for result in run.results for name in result.rivals))
    numbers = [Column(heading, justify="right") for heading in ("ours", *rivals, "speed-up", "ceiling")]
    table = Table("name", "case", "unit", *numbers, "note", box=box.SIMPLE_HEAD, pad_edge=False)
    for r in run.results:
        values = map(format_value, (r.ours, *map(r.rivals.get, rivals)))
        share = "" if r.share is None else f"{r.share:.0%}"
        table.add_row(r.name, r.case, r.unit, *values, str(verdict(r)), share, r.note)
    print(f"{run.title}\nCeilings: {run.ceilings}")
    if run.overhead_microseconds is not None:
        print(f"Host overhead: {run.overhead_microseconds:.1f} µs an op")
    Console(width=None if sys.stdout.isatty() else 200, markup=False).print(table)
