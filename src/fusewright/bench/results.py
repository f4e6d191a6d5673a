"""A benchmark's jobs, and the results that they give."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"}


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal shows them and obeys none."""
    return text.translate(_CONTROLS)


class Mismatch(Exception):
    """A correctness check failed, so the case is not timed."""


@dataclass(frozen=True)
class Result:
    """One measurement. The field names are keys of the stored formats."""

    name: str
    case: str
    unit: str
    ours: float
    rivals: dict[str, float] = field(default_factory=dict)  # each rival's value, by name
    share: float | None = None  # the fraction of the measured roofline
    note: str = ""
    counts: dict[str, int] = field(default_factory=dict)  # of the sweep's timings, if this is their worst
    versions: dict[str, str] = field(default_factory=dict)  # of rivals in other processes; the run keeps them

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def speedup_over(self, rival: str) -> float:
        theirs = self.rivals[rival]
        return self.ours / theirs if self.is_rate else theirs / max(self.ours, 1e-12)

    @property
    def speedup(self) -> float | None:
        """Over the best rival that ran, however weak."""
        return min(map(self.speedup_over, self.rivals), default=None)

    @property
    def is_behind(self) -> bool:
        return self.speedup is not None and self.speedup < 1


@dataclass(frozen=True)
class Job:
    """One step of the progress bar.

    Whatever needs another process on the GPU belongs in `before`, whose result is given to `run`. Every
    job's `before` ends before any `run` starts, and must not use the GPU itself: see `processes`.
    """

    label: str
    run: Callable[..., Iterable[Any]]
    before: Callable[[], Any] | None = None
    part: str = ""  # which of its scenario's parts it is in, if that is too long for one
