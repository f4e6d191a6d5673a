"""What a benchmark yields, and how it is shown."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from rich import box
from rich.table import Table

FORMAT = 1  # of the JSON document


class Mismatch(Exception):
    """A result was wrong, so there is nothing worth timing."""


@dataclass(frozen=True)
class Result:
    name: str
    case: str
    unit: str
    ours: float
    rivals: dict[str, float] = field(default_factory=dict)
    share: float | None = None  # of the measured hardware ceiling
    target: float | None = None  # in the same unit; they are set for an H100 in bfloat16
    note: str = ""

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def _ratio(self, other: float) -> float:
        """How many times better than `other` we are."""
        return self.ours / other if self.is_rate else other / max(self.ours, 1e-12)

    @property
    def speedup(self) -> float | None:
        """Over the best rival."""
        return min(map(self._ratio, self.rivals.values()), default=None)

    @property
    def loses(self) -> bool:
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
    shown, rivals = Table(box=box.SIMPLE_HEAD, pad_edge=False), rivals_of(results)
    for heading, side in headings(rivals).items():
        shown.add_column(heading, justify=side)
    for result in results:
        shown.add_row(*cells(result, rivals))
    return shown


def rivals_of(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.rivals))


def headings(rivals: Sequence[str]) -> dict[str, Literal["left", "right"]]:
    """Of a table's columns, with how each is aligned."""
    figures = ("ours", *rivals, "speed-up", "ceiling", "H100 target")
    return {h: "right" if h in figures else "left" for h in ("name", "case", "unit", *figures, "note")}


def cells(r: Result, rivals: Sequence[str]) -> list[str]:
    return [
        r.name,
        r.case,
        r.unit,
        *map(figure, (r.ours, *map(r.rivals.get, rivals))),
        "" if r.speedup is None else f"{r.speedup:.2f}×",
        "" if r.share is None else f"{r.share:.0%}",
        "" if r.target is None else f"{figure(r.target)} {'met' if r.met else 'MISSED'}",
        r.note,
    ]


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
