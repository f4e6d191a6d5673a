"""Benchmark results, and their JSON and table forms."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from rich import box
from rich.table import Table

FORMAT = 1  # of the JSON document

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"}


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal shows them and obeys none."""
    return text.translate(_CONTROLS)


class Mismatch(Exception):
    """A correctness check failed, so the case is not timed."""


@dataclass(frozen=True)
class Result:
    """One measurement. The field names are keys of the JSON format."""

    name: str
    case: str
    unit: str
    ours: float
    rivals: dict[str, float] = field(default_factory=dict)  # each baseline's value, by name
    share: float | None = None  # the fraction of the measured roofline
    target: float | None = None  # in the same unit; targets are set for an H100 in bfloat16
    note: str = ""

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def _ratio(self, other: float) -> float:
        """How many times better than `other` we are."""
        return self.ours / other if self.is_rate else other / max(self.ours, 1e-12)

    @property
    def speedup(self) -> float | None:
        """Over the best baseline."""
        return min(map(self._ratio, self.rivals.values()), default=None)

    @property
    def is_behind(self) -> bool:
        return self.speedup is not None and self.speedup < 1

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self._ratio(self.target) >= 1


@dataclass(frozen=True)
class Job:
    """One step of the progress bar."""

    label: str
    run: Callable[[], Iterable[Any]]


def document(machine: dict[str, Any], results: Sequence[Result]) -> dict[str, Any]:
    rows = [{**asdict(result), "speedup": result.speedup, "met": result.met} for result in results]
    return {"format": FORMAT, "machine": machine, "results": rows}


def table(results: Sequence[Result]) -> Table:
    rendered, baselines = Table(box=box.SIMPLE_HEAD, pad_edge=False), baseline_names(results)
    for heading, justify in headings(baselines).items():
        rendered.add_column(heading, justify=justify)
    for result in results:
        rendered.add_row(*cells(result, baselines))
    return rendered


def baseline_names(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.rivals))


def headings(baselines: Sequence[str]) -> dict[str, Literal["left", "right"]]:
    """The table's column headings, each with its alignment."""
    numeric = ("ours", *baselines, "speed-up", "ceiling", "H100 target")
    return {h: "right" if h in numeric else "left" for h in ("name", "case", "unit", *numeric, "note")}


def cells(r: Result, baselines: Sequence[str]) -> list[str]:
    return [
        r.name,
        r.case,
        r.unit,
        *map(format_value, (r.ours, *map(r.rivals.get, baselines))),
        "" if r.speedup is None else f"{r.speedup:.2f}×",
        "" if r.share is None else f"{r.share:.0%}",
        "" if r.target is None else f"{format_value(r.target)} {'met' if r.met else 'MISSED'}",
        r.note,
    ]


def format_value(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
